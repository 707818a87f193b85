"""Finding input and reading it as blocks of records."""
