"""Following a statement, a view or a trigger to all that it reads. The server and `stockade role` share this."""
