"""Several sources in one run, which take turns by weight."""
