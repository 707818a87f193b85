"""Finding a phrase in the text of a cache."""
