"""The immutable parts that a dataset is made of, and the files that hold their tokens."""
