"""Looking through the grants for guarded paths. Runs only inside a sandbox."""
