"""Finding the lines that recur across a corpus."""
