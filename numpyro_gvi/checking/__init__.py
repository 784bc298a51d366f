"""What is wrong with a fit that has ended, and chains on the exact optimum to compare it with."""
