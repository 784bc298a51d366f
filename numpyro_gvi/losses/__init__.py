"""What stands in for the negative log-likelihood."""
