"""Stages, and what earlier stages leave for later ones."""
