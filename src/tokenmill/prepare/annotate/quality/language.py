"""Language identification, by py3langid and the model that comes with it."""

from collections.abc import Sequence
from functools import cache
from importlib import metadata
from types import ModuleType
from typing import Any

import numpy as np

from tokenmill.errors import require

_SAMPLES, _SAMPLE_CHARACTERS = 4, 256


def library_version() -> str:
    """It decides the results. This also refuses an install that lacks the library."""
    _library()
    return metadata.version("py3langid")


def identify(texts: Sequence[str]) -> dict[str, Any]:
    """Each text's language and its probability. Without a letter to go by, they are null and 0."""
    found = [
        _identifier().classify(sample) if any(map(str.isalpha, sample)) else (None, 0.0)
        for sample in map(_sample, texts)
    ]
    # The last digits depend on the processor's order of addition.
    scores = np.round([score for _, score in found], 3)
    return {"language": [language for language, _ in found], "language_score": scores}


def _sample(text: str) -> str:
    """Pieces from all through a long text, so that a menu at its top does not decide."""
    if len(text) <= _SAMPLES * _SAMPLE_CHARACTERS:
        return text
    step = len(text) // _SAMPLES
    starts = range((step - _SAMPLE_CHARACTERS) // 2, len(text), step)[:_SAMPLES]
    return " ".join(text[start : start + _SAMPLE_CHARACTERS] for start in starts)


def _library() -> ModuleType:
    return require("py3langid.langid", extra="language", purpose="Identifying languages")


@cache
def _identifier() -> Any:
    library = _library()
    return library.LanguageIdentifier.from_model_file(library.MODEL_FILE, norm_probs=True)
