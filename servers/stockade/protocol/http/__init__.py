"""Streamable HTTP: the same monitor, once for each user."""
