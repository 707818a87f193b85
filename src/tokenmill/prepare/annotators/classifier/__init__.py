"""Scoring documents with a model, and training a linear one over token ids."""
