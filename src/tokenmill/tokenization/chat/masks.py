"""From spans of text to a mask over its tokens, for engines that give no offsets."""

import re
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tokenmill.tokenization.backends.backend import Ids

_MOST_REMEMBERED = 4096
_LONGEST_REMEMBERED = 64


class SpanMasker:
    """Finds the token at a place in a text by encoding the text up to there.

    It starts from the nearest `landmark` before the place. Those are tokens that are matched before
    all else, so the nth in a text is the nth in its ids. They are near, so little is encoded again.
    """

    def __init__(
        self, pieces: Callable[[], Mapping[int, bytes]], landmarks: Mapping[str, int]
    ) -> None:
        self._read_pieces, self._landmarks = pieces, landmarks
        self._pattern = any_of(list(landmarks))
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
        """How many ids a text's start covers, when it is cut into other tokens `alone`."""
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


def any_of(texts: Sequence[str]) -> re.Pattern[str]:
    """A pattern for the longest of some texts."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
