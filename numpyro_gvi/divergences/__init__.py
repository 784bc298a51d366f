"""Divergences from the guide to the prior: a file for each family."""
