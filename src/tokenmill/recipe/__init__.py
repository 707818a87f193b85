"""Recipes: a run's settings as a TOML file.

`parsing.py` turns the file into the typed `Recipe` of `schema.py`, and opens nothing.
`opening.py` opens the caches that a `Recipe` names, and makes its loader.
"""
