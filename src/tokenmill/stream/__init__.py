"""Batches straight from raw text: files, slices, portions of documents, windows of rows."""
