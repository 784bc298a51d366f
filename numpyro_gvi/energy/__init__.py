"""The loss plus minus the log-prior, at batches of points."""
