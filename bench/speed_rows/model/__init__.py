"""What rows are made of."""
