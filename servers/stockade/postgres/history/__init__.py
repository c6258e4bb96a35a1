"""The history of writes to databases."""
