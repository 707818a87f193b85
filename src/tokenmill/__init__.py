"""Raw text to training batches for language-model pretraining."""

import lazy_loader

# Names load on first use, so that reading batches imports nothing that only a build needs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
