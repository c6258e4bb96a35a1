"""Showing the history to the person, taking changes back, and finishing what was cut off."""
