"""Switching an MCP client's configuration over."""
