"""Making a write, judging it by its effect, and taking it back."""
