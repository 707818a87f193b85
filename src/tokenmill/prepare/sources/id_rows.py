"""Rows of ready-made ids in one array, so that short ones need no call of their own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from tokenmill.arrays import Ints, bounds_of


@dataclass(frozen=True)
class IdRows(Sequence[Ints]):
    """Several records' ids. It stands for the list of their arrays."""

    ids: Ints
    lengths: Ints

    @classmethod
    def concatenate(cls, parts: Sequence["IdRows"]) -> "IdRows":
        ids, lengths = [part.ids for part in parts], [part.lengths for part in parts]
        return cls(np.concatenate(ids), np.concatenate(lengths))

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Ints]:
        return iter(self._rows)

    def __getitem__(self, index: Any) -> Any:
        return self._rows[index]

    @cached_property
    def _rows(self) -> list[Ints]:
        return [self.ids[a:b] for a, b in pairwise(bounds_of(self.lengths).tolist())]

    def split(self, count: int) -> tuple["IdRows", "IdRows"]:
        """The first `count` rows, and the others."""
        cut = self.lengths[:count].sum()
        head = IdRows(self.ids[:cut], self.lengths[:count])
        return head, IdRows(self.ids[cut:], self.lengths[count:])

    def as_bytes(self) -> list[bytes]:
        data = self.ids.astype("<i8", copy=False).tobytes()
        return [data[a:b] for a, b in pairwise((8 * bounds_of(self.lengths)).tolist())]

    def are_below(self, size: int) -> bool:
        """Whether no row is empty, and every id is from 0 to below `size`."""
        return bool(self.lengths.all() and self.ids.min() >= 0 and self.ids.max() < size)

    def between(self, before: Sequence[int], after: Sequence[int]) -> "IdRows":
        """The rows with these ids around each."""
        if not before and not after:
            return self
        lengths = self.lengths + len(before) + len(after)
        bounds = bounds_of(lengths)
        ids, own = np.empty(bounds[-1], np.int64), np.ones(bounds[-1], bool)
        for added, firsts in (before, bounds[:-1]), (after, bounds[1:] - len(after)):
            for place, id_ in enumerate(added):
                ids[firsts + place], own[firsts + place] = id_, False
        ids[own] = self.ids
        return IdRows(ids, lengths)
