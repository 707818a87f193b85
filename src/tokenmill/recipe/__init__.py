"""Recipes: a run's settings as a TOML file."""
