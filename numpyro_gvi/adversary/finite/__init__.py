"""The game on a finite set of atoms, in float64."""
