"""`reorder`: sorting the documents of a cache by a key."""
