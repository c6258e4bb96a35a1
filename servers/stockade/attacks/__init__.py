"""Regression cases for our own guards. They use harmless markers, in a world that they make themselves."""
