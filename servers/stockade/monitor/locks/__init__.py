"""Locks that all of a user's Stockade processes respect."""
