"""What every worker shares. Like each package of this name, it runs only inside a sandbox."""
