r"""Undoing the escapes of JSON and HTML, so that text inside a tool call has its own words.

A backslash of the text's own, as in `\times`, cannot be told from an escape. So both an item and a
document must go through this, which changes them alike. A tokenizer such as BERT's decodes with
spaces around each mark, so those are allowed too.
"""

import html
import re
from functools import lru_cache

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.prepare.annotate.texts import Texts
from tokenmill.prepare.annotators.words import Replacements, places_of, replace_spans
from tokenmill.prepare.kernels import Bytes, inline, kernel

_ENTITY = re.compile(r"&#?\w{1,8};|& (?:# )?\w{1,8} ?;")
_LONGEST_ENTITY = 38  # bytes
_BACKSLASH, _AMPERSAND, _SEMICOLON, _SPACE = b"\\&; "
_N, _R, _T, _U, _X = b"nrtux"


def unescaped(texts: Texts) -> Texts:
    """The texts with characters in place of their escapes."""
    backslashes = places_of(texts, _BACKSLASH, _BACKSLASH)
    starts, stops, codes = _escapes(texts.data, texts.bounds, backslashes)
    codes, choices = np.unique(codes, return_inverse=True)
    characters = [chr(code).encode() for code in codes.tolist()]
    texts = replace_spans(texts, starts, stops, choices, Replacements.of(characters))

    ampersands = places_of(texts, _AMPERSAND, _AMPERSAND)
    starts, stops = _possible_entities(texts.data, texts.bounds, ampersands)
    data, numbers = texts.data.data, dict[bytes, int]()
    spans = zip(starts.tolist(), stops.tolist(), strict=True)
    chosen = [numbers.setdefault(data[a:b].tobytes(), len(numbers)) for a, b in spans]
    meanings = Replacements.of([_meaning(entity) for entity in numbers])
    return replace_spans(texts, starts, stops, np.array(chosen, np.int64), meanings)


@kernel
def _escapes(data: Bytes, bounds: Ints, backslashes: Ints) -> tuple[Ints, Ints, Ints]:
    """Where each escape starts and stops, and its code point."""
    found = np.empty((3, len(backslashes)), np.int64)
    count = text = stop = 0
    for start in backslashes:
        if start < stop:
            continue
        while bounds[text + 1] <= start:
            text += 1
        stop, code = _escape_at(data, start, bounds[text + 1])
        if 0xD800 <= code < 0xDC00:  # JSON writes a character beyond U+FFFF as two halves
            second_stop, second = _escape_at(data, stop, bounds[text + 1])
            if 0xDC00 <= second < 0xE000:
                stop, code = second_stop, 0x10000 + (code - 0xD800 << 10) + second - 0xDC00
        if 0xD800 <= code < 0xE000:
            code = 0xFFFD
        if code >= 0:
            found[0, count], found[1, count], found[2, count] = start, stop, code
            count += 1
    return found[0, :count], found[1, :count], found[2, :count]


@inline
def _escape_at(data: Bytes, start: int, end: int) -> tuple[int, int]:
    """Where an escape stops and its code point, or else where any backslashes stop and -1."""
    place = start
    while place < end and data[place] == _BACKSLASH:  # JSON inside JSON doubles them
        place += 1
    letter = place + (place < end and data[place] == _SPACE)
    if place == start or letter >= end:
        return place, -1
    if data[letter] in (_N, _R, _T):
        return letter + 1, _SPACE
    stop = letter + (5 if data[letter] == _U else 3)
    if data[letter] not in (_U, _X) or stop > end:
        return place, -1
    code = 0
    for byte in data[letter + 1 : stop]:
        if 0x30 <= byte <= 0x39:
            code = 16 * code + int(byte) - 0x30
        elif 0x41 <= byte <= 0x46 or 0x61 <= byte <= 0x66:
            code = 16 * code + (int(byte) & 0xF) + 9
        else:
            return place, -1
    return stop, code


@kernel
def _possible_entities(data: Bytes, bounds: Ints, ampersands: Ints) -> tuple[Ints, Ints]:
    """The short ranges from an ampersand to a semicolon, with no other of either inside."""
    found = np.empty((2, len(ampersands)), np.int64)
    count = text = 0
    for start in ampersands:
        while bounds[text + 1] <= start:
            text += 1
        for place in range(start + 1, min(start + _LONGEST_ENTITY, bounds[text + 1])):
            if data[place] == _SEMICOLON:
                found[0, count], found[1, count] = start, place + 1
                count += 1
            if not _may_be_in_an_entity(data[place]):
                break
    return found[0, :count], found[1, :count]


@inline
def _may_be_in_an_entity(byte: int) -> bool:
    """Whether a byte is of a letter, a digit, a space, `#` or `_`."""
    is_letter = byte >= 0x80 or 0x41 <= byte <= 0x5A or 0x61 <= byte <= 0x7A
    return is_letter or 0x30 <= byte <= 0x39 or byte in (0x20, 0x23, 0x5F)


@lru_cache(2**12)
def _meaning(entity: bytes) -> bytes:
    text = entity.decode(errors="surrogatepass")
    return html.unescape(text.replace(" ", "")).encode() if _ENTITY.fullmatch(text) else entity
