"""Gopher's quality rules: Rae et al. 2021, appendix A."""

import numpy as np

from tokenmill.prepare.annotators.quality.characters import BULLET, ELLIPSIS, among
from tokenmill.prepare.annotators.quality.rules import Counts, Limits, RuleSet, Signals, ratio
from tokenmill.prepare.annotators.quality.splitting import spelled
from tokenmill.prepare.annotators.quality.texts import TextArray

_STOP_WORDS = ("the", "be", "to", "of", "and", "that", "have", "with")


def _count(array: TextArray) -> Counts:
    words, lines = array.words, array.stripped_lines
    stop_word = spelled(array.classes, words.starts, words.stops, _STOP_WORDS)
    stop_words = np.zeros((len(array.texts), len(_STOP_WORDS) + 1), np.int64)
    stop_words[words.texts, stop_word] = 1
    bullet = among(array.classes[lines.starts], "-" + BULLET)
    ellipsis = array.ends_with(lines, "...") | array.ends_with(lines, ELLIPSIS)
    dots = np.array([text.count("...") for text in array.texts], np.int64)
    return {
        "words and marks": array.total(words),
        "words": array.total(words, ~array.is_punctuation),
        "letters": array.total(words, words.lengths * ~array.is_punctuation),
        "alphabetic": array.total(words, array.has_letter),
        "stop words": stop_words[:, :-1],
        "hashes": array.count("#"),
        "ellipses": array.count(ELLIPSIS) + dots,
        "lines": array.total(lines) - [text.endswith("\n") for text in array.texts],
        "bullet lines": array.total(lines, bullet),
        "ellipsis lines": array.total(lines, ellipsis),
    }


def _signals(n: Counts) -> Signals:
    return {
        "gopher_words": n["words"],
        "gopher_word_length": ratio(n["letters"], n["words"]),
        "gopher_hashes": ratio(n["hashes"], n["words and marks"]),
        "gopher_ellipses": ratio(n["ellipses"], n["words and marks"]),
        "gopher_bullet_lines": ratio(n["bullet lines"], n["lines"]),
        "gopher_ellipsis_lines": ratio(n["ellipsis lines"], n["lines"]),
        "gopher_alphabetic_words": ratio(n["alphabetic"], n["words and marks"]),
        "gopher_stop_words": np.count_nonzero(n["stop words"], axis=1),
    }


GOPHER_QUALITY = RuleSet(
    name="gopher_quality",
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
