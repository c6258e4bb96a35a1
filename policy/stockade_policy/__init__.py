"""The policy: a YAML file becomes a frozen value, and pure functions decide on it."""
