"""Runs what is not ours, for commands, hooks and wrapped servers."""
