"""Code mode's interpreter. Runs only inside a sandbox."""
