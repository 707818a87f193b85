"""Adapters for training frameworks."""

import lazy_loader

# Each loads, with its framework, on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
