"""Starting sandboxes for a policy, and talking to what runs in them."""
