"""Recipes: a run, from raw text to batches, as a TOML file.

`variants.py` reads the file, the one that it extends, and any overrides, into one table.
`resolving.py` makes that table stand alone, with whole paths in place of names.
`parsing.py` turns it into the typed `Recipe` of `schema.py`, and `opening.py` makes its loader.
`caches.py` has the `[caches]` tables, which `preparing/` makes and `stamps.py` records.
"""
