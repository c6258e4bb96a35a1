"""One module for each kind of attack. Each has a `case` that collects its cases."""
