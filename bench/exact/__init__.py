"""Property tests of PostgreSQL's table rules: nothing hidden shows, and nothing else changes.

Each episode has three databases. Two twins differ only in what the rules hide, and are used through Stockade. The copy
really lacks all of that, and is used through a plain connection. bench/exact_run.py runs the episodes.
"""
