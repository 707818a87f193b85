"""Erasing documents from a finished cache."""
