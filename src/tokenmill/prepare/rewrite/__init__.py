"""Commands that make one cache from another."""
