"""Rows of whole documents. Only a document longer than a row is cut.

Such a document fills whole rows from its start. What is left of it, or a whole shorter document, is
its tail. Tails share rows, and the document with a row's longest tail leads that row. Rows are
numbered by document: its whole rows, then the row that it leads. The index has:

    first_rows     for each document, the number of its first row
    members        the documents of each shared row, counted from the start of their block
    member_ends    for each document, where the row that it leads ends in `members`
"""

from bisect import bisect_left, insort
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints, ranges, runs, starts_of
from tokenmill.cache.index import Index, IndexBlock, Running
from tokenmill.errors import whole_number
from tokenmill.load.frozen import BLOCK_DOCUMENTS
from tokenmill.load.packing.packer import BasePacking, Corpus, Packer, Pieces


@dataclass(frozen=True, kw_only=True)
class BestFit(BasePacking):
    """Fit whole documents into rows, longest first, and cut only those longer than a row.

    Args:
        max_pieces: The most documents that a row may hold.
        block_tokens: Fit together only documents that start in the same block of this many
            tokens. Neighbouring rows then lie together, and `BlockShuffle` reads them at once.
    """

    max_pieces: int | None = None
    block_tokens: int | None = None

    def __post_init__(self) -> None:
        for name in ("max_pieces", "block_tokens"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), least=1)

    def make_packer(self, corpus: Corpus, seq_len: int) -> Packer:
        return _BestFitPacker(corpus, seq_len, self)


class _BestFitPacker(Packer):
    def __init__(self, corpus: Corpus, seq_len: int, options: BestFit) -> None:
        super().__init__(corpus, seq_len)
        self._max_pieces, self._block_tokens = options.max_pieces or seq_len, options.block_tokens
        self._block = BLOCK_DOCUMENTS

    @cached_property
    def _index(self) -> Index:
        name = f"best-fit-{self.seq_len}-{self._max_pieces}"
        name += f"-within-{self._block_tokens}" if self._block_tokens else ""
        return self._corpus.index(name, self._plan, self._block)

    @property
    def num_tokens(self) -> int:
        return self.store.num_tokens

    def pieces(self, rows: Ints) -> Pieces:
        first_rows = self._index.columns["first_rows"]
        leader = first_rows.searchsorted(rows, side="right") - 1
        low, high = self._member_start(leader), self._index.columns["member_ends"][leader]
        last_row = np.where(
            leader + 1 < len(first_rows), first_rows.take(leader + 1, mode="clip"), self.num_rows
        )
        shared = (high > low) & (rows + 1 == last_row)
        count = np.where(shared, high - low, 1)
        row = np.repeat(np.arange(len(rows)), count)
        document, is_tail = leader[row], shared[row]
        members = self._index.columns["members"][ranges(low[shared], count[shared])]
        document[is_tail] = document[is_tail] // self._block * self._block + members
        begin, end = self.store.spans(document)
        part = np.where(is_tail, (end - begin) // self.seq_len, (rows - first_rows[leader])[row])
        offset = begin + part * self.seq_len
        return Pieces(
            row=row,
            document=document,
            start=offset - begin,
            length=np.minimum(end - offset, self.seq_len),
            offset=offset,
            continues=offset + self.seq_len < end,
        )

    def rows_of(self, document: int) -> Ints:
        begin, end = self._span(document)
        whole, tail = divmod(end - begin, self.seq_len)
        first_rows, member_ends = (
            self._index.columns["first_rows"],
            self._index.columns["member_ends"],
        )
        rows = first_rows[document] + np.arange(whole)
        if not tail:
            return np.asarray(rows)
        within = document % self._block
        low = int(self._member_start(np.array([document - within]))[0])
        seat = low + np.argmax(self._index.columns["members"][low : low + self._block] == within)
        leader = int(member_ends.searchsorted(seat, side="right"))
        begin, end = self._span(leader)
        return np.sort(np.append(rows, first_rows[leader] + (end - begin) // self.seq_len))

    def _member_start(self, documents: Ints) -> Ints:
        return np.where(documents > 0, self._index.columns["member_ends"][documents - 1], 0)

    def _fit(self, tails: Ints, offsets: Ints) -> tuple[Ints, Ints, Ints]:
        """Run `best_fit_decreasing` within each block of tokens."""
        if not self._block_tokens or not len(tails):
            return best_fit_decreasing(tails, self.seq_len, self._max_pieces)
        found, opened = [], 0
        for low, high in pairwise(runs(offsets // min(self._block_tokens, 2**62))[1]):
            items, bins, seats = best_fit_decreasing(
                tails[low:high], self.seq_len, self._max_pieces
            )
            found.append([low + items, opened + bins, seats])
            opened += int(bins.max()) + 1
        items, bins, seats = np.concatenate(found, axis=1)
        return items, bins, seats

    def _plan(self, start: int, stop: int) -> IndexBlock:
        lengths = np.diff(bounds := self.store.bounds(start, stop))
        whole = lengths // self.seq_len
        tails = lengths - whole * self.seq_len
        tailed = np.flatnonzero(tails)
        items, bins, seats = self._fit(tails[tailed], bounds[tailed])
        documents = tailed[items]
        leaders = documents[seats == 0]
        led = np.zeros_like(lengths)
        led[leaders] = np.bincount(bins)
        members = np.empty(len(documents), np.int32)
        member_starts = starts_of(led)
        members[member_starts[leaders][bins] + seats] = documents
        rows = whole + (led > 0)
        columns: dict[str, NDArray[Any] | Running] = {
            "first_rows": Running(starts_of(rows), "rows"),
            "members": members,
            "member_ends": Running(member_starts + led, "members"),
        }
        cut = int(np.count_nonzero(lengths > self.seq_len))
        return IndexBlock(columns, {"rows": int(rows.sum()), "members": len(members), "cut": cut})


def best_fit_decreasing(lengths: Ints, size: int, max_items: int) -> tuple[Ints, Ints, Ints]:
    """Put items of 1 to `size` into bins: the items, longest first, with their bins and seats.

    Bins are numbered as they are opened, and the seats of a bin count from 0.

    It works on the histogram of lengths. Bins that were filled alike stay together as a range, so
    the Python loop runs a few times for each distinct length, whatever the number of items. Ties
    decide batches and are frozen: equal items go in their given order, and of equally full bins,
    those filled last go first.
    """
    gaps = (size - lengths).astype(np.min_scalar_type(size))  # narrow types sort by radix
    items = np.argsort(gaps, kind="stable")
    histogram = np.bincount(lengths)
    distinct = np.flatnonzero(histogram)[::-1]
    placements = _place(distinct.tolist(), histogram[distinct].tolist(), size, max_items)
    first, count, seated, each = np.array(placements, np.int64).reshape(-1, 4).T
    each = np.repeat(each, count)
    return items, np.repeat(ranges(first, count), each), ranges(np.repeat(seated, count), each)


def _place(
    lengths: list[int], counts: list[int], size: int, max_items: int
) -> list[tuple[int, int, int, int]]:
    """Place the items, longest first, and return the placements in order.

    A placement is a first bin, a number of bins, the items already in each, and how many each gets.
    """
    placements = []
    open_bins: dict[int, list[tuple[int, int, int]]] = {}  # by free space
    spaces: list[int] = []  # the keys of `open_bins`, ascending
    opened = 0
    for length, left in zip(lengths, counts, strict=True):
        while left:
            tightest = bisect_left(spaces, length)
            if tightest < len(spaces):
                space = spaces[tightest]
                first, available, seated = open_bins[space].pop()
            else:
                space, first, available, seated = size, opened, left, 0
            # A bin that takes an item becomes the tightest, so it takes all that it can.
            each = min(space // length, max_items - seated, left)
            taken = min(available, left // each)
            placements.append((first, taken, seated, each))
            left -= taken * each
            if not seated:
                opened += taken
            elif taken < available:
                open_bins[space].append((first + taken, available - taken, seated))
            elif not open_bins[space]:
                del open_bins[space], spaces[tightest]
            space -= each * length
            if space and seated + each < max_items:
                if space not in open_bins:
                    insort(spaces, space)
                open_bins.setdefault(space, []).append((first, taken, seated + each))
    return placements
