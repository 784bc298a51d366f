"""The optimum over all distributions, with no guide to constrain it."""
