"""Finding the characters on which two engines may disagree.

Engines follow different releases of Unicode, which enters in two places: the character classes by
which text is split, and the normalizer. The model sees only what these two give.
"""

import sys
import unicodedata
from functools import cache
from itertools import compress, count
from operator import not_

import numpy as np

from tokenmill.tokenization.backends.backend import Engine

# Where these are split tells apart any two classes that a supported pattern treats differently.
SPLIT_PROBE = "aa{0}aa AA{0}Aa 11{0}11 ..{0}.. a'{0}aa  {0}\n"
# SentencePiece's normalizer rewrites whole graphemes, so this shows if a character joins one.
_GRAPHEME_PROBE = "\u00b2{0} {0}\u00b2 "
_NEIGHBOURS = sorted(set(SPLIT_PROBE.format("").encode()))
# The first ideographs and the Hangul syllables: the same in every release, and too many to probe.
_ALWAYS_LETTERS = ((0x4E00, 0x9FA5), (0xAC00, 0xD7A3))
_PROBES_AT_ONCE = 256
_UNSEEN, _AGREED, _DISPUTED = range(3)


def probe_ranks() -> dict[bytes, int]:
    """A vocabulary whose ids show whether the probe was split before and after its character.

    A real vocabulary hides most splits, since few of its tokens would have crossed them.
    """
    before = [(byte, first) for byte in _NEIGHBOURS for first in range(0xC2, 0xF5)]
    after = [(last, byte) for byte in _NEIGHBOURS for last in range(0x80, 0xC0)]
    return {bytes(token): id_ for id_, token in enumerate((*zip(range(256)), *before, *after))}


class DisputedCharacters:
    """Judges each character when it is first met.

    `engines` are the fast engine and the reference, on a vocabulary such as `probe_ranks`.
    """

    def __init__(self, engines: tuple[Engine, Engine], *, normalizes: bool) -> None:
        self._engines = engines
        self._normalizes = normalizes
        self._verdicts = np.zeros(sys.maxunicode + 1, np.uint8)
        for first, last in _ALWAYS_LETTERS:
            self._verdicts[first : last + 1] = _AGREED

    def texts_with_any(self, texts: list[str]) -> list[int]:
        """The numbers of the texts that hold a disputed character."""
        if not (numbers := list(compress(count(), map(not_, map(str.isascii, texts))))):
            return []
        encoded = [texts[number].encode() for number in numbers]
        data = np.frombuffer(b"".join(encoded), np.uint8)
        codes = np.frombuffer(data[data > 127].tobytes().decode().encode("utf-32-le"), "<u4")
        verdicts = self._verdicts.take(codes)
        if (verdicts == _AGREED).all():
            return []
        unseen = sorted(set(codes[verdicts == _UNSEEN].tolist()))
        for start in range(0, len(unseen), _PROBES_AT_ONCE):
            some = unseen[start : start + _PROBES_AT_ONCE]
            self._verdicts[some] = np.where(self._agree(some), _AGREED, _DISPUTED)
        if not (disputed := self._verdicts.take(codes) == _DISPUTED).any():
            return []
        places = np.flatnonzero(data >= 0xC0)[disputed]  # the first byte of each character
        owners = np.cumsum(list(map(len, encoded))).searchsorted(places, side="right")
        return [numbers[owner] for owner in set(owners.tolist())]

    def _agree(self, codes: list[int]) -> list[bool]:
        characters = list(map(chr, codes))
        probes = list(map((_GRAPHEME_PROBE * self._normalizes + SPLIT_PROBE).format, characters))
        # Nearly always they agree, which one text shows sooner than many.
        alike = [True] * len(probes) if all(self._alike(["".join(probes)])) else self._alike(probes)
        return [
            is_alike and (not self._normalizes or _has_stable_nfc(character))
            for character, is_alike in zip(characters, alike, strict=True)
        ]

    def _alike(self, texts: list[str]) -> list[bool]:
        fast, reference = self._engines
        return list(map(np.array_equal, fast(texts), reference(texts)))


def _has_stable_nfc(character: str) -> bool:
    """Whether NFC treats the character alike in every release of Unicode since 4.1.

    Unicode never changes how assigned characters are normalized. So either every release knows
    the character, or NFC never touches it, which is how releases treat those they don't know.
    """
    if unicodedata.ucd_3_2_0.category(character) != "Cn":
        return True
    return not (
        unicodedata.category(character) == "Cn"  # newer than Python, so nothing is known
        or unicodedata.combining(character)
        or character in _in_decompositions()
    )


@cache
def _in_decompositions() -> frozenset[str]:
    """The characters that have a canonical decomposition, or are part of one."""
    every = np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", "ignore")
    runs = (every[start : start + 256] for start in range(0, len(every), 256))
    likely = "".join(run for run in runs if not unicodedata.is_normalized("NFD", run))
    composed = filter(unicodedata.decomposition, likely)
    changed = "".join(c for c in composed if not unicodedata.is_normalized("NFD", c))
    return frozenset(changed + unicodedata.normalize("NFD", changed))
