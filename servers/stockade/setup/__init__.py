"""What writes a policy for a person. No server imports it."""
