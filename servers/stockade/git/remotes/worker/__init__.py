"""Talking to a remote. Runs only inside a sandbox."""
