"""Gopher's repetition rules: Rae et al. 2021, table A1."""

from collections.abc import Iterator

import numpy as np

from tokenmill.arrays import Ints, bounds_of
from tokenmill.prepare.annotators.quality.characters import Mask
from tokenmill.prepare.annotators.quality.rules import Counts, Limits, RuleSet, Signals, ratio
from tokenmill.prepare.annotators.quality.texts import Spans, TextArray
from tokenmill.randomness import GOLDEN, Hashes

_TOP_NGRAMS = {2: 0.20, 3: 0.18, 4: 0.16}
_REPEATED_NGRAMS = {5: 0.15, 6: 0.14, 7: 0.13, 8: 0.12, 9: 0.11, 10: 0.10}
_NGRAM_LIMITS = {f"gopher_top_{n}gram": most for n, most in _TOP_NGRAMS.items()} | {
    f"gopher_repeated_{n}grams": most for n, most in _REPEATED_NGRAMS.items()
}


def is_repeat(array: TextArray, spans: Spans) -> Mask:
    """Whether an earlier span of the same text has the same characters."""
    found = np.zeros(len(spans.starts), bool)
    found[_equal_pairs(array.hashes(spans))[1]] = True
    return found


def _equal_pairs(hashes: Hashes) -> tuple[Ints, Ints]:
    """The place of each hash that comes again, and of its next copy, with equal ones together.

    A hash's low bits give way to its place, since `sort` is several times as fast as `argsort`.
    """
    low = np.uint64(2 ** len(hashes).bit_length() - 1)
    keys = (hashes & ~low) | np.arange(len(hashes), dtype=np.uint64)
    keys.sort()
    pairs = np.flatnonzero((keys[1:] ^ keys[:-1]) <= low)
    return (keys[pairs] & low).view(np.int64), (keys[pairs + 1] & low).view(np.int64)


def _repeated_ngrams(array: TextArray, longest: int) -> Iterator[tuple[int, Ints, Ints]]:
    """For each n from 2, `_equal_pairs` of the n-grams, each named by its first word."""
    words, texts = array.hashes(array.words), array.words.texts
    places = np.flatnonzero(texts[1:] == texts[:-1])
    grams = words[places]
    for n in range(2, longest + 1):
        grams = grams * np.uint64(GOLDEN) + words[places + (n - 1)]
        earlier, later = _equal_pairs(grams)
        yield n, places[earlier], places[later]
        # A longer one can repeat only if both of the shorter ones in it do.
        repeats = np.zeros(len(places), bool)
        repeats[earlier] = repeats[later] = True
        kept = np.flatnonzero(repeats[:-1] & repeats[1:] & (np.diff(places) == 1))
        places, grams = places[kept], grams[kept]


def _top_ngram(array: TextArray, n: int, earlier: Ints, later: Ints, letters: Ints) -> Ints:
    """The characters in all copies of each text's commonest n-gram; of equals, the first."""
    begins = np.flatnonzero(earlier != np.append(-1, later[:-1]))
    firsts, copies = earlier[begins], np.diff(begins, append=len(earlier)) + 1
    words, size = array.total(array.words), len(letters)
    best = (words >= n) * size + (size - 1 - bounds_of(words)[:-1])
    np.maximum.at(best, array.words.texts[firsts], copies * size + (size - 1 - firsts))
    first = size - 1 - best % size
    found: Ints = best // size * (letters.take(first + n, mode="clip") - letters[first] + n - 1)
    return found


def _in_repeats(array: TextArray, n: int, repeats: Ints, letters: Ints) -> Ints:
    """The characters of each text's words that repeat an n-gram, in n-grams that don't overlap."""
    repeats = np.sort(repeats)
    apart = np.diff(repeats, prepend=-n, append=len(letters) + n) >= n
    starts, lasts = repeats[apart[:-1]], repeats[apart[1:]]
    stops = starts + (lasts + n - starts) // n * n
    sums = np.bincount(
        array.words.texts[starts], letters[stops] - letters[starts], len(array.texts)
    )
    return sums.astype(np.int64)


def _count(array: TextArray) -> Counts:
    lines, counts = array.lines, {"characters": array.lengths}
    filled = lines.lengths > 0
    joined = filled[1:] & filled[:-1] & (lines.texts[1:] == lines.texts[:-1])
    opens, closes = filled & np.append(True, ~joined), filled & np.append(~joined, True)
    paragraphs = Spans(lines.starts[opens], lines.stops[closes], lines.texts[opens])
    for unit, spans in {"line": lines.where(filled), "paragraph": paragraphs}.items():
        repeat = is_repeat(array, spans)
        counts[f"{unit}s"] = array.total(spans)
        counts[f"repeated {unit}s"] = array.total(spans, repeat)
        counts[f"gopher_repeated_{unit}_characters"] = array.total(spans, spans.lengths * repeat)
    letters = bounds_of(array.words.lengths)
    for n, earlier, later in _repeated_ngrams(array, max(_REPEATED_NGRAMS)):
        if n in _TOP_NGRAMS:
            counts[f"gopher_top_{n}gram"] = _top_ngram(array, n, earlier, later, letters)
        else:
            counts[f"gopher_repeated_{n}grams"] = _in_repeats(array, n, later, letters)
    return counts


def _signals(n: Counts) -> Signals:
    return {
        "gopher_repeated_lines": ratio(n["repeated lines"], n["lines"]),
        "gopher_repeated_paragraphs": ratio(n["repeated paragraphs"], n["paragraphs"]),
    } | {name: ratio(n[name], n["characters"]) for name in n if name.startswith("gopher_")}


GOPHER_REPETITION = RuleSet(
    name="gopher_repetition",
    count=_count,
    signals=_signals,
    limits={
        "gopher_repeated_lines": Limits(most=0.3),
        "gopher_repeated_paragraphs": Limits(most=0.3),
        "gopher_repeated_line_characters": Limits(most=0.2),
        "gopher_repeated_paragraph_characters": Limits(most=0.2),
    }
    | {name: Limits(most=most) for name, most in _NGRAM_LIMITS.items()},
)
