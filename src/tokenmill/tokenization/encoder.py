"""Encoding texts as documents of ids, with the fastest engine that agrees with the reference."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice, pairwise
from typing import Any

import numpy as np

from tokenmill.arrays import Ints, Tokens, bounds_of, starts_of
from tokenmill.errors import TokenmillError
from tokenmill.tokenization.backends.backend import Engine, Ids
from tokenmill.tokenization.checked_engine import CheckedEngine, EngineMismatch, panics_as_errors
from tokenmill.tokenization.tokenizer import Tokenizer
from tokenmill.tokenization.vocabulary import Vocabulary

__all__ = ["Encoded", "Encoder", "EngineMismatch", "with_special_ids"]

# An engine takes from 4 to some hundred bytes of memory for each character of a text.
_LONG_TEXT = 2**18
_PARTS_AT_ONCE = 8
_SPACES_START = re.compile(r"(?<=\S)[ \t\r\n]")
# From a line's first visible character to its last.
_LINE = re.compile(r"\S(?:[^\n\r]*\S)?")
_CLEAN_CUT = frozenset(" \t\r\n")


@dataclass(frozen=True)
class Encoded:
    """Documents, one after another, each with the vocabulary's `before` and `after` ids."""

    tokens: Tokens
    lengths: Ints
    # Ascending offsets into `tokens`. A document's last is where its `after` ids begin.
    line_ends: Ints | None


class Encoder:
    """Encodes texts for one thread at a time.

    Text that spells a special token stays text unless `allow_special`. With `reference`, only the
    tokenizer's own library is used. With `parallel`, that library may use every core. With
    `release_gil`, the fast engine lets other threads run meanwhile, and takes longer to load.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        allow_special: bool = False,
        reference: bool = False,
        parallel: bool = False,
        release_gil: bool = False,
    ) -> None:
        vocabulary, backend = tokenizer.vocabulary, tokenizer.backend
        hidden = frozenset(() if allow_special else vocabulary.special_ids)
        self._vocabulary = vocabulary
        self._cuts_before_spaces = backend.cuts_before_spaces()
        self._reference = partial(_run, backend.reference_engine(hidden, parallel=parallel))
        self._library_name = backend.name
        self._checked = None
        if not reference:
            self._checked = CheckedEngine(backend, hidden, self._reference, release_gil=release_gil)
        self._engine: Engine = self._checked or self._reference
        if self._cuts_before_spaces:
            # Not a method: a cycle would keep the engines' memory until a garbage collection.
            self._engine = partial(_encode_in_parts, self._engine, vocabulary.dtype)

    @property
    def engine(self) -> str:
        """The name and version of what encodes, for people to read."""
        library = _with_version(self._library_name)
        fast = self._checked and self._checked.name
        return f"{_with_version(fast)}, checked against {library}" if fast else library

    def encode(self, texts: list[str], *, line_ends: bool = False) -> Encoded:
        """Encode a few megabytes of text, checking a sample of it against the reference.

        Raises EngineMismatch if the sample differs.
        """
        if line_ends:
            bodies, ends = _encode_by_line(
                self._engine, texts, cuts_before_spaces=self._cuts_before_spaces
            )
        else:
            bodies = self._engine(texts)

        tokens, lengths = with_special_ids(bodies, self._vocabulary)
        if not line_ends or not texts:
            return Encoded(tokens, lengths, lengths if line_ends else None)
        firsts = starts_of(lengths) + len(self._vocabulary.before)
        starts = np.repeat(firsts, [len(own) for own in ends])
        return Encoded(tokens, lengths, starts + np.concatenate(ends))


def _encode_in_parts(engine: Engine, dtype: np.dtype[Any], texts: list[str]) -> list[Ids]:
    if max(map(len, texts), default=0) <= _LONG_TEXT:
        return engine(texts)
    short = iter(engine([text for text in texts if len(text) <= _LONG_TEXT]))
    return [next(short) if len(t) <= _LONG_TEXT else _encode_long(engine, dtype, t) for t in texts]


def _encode_long(engine: Engine, dtype: np.dtype[Any], text: str) -> Ids:
    parts, stored = _cut(text), bytearray()  # which grows in place, where joining arrays would copy
    while some := list(islice(parts, _PARTS_AT_ONCE)):
        stored += np.concatenate(engine(some), dtype=dtype, casting="unsafe").data
    return np.frombuffer(stored, dtype)


def _run(library: Engine, texts: list[str]) -> list[Ids]:
    try:
        with panics_as_errors():
            return library(texts)
    except MemoryError:
        raise
    except Exception as error:  # tokenizers 0.2x raises nothing narrower
        raise TokenmillError(
            f"The tokenizer's library failed on some text: {error}. "
            "Use a tokenizer that covers this text, or filter the text out."
        ) from None


def with_special_ids(bodies: list[Ids], vocabulary: Vocabulary) -> tuple[Tokens, Ints]:
    """The tokens and lengths of documents, each between the `before` and `after` ids."""
    dtype, before, after = vocabulary.dtype, vocabulary.before, vocabulary.after
    lengths = _lengths_of(bodies) + len(before) + len(after)
    if not bodies:
        return np.empty(0, dtype), lengths
    parts: list[Ids] = [np.array(after + before, dtype)] * (2 * len(bodies) + 1)
    parts[0], parts[1::2], parts[-1] = np.array(before, dtype), bodies, np.array(after, dtype)
    return np.concatenate(parts, out=np.empty(lengths.sum(), dtype), casting="unsafe"), lengths


@cache
def _with_version(library: str) -> str:
    if not (version := getattr(sys.modules.get(library), "__version__", None)):
        from importlib import metadata  # which is slow to import

        version = metadata.version(library)
    return f"{library} {version}"


def _cut(text: str) -> Iterator[str]:
    """Cut a long text into parts, each where a run of whitespace starts."""
    start = 0
    while space := _SPACES_START.search(text, start + _LONG_TEXT):
        yield text[start : space.start()]
        start = space.start()
    yield text[start:]


def _encode_by_line(
    engine: Engine, texts: list[str], *, cuts_before_spaces: bool
) -> tuple[list[Ids], list[Ints]]:
    """Each text's ids, just as `engine` gives them, and the offsets at which its lines end.

    A line ends after its last visible character, so a line break's tokens start the next line.
    The last line ends with the text. Lines that give no tokens have no end.
    """
    lines = [_lines_of(text) for text in texts]
    encoded = engine([line for own in lines for line in own])
    bounds = bounds_of(np.array([len(own) for own in lines], np.int64)).tolist()
    parts = [encoded[start:stop] for start, stop in pairwise(bounds)]

    unsure = [
        index
        for index, own in enumerate(lines)
        if len(own) > 1
        and not (cuts_before_spaces and all(line[0] in _CLEAN_CUT for line in own[1:]))
    ]
    whole = dict(zip(unsure, engine([texts[index] for index in unsure]), strict=True))

    documents, ends = [], []
    for index, own in enumerate(parts):
        ids, lengths = np.concatenate(own), _lengths_of(own)
        if index in whole and not np.array_equal(ids, whole[index]):
            ids, lengths = whole[index], _lengths_in_context(engine, lines[index], lengths)
        offsets = np.cumsum(lengths)
        offsets[-1] = len(ids)
        documents.append(ids)
        ends.append(np.unique(offsets[(offsets > 0) & (offsets <= len(ids))]))
    return documents, ends


def _lines_of(text: str) -> list[str]:
    cuts = [match.end() for match in _LINE.finditer(text)][:-1]
    return [text[start:stop] for start, stop in pairwise([0, *cuts, len(text)])]


def _lengths_in_context(engine: Engine, lines: list[str], alone: Ints) -> Ints:
    """How many tokens each line adds to the one before it, where lines affect each other."""
    pairs = _lengths_of(engine([first + second for first, second in pairwise(lines)]))
    return np.concatenate([alone[:1], pairs - alone[:-1]])


def _lengths_of(encoded: list[Ids]) -> Ints:
    return np.fromiter(map(len, encoded), np.int64, len(encoded))
