"""What both sides of a sandbox say to each other: tools, replies and text."""
