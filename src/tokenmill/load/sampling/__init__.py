"""Which row of which source comes at each position of a run."""
