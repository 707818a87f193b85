"""Moving a loss mask from one tokenizer's tokens of a text to another's."""

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Tokens, bounds_of, intervals_of
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.documents import LOSS_MASK, Documents
from tokenmill.tokenization.backends.backend import Ids
from tokenmill.tokenization.chat.masks import SpanMasker
from tokenmill.tokenization.decoder import decoder_for
from tokenmill.tokenization.encoder import Encoder
from tokenmill.tokenization.tokenizer import Tokenizer


class MaskMover:
    """Scores each new token that holds a character of a scored old one."""

    def __init__(self, old: Dataset, new: Tokenizer, encoder: Encoder) -> None:
        self._decoder, self._encoder = decoder_for(old.tokenizer), encoder
        self._exact = old.parts.has_known_ends
        self._before, self._after = len(new.vocabulary.before), len(new.vocabulary.after)
        self._masker = SpanMasker(new.backend.pieces, {})

    def mask(self, old: Documents, new: Documents, texts: list[str]) -> NDArray[np.uint8]:
        """The mask of the `new` documents, which hold the same `texts` as the `old` ones.

        The special tokens at either end are scored if the old token at that end was.
        """
        scored, old_bounds = old.columns[LOSS_MASK], bounds_of(old.lengths)
        starts, ends = self._decoder.text_spans(old.tokens, old.lengths, exact=self._exact)
        mask, bounds = np.ones(len(new.tokens), np.uint8), bounds_of(new.lengths)
        for row in np.flatnonzero(np.minimum.reduceat(scored, old_bounds[:-1]) == 0).tolist():
            text, body = texts[row], slice(starts[row], ends[row])
            ids = old.tokens[body]
            spans = [
                (self._characters(ids[:start], text), self._characters(ids[:stop], text))
                for start, stop in intervals_of(scored[body] > 0).T.tolist()
            ]
            first, last = bounds[row] + self._before, bounds[row + 1] - self._after
            mask[first:last] = self._masker.mask(text, new.tokens[first:last], spans, self._encode)
            mask[bounds[row] : first] = scored[old_bounds[row]]
            mask[last : bounds[row + 1]] = scored[old_bounds[row + 1] - 1]
        return mask

    def _characters(self, ids: Tokens, text: str) -> int:
        """How many whole characters of a text its first old tokens spell."""
        start = self._decoder.decode(ids.tolist())
        return len(start if text.startswith(start) else start.rstrip("\ufffd"))

    def _encode(self, text: str) -> Ids:
        tokens = self._encoder.encode([text]).tokens
        return tokens[self._before : len(tokens) - self._after]
