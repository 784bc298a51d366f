"""Letting priors go, to find those that the data contradict."""
