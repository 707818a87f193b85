"""Adding attributes to a finished cache."""
