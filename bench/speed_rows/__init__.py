"""The rows of bench/speed.py: a file for each server, and one for the command line."""

from speed_rows import cli, command, filesystem, git, meta_tools, postgres, serve, wrapped

ROWS = [row for part in (filesystem, git, postgres, command, meta_tools, wrapped, serve, cli) for row in part.ROWS]
