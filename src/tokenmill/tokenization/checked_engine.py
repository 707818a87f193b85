"""The fast engine, used only where it gives the reference's ids."""

import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import compress, count

import numpy as np
import xxhash

from tokenmill.errors import TokenmillError
from tokenmill.tokenization.backends import gigatoken_engine
from tokenmill.tokenization.backends.backend import Backend, Engine, FastEngine, Ids
from tokenmill.tokenization.backends.characters import DisputedCharacters

# The reference can be a hundred times slower, so a sample is this short.
_SAMPLE_CHARACTERS = 192
_PROBES = [
    "It's 1234567 o'clock; WE'LL see.\r\n\n\tif (x<=1e-3) { // camelCase_9\n    return;\n}\n ",
    "  two  spaces \n\n  ",
    "caf\u00e9 cafe\u0301 \ufb01 \u2460\u00b2 \u0130\u00df \u4f60\u597d\u3002\u3000\uff21",
    "\x00\x1c\x7f\x85\u00a0\u200b\u2028\u2581\ufeff\ufffd \U0001f469\u200d\U0001f4bb",
]


class EngineMismatch(TokenmillError):
    """The fast engine gave other ids than the reference. Encode again with `reference=True`."""


class CheckedEngine:
    """A fast engine, with the reference for each text on which the two might differ.

    If the fast engine fails, in whatever way, the reference does the rest.
    """

    def __init__(
        self, backend: Backend, hidden: frozenset[int], reference: Engine, *, release_gil: bool
    ) -> None:
        self._reference = reference
        self._fast: FastEngine | None = None
        self._disputed: DisputedCharacters | None = None
        with suppress(Exception), silent_on_error(), panics_as_errors():
            self._fast = self._load(backend, hidden)
        if release_gil and self._fast and self._fast.without_gil:
            self._fast = replace(self._fast, encode=self._fast.without_gil)
        probes = [*_PROBES, " a".join(backend.matched_tokens()[-64:])]
        if self._fast and not self._agrees(probes, self._encode(probes)):
            self._fast = None

    @property
    def name(self) -> str | None:
        """The fast engine's name, while it is in use."""
        return self._fast.name if self._fast else None

    def __call__(self, texts: list[str]) -> list[Ids]:
        """Each text's ids. Raises EngineMismatch if the engines differ on a sample of the texts."""
        if not (name := self.name) or not texts:
            return self._reference(texts)
        sample = _excerpt(texts)
        *encoded, sample_ids = self._encode([*texts, sample])
        if not self._agrees([sample], [sample_ids]):
            self._fast = None  # it may also differ on text that no sample shows
            raise EngineMismatch(f"{name} and the tokenizer's library differ on {sample!r}.")
        return encoded

    def _encode(self, texts: list[str]) -> list[Ids]:
        assert self._fast is not None
        try:
            with silent_on_error(), panics_as_errors():
                encoded, doubtful = self._encode_fast(self._fast, texts)
        except Exception:
            self._fast = None  # its state may be broken now
            return self._reference(texts)
        if doubtful:
            redone = self._reference([texts[index] for index in doubtful])
            for index, ids in zip(doubtful, redone, strict=True):
                encoded[index] = ids
        return encoded

    def _encode_fast(self, fast: FastEngine, texts: list[str]) -> tuple[list[Ids], list[int]]:
        """The fast engine's ids, and the numbers of the texts for which they cannot be trusted."""
        doubtful: set[int] = set()
        if fast.is_unsafe:
            doubtful.update(compress(count(), map(fast.is_unsafe, texts)))
            texts = ["" if index in doubtful else text for index, text in enumerate(texts)]
        encoded = fast.encode(texts)
        doubtful.update(_with_ids_from(fast.first_unsafe_id, encoded))
        if self._disputed:  # only now, since the engine has left each string with its UTF-8
            doubtful.update(self._disputed.texts_with_any(texts))
        return encoded, sorted(doubtful)

    def _load(self, backend: Backend, hidden: frozenset[int]) -> FastEngine | None:
        fast = backend.fast_engine(hidden)
        if fast and fast.name == "gigatoken" and not gigatoken_engine.is_tested():
            return None
        if fast and fast.probe:
            probe = fast.probe()
            fast_probe = probe.fast_engine(frozenset())
            assert fast_probe is not None
            engines = fast_probe.encode, probe.reference_engine(frozenset(), parallel=False)
            self._disputed = DisputedCharacters(engines, normalizes=fast.normalizes)
        return fast

    def _agrees(self, texts: list[str], encoded: list[Ids]) -> bool:
        return all(map(np.array_equal, encoded, self._reference(texts)))


def _with_ids_from(first: int | None, encoded: list[Ids]) -> list[int]:
    """The numbers of the texts that have an id of `first` or more."""
    if first is None or not encoded or not len(ids := np.concatenate(encoded)) or ids.max() < first:
        return []
    ends = np.cumsum(list(map(len, encoded)))
    return sorted(set(ends.searchsorted(np.flatnonzero(ids >= first), side="right").tolist()))


def _excerpt(texts: list[str]) -> str:
    """A short sample, chosen by content alone. Half are from texts that are not plain ASCII."""
    draw = xxhash.xxh3_64_intdigest(texts[0][:64].encode(), len(texts))
    if draw & 1:
        texts = [text for text in texts if not text.isascii()] or texts
    draw, index = divmod(draw >> 1, len(texts))
    start = draw % max(len(texts[index]) - _SAMPLE_CHARACTERS + 1, 1)
    return texts[index][start : start + _SAMPLE_CHARACTERS]


@contextmanager
def panics_as_errors() -> Iterator[None]:
    """Turn a panic, which `except Exception` does not catch, into a RuntimeError."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # each library has a class of its own
            raise
        raise RuntimeError(str(error)) from None


@contextmanager
def silent_on_error() -> Iterator[None]:
    """Hold back standard error, where Rust prints a panic, and pass it on unless the block fails.

    Only the main thread does so, which is where builds tokenize. From another, the program might
    start a process meanwhile, whose errors would then never be shown.
    """
    if threading.current_thread() is not threading.main_thread() or sys.__stderr__ is None:
        yield
        return
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as stderr:
        try:
            os.dup2(held.fileno(), 2)
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
        held.seek(0)
        stderr.write(held.read())
