"""Tools about tools: searching them, calling them from code, and reading the rest of their results."""
