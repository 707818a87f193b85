"""Loading and running tokenizers."""
