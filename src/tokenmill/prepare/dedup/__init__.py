"""`dedup`: removing duplicate documents and repeated spans from a cache."""
