"""Raw text to training batches for language-model pretraining."""

import lazy_loader

__version__ = "0.3.0"

# Names load on first use, so that reading batches imports nothing that only a build needs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
