"""The fast engine, in bounded memory."""

from collections.abc import Callable
from typing import Any

import msgspec

from tokenmill.tokenization.backends.backend import Engine, Ids
from tokenmill.tokenization.backends.tokenizer_json import Spec

_CHARACTERS_BETWEEN_CHECKS = 2**25
_MOST_GROWTH = 128 * 2**20


def gigatoken_engine(load: Callable[[Any], Any]) -> Engine:
    """The engine that `load` makes from gigatoken's Tokenizer class."""
    import gigatoken

    return _ReloadingEngine(lambda: load(gigatoken.Tokenizer).backend.encode)


def from_spec(spec: Spec) -> Engine:
    data = msgspec.json.encode(spec)
    return gigatoken_engine(lambda tokenizer: tokenizer.from_json(data))


class _ReloadingEngine:
    """gigatoken, loaded anew when memory has grown, since it caches every word that it meets.

    It does not tell its own size. Growth from another cause costs only a needless reload.
    """

    def __init__(self, make: Callable[[], Callable[[str], Ids]]) -> None:
        self._make = make
        self._encode = make()
        self._characters = 0
        self._least = float("inf")

    def __call__(self, texts: list[str]) -> list[Ids]:
        if self._characters >= _CHARACTERS_BETWEEN_CHECKS:
            self._check_memory()
        self._characters += sum(map(len, texts))
        # One text a call is as fast as its batch calls, which first fill a very large table.
        return list(map(self._encode, texts))

    def _check_memory(self) -> None:
        import psutil

        self._characters = 0
        resident = psutil.Process().memory_info().rss
        self._least = min(self._least, resident)
        if resident > self._least + _MOST_GROWTH:
            self._encode = self._make()
            self._least = float("inf")
