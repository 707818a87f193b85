"""Finding the documents that hold items of evaluation sets."""
