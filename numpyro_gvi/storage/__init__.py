"""A posterior without its training data, as a file holds it."""
