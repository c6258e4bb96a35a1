"""Property tests of the history's three promises: exact, kept, and never stuck. bench/history_run.py runs them."""
