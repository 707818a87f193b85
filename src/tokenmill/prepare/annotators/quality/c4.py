"""C4's rules: Raffel et al. 2020, section 2.2. A page is judged by the lines that C4 would keep."""

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.prepare.annotators.quality.characters import (
    IS_DIGIT,
    IS_SENTENCE_END,
    IS_SPACE,
    LINE_FEED,
    Classes,
    Places,
    among,
)
from tokenmill.prepare.annotators.quality.rules import Limits, RuleSet, Signals, counters, ratio
from tokenmill.prepare.annotators.quality.splitting import MARGIN, split_words
from tokenmill.prepare.annotators.quality.texts import (
    TextArray,
    ends_with_dots,
    hash_between,
    hash_of,
    is_mark,
)
from tokenmill.prepare.kernels import Records, inline, kernel
from tokenmill.randomness import Hashes

_FEWEST_WORDS, _LONGEST_WORD = 3, 1000
_IS_LINE_END = among(".?!\"'")
_OPEN_BRACKET, _CLOSE_BRACKET, _CURLY_BRACKET, _SPACE = b"[]{ "
_CITATIONS = tuple((len(each), hash_of(each)) for each in ("[edit]", "[citation needed]"))

_LOREM_IPSUM, _JAVASCRIPT, _POLICY = 1, 2, 4  # what a line can mention, as bits
_PHRASES = {
    b"lorem ipsum": _LOREM_IPSUM,
    b"javascript": _JAVASCRIPT,
    b"terms of use": _POLICY,
    b"privacy policy": _POLICY,
    b"cookie policy": _POLICY,
    b"use cookies": _POLICY,
    b"uses cookies": _POLICY,
    b"use of cookies": _POLICY,
}
# Each phrase has 9 to 16 letters: its last eight as a number, those before, and a mask of those.
_TAILS = np.array([int.from_bytes(each[-8:]) for each in _PHRASES])
_HEADS = np.array([int.from_bytes(each[:-8]) for each in _PHRASES])
_HEAD_MASKS = np.array([256 ** len(each[:-8]) - 1 for each in _PHRASES])
_MENTIONS = np.array(list(_PHRASES.values()))
_LOWER_CASE = np.frombuffer(bytes(range(256)).lower(), np.uint8)

_COUNTERS = counters(
    "c4_sentences", "c4_lorem_ipsum_lines", "c4_curly_bracket_lines", "kept", "characters"
)


def _count(array: TextArray, counts: Records) -> None:
    prose, stops, texts = _prose(array.classes, array.sums, array.powers, *array.lines, counts)
    _count_kept(prose, stops, texts, *split_words(prose), counts)


@kernel
def _prose(
    classes: Classes, sums: Hashes, powers: Hashes, lines: Records, bounds: Ints, counts: Records
) -> tuple[Classes, Ints, Ints]:
    """The lines that look like prose, without citations; where each stops; and its text."""
    prose, size = np.full(len(classes), _SPACE, np.uint8), MARGIN
    stops, texts, count = np.empty(len(lines), np.int64), np.empty(len(lines), np.int64), 0
    for text, n in enumerate(counts):
        for line in lines[bounds[text] : bounds[text + 1]]:
            place, right = line["left"], line["right"]
            n["characters"] += right - place
            last = classes[right - 1]
            may_end_well = _IS_LINE_END[last] or last == _CLOSE_BRACKET
            if not may_end_well or not _has_fit_words(classes[place:right]):
                continue
            stop = size
            while place < right:
                cited = 0
                if classes[place] == _OPEN_BRACKET:
                    cited = _citation_length(classes, sums, powers, place, right)
                if cited:
                    place += cited
                else:
                    prose[stop] = classes[place]
                    stop, place = stop + 1, place + 1
            if _IS_LINE_END[prose[stop - 1]] and not ends_with_dots(prose, stop):
                prose[stop], stops[count], texts[count] = LINE_FEED, stop, text
                size, count = stop + 1, count + 1
    prose[size : size + MARGIN] = _SPACE
    return prose[: size + MARGIN], stops[:count], texts[:count]


@inline
def _has_fit_words(line: Classes) -> bool:
    """Whether a line has enough words between whitespace, and none that is too long."""
    words = length = longest = 0
    for own in line:
        length = (length + 1) * (not IS_SPACE[own])
        words += length == 1
        longest = max(longest, length)
    return words >= _FEWEST_WORDS and longest <= _LONGEST_WORD


@inline
def _citation_length(classes: Classes, sums: Hashes, powers: Hashes, start: int, stop: int) -> int:
    """The characters of the citation that a bracket opens, such as "[12]", or else 0."""
    place = start + 1
    while IS_DIGIT[classes[place]]:
        place += 1
    if classes[place] == _CLOSE_BRACKET:
        return place + 1 - start
    for length, wanted in _CITATIONS:
        if start + length <= stop and hash_between(sums, powers, start, start + length) == wanted:
            return length
    return 0


@kernel
def _count_kept(
    prose: Classes,
    stops: Ints,
    texts: Ints,
    word_starts: Places,
    word_stops: Places,
    counts: Records,
) -> None:
    start, word = MARGIN, 0
    for line, stop in enumerate(stops):
        # A line has one sentence, and another for each word that follows the end of one.
        sentences, ended = 1, False
        while word < len(word_starts) and word_starts[word] < stop:
            first, last = word_starts[word], word_stops[word]
            if last - first == 1 and IS_SENTENCE_END[prose[first]]:
                ended = True
            elif ended and not is_mark(prose, first, last):
                sentences, ended = sentences + 1, False
            word += 1

        n = counts[texts[line]]
        mentions, has_curly_bracket = _mentions(prose[start:stop])
        if mentions & _LOREM_IPSUM:
            n["c4_lorem_ipsum_lines"] += 1
        if has_curly_bracket and not mentions & _JAVASCRIPT:
            n["c4_curly_bracket_lines"] += 1
        if not mentions & (_JAVASCRIPT | _POLICY):
            n["c4_sentences"] += sentences
            n["kept"] += stop - start
        start = stop + 1


@inline
def _mentions(line: Classes) -> tuple[int, bool]:
    """The bits of the `_PHRASES` that a line holds in any case, and whether it holds "{"."""
    mentions, has_curly_bracket = 0, False
    head = tail = 0  # the last sixteen letters
    for own in line:
        head, tail = head << 8 | tail >> 56 & 0xFF, tail << 8 | _LOWER_CASE[own]
        for phrase in range(len(_TAILS)):
            if tail == _TAILS[phrase] and head & _HEAD_MASKS[phrase] == _HEADS[phrase]:
                mentions |= _MENTIONS[phrase]
        has_curly_bracket |= own == _CURLY_BRACKET
    return mentions, has_curly_bracket


def _signals(n: Records) -> Signals:
    kept: Signals = {"c4_kept_characters": ratio(n["kept"], n["characters"])}
    return {name: n[name] for name in C4.limits} | kept


C4: RuleSet = RuleSet(
    name="c4",
    counters=_COUNTERS,
    count=_count,
    signals=_signals,
    limits={
        "c4_sentences": Limits(least=5),
        "c4_lorem_ipsum_lines": Limits(most=0),
        "c4_curly_bracket_lines": Limits(most=0),
    },
)
