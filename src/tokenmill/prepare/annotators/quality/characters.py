"""Each character's class: one byte that stands for all that the rules ask of it.

ASCII stands for itself. Other characters are classed by Unicode 3.2, as in `words.py`, so that
every Python gives the same signals.
"""

import string
from typing import TypeAlias
from unicodedata import ucd_3_2_0 as unicode

import numpy as np
from numpy.typing import NDArray

from tokenmill.prepare.annotators.words import is_newer_symbol

Classes: TypeAlias = NDArray[np.uint8]
Mask: TypeAlias = NDArray[np.bool_]
Places: TypeAlias = NDArray[np.uint32]  # unsigned, since numba checks a signed index for its sign

# The classes beyond ASCII. Accents count as `UNCASED` letters, and all else as a `SIGN`.
SMALL, CAPITAL, UNCASED, ELLIPSIS, BULLET, DASH, APOSTROPHE, QUOTE, PICTURE, SIGN = map(
    chr, range(128, 138)
)
DIGITS = string.digits
LOWER = string.ascii_lowercase + SMALL + UNCASED
UPPER = string.ascii_uppercase + CAPITAL + UNCASED
LETTERS = LOWER + UPPER
SPACES = string.whitespace + "\x1c\x1d\x1e\x1f"
PUNCTUATION = string.punctuation + ELLIPSIS + DASH + APOSTROPHE + QUOTE

_OWN_CLASS = {"\u2026": ELLIPSIS, "\u2022": BULLET, "\u2019": APOSTROPHE, "\xb4": QUOTE}
# Full stops, question marks and exclamation marks, from Armenian to halfwidth Japanese.
_SENTENCE_ENDS = (
    "\u0589\u061f\u06d4\u0700\u0701\u0702\u0964\u0965\u104a\u104b\u1362\u1367\u1368\u166e\u17d4"
    "\u17d5\u1803\u1809\u203c\u203d\u2047\u2048\u2049\u3002\ufe52\ufe56\ufe57\uff01\uff0e\uff1f\uff61"
)
_BY_CATEGORY = {"Ll": SMALL, "Lu": CAPITAL, "Lt": CAPITAL, "Pd": DASH, "Sc": "$", "So": PICTURE}
_BY_GROUP = {"L": UNCASED, "M": UNCASED, "P": QUOTE, "Z": " "}


def among(classes: str) -> Mask:
    """A table that says for each class whether it is one of these."""
    return np.array([chr(code) in classes for code in range(256)])


IS_DIGIT = among(DIGITS)
IS_LETTER = among(LETTERS)
IS_SPACE = among(SPACES)
IS_PUNCTUATION = among(PUNCTUATION)
IS_SENTENCE_END = among(".!?")
DOT, LINE_FEED = ord("."), ord("\n")


def class_of(code: int) -> int:
    """The class of a code point beyond ASCII."""
    character = chr(code)
    category = unicode.category(character)
    if character in _SENTENCE_ENDS:
        return ord("!")
    if category == "Cn":
        return ord(PICTURE if is_newer_symbol(code) else UNCASED)
    found = _OWN_CLASS.get(character) or _BY_CATEGORY.get(category) or _BY_GROUP.get(category[0])
    return ord(found or SIGN)
