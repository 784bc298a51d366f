"""The dual game, with its price and its gap; and letting priors go, to find those that are wrong."""
