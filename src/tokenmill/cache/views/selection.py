"""`Selection`: ordered pieces of some parts, which packers read as they would read a whole cache.

A view selects whole documents. What earlier stages have left may also be pieces of documents.
Its index has, for each piece, its `documents` in the cache, where it `ends` in the new stream, and
the `shifts` from the cache's stream to that one. Pieces are grouped by block of the cache's
documents, and `block_ends` says where each group ends.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from tokenmill.arrays import Ints, Tokens, ranges
from tokenmill.cache.index import Index, IndexBlock, Running
from tokenmill.cache.parts.store import ShardStore, TokenStore
from tokenmill.cache.stored.format import LINES, TOKENS, StoredColumn
from tokenmill.cache.stored.manifest import checksum, to_json


def in_passes(counts: Ints) -> tuple[Ints, Ints]:
    """Each index as often as its count: all that have one, then all that have two, and so on.

    Also returns the pass of each. Copies of a document thus lie far apart.
    """
    passes = [np.flatnonzero(counts > 0)]
    while len(more := passes[-1][counts[passes[-1]] > len(passes)]):
        passes.append(more)
    return np.concatenate(passes), np.arange(len(passes)).repeat([len(each) for each in passes])


def piece_block(documents: Ints, offsets: Ints, lengths: Ints, *, cut: bool = False) -> IndexBlock:
    """One block of the index, from each piece's document, offset in the cache, and length.

    `cut` says that some pieces are not whole documents, so their numbers do not identify them.
    """
    ends = lengths.cumsum()
    columns: dict[str, Ints | Running] = {
        "documents": documents,
        "ends": Running(ends, "tokens"),
        "shifts": Running(ends - lengths - offsets, "tokens"),
        "block_ends": Running(np.array([len(ends)]), "pieces"),
    }
    digest = digest_of(np.concatenate([documents, offsets, lengths]) if cut else documents)
    return IndexBlock(
        columns, {"pieces": len(ends), "tokens": int(lengths.sum()), "digest": digest}
    )


def digest_of(held: Ints) -> int:
    """What a block's pieces add to a selection's fingerprint."""
    return xxhash.xxh3_64_intdigest(held.astype("<i8", copy=False).data) >> 1 if len(held) else 0


def fingerprint_of(pieces: Index, whole_fingerprint: str) -> str:
    """A selection's identity. It depends on the pieces held, and not on how they were chosen."""
    held = [pieces.totals["pieces"], f"{pieces.totals['digest']:x}"]
    return checksum(to_json([whole_fingerprint, *held]))


class Selection(TokenStore):
    """Each piece is one of its documents."""

    def __init__(self, whole: ShardStore, pieces: Index, block_starts: Sequence[int]) -> None:
        self._whole, self._columns = whole, pieces.columns
        self._block_starts = np.array(block_starts)
        self.num_documents, self.num_tokens = pieces.totals["pieces"], pieces.totals["tokens"]
        self.dtype, self.remote = whole.dtype, whole.remote

    @property
    def whole(self) -> ShardStore:
        return self._whole

    @property
    def number_column(self) -> Any:
        """All the `numbers`, read as they are indexed or searched."""
        return self._columns["documents"]

    def numbers(self, documents: Ints) -> Ints:
        return self._columns["documents"][documents]

    def cache_offsets(self, documents: Ints, offsets: Ints) -> Ints:
        shifts: Ints = self._columns["shifts"][documents]
        return offsets - shifts

    def covering(self, first: int, stop: int) -> range:
        ends = [0, *self._columns["block_ends"][:].tolist()]
        low, high = self._block_starts.searchsorted([first, stop - 1], "right")
        return range(ends[low - 1], ends[high])

    def read(self, start: int, stop: int, column: StoredColumn = TOKENS) -> Tokens:
        out: Tokens = np.empty(stop - start, column.dtype or self.dtype)
        self.copy(np.array([start]), np.array([stop - start]), out, np.zeros(1, np.int64), column)
        return out

    def copy(
        self, starts: Ints, lengths: Ints, out: Tokens, places: Ints, column: StoredColumn = TOKENS
    ) -> None:
        if not lengths.all():
            starts, places, lengths = (each[lengths > 0] for each in (starts, places, lengths))
        pieces, stops = self.documents_at(starts), starts + lengths
        if (stops > self.ends(pieces)).any():  # some ranges go on into later pieces
            count = self.documents_at(stops - 1) - pieces + 1
            pieces, moved, firsts = ranges(pieces, count), places - starts, count.cumsum() - count
            ends = self.ends(pieces)
            begins = np.roll(ends, 1)
            begins[firsts], ends[firsts + count - 1] = starts, stops
            starts, lengths, places = begins, ends - begins, begins + moved.repeat(count)
        self._whole.copy(self.cache_offsets(pieces, starts), lengths, out, places, column)

    def spans(self, documents: Ints) -> tuple[Ints, Ints]:
        return self.ends(documents - (documents > 0)) * (documents > 0), self.ends(documents)

    def ends(self, documents: Ints) -> Ints:
        return self._columns["ends"][documents]

    def ends_within(self, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
        edges = self.documents_at(np.stack([starts, stops], axis=1).ravel())
        counts = edges[1::2] - edges[::2]
        return counts, self.ends(ranges(edges[::2], counts))

    def documents_at(self, offsets: Ints) -> Ints:
        return self._columns["ends"].searchsorted(offsets, side="right")

    def bounds(self, start: int, stop: int) -> Ints:
        ends = self._columns["ends"][max(start - 1, 0) : stop]
        return np.append(0, ends) if start == 0 else ends

    def line_ends(self, start: int, stop: int, column: StoredColumn = LINES) -> Ints:
        found = [np.empty(0, np.int64)]
        if start < stop:
            first, last = self.documents_at(np.array([start, stop - 1])).tolist()
            bounds, pieces = (
                self.bounds(first, last + 1).clip(start, stop),
                np.arange(first, last + 1),
            )
            lows = self.cache_offsets(pieces, bounds[:-1])
            # Each read stays within one block, so that a sparse view's memory is bounded too.
            blocks = self._block_starts.searchsorted(self.numbers(pieces), "right")
            edges = np.flatnonzero(np.diff(blocks)) + 1
            for part in np.split(np.arange(len(pieces)), edges):
                low, high = lows[part], lows[part] + np.diff(bounds)[part]
                marks = self._whole.line_ends(int(low.min()), int(high.max()), column)
                begin, end = marks.searchsorted([low, high], side="right")
                shifts = (bounds[part] - low).repeat(end - begin)
                found.append(marks[ranges(begin, end - begin)] + shifts)
        return np.concatenate(found)
