"""What the front and the servers share. Nothing here imports the MCP SDK."""
