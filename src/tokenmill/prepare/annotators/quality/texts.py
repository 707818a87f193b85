"""Some texts as one array of characters, with their lines and words as ranges of it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints, bounds_of, ranges, starts_of
from tokenmill.prepare.annotators.array_words import prefix_sums
from tokenmill.prepare.annotators.quality.characters import (
    LETTERS,
    PUNCTUATION,
    SPACES,
    Mask,
    among,
    classes_of,
)
from tokenmill.prepare.annotators.quality.splitting import MARGIN, between_spaces, split_words
from tokenmill.randomness import GOLDEN, Hashes, mix


class Spans(NamedTuple):
    """Ranges of characters, in order, and the text that each lies in."""

    starts: Ints
    stops: Ints
    texts: Ints

    @property
    def lengths(self) -> Ints:
        return self.stops - self.starts

    def where(self, kept: Mask) -> "Spans":
        chosen = np.flatnonzero(kept)
        return Spans(self.starts[chosen], self.stops[chosen], self.texts[chosen])


class TextArray:
    """Each part is worked out on first use, and shared by the rules that need it."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = texts
        self._joined = "\n".join([" " * MARGIN, *texts, " " * MARGIN])
        self._codes = np.frombuffer(self._joined.encode("utf-32-le", "surrogatepass"), "<u4")
        self.classes = classes_of(self._codes)
        self.lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        self._bounds = bounds_of(self.lengths + 1) + MARGIN + 1

    def total(self, spans: Spans, values: NDArray[Any] | None = None) -> Ints:
        """For each text, the number of its ranges, or the sum of a value for each."""
        bounds = spans.starts.searchsorted(self._bounds)
        return np.diff(bounds if values is None else bounds_of(values)[bounds])

    def count(self, wanted: str) -> Ints:
        """For each text, how many of its characters are of these classes."""
        return np.diff(np.flatnonzero(among(self.classes, wanted)).searchsorted(self._bounds))

    def strings(self, spans: Spans) -> list[str]:
        edges = zip(spans.starts.tolist(), spans.stops.tolist(), strict=True)
        return [self._joined[start:stop] for start, stop in edges]

    def hashes(self, spans: Spans) -> Hashes:
        """A hash of each range's characters, and of the text that it lies in."""
        edges = np.stack([spans.starts, spans.stops], 1).ravel()
        sums, inverses = prefix_sums(self._codes, edges)
        own = (sums[1::2] - sums[::2]) * inverses[::2]
        return mix(own + spans.texts.astype(np.uint64) * np.uint64(GOLDEN))

    @cached_property
    def lines(self) -> Spans:
        """What lies between line feeds. A text that ends in one has an empty last line."""
        feeds = np.flatnonzero(self.classes == ord("\n"))
        return self._spans(feeds[:-1] + 1, feeds[1:])

    @cached_property
    def runs(self) -> Spans:
        """What lies between whitespace."""
        return self._spans(*between_spaces(self.classes))

    @cached_property
    def line_runs(self) -> Ints:
        """The first run of each line, and the number of all runs."""
        return np.append(self.runs.starts.searchsorted(self.lines.starts), len(self.runs.starts))

    @cached_property
    def stripped_lines(self) -> Spans:
        """The lines without the whitespace around them."""
        starts, stops = self.lines.starts.copy(), self.lines.starts.copy()
        filled = np.flatnonzero(np.diff(self.line_runs))
        starts[filled] = self.runs.starts[self.line_runs[filled]]
        stops[filled] = self.runs.stops[self.line_runs[filled + 1] - 1]
        return Spans(starts, stops, self.lines.texts)

    @cached_property
    def words(self) -> Spans:
        """Words, and punctuation marks."""
        return self._spans(*split_words(self.classes, self.runs[:2]))

    @cached_property
    def is_punctuation(self) -> Mask:
        """For each of `words`, whether it has nothing else."""
        return ~self._words_with(_NO_PUNCTUATION)

    @cached_property
    def has_letter(self) -> Mask:
        return self._words_with(LETTERS)

    def ends_with(self, spans: Spans, ending: str) -> Mask:
        found = spans.lengths >= len(ending)
        for back, character in enumerate(reversed(ending), 1):
            found &= self.classes[spans.stops - back] == ord(character)
        return found

    def _words_with(self, wanted: str) -> Mask:
        """The first character settles most words, so only the others are read whole."""
        starts, stops, _ = self.words
        found = among(self.classes[starts], wanted)
        unsure = np.flatnonzero(~found & (stops - starts > 1))
        lengths = stops[unsure] - starts[unsure]
        inside = among(self.classes[ranges(starts[unsure], lengths)], wanted)
        found[unsure] = np.logical_or.reduceat(inside, starts_of(lengths))
        return found

    def _spans(self, starts: Ints, stops: Ints) -> Spans:
        counts = np.diff(starts.searchsorted(self._bounds))
        return Spans(starts, stops, np.arange(len(counts)).repeat(counts))


_NO_PUNCTUATION = "".join(c for c in map(chr, range(256)) if c not in PUNCTUATION + SPACES)
