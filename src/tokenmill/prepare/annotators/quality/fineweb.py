"""FineWeb's own rules: Penedo et al. 2024, with the fourth one that its published code has."""

from tokenmill.prepare.annotators.quality.characters import among
from tokenmill.prepare.annotators.quality.repetition import is_repeat
from tokenmill.prepare.annotators.quality.rules import Counts, Limits, RuleSet, Signals, ratio
from tokenmill.prepare.annotators.quality.texts import TextArray

_SHORT_LINE = 30  # characters


def _count(array: TextArray) -> Counts:
    lines = array.lines.where(array.stripped_lines.lengths > 0)
    return {
        "lines": array.total(lines),
        "punctuated": array.total(lines, among(array.classes[lines.stops - 1], ".!?")),
        "short": array.total(lines, lines.lengths <= _SHORT_LINE),
        "repeated": array.total(lines, lines.lengths * is_repeat(array, lines)),
        "characters": array.total(array.lines, array.lines.lengths),
        "line feeds": array.total(array.lines) - 1,
        "words and marks": array.total(array.words),
    }


def _signals(n: Counts) -> Signals:
    return {
        "fineweb_punctuated_lines": ratio(n["punctuated"], n["lines"]),
        "fineweb_short_lines": ratio(n["short"], n["lines"]),
        "fineweb_repeated_line_characters": ratio(n["repeated"], n["characters"]),
        "fineweb_line_breaks": ratio(n["line feeds"], n["words and marks"]),
    }


FINEWEB = RuleSet(
    name="fineweb",
    count=_count,
    signals=_signals,
    limits={
        "fineweb_punctuated_lines": Limits(least=0.12),
        "fineweb_short_lines": Limits(most=0.67),
        "fineweb_repeated_line_characters": Limits(most=0.01),
        "fineweb_line_breaks": Limits(most=0.3),
    },
)
