"""A seeded property test of the promise: a model and a person work on one project, and every step is checked."""
