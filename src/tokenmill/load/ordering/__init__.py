"""Which row comes at each position of a run. Every order has an inverse."""
