"""Runs untrusted programs: commands, git hooks and wrapped servers."""
