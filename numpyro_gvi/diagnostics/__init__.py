"""Checks of a fit, and what it says about the rows."""
