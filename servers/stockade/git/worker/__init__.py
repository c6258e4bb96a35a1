"""The git tools at work. Runs only inside a sandbox."""
