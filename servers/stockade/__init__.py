"""Stockade: MCP servers for agents that you do not trust."""

__version__ = "0.1.0"
