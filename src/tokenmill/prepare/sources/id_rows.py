"""Rows of ready-made ids, and the one way in which they become documents.

A build and an import both gather rows with `rows_of`, and then call `documents_of`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from tokenmill.arrays import Ints, bounds_of
from tokenmill.cache.documents import LOSS_MASK, ORIGINS, Column, Documents
from tokenmill.prepare.sources.padding import NO_PADDING, PaddedIds, padding_of

PADDING_COUNTS = Column("padding_counts", "document")  # tokens that a row's mask has left out
DOCUMENT_STARTS = Column("document_starts", "marks")  # within a packed row


@dataclass(frozen=True)
class IdRows(Sequence[Ints]):
    """A list of records' ids, kept in one array so that short rows need no call of their own."""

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


def rows_of(values: Sequence[Ints | PaddedIds]) -> Documents:
    """Records' ids as one batch, with columns for what their fields say. A row may be empty."""
    if isinstance(values, IdRows):
        return Documents(values.ids, values.lengths)
    arrays = [value.ids if isinstance(value, PaddedIds) else value for value in values]
    if not arrays:
        return Documents.empty(np.int64)
    rows = Documents(np.concatenate(arrays), np.fromiter(map(len, arrays), np.int64, len(arrays)))
    described = {row: value for row, value in enumerate(values) if isinstance(value, PaddedIds)}
    bounds = bounds_of(rows.lengths)

    masks = {row: value.scored for row, value in described.items() if value.scored is not None}
    if masks:
        rows = rows.with_defaults([LOSS_MASK])
        for row, scored in masks.items():
            rows.columns[LOSS_MASK][bounds[row] : bounds[row + 1]] = scored
    starts = [bounds[row] + v.starts for row, v in described.items() if v.starts is not None]
    if starts:
        rows = rows.with_column(DOCUMENT_STARTS, np.concatenate(starts))
    padding = np.zeros(len(rows), np.int64)
    padding[list(described)] = [value.padding for value in described.values()]
    return rows.with_column(PADDING_COUNTS, padding) if padding.any() else rows


def documents_of(rows: Documents, pad_id: int | None, eos_id: int | None) -> tuple[Documents, Ints]:
    """The documents in some rows, and how many tokens of padding each row had.

    Packed rows are taken apart, and `pad_id` is dropped from the edges of each document. No
    document is empty. Each one's origin is the index of its row.
    """
    columns = {**rows.columns, ORIGINS: np.arange(len(rows))}
    padding = np.zeros(len(rows), np.int64) + columns.pop(PADDING_COUNTS, 0)
    starts = columns.pop(DOCUMENT_STARTS, None)
    found = Documents(rows.tokens, rows.lengths, columns).where(rows.lengths > 0)
    if starts is not None:
        found = found.recut(np.union1d(found.lengths.cumsum(), starts))
    if pad_id is not None and pad_id != NO_PADDING:
        kept = found.without_tokens(padding_of(found.tokens, found.lengths, pad_id, eos_id))
        np.add.at(padding, found.columns[ORIGINS], found.lengths - kept.lengths)
        found = kept.where(kept.lengths > 0)
    return found, padding
