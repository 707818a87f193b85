"""Writing shards, and committing them as a cache."""
