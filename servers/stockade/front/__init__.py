"""The front: it speaks MCP, holds the policy, starts sandboxes and writes the audit log."""
