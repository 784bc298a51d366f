"""Finding the optimum: the start, the compiled loop and the rule that stops it."""
