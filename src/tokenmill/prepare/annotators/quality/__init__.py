"""The published heuristics that tell good web text from bad, on whole batches of texts."""
