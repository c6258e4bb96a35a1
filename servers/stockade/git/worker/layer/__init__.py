"""Git in a private layer: running a change there, and judging and landing what it wrote."""
