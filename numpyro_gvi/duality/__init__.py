"""The dual game: the adversary, its price and the gap."""
