"""One adapter for each library that defines a tokenizer's ids."""
