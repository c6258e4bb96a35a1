"""The PostgreSQL tools at work. Runs only inside a sandbox."""
