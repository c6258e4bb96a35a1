"""Other people's MCP servers, each in a sandbox of its own."""
