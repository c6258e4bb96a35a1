"""Fetch, pull and push: where a remote leads, and what a sandbox needs to reach it."""
