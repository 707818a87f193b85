"""Attributes: a value for each document, kept as Parquet beside the tokens."""
