"""A repository's state as the history saves it, and putting that state back."""
