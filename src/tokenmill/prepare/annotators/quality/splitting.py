"""Splitting text into words and punctuation marks, much as spaCy's English tokenizer does.

FineWeb's thresholds were tuned on those words: "(don't)" is the four of "(", "do", "n't" and ")".
Each function takes the classes of a text that has `MARGIN` spaces on either side. A run is what
lies between whitespace, and a cut is a place before which a word starts or stops.
"""

from collections.abc import Iterable

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.prepare.annotators.quality.characters import (
    APOSTROPHE,
    DASH,
    DIGITS,
    DOT,
    ELLIPSIS,
    IS_DIGIT,
    IS_LETTER,
    IS_PUNCTUATION,
    IS_SPACE,
    LETTERS,
    LOWER,
    PICTURE,
    QUOTE,
    SPACES,
    UPPER,
    Classes,
    Mask,
    Places,
    among,
)
from tokenmill.prepare.kernels import inline, kernel

MARGIN = 8  # so that a look to either side never leaves the array

_QUOTES = "'\"`," + APOSTROPHE + QUOTE
_PEELED = ":;!?()[]{}<>_#*&" + _QUOTES + DASH  # from either end of a run

_IS_LOWER, _IS_UPPER, _IS_ALPHANUMERIC = among(LOWER), among(UPPER), among(LETTERS + DIGITS)
_IS_QUOTE, _IS_APOSTROPHE = among(_QUOTES), among("'" + APOSTROPHE)
_IS_HYPHEN = among("-~" + DASH)
_IS_OPERATOR, _IS_SEPARATOR, _IS_UNIT = among("+-*^"), among(":<>=/"), among("+$%")
_ALWAYS_ALONE = among(ELLIPSIS + PICTURE)
_CLINGS = among(".-")
_OPENS, _CLOSES = among(_PEELED + "%=$"), among(_PEELED)
_BEFORE_FULL_STOP = among(LOWER + DIGITS + _PEELED + "%-+")
_BEFORE_ABBREVIATION = among(SPACES + '(["' + QUOTE)
_COMMA, _COLON, _MINUS, _PLUS, _SLASH, _SMALL_N, _SMALL_T = b",:-+/nt"

_OTHER, _SPACE, _MARK, _DIVIDER = range(4)  # the last are the marks that can cut inside a run
_KINDS = np.full(256, _OTHER, np.uint8)
_KINDS[IS_SPACE] = _SPACE
_KINDS[IS_PUNCTUATION] = _MARK
_KINDS[among(".,+-*^:<>=/~'" + ELLIPSIS + PICTURE + DASH + APOSTROPHE)] = _DIVIDER

_PACKING = np.uint64(0x0102040810204080)  # moves each byte's lowest bit into the highest byte
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_SET_BITS = np.argsort(1 - _BITS, kind="stable").astype(np.uint8)  # of each byte, and then others
_BIT_COUNTS = _BITS.sum(axis=1, dtype=np.uint8)


def _spellings(words: Iterable[str]) -> Ints:
    """Short ASCII words as the numbers that `_is_one_of` compares."""
    return np.array([int.from_bytes(word.encode(), "little") for word in words])


_ENDINGS = _spellings(["s", "S", "m", "d", "ll", "re", "ve"])  # that follow an apostrophe
# These keep their full stop, which thus ends no sentence.
_ABBREVIATIONS = _spellings(
    [
        *"abcdefghijklmnopqrstuvwxyz",
        *("Mr", "Mrs", "Ms", "Dr", "Prof", "Jr", "St", "Mt", "Gen", "Gov", "Sen", "Rep", "Rev"),
        *("Inc", "Ltd", "Co", "co", "Corp", "Bros", "vs", "e.g", "E.g", "i.e", "I.e", "a.m", "p.m"),
        *("Jan", "Feb", "Mar", "Apr", "Jun", "Jul", "Aug", "Sep", "Sept", "Oct", "Nov", "Dec"),
    ]
)
_LONGEST_ABBREVIATION = 4


@kernel
def split_words(classes: Classes) -> tuple[Places, Places]:
    """Where each word or mark starts and stops.

    The loops over all characters have no branch, so that they work on many at a time.
    """
    size = len(classes)
    kinds = np.empty(size, np.uint8)
    for place in range(size):
        kinds[place] = _KINDS[classes[place]]
    before, own, after = kinds[:-2], kinds[1:-1], kinds[2:]

    may_cut = _new_mask(size)  # leaves out the likes of an underscore between letters
    for place in range(size - 2):
        is_outer = (before[place] != _OTHER) | (after[place] == _SPACE)
        may_cut[place + 1] = (own[place] == _DIVIDER) | ((own[place] == _MARK) & is_outer)
    cuts = _new_mask(size)
    _cut_at_marks(classes, _places_of(may_cut), cuts)

    starts, stops = _new_mask(size), _new_mask(size)
    for place in range(size - 2):
        was_space, is_space, is_cut = before[place] == _SPACE, own[place] == _SPACE, cuts[place + 1]
        starts[place + 1] = (was_space | is_cut) & (not is_space)
        stops[place + 1] = (is_space | is_cut) & (not was_space)
    return _places_of(starts), _places_of(stops)


@inline
def _new_mask(size: int) -> Mask:
    return np.zeros(size + -size % 8, np.bool_)  # whole groups of eight


@kernel
def _places_of(mask: Mask) -> Places:
    """As `np.flatnonzero`, and faster: it packs eight values into a byte, and looks that up."""
    places, count = np.empty(len(mask), np.uint32), np.uint64(0)
    groups = mask.view(np.uint64)
    for group in range(len(groups)):
        byte = groups[group] * _PACKING >> np.uint64(56)
        for number in range(3):  # few groups have more, so the next loop is seldom mispredicted
            places[count + np.uint64(number)] = 8 * group + _SET_BITS[byte, number]
        for number in range(3, _BIT_COUNTS[byte]):
            places[count + np.uint64(number)] = 8 * group + _SET_BITS[byte, number]
        count += _BIT_COUNTS[byte]
    return places[:count]


@inline
def _cut_at_marks(classes: Classes, marks: Places, cuts: Mask) -> None:
    """Peel marks off both ends of each run, and divide what is left."""
    peeled = 0  # the place after the last mark that was peeled off the start of a run
    checked, is_address = 0, False  # of the last run that was checked: its stop, and the answer
    for place in marks:
        before, own, after = classes[place - 1], classes[place], classes[place + 1]
        if (IS_SPACE[before] or place == peeled) and _opens(before, own, after):
            _set_apart(classes, place, cuts)
            peeled = place + 1
        elif IS_SPACE[after]:
            last = place
            while _closes(before, own, after) or (own == DOT and _is_full_stop(classes, last)):
                _set_apart(classes, last, cuts)
                last -= 1
                before, own, after = classes[last - 1], before, own
        elif _is_always_alone(before, own, after):
            _set_apart(classes, place, cuts)
        elif _IS_APOSTROPHE[own]:
            _cut_contraction(classes, place, cuts)
        elif (_IS_HYPHEN[own] and _joins_words(classes, place)) or (
            _divides(before, own, after) and (own != DOT or _is_full_stop(classes, place))
        ):
            if place >= checked:
                start, checked = _run_around(classes, place)
                is_address = _is_address(classes, start, checked)
            if not is_address:
                _set_apart(classes, place, cuts)


@inline
def _set_apart(classes: Classes, place: int, cuts: Mask) -> None:
    """Cut on both sides of a mark. Neighbouring dots stay together, and so do minus signs."""
    before, own, after = classes[place - 1], classes[place], classes[place + 1]
    cuts[place] = not (_CLINGS[own] & (before == own))
    cuts[place + 1] = not (_CLINGS[own] & (after == own))


@inline
def _is_always_alone(before: int, own: int, after: int) -> bool:
    """Whether a mark is a picture, an ellipsis or one of several dots."""
    return _ALWAYS_ALONE[own] or (own == DOT and (before == own or after == own))


@inline
def _opens(before: int, own: int, after: int) -> bool:
    """Whether a mark is peeled off the start of a run."""
    if own == _PLUS:
        return not IS_DIGIT[after]
    return _OPENS[own] or _is_always_alone(before, own, after)


@inline
def _closes(before: int, own: int, after: int) -> bool:
    """Whether a mark is peeled off the end of a run, as a full stop is too."""
    if _IS_UNIT[own]:
        return bool(IS_DIGIT[before])
    return _CLOSES[own] or _is_always_alone(before, own, after)


@inline
def _is_full_stop(classes: Classes, dot: int) -> bool:
    """Whether a dot at the end of a word would stand alone. That of "U.S." or "Dr." does not."""
    before = classes[dot - 1]
    if not (_BEFORE_FULL_STOP[before] or (_IS_UPPER[before] and _IS_UPPER[classes[dot - 2]])):
        return False
    start = dot
    while dot - start <= _LONGEST_ABBREVIATION and not _BEFORE_ABBREVIATION[classes[start - 1]]:
        start -= 1
    return not _is_one_of(classes, start, dot, _ABBREVIATIONS)


@inline
def _joins_words(classes: Classes, place: int) -> bool:
    """Whether a mark is among the one to three hyphens of "well-known" or "this--that"."""
    start, stop = place, place + 1
    while stop - start < 3 and _IS_HYPHEN[classes[start - 1]]:
        start -= 1
    while stop - start < 3 and _IS_HYPHEN[classes[stop]]:
        stop += 1
    return bool(_IS_ALPHANUMERIC[classes[start - 1]] and IS_LETTER[classes[stop]])


@inline
def _divides(before: int, own: int, after: int) -> bool:
    """Whether a mark in the middle of a word divides it, as in "3-4", "and/or" or "end.Next"."""
    if _IS_OPERATOR[own]:
        return bool(IS_DIGIT[before] and (IS_DIGIT[after] or after == _MINUS))
    if _IS_SEPARATOR[own]:
        return bool(_IS_ALPHANUMERIC[before] and IS_LETTER[after])
    if own == _COMMA:
        return bool(IS_LETTER[before] and IS_LETTER[after])
    if own == DOT and (_IS_LOWER[before] or _IS_QUOTE[before]):
        return bool(_IS_UPPER[after] or _IS_QUOTE[after])
    return False


@inline
def _run_around(classes: Classes, place: int) -> tuple[int, int]:
    start = stop = place
    while not IS_SPACE[classes[start - 1]]:
        start -= 1
    while not IS_SPACE[classes[stop]]:
        stop += 1
    return start, stop


@inline
def _is_address(classes: Classes, start: int, stop: int) -> bool:
    """Whether a run is a URL or a host's name, to judge by its first dot or slash."""
    place = start
    while place < stop - 1 and classes[place] != DOT and classes[place] != _SLASH:
        place += 1
    before, own, after = classes[place - 1], classes[place], classes[place + 1]
    if own == DOT:
        return bool(_IS_ALPHANUMERIC[before] and _IS_LOWER[after] and _IS_LOWER[classes[place + 2]])
    return bool(before == _COLON and own == _SLASH and after == _SLASH)


@inline
def _cut_contraction(classes: Classes, apostrophe: int, cuts: Mask) -> None:
    """Cut before the second word of "it's" or "don't"."""
    start = apostrophe + 1
    stop = start + 1 + IS_LETTER[classes[start + 1]]
    if not IS_LETTER[classes[apostrophe - 1]] or _IS_ALPHANUMERIC[classes[stop]]:
        return
    if classes[apostrophe - 1] == _SMALL_N and classes[start] == _SMALL_T and stop == start + 1:
        cuts[apostrophe - 1] = True
    elif _is_one_of(classes, start, stop, _ENDINGS):
        cuts[apostrophe] = True


@inline
def _is_one_of(classes: Classes, start: int, stop: int, spellings: Ints) -> bool:
    """Whether a range of under eight characters holds one of some `_spellings`."""
    spelling = 0
    for place in range(stop - 1, start - 1, -1):
        spelling = spelling << 8 | classes[place]
    found = False
    for number in range(len(spellings)):
        found |= spellings[number] == spelling
    return found
