"""Streamable HTTP: the same front, once for each user."""
