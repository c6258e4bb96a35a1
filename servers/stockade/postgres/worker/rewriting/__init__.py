"""Edits that make a statement mean what it would if the hidden data were not there."""
