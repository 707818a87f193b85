"""C4's rules: Raffel et al. 2020, section 2.2. A page is judged by the lines that C4 would keep."""

import re

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.prepare.annotators.quality.characters import Mask, among
from tokenmill.prepare.annotators.quality.rules import Counts, Limits, RuleSet, Signals, ratio
from tokenmill.prepare.annotators.quality.texts import TextArray

_CITATION = re.compile(r"\[(?:[0-9]*|edit|citation needed)\]")
_POLICIES = re.compile(rb"terms of use|privacy policy|cookie policy|use(?:s| of)? cookies")
_FEWEST_WORDS, _LONGEST_WORD = 3, 1000


def _count(array: TextArray) -> Counts:
    characters = array.total(array.lines, array.stripped_lines.lengths)
    lines, runs = array.stripped_lines, array.runs
    ends = among(array.classes[lines.stops - 1], ".?!\"']")
    ends[lines.stops.searchsorted(runs.starts[runs.lengths > _LONGEST_WORD], "right")] = False
    lines = lines.where(ends & (np.diff(array.line_runs) >= _FEWEST_WORDS))
    # Only these lines can stay, so the rest of the work is on them, each as a text of its own.
    own = TextArray(_CITATION.sub("", "\n".join(array.strings(lines))).split("\n"))
    whole = own.lines
    prose = among(own.classes[whole.stops - 1], ".?!\"'") & ~own.ends_with(whole, "...")
    lower = own.classes.tobytes().lower()

    def holding(pattern: bytes | re.Pattern[bytes]) -> Mask:
        found = np.zeros(len(prose), bool)
        places = [match.start() for match in re.finditer(pattern, lower)]
        found[whole.stops.searchsorted(places, "right")] = True
        return found

    no_script = prose & ~holding(b"javascript")
    kept = no_script & ~holding(_POLICIES)
    by_line = {
        "c4_sentences": _sentences(own) * kept,
        "c4_lorem_ipsum_lines": prose & holding(b"lorem ipsum"),
        "c4_curly_bracket_lines": no_script & (own.count("{") > 0),
        "kept": own.lengths * kept,
    }
    counts = {name: array.total(lines, each[: len(lines.starts)]) for name, each in by_line.items()}
    return counts | {"characters": characters}


def _sentences(lines: TextArray) -> Ints:
    """Each line has one, and another for each word that follows the end of one."""
    words = lines.words
    is_end = (words.lengths == 1) & among(lines.classes[words.starts], ".!?")
    telling = is_end | ~lines.is_punctuation
    is_end, texts = is_end[telling], words.texts[telling]
    opens = is_end[:-1] & ~is_end[1:] & (texts[:-1] == texts[1:])
    return np.bincount(texts[1:][opens], minlength=len(lines.texts)) + 1


def _signals(n: Counts) -> Signals:
    kept: Signals = {"c4_kept_characters": ratio(n["kept"], n["characters"])}
    return {name: n[name] for name in C4.limits} | kept


C4: RuleSet = RuleSet(
    name="c4",
    count=_count,
    signals=_signals,
    limits={
        "c4_sentences": Limits(least=5),
        "c4_lorem_ipsum_lines": Limits(most=0),
        "c4_curly_bracket_lines": Limits(most=0),
    },
)
