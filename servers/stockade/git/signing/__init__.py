"""Signing commits and tags."""
