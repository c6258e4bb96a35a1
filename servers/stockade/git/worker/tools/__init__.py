"""The handlers of the git tools that need no network."""
