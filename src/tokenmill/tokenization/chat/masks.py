"""Encoding rendered conversations as ids and a loss mask, with engines that give no offsets."""

import re
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints, Tokens, bounds_of
from tokenmill.tokenization.backends.backend import Ids, any_of
from tokenmill.tokenization.chat.loading import stored_templates
from tokenmill.tokenization.chat.renderer import RenderedText
from tokenmill.tokenization.encoder import Encoder, with_special_ids
from tokenmill.tokenization.tokenizer import Tokenizer

_MOST_REMEMBERED = 4096
_LONGEST_REMEMBERED = 64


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
        self._special_pattern = re.compile(f"({any_of(self._special).pattern})")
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
        """Encode one text, in which special tokens that hold the `escape` stay ordinary text."""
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


class SpanMasker:
    """Finds the token at a place in a text by encoding the text up to there.

    It starts from the nearest `landmark` before the place. Those are tokens that are matched before
    all else, so the nth in a text is the nth in its ids. They are near, so little is encoded again.
    """

    def __init__(
        self, pieces: Callable[[], Mapping[int, bytes]], landmarks: Mapping[str, int]
    ) -> None:
        self._read_pieces, self._landmarks = pieces, landmarks
        self._pattern = any_of(landmarks)
        self._is_landmark = np.zeros(max(landmarks.values(), default=0) + 2, bool)
        self._is_landmark[list(landmarks.values())] = True
        self._remembered: dict[str, list[int]] = {}

    def mask(
        self, text: str, ids: Ids, spans: Sequence[tuple[int, int]], encode: Callable[[str], Ids]
    ) -> NDArray[np.uint8]:
        """1 for each of the text's ids that holds any character of a span."""
        found = list(self._pattern.finditer(text))
        places = self._is_landmark.take(ids, mode="clip").nonzero()[0]
        if ids[places].tolist() != [self._landmarks[match[0]] for match in found]:
            found, places = [], places[:0]
        characters, tokens = [0, *(match.start() for match in found)], [0, *places.tolist()]

        def tokens_before(offset: int, *, partly: bool) -> int:
            if offset == len(text):
                return len(ids)
            nearest = bisect_left(characters, offset) - 1
            if nearest < 0:
                return 0
            first = tokens[nearest]
            if nearest and found[nearest - 1].end() == offset:
                return first + 1
            alone = self._ids_of(text[characters[nearest] : offset], encode)
            within = ids[first : first + len(alone)].tolist()
            if within == alone:
                return first + len(alone)
            return first + self._covered(alone, ids[first:], partly=partly)

        mask = np.zeros(len(ids), np.uint8)
        for start, stop in spans:
            if start < stop:
                mask[tokens_before(start, partly=False) : tokens_before(stop, partly=True)] = 1
        return mask

    def _ids_of(self, text: str, encode: Callable[[str], Ids]) -> list[int]:
        if (ids := self._remembered.get(text)) is None:
            ids = encode(text).tolist()
            if len(text) <= _LONGEST_REMEMBERED and len(self._remembered) < _MOST_REMEMBERED:
                self._remembered[text] = ids
        return ids

    def _covered(self, alone: list[int], ids: Ids, *, partly: bool) -> int:
        """How many of `ids` spell the same text as the ids `alone`, which were cut differently."""
        count = min(len(alone), len(ids))
        count = int(np.append(ids[:count] != alone[:count], True).argmax())
        left = sum(len(self._pieces[id_]) for id_ in alone[count:])
        while left > 0 and count < len(ids):
            left -= len(self._pieces[int(ids[count])])
            count += left >= 0 or partly
        return count

    @cached_property
    def _pieces(self) -> Mapping[int, bytes]:
        return self._read_pieces()
