"""Ids as text in which every token's part can be told, and that holds no control character."""

from collections.abc import Collection
from enum import IntEnum
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.cache.reader import Cache, reader_of
from tokenmill.errors import printable


class Mark(IntEnum):
    TEXT = 0
    SPECIAL = 1
    IGNORED = 2  # no earlier token of its row predicts it
    MASKED = 3  # this and the next two are a masked model's targets
    KEPT = 4
    REPLACED = 5
    GAP = 6  # stands for tokens that are not shown


class Span(NamedTuple):
    text: str
    mark: Mark


class Speller:
    """Works from each id's bytes. A tokenizer's own decoder would change spaces at every cut."""

    def __init__(self, caches: Collection[Cache], *, as_ids: bool = False) -> None:
        insides = [reader_of(source) for source in caches]
        known = [inside for inside in insides if inside.vocabulary.kind and not as_ids]
        self._tokenizer = known[0].tokenizer if known else None
        self._pieces = self._tokenizer.backend.pieces() if self._tokenizer else {}
        self._spell = cache(self._bytes_of)
        self._special = np.zeros(max(inside.vocabulary.size for inside in insides), bool)
        for ids in (inside.vocabulary for inside in insides):
            self._special[[*ids.special_ids, *ids.before, *ids.after]] = True

    def marks(self, ids: Ints) -> Ints:
        return np.where(self._special.take(ids, mode="clip"), Mark.SPECIAL, Mark.TEXT)

    def spans(self, ids: Ints, marks: Ints, fed: Ints, most: int | None) -> list[Span]:
        """Up to about `most` tokens, from both ends. `fed` is what the model gets for each id."""
        if most is None or len(ids) <= most + most // 4:
            return self._whole(ids, marks, fed)
        head = self._character_start(ids, most - most // 4)
        tail = self._character_start(ids, len(ids) - most // 4)
        return [
            *self._whole(ids[:head], marks[:head], fed[:head]),
            Span(f" … {tail - head:,} tokens … ", Mark.GAP),
            *self._whole(ids[tail:], marks[tail:], fed[tail:]),
        ]

    def _whole(self, ids: Ints, marks: Ints, fed: Ints) -> list[Span]:
        cuts = np.flatnonzero((marks[1:] != marks[:-1]) | (marks[1:] == Mark.REPLACED)) + 1
        bounds = [0, *cuts.tolist(), len(ids)]
        kinds = [Mark(mark) for mark in marks[bounds[:-1]].tolist()]
        for index, mark in enumerate(kinds[:-1]):
            if mark == Mark.IGNORED:  # takes in the rest of a character that it only begins
                end = self._character_start(ids, bounds[index + 1])
                bounds[index + 1] = min(end, bounds[index + 2])
        spans = []
        for (start, stop), mark in zip(pairwise(bounds), kinds, strict=True):
            text = self._text(ids[start:stop])
            if mark == Mark.REPLACED:
                text += f"→{self._text(fed[start:stop]).strip(' ')}"
            spans.append(Span(text, mark))
        return spans

    def _text(self, ids: Ints) -> str:
        data = b"".join(map(self._spell, ids.tolist()))
        text = data.decode(errors="backslashreplace")
        return text if text.replace("\n", "").isprintable() else printable(text)

    def _bytes_of(self, id_: int) -> bytes:
        if id_ in self._pieces:
            return self._pieces[id_]
        if self._tokenizer and id_ in self._tokenizer.vocabulary.special_ids:
            return self._tokenizer.decode([id_]).encode()
        return f" {id_}".encode()

    def _character_start(self, ids: Ints, index: int) -> int:
        """The first token from `index` on that starts a character, if one is near."""
        for start in range(index, min(index + 4, len(ids))):
            if not b"\x80" <= self._spell(int(ids[start])) < b"\xc0":
                return start
        return index
