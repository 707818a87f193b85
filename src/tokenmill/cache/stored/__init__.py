"""The files of a cache: what each holds, and how it is checked. `docs/format.md` explains them."""
