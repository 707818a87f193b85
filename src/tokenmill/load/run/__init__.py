"""A run: the function from a step to its batch, and each rank's place in it."""
