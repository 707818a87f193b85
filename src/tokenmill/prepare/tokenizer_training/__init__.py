"""Training a tokenizer on a sample of the sources."""
