"""Runs only inside a sandbox."""
