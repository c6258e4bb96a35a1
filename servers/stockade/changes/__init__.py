"""The way onto the disk."""
