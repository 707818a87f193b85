"""Language identification, by py3langid and the model that comes with it."""

import re
from collections.abc import Sequence
from functools import cache
from importlib import metadata
from types import ModuleType
from typing import Any

import numpy as np

from tokenmill.errors import require

_SAMPLES, _SAMPLE_CHARACTERS = 4, 256
_WIDENING = 4  # so much more is read at first, since some of it may be addresses
_VERSION = (
    2  # of what the model is shown; raise it with any change, so that no older work is reused
)
# An address is a run of ASCII without spaces that has one of these in it.
_ADDRESS_MARK = r"(?:://|\.(?<=www\.)|@\w|\.(?:com|org|net|edu|gov|io)\b|/\w+[/.?]\w)"
_HAS_ADDRESS = re.compile(_ADDRESS_MARK, re.ASCII)
_ADDRESS = re.compile(rf"(?<![!-~])[!-~]*?{_ADDRESS_MARK}[!-~]*", re.ASCII)


def library_version() -> str:
    """The versions that decide the results. This also refuses an install without the library."""
    _library()
    return f"{metadata.version('py3langid')} {_VERSION}"


def identify(texts: Sequence[str]) -> dict[str, Any]:
    """Each text's language and its probability. Without a letter to go by, they are null and 0."""
    found = [
        _identifier().classify(sample) if any(map(str.isalpha, sample)) else (None, 0.0)
        for sample in map(_prose, texts)
    ]
    # The last digits depend on the processor's order of addition.
    scores = np.round([score for _, score in found], 3)
    return {"language": [language for language, _ in found], "language_score": scores}


def _prose(text: str) -> str:
    """What the model is shown. It takes capitals and addresses for signs of rare languages."""
    wide = _sample(text, _WIDENING * _SAMPLE_CHARACTERS).lower()
    if _HAS_ADDRESS.search(wide):
        wide = " ".join(_ADDRESS.sub("", wide).split())
    return _sample(wide, _SAMPLE_CHARACTERS)


def _sample(text: str, characters: int) -> str:
    """Pieces from all through a long text, so that a menu at its top does not decide."""
    if len(text) <= _SAMPLES * characters:
        return text
    step = len(text) // _SAMPLES
    starts = range((step - characters) // 2, len(text), step)[:_SAMPLES]
    return " ".join(text[start : start + characters] for start in starts)


def _library() -> ModuleType:
    return require("py3langid.langid", extra="language", purpose="Identifying languages")


@cache
def _identifier() -> Any:
    library = _library()
    return library.LanguageIdentifier.from_model_file(library.MODEL_FILE, norm_probs=True)
