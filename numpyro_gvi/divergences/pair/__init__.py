"""The guide and the prior, as a divergence sees them."""
