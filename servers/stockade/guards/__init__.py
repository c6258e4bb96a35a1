"""Decides, for every server, whether a path is guarded: by its name, or by what it is."""
