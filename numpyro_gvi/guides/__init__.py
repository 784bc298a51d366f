"""Guides, and what a fit knows about their parameters."""
