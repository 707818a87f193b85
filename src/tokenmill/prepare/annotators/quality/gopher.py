"""Gopher's quality rules: Rae et al. 2021, appendix A."""

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.prepare.annotators.quality.characters import BULLET, DOT, ELLIPSIS, Classes, among
from tokenmill.prepare.annotators.quality.rules import Limits, RuleSet, Signals, counters, ratio
from tokenmill.prepare.annotators.quality.texts import TextArray, ends_with_dots, hash_of
from tokenmill.prepare.kernels import Records, kernel

_STOP_WORDS = np.array([*map(hash_of, ("the", "be", "to", "of", "and", "that", "have", "with"))])
_BITS_SET = np.array([bits.bit_count() for bits in range(2 ** len(_STOP_WORDS))], np.int64)
_IS_BULLET = among("-" + BULLET)
_ELLIPSIS, _HASH = ord(ELLIPSIS), ord("#")

_COUNTERS = counters(
    "words and marks",
    "words",
    "letters",
    "alphabetic",
    "stop words",  # a bit for each that occurs
    "hashes",
    "ellipses",
    "lines",
    "bullet lines",
    "ellipsis lines",
)


def _count(array: TextArray, counts: Records) -> None:
    _count_words(*array.words, counts)
    classes = array.classes
    symbols = np.flatnonzero((classes == _HASH) | (classes == DOT) | (classes == _ELLIPSIS))
    _count_symbols(classes, symbols, symbols.searchsorted(array.bounds), counts)
    _count_lines(classes, *array.lines, counts)


@kernel
def _count_words(all_words: Records, bounds: Ints, counts: Records) -> None:
    for text, n in enumerate(counts):
        words = letters = alphabetic = stop_words = 0
        for word in all_words[bounds[text] : bounds[text + 1]]:
            is_word = not word["is_mark"]
            words += is_word
            letters += is_word * word["length"]
            alphabetic += word["has_letter"]
            for bit in range(len(_STOP_WORDS)):
                stop_words |= (word["hash"] == _STOP_WORDS[bit]) << bit
        n["words and marks"] += bounds[text + 1] - bounds[text]
        n["words"] += words
        n["letters"] += letters
        n["alphabetic"] += alphabetic
        n["stop words"] |= stop_words


@kernel
def _count_symbols(classes: Classes, symbols: Ints, bounds: Ints, counts: Records) -> None:
    """`symbols` has the place of each "#", dot and ellipsis."""
    for text, n in enumerate(counts):
        dots = 0  # in a row, and not yet counted
        for place in symbols[bounds[text] : bounds[text + 1]]:
            own = classes[place]
            if own == DOT:
                dots = dots % 3 + 1 if classes[place - 1] == DOT else 1
            n["hashes"] += own == _HASH
            n["ellipses"] += own == _ELLIPSIS or (own == DOT and dots == 3)


@kernel
def _count_lines(classes: Classes, lines: Records, bounds: Ints, counts: Records) -> None:
    for text, n in enumerate(counts):
        own = lines[bounds[text] : bounds[text + 1]]
        ends_in_line_feed = len(own) > 1 and own[-1]["start"] == own[-1]["stop"]
        n["lines"] += len(own) - ends_in_line_feed
        for line in own:
            left, right = line["left"], line["right"]
            if left < right:
                n["bullet lines"] += _IS_BULLET[classes[left]]
                trails_off = classes[right - 1] == _ELLIPSIS or ends_with_dots(classes, right)
                n["ellipsis lines"] += trails_off


def _signals(n: Records) -> Signals:
    return {
        "gopher_words": n["words"],
        "gopher_word_length": ratio(n["letters"], n["words"]),
        "gopher_hashes": ratio(n["hashes"], n["words and marks"]),
        "gopher_ellipses": ratio(n["ellipses"], n["words and marks"]),
        "gopher_bullet_lines": ratio(n["bullet lines"], n["lines"]),
        "gopher_ellipsis_lines": ratio(n["ellipsis lines"], n["lines"]),
        "gopher_alphabetic_words": ratio(n["alphabetic"], n["words and marks"]),
        "gopher_stop_words": _BITS_SET[n["stop words"]],
    }


GOPHER_QUALITY = RuleSet(
    name="gopher_quality",
    counters=_COUNTERS,
    count=_count,
    signals=_signals,
    limits={
        "gopher_words": Limits(50, 100_000),
        "gopher_word_length": Limits(3, 10),
        "gopher_hashes": Limits(most=0.1),
        "gopher_ellipses": Limits(most=0.1),
        "gopher_bullet_lines": Limits(most=0.9),
        "gopher_ellipsis_lines": Limits(most=0.3),
        "gopher_alphabetic_words": Limits(least=0.8),
        "gopher_stop_words": Limits(least=2),
    },
)
