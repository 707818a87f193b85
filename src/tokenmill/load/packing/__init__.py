"""Which pieces of which documents make up each row."""
