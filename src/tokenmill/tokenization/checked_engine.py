"""The fast engine, used only where it gives the reference's ids."""

import unicodedata

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenmill.errors import TokenmillError
from tokenmill.tokenization.backends.backend import Engine, Ids

# The reference can be a hundred times slower, so a sample is this short.
_SAMPLE_CHARACTERS = 192
_PROBES = [
    "It's 1234567 o'clock; WE'LL see.\r\n\n\tif (x<=1e-3) { // camelCase_9\n    return;\n}\n ",
    "  two  spaces \n\n  ",
    "caf\u00e9 cafe\u0301 \ufb01 \u2460\u00b2 \u0130\u00df \u4f60\u597d\u3002\u3000\uff21",
    "\x00\x1c\x7f\x85\u00a0\u200b\u2028\u2581\ufeff\ufffd \U0001f469\u200d\U0001f4bb",
]
_CHARACTER_PROBE = "a{0}'s 1{0}. A{0}a"
_UNSEEN, _TRUSTED, _DISPUTED = range(3)


class EngineMismatch(TokenmillError):
    """The fast engine gave other ids than the reference. Encode again with `reference=True`."""


class CheckedEngine:
    """A fast engine, compared with the reference on probes, new characters and samples."""

    def __init__(self, fast: Engine, reference: Engine) -> None:
        self._fast, self._reference = fast, reference
        self._verdicts = np.zeros(0x110000, np.uint8)

    def passes_probes(self, matched_tokens: list[str]) -> bool:
        texts = [*_PROBES, " a".join(matched_tokens[-64:])]
        return all(self._agreement(self._fast, texts))

    def check_sample(self, texts: list[str]) -> None:
        if texts and not all(self._agreement(self, [sample := _excerpt(texts)])):
            raise EngineMismatch(f"gigatoken and the tokenizer's library differ on {sample!r}.")

    def __call__(self, texts: list[str]) -> list[Ids]:
        encoded = self._fast(texts)
        if self._disputed(texts):
            for index, text in enumerate(texts):
                if self._disputed([text]):
                    (encoded[index],) = self._reference([text])
        return encoded

    def _disputed(self, texts: list[str]) -> bool:
        """Whether the engines treat one of these characters differently.

        They are built on different releases of Unicode, so a recent character can be a letter to
        one and unassigned to the other. A sample would seldom meet it, so each is tried once.
        """
        codes = _non_ascii_code_points(texts)
        unseen = np.unique(codes[self._verdicts[codes] == _UNSEEN]).tolist()
        self._verdicts[unseen] = _TRUSTED
        if recent := [c for c in unseen if unicodedata.ucd_3_2_0.category(chr(c)) == "Cn"]:
            probes = [_CHARACTER_PROBE.format(chr(code)) for code in recent]
            agreed = self._agreement(self._fast, probes)
            self._verdicts[recent] = np.where(agreed, _TRUSTED, _DISPUTED)
        return bool((self._verdicts[codes] == _DISPUTED).any())

    def _agreement(self, engine: Engine, texts: list[str]) -> list[bool]:
        return list(map(np.array_equal, engine(texts), self._reference(texts)))


def _non_ascii_code_points(texts: list[str]) -> NDArray[np.uint32]:
    data = np.frombuffer(b"".join([t.encode() for t in texts if not t.isascii()]), np.uint8)
    return np.frombuffer(data[data > 127].tobytes().decode().encode("utf-32-le"), "<u4")


def _excerpt(texts: list[str]) -> str:
    """A short sample, chosen by content alone. Half are from texts that are not plain ASCII."""
    draw = xxhash.xxh3_64_intdigest(texts[0][:64].encode(), len(texts))
    if draw & 1:
        texts = [text for text in texts if not text.isascii()] or texts
    draw, index = divmod(draw >> 1, len(texts))
    start = draw % max(len(texts[index]) - _SAMPLE_CHARACTERS + 1, 1)
    return texts[index][start : start + _SAMPLE_CHARACTERS]
