"""From a file to a policy. This is the only part of the package that touches the disk."""
