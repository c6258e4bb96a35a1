"""Speaking MCP. Nothing here decides on a call."""
