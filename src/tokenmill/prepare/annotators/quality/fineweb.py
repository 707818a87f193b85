"""FineWeb's own rules: Penedo et al. 2024, with the fourth one that its published code has."""

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.prepare.annotators.quality.characters import IS_SENTENCE_END, Classes
from tokenmill.prepare.annotators.quality.repetition import repeats
from tokenmill.prepare.annotators.quality.rules import Limits, RuleSet, Signals, counters, ratio
from tokenmill.prepare.annotators.quality.texts import TextArray
from tokenmill.prepare.kernels import Records, kernel
from tokenmill.randomness import Hashes

_SHORT_LINE = 30  # characters

_COUNTERS = counters(
    "lines", "punctuated", "short", "repeated", "characters", "line feeds", "words and marks"
)


def _count(array: TextArray, counts: Records) -> None:
    _count_lines(array.classes, array.sums, array.powers, *array.lines, counts)
    _, word_bounds = array.words
    counts["words and marks"] += np.diff(word_bounds)


@kernel
def _count_lines(
    classes: Classes, sums: Hashes, powers: Hashes, lines: Records, bounds: Ints, counts: Records
) -> None:
    starts, stops = np.empty(len(lines), np.int64), np.empty(len(lines), np.int64)
    for text, n in enumerate(counts):
        filled = 0
        for line in lines[bounds[text] : bounds[text + 1]]:
            start, stop = line["start"], line["stop"]
            n["characters"] += stop - start
            if line["left"] < line["right"]:
                n["punctuated"] += IS_SENTENCE_END[classes[stop - 1]]
                n["short"] += stop - start <= _SHORT_LINE
                starts[filled], stops[filled] = start, stop
                filled += 1
        n["lines"] += filled
        n["line feeds"] += bounds[text + 1] - bounds[text] - 1
        _, characters = repeats(sums, powers, starts[:filled], stops[:filled])
        n["repeated"] += characters


def _signals(n: Records) -> Signals:
    return {
        "fineweb_punctuated_lines": ratio(n["punctuated"], n["lines"]),
        "fineweb_short_lines": ratio(n["short"], n["lines"]),
        "fineweb_repeated_line_characters": ratio(n["repeated"], n["characters"]),
        "fineweb_line_breaks": ratio(n["line feeds"], n["words and marks"]),
    }


FINEWEB = RuleSet(
    name="fineweb",
    counters=_COUNTERS,
    count=_count,
    signals=_signals,
    limits={
        "fineweb_punctuated_lines": Limits(least=0.12),
        "fineweb_short_lines": Limits(most=0.67),
        "fineweb_repeated_line_characters": Limits(most=0.01),
        "fineweb_line_breaks": Limits(most=0.3),
    },
)
