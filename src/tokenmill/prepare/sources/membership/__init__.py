"""Which of the files that were found belong to the corpus."""
