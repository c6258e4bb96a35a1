"""The one answer to whether a path is guarded: by its name, or by what it is."""
