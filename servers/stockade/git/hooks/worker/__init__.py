"""What workers do before and after a hook. No hook runs in their sandboxes."""
