"""Ids as text in which every token's part can be told, and that holds no control character."""

import functools
from collections.abc import Collection
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.cache.dataset import Dataset
from tokenmill.errors import printable


class TokenRole(IntEnum):
    TEXT = 0
    SPECIAL = 1
    IGNORED = 2  # no earlier token of its row predicts it
    MASKED = 3  # this and the next two are a masked model's targets
    KEPT = 4
    REPLACED = 5  # also any input that a custom objective changed
    GAP = 6  # stands for tokens that are not shown
    FOUND = 7  # holds a phrase that was searched for


class TextSpan(NamedTuple):
    text: str
    role: TokenRole


class TokenDecoder:
    """Decodes ids by their bytes. A tokenizer's own decoder would change spaces at every cut."""

    def __init__(self, caches: Collection[Dataset], *, as_ids: bool = False) -> None:
        known = [cache for cache in caches if cache.vocabulary.kind and not as_ids]
        self._tokenizer = known[0].tokenizer if known else None
        self._pieces = self._tokenizer.backend.pieces() if self._tokenizer else {}
        self._bytes = functools.cache(self._bytes_of)
        self._special = np.zeros(max(cache.vocabulary.size for cache in caches), bool)
        for ids in (cache.vocabulary for cache in caches):
            self._special[[*ids.special_ids, *ids.before, *ids.after]] = True

    def roles(self, ids: Ints) -> Ints:
        return np.where(self._special.take(ids, mode="clip"), TokenRole.SPECIAL, TokenRole.TEXT)

    def spans(self, ids: Ints, roles: Ints, fed: Ints, most: int | None) -> list[TextSpan]:
        """Up to about `most` tokens, from both ends. `fed` is what the model gets for each id."""
        if most is None or len(ids) <= most + most // 4:
            return self._whole(ids, roles, fed)
        head = self._character_start(ids, most - most // 4)
        tail = self._character_start(ids, len(ids) - most // 4)
        return [
            *self._whole(ids[:head], roles[:head], fed[:head]),
            TextSpan(f" … {tail - head:,} tokens … ", TokenRole.GAP),
            *self._whole(ids[tail:], roles[tail:], fed[tail:]),
        ]

    def highlighted(self, ids: Ints, start: int, stop: int) -> list[TextSpan]:
        """Some tokens in their context. No cut falls inside a character."""
        while start and self._character_start(ids, start) != start:
            start -= 1
        first, roles = min(self._character_start(ids, 0), start), self.roles(ids)
        roles[start : self._character_start(ids, stop)] = TokenRole.FOUND
        last = len(ids)
        while last > stop and not self._ends_character(ids[max(last - 4, 0) : last]):
            last -= 1
        return self._whole(ids[first:last], roles[first:last], ids[first:last])

    def _ends_character(self, ids: Ints) -> bool:
        return (
            not b"".join(map(self._bytes, ids.tolist())).decode(errors="replace").endswith("\ufffd")
        )

    def _whole(self, ids: Ints, roles: Ints, fed: Ints) -> list[TextSpan]:
        cuts = np.flatnonzero((roles[1:] != roles[:-1]) | (roles[1:] == TokenRole.REPLACED)) + 1
        bounds = [0, *cuts.tolist(), len(ids)]
        kinds = [TokenRole(role) for role in roles[bounds[:-1]].tolist()]
        for index, role in enumerate(kinds[:-1]):
            if role == TokenRole.IGNORED:  # takes in the rest of a character that it only begins
                end = self._character_start(ids, bounds[index + 1])
                bounds[index + 1] = min(end, bounds[index + 2])
        spans = []
        for (start, stop), role in zip(pairwise(bounds), kinds, strict=True):
            text = self._text(ids[start:stop])
            if role == TokenRole.REPLACED:
                text += f"→{self._text(fed[start:stop]).strip(' ')}"
            spans.append(TextSpan(text, role))
        return spans

    def _text(self, ids: Ints) -> str:
        data = b"".join(map(self._bytes, ids.tolist()))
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
            if not b"\x80" <= self._bytes(int(ids[start])) < b"\xc0":
                return start
        return index
