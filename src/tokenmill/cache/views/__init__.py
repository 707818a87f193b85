"""Views: some of a cache's documents, or pieces of them, read in place with no token copied."""
