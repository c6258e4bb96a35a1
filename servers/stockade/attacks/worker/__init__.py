"""Workers with their policy check taken out. Like each package of this name, it runs only inside a sandbox."""
