"""Encoding rendered text as ids and a loss mask."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints, Tokens, bounds_of
from tokenmill.tokenization.backends.backend import Ids
from tokenmill.tokenization.chat.loading import stored_templates
from tokenmill.tokenization.chat.masks import SpanMasker, any_of
from tokenmill.tokenization.chat.renderer import RenderedText
from tokenmill.tokenization.encoder import Encoder, with_special_ids
from tokenmill.tokenization.tokenizer import Tokenizer


class MaskingEncoder:
    """Encodes rendered texts as ids with a loss mask, for one thread at a time.

    `encoders` makes an `Encoder`, given whether text may spell special tokens.
    """

    def __init__(
        self, tokenizer: Tokenizer, encoders: Callable[[bool], Encoder], *, allow_special: bool
    ) -> None:
        self._vocabulary, self._encoders = tokenizer.vocabulary, encoders
        self._encoder = encoders(allow_special)
        self._special = tokenizer.special_tokens if allow_special else {}
        self._special_pattern = re.compile(f"({any_of(list(self._special)).pattern})")
        # Only tokens that the template spells can be near the edges of turns.
        sources, variables = stored_templates(tokenizer)
        printed = "\0".join([*sources.values(), *map(str, variables.values())])
        named = [t for t in tokenizer.backend.matched_tokens() if t.strip() and t in printed]
        found = zip(named, self._encode(named), strict=True)
        landmarks = {t: int(ids[0]) for t, ids in found if len(ids) == 1 and allow_special}
        self._masker = SpanMasker(tokenizer.backend.pieces, landmarks)

    @property
    def engine(self) -> str:
        return self._encoder.engine

    def encode(self, texts: Sequence[RenderedText]) -> tuple[Tokens, Ints, NDArray[np.uint8]]:
        """The documents' tokens, their lengths, and a mask in which ids at the end are scored."""
        plain = iter(self._encode([each.text for each in texts if not each.escape]))
        before, after = map(len, (self._vocabulary.before, self._vocabulary.after))
        bodies, masks = [], [np.empty(0, np.uint8)]
        edges = np.zeros(before, np.uint8), np.ones(after, np.uint8)
        for text, spans, escape, _ in texts:
            encode = partial(self._encode_escaped, escape)
            ids = encode(text) if escape else next(plain)
            bodies.append(ids)
            masks += edges[0], self._masker.mask(text, ids, spans, encode), edges[1]
        return *with_special_ids(bodies, self._vocabulary), np.concatenate(masks)

    def _encode(self, texts: list[str], encoder: Encoder | None = None) -> list[Ids]:
        encoded = (encoder or self._encoder).encode(texts)
        before, after = map(len, (self._vocabulary.before, self._vocabulary.after))
        bounds = bounds_of(encoded.lengths).tolist()
        return [encoded.tokens[start + before : stop - after] for start, stop in pairwise(bounds)]

    def _encode_escaped(self, escape: str | None, text: str) -> Ids:
        """Encode one text. Between two of the template's special tokens, an escape hides all."""
        if not escape or escape not in text:
            return self._encode([text])[0]
        parts = ["", *self._special_pattern.split(text)]
        ids: list[Ids] = []
        for special, rest in zip(parts[::2], parts[1::2], strict=True):
            if escape in rest:
                ids += self._encode([special])
                ids += self._encode([rest.replace(escape, "")], self._hiding_encoder)
            else:
                ids += self._encode([special + rest])
        return np.concatenate(ids)

    @cached_property
    def _hiding_encoder(self) -> Encoder:
        return self._encoders(False)
