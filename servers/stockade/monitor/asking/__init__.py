"""Asking the person, through the client or `stockade approve`."""
