"""The fast engine, used only where it gives the reference's ids."""

from contextlib import suppress

import numpy as np
import xxhash

from tokenmill.errors import TokenmillError
from tokenmill.tokenization.backends.backend import Backend, Engine, FastEngine, Ids
from tokenmill.tokenization.characters import DisputedCharacters, probe_tokens
from tokenmill.tokenization.panics import panics_as_errors, silent_on_error

# The reference can be a hundred times slower, so a sample is this short.
_SAMPLE_CHARACTERS = 192
_PROBES = [
    "It's 1234567 o'clock; WE'LL see.\r\n\n\tif (x<=1e-3) { // camelCase_9\n    return;\n}\n ",
    "  two  spaces \n\n  ",
    "caf\u00e9 cafe\u0301 \ufb01 \u2460\u00b2 \u0130\u00df \u4f60\u597d\u3002\u3000\uff21",
    "\x00\x1c\x7f\x85\u00a0\u200b\u2028\u2581\ufeff\ufffd \U0001f469\u200d\U0001f4bb",
]


class EngineMismatch(TokenmillError):
    """The fast engine gave other ids than the reference. Encode again with `reference=True`."""


class CheckedEngine:
    """gigatoken, with the reference for each text on which the two might differ.

    If gigatoken fails, in whatever way, the reference does the rest.
    """

    def __init__(self, backend: Backend, hidden: frozenset[int], reference: Engine) -> None:
        self._reference = reference
        self._fast: FastEngine | None = None
        self._disputed: DisputedCharacters | None = None
        with suppress(Exception), silent_on_error(), panics_as_errors():
            self._fast = self._load(backend, hidden)
        if self._fast and not self._agrees([*_PROBES, " a".join(backend.matched_tokens()[-64:])]):
            self._fast = None

    @property
    def is_fast(self) -> bool:
        return self._fast is not None

    def check_sample(self, texts: list[str]) -> None:
        if self._fast and texts and not self._agrees([sample := _excerpt(texts)]):
            raise EngineMismatch(f"gigatoken and the tokenizer's library differ on {sample!r}.")

    def __call__(self, texts: list[str]) -> list[Ids]:
        if self._fast is None:
            return self._reference(texts)
        try:
            with silent_on_error(), panics_as_errors():
                unsafe = self._unsafe(self._fast, texts)
                safe = [text for text, skip in zip(texts, unsafe, strict=True) if not skip]
                encoded = self._fast.encode(safe)
        except Exception:
            self._fast = None  # its state may be broken now
            return self._reference(texts)
        if len(safe) == len(texts):
            return encoded
        others = self._reference([text for text, skip in zip(texts, unsafe, strict=True) if skip])
        fast_ids, reference_ids = iter(encoded), iter(others)
        return [next(reference_ids if skip else fast_ids) for skip in unsafe]

    def _load(self, backend: Backend, hidden: frozenset[int]) -> FastEngine | None:
        fast = backend.fast_engine(hidden)
        if fast and fast.with_tokens:
            probe = fast.with_tokens(probe_tokens())
            fast_probe = probe.fast_engine(frozenset())
            assert fast_probe is not None
            engines = fast_probe.encode, probe.reference_engine(frozenset(), parallel=False)
            self._disputed = DisputedCharacters(engines, normalizes=fast.normalizes)
        return fast

    def _unsafe(self, fast: FastEngine, texts: list[str]) -> list[bool]:
        unsafe = list(map(fast.is_unsafe, texts)) if fast.is_unsafe else [False] * len(texts)
        if self._disputed and self._disputed.occur_in(texts):
            for index, text in enumerate(texts):
                unsafe[index] |= not text.isascii() and self._disputed.occur_in([text])
        return unsafe

    def _agrees(self, texts: list[str]) -> bool:
        return all(map(np.array_equal, self(texts), self._reference(texts)))


def _excerpt(texts: list[str]) -> str:
    """A short sample, chosen by content alone. Half are from texts that are not plain ASCII."""
    draw = xxhash.xxh3_64_intdigest(texts[0][:64].encode(), len(texts))
    if draw & 1:
        texts = [text for text in texts if not text.isascii()] or texts
    draw, index = divmod(draw >> 1, len(texts))
    start = draw % max(len(texts[index]) - _SAMPLE_CHARACTERS + 1, 1)
    return texts[index][start : start + _SAMPLE_CHARACTERS]
