"""Transforms and filters that a record passes through before it is tokenized."""
