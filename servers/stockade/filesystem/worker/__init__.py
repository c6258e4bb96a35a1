"""The filesystem tools at work. Runs only inside a sandbox."""
