"""Splitting text into words and punctuation marks, much as spaCy's English tokenizer does.

FineWeb's thresholds were tuned on those words: "(don't)" is the four of "(", "do", "n't" and ")".
Each function takes the classes of a text that has `MARGIN` spaces on either side.
"""

from collections.abc import Sequence

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.prepare.annotators.quality.characters import (
    APOSTROPHE,
    DASH,
    DIGITS,
    ELLIPSIS,
    LETTERS,
    LOWER,
    PICTURE,
    PUNCTUATION,
    QUOTE,
    SPACES,
    UPPER,
    Classes,
    Mask,
    among,
)

MARGIN = 8  # so that a look to either side never leaves the array

_QUOTES = "'\"`," + APOSTROPHE + QUOTE
_PEELED = ":;!?()[]{}<>_#*&" + _QUOTES + DASH  # from either end of a word
_ENDINGS = ("s", "S", "m", "d", "ll", "re", "ve")  # that follow an apostrophe
# These keep their full stop, which thus ends no sentence.
_ABBREVIATIONS = (
    *"abcdefghijklmnopqrstuvwxyz",
    *("Mr", "Mrs", "Ms", "Dr", "Prof", "Jr", "St", "Mt", "Gen", "Gov", "Sen", "Rep", "Rev"),
    *("Inc", "Ltd", "Co", "co", "Corp", "Bros", "vs", "e.g", "E.g", "i.e", "I.e", "a.m", "p.m"),
    *("Jan", "Feb", "Mar", "Apr", "Jun", "Jul", "Aug", "Sep", "Sept", "Oct", "Nov", "Dec"),
)


def between_spaces(classes: Classes) -> tuple[Ints, Ints]:
    """Where each run of anything but whitespace starts and stops."""
    space = among(classes, SPACES)
    edges = np.flatnonzero(space[1:] != space[:-1]) + 1
    return edges[::2].copy(), edges[1::2].copy()


def split_words(classes: Classes, runs: tuple[Ints, Ints]) -> tuple[Ints, Ints]:
    """Where each word or mark starts and stops, given what `between_spaces` found."""
    marks = np.flatnonzero(among(classes, PUNCTUATION + PICTURE))
    own, before, after = classes[marks], classes[marks - 1], classes[marks + 1]
    dots = (own == ord(".")) & ((before == own) | (after == own))
    always = dots | among(own, ELLIPSIS + PICTURE)
    either = always | among(own, _PEELED)

    opening = either | among(own, "%=$") | ((own == ord("+")) & ~among(after, DIGITS))
    opening = marks[opening]
    opening = opening[among(classes[_run_ends(opening)[0] - 1], SPACES)]

    full_stop = (own == ord(".")) & ~dots
    full_stop[full_stop] = _is_full_stop(classes, marks[full_stop])
    closing = marks[either | full_stop | (among(own, "+$%") & among(before, DIGITS))]
    closing = closing[among(classes[_run_ends(closing)[1] + 1], SPACES)]

    hyphens = marks[among(own, "-~" + DASH)]
    first, last = _run_ends(hyphens)
    joining = among(classes[first - 1], LETTERS + DIGITS) & among(classes[last + 1], LETTERS)
    hyphens = hyphens[joining & (last - first < 3)]
    inner = np.concatenate([hyphens, marks[_divides(own, before, after, full_stop)]])
    inner = inner[~_in_address(classes, marks, runs, inner)]

    cut = np.zeros(len(classes), bool)  # before each character
    for alone in (marks[always], opening, closing, inner):
        cut[alone] = cut[alone + 1] = True
    cut[marks[(before == own) & among(own, ".-")]] = False
    cut[_contractions(classes, marks[among(own, "'" + APOSTROPHE) & among(before, LETTERS)])] = True
    cut[runs[0]] = cut[runs[1]] = True
    edges = np.flatnonzero(cut)
    words = np.flatnonzero(~among(classes[edges], SPACES))
    return edges[words], edges[words + 1]


def spelled(classes: Classes, starts: Ints, stops: Ints, words: Sequence[str]) -> Ints:
    """Which of some ASCII words of under eight letters each range holds, or else -1."""
    eights = np.ndarray(len(classes) - 7, "<u8", classes.data, strides=(1,))
    masks = np.array([2 ** (8 * length) - 1 for length in range(9)], np.uint64)
    found = eights[starts] & masks.take(stops - starts, mode="clip")
    wanted = np.array([int.from_bytes(word.encode(), "little") for word in words], np.uint64)
    order = wanted.argsort()
    nearest = order.take(wanted[order].searchsorted(found), mode="clip")
    return np.where(wanted[nearest] == found, nearest, -1)


def _run_ends(places: Ints) -> tuple[Ints, Ints]:
    """For each of some ascending places, the first and the last of its run of adjacent ones."""
    firsts = np.flatnonzero(np.diff(places, prepend=-2) != 1)
    lengths = np.diff(firsts, append=len(places))
    return places[firsts].repeat(lengths), (places[firsts] + lengths - 1).repeat(lengths)


def _is_full_stop(classes: Classes, dots: Ints) -> Mask:
    """Whether a dot at the end of a word would stand alone. That of "U.S." or "Dr." does not."""
    before = classes[dots - 1]
    alone = among(before, LOWER + DIGITS + _PEELED + "%-+")
    alone |= among(before, UPPER) & among(classes[dots - 2], UPPER)
    starts, going = dots.copy(), np.ones(len(dots), bool)
    for _ in range(max(map(len, _ABBREVIATIONS)) + 1):
        going &= ~among(classes[starts - 1], SPACES + '(["' + QUOTE)
        starts -= going
    alone &= spelled(classes, starts, dots, _ABBREVIATIONS) < 0
    return alone


def _divides(own: Classes, before: Classes, after: Classes, full_stop: Mask) -> Mask:
    """Whether a mark in the middle of a word divides it, as in "3-4", "and/or" or "end.Next"."""
    digit, letter = among(before, DIGITS), among(before, LETTERS)
    return (
        (among(own, "+-*^") & digit & among(after, DIGITS + "-"))
        | (full_stop & among(before, LOWER + _QUOTES) & among(after, UPPER + _QUOTES))
        | (among(own, ",") & letter & among(after, LETTERS))
        | (among(own, ":<>=/") & (letter | digit) & among(after, LETTERS))
    )


def _in_address(classes: Classes, marks: Ints, runs: tuple[Ints, Ints], places: Ints) -> Mask:
    """Whether each place is in a URL or a host's name, neither of which is divided."""
    signs = marks[among(classes[marks], "./")]
    owners = runs[0].searchsorted(signs, "right") - 1
    first = np.flatnonzero(np.diff(owners, prepend=-1))  # a path's dot follows a slash
    signs, owners = signs[first], owners[first]
    before, own, after, then = (classes[signs + step] for step in range(-1, 3))
    host = (own == ord(".")) & among(before, LETTERS + DIGITS) & among(after, LOWER)
    scheme = (before == ord(":")) & (own == ord("/")) & (after == ord("/"))
    is_address = np.zeros(len(runs[0]), bool)
    is_address[owners[scheme | (host & among(then, LOWER))]] = True
    found: Mask = is_address[runs[0].searchsorted(places, "right") - 1]
    return found


def _contractions(classes: Classes, apostrophes: Ints) -> Ints:
    """Where the second word of "it's" or "don't" starts."""
    starts = apostrophes + 1
    stops = starts + 1 + among(classes[starts + 1], LETTERS)
    whole = ~among(classes[stops], LETTERS + DIGITS)
    ending = spelled(classes, starts, stops, ("t", *_ENDINGS))
    negation = (ending == 0) & (classes[apostrophes - 1] == ord("n"))
    found: Ints = (apostrophes - negation)[whole & (negation | (ending > 0))]
    return found
