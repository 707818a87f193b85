"""Gopher's quality rules: Rae et al. 2021, appendix A."""

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.prepare.annotators.quality.characters import BULLET, DOT, ELLIPSIS, Classes, among
from tokenmill.prepare.annotators.quality.rules import Limits, RuleSet, Signals, counters, ratio
from tokenmill.prepare.annotators.quality.texts import TextArray, ends_with_dots, hash_of
from tokenmill.prepare.kernels import Records, kernel

_STOP_WORDS = np.array([*map(hash_of, ("the", "be", "to", "of", "and", "that", "have", "with"))])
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
    _count_symbols(array.classes, array.bounds, counts)
    _count_lines(array.classes, *array.lines, counts)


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
def _count_symbols(classes: Classes, bounds: Ints, counts: Records) -> None:
    for text, n in enumerate(counts):
        own = classes[bounds[text] : bounds[text + 1]]
        hashes = ellipses = has_dots = 0
        for place in range(len(own)):
            hashes += own[place] == _HASH
            ellipses += own[place] == _ELLIPSIS
        for place in range(len(own) - 2):
            has_dots |= (own[place] == DOT) & (own[place + 1] == DOT) & (own[place + 2] == DOT)
        if has_dots:  # this loop is the slow one, and few texts need it
            dots = 0
            for place in range(len(own)):
                dots = dots + 1 if own[place] == DOT else 0
                if dots == 3:
                    ellipses, dots = ellipses + 1, 0
        n["hashes"] += hashes
        n["ellipses"] += ellipses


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
        "gopher_stop_words": np.bitwise_count(n["stop words"]).astype(np.int64),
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
