"""Reading the rows of many steps, from any packers, into one grid of tokens.

A "place" is an index into the flattened grid. A segment is a run of places that attend to each
other: a piece, or a row's whole text when documents are not isolated, or a row's padding.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, chain, pairwise, starmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints, bounds_of, ranges, runs
from tokenmill.cache.stored.format import MASK
from tokenmill.errors import TokenmillError
from tokenmill.load.packing.packer import Packer, TokenSpans
from tokenmill.randomness import hashes, key_for

# A list of places takes four times the memory of their tokens, so few are listed at a time.
_PLACES_AT_ONCE = 2**17
_SHARDS_AT_ONCE = 256


class RowSelection(NamedTuple):
    """Some of one packer's rows, and the slot of the grid that each goes to."""

    source: str | None
    packer: Packer
    rows: Ints
    slots: Ints


class StepGroup(NamedTuple):
    """Some steps that are read together."""

    positions: list[Ints]  # of each step's rows in the run; -1 for a row of padding
    selections: list[RowSelection]  # whose slots count through all the steps


class PlacedPieces(NamedTuple):
    """Pieces of documents in a grid, by ascending place."""

    place: Ints
    width: Ints  # with the ids that the packing puts around the piece
    lead: Ints  # how many of those come first
    document: Ints
    start: Ints
    length: Ints


class GridSlice(NamedTuple):
    """One step's rows of a grid. Its places count from its own first row."""

    rows: slice | Ints
    segment_starts: Ints
    segment_lengths: Ints
    unscored: Ints  # padding, and tokens that another row scores

    def subset(self, slots: Ints, width: int) -> "GridSlice":
        """Some of a step's rows, which ascend."""
        assert isinstance(self.rows, slice)
        kept, starts = _in_rows(self.segment_starts, slots, width)
        unscored = _in_rows(self.unscored, slots, width)[1]
        return GridSlice(self.rows.start + slots, starts, self.segment_lengths[kept], unscored)


class TokenGrid:
    """The stored tokens of some steps' rows.

    With `next_token`, rows have one more column: the token that follows a row that was cut.
    """

    def __init__(
        self,
        group: StepGroup,
        *,
        seq_len: int,
        dtype: np.dtype[Any],
        isolated: bool,
        next_token: bool,
    ) -> None:
        self._selections, self._seq_len, self._isolated = group.selections, seq_len, isolated
        self._bounds = [0, *accumulate(map(len, group.positions))]
        self.positions = np.concatenate(group.positions)
        count, self._width = len(self.positions), seq_len + 1 if next_token else seq_len
        self.tokens = np.empty((count, self._width), dtype)  # `steps` writes the padding
        self.loss_mask: NDArray[np.bool_] | None = None  # if any of the sources has one
        if any(selection.packer.store.has(MASK) for selection in group.selections):
            self.loss_mask = np.ones(self.tokens.shape, bool)
        self.filled, self._context = np.zeros((2, count), np.int64)
        self._following = np.full(count, -1)  # the stored offset of each row's next token
        self._rearranged = [each for each in group.selections if each.packer.rearranges]
        self._parts: tuple[Ints, Ints] | None = None
        if any(selection.packer.store.remote for selection in group.selections):
            from tokenmill.storage.bucket import concurrently

            read = concurrently(self._read_by_shards, group.selections)
        else:
            read = [self._read_by_shards(selection) for selection in group.selections]
        row_starts = np.arange(count) * self._width
        text_starts = chain(*read) if isolated else [row_starts[self.filled > 0]]
        padding_starts = (row_starts + self.filled)[self.filled < self._width]
        narrow = np.int32 if self.tokens.size < 2**31 else np.int64  # which sorts twice as fast
        starts = np.concatenate([*text_starts, padding_starts], dtype=narrow)
        starts.sort()
        self._segment_starts = starts.astype(np.int64)

    def steps(self, pad_id: int) -> Iterator[GridSlice]:
        unscored = int((self._width - self.filled + self._context).sum())
        count = len(self._bounds) - 1
        at_once = max(count * _PLACES_AT_ONCE // max(unscored, 1), 1)
        for step in range(0, count, at_once):
            bounds = self._bounds[step : step + at_once + 1]
            edges = np.array(bounds) * self._width
            low, high = self._segment_starts.searchsorted(edges[[0, -1]])
            lengths = np.diff(self._segment_starts[low:high], append=edges[-1])
            starts, segments = _from_edges(self._segment_starts[low:high], edges)
            places, ignored = _from_edges(self._pad(bounds[0], bounds[-1], pad_id), edges)
            for rows, (a, b), (c, d) in zip(pairwise(bounds), segments, ignored, strict=True):
                yield GridSlice(slice(*rows), starts[a:b], lengths[a:b], places[c:d])

    @cached_property
    def sources(self) -> Any:
        """Each row's source, by name."""
        names = np.full(len(self.tokens), None)
        for selection in self._selections:
            names[selection.slots] = selection.source
        return names

    def pieces(self, rows: slice | Ints) -> PlacedPieces:
        """The pieces in some rows, with places that count from the first of those rows."""
        if not isinstance(rows, slice):
            around = self.pieces(slice(rows[0], rows[-1] + 1))
            kept, places = _in_rows(around.place, rows - rows[0], self._width)
            return PlacedPieces(places, *(column[kept] for column in around[1:]))
        low, high = self._pieces[0].searchsorted(np.array([rows.start, rows.stop]) * self._width)
        place, *rest = self._pieces[:, low:high]
        return PlacedPieces(place - rows.start * self._width, *rest)

    def moves(self, rows: slice | Ints, seed: int) -> tuple[Ints, Ints] | None:
        """Places in some rows that a packing fills from other places, and those others."""
        if not self._rearranged:
            return None
        self._parts = places, parts = self._parts or self._arrangements(seed)
        if isinstance(rows, slice):
            low, high = places.searchsorted(np.array([rows.start, rows.stop]) * self._width)
            kept, starts = slice(low, high), places[low:high] - rows.start * self._width
        else:
            kept, starts = _in_rows(places, rows, self._width)
        firsts, lengths = parts[kept, :, 0] + starts[:, None], parts[kept, :, 1]
        return ranges(starts, lengths.sum(axis=1)), ranges(firsts.ravel(), lengths.ravel())

    def _arrangements(self, seed: int) -> tuple[Ints, Ints]:
        """For each piece that infilling reorders: its place, and its parts' starts and lengths."""
        found, key = [], key_for(seed, "arrangement")
        scored = None if self.loss_mask is None else self.loss_mask.ravel()
        for _, packer, rows, slots in self._rearranged:
            pieces = packer.pieces(rows)
            widths = packer.widths(pieces)
            places = self._place(pieces.row, widths, slots)[0][pieces.opens]
            row, column = np.divmod(places, self._width)
            keys = hashes(hashes(key, self.positions[row]), column)
            parts = packer.arrangement(
                self.tokens.ravel(), scored, places, widths[pieces.opens], keys
            )
            found.append((places, np.diff(parts - places[:, None, None], prepend=0)))
        places, parts = map(np.concatenate, zip(*found, strict=True))
        order = places.argsort()
        return places[order], parts[order]

    @cached_property
    def _pieces(self) -> Ints:
        tables = [np.empty((len(PlacedPieces._fields), 0), np.int64)]
        for _, packer, rows, slots in self._selections:
            pieces = packer.cache_pieces(rows)
            widths = packer.widths(pieces)
            place, _ = self._place(pieces.row, widths, slots)
            lead = np.zeros_like(place) if pieces.opens is None else pieces.opens
            columns = pieces.document, pieces.start, pieces.length
            tables.append(np.stack([place, widths, lead * len(packer.before), *columns]))
            if len(cut := slots[self._following[slots] >= 0]):
                offsets = self._following[cut]
                document, start = packer.store.in_cache(packer.store.documents_at(offsets), offsets)
                place, ones = cut * self._width + self._seq_len, np.ones_like(cut)
                tables.append(np.stack([place, ones, 0 * ones, document, start, ones]))
        table = np.concatenate(tables, axis=1)
        return table[:, table[0].argsort()]

    def _read_by_shards(self, selection: RowSelection) -> list[Ints]:
        """Fill some slots, and return the pieces' places.

        Rows ascend with their shards. Reading a few shards at a time keeps those shards' page
        tables at hand from the documents' ends to the tokens.
        """
        _, packer, rows, slots = selection
        if (shards := packer.store.whole.num_shards) <= _SHARDS_AT_ONCE:
            return self._read(packer, rows, slots)
        firsts = runs((rows * (shards / packer.num_rows)).astype(np.int64))[1][:-1]
        parts = starmap(slice, pairwise([*firsts[::_SHARDS_AT_ONCE], len(rows)]))
        return [starts for part in parts for starts in self._read(packer, rows[part], slots[part])]

    def _read(self, packer: Packer, rows: Ints, slots: Ints) -> list[Ints]:
        spans, flat = packer.spans(rows, isolated=self._isolated), self.tokens.ravel()
        starts, filled = self._place(spans.row, packer.widths(spans), slots)
        if filled.max() > self._seq_len or spans.length.min() < 0:
            raise TokenmillError(
                "The packing index is damaged: it makes a row that is too long. Delete the index "
                "folder, and it will be built again."
            )
        offsets, lengths, places = spans.offset, spans.length, starts
        if spans.opens is not None:
            _put(flat, starts[spans.opens], packer.before)
            places = starts + spans.opens * len(packer.before)
        if spans.closes is not None:
            _put(flat, (places + lengths)[spans.closes], packer.after)
        if self._width > self._seq_len:
            lasts = np.flatnonzero(np.diff(spans.row, append=len(rows)))
            following = packer.following(spans, isolated=self._isolated)[lasts]
            follows = (following >= 0) & (filled == self._seq_len)
            self._following[slots[follows]] = following[follows]
            offsets = np.concatenate([offsets, following])
            lengths = np.concatenate([lengths, follows])
            places = np.concatenate([places, slots * self._width + self._seq_len])
            filled = filled + follows
        packer.store.copy(offsets, lengths, flat, places)
        if self.loss_mask is not None and packer.store.has(MASK):
            mask = self.loss_mask.ravel()
            packer.store.copy(offsets, lengths, mask.view(np.uint8), places, MASK)
            _extend_mask(mask, packer, spans, places[: len(starts)])
        self.filled[slots], self._context[slots] = filled, packer.context(rows)
        if spans.parts:
            count, part_offsets = spans.parts
            part_offsets += (starts - spans.offset).repeat(count)
            return [starts, part_offsets]
        return [starts]

    def _place(self, row: Ints, widths: Ints, slots: Ints) -> tuple[Ints, Ints]:
        """Lay spans side by side in their rows: each one's place, and each row's width."""
        edges = bounds_of(widths)
        row_edges = edges[bounds_of(np.bincount(row))]
        starts = edges[:-1] + (slots * self._width - row_edges[:-1])[row]
        return starts, row_edges[1:] - row_edges[:-1]

    def _pad(self, first: int, stop: int, pad_id: int) -> Ints:
        """Write the padding of some rows, and return their unscored places in order."""
        filled, context = self.filled[first:stop], self._context[first:stop]
        row_starts, short = np.arange(first, stop) * self._width, filled < self._width
        padding = ranges((row_starts + filled)[short], self._width - filled[short])
        self.tokens.ravel()[padding] = pad_id
        if not context.any():
            return padding
        return np.sort(np.concatenate([padding, ranges(row_starts, context)]), kind="stable")


def _from_edges(places: Ints, edges: Ints) -> tuple[Ints, Iterator[tuple[int, int]]]:
    """Count each place from the edge before it, and give the range of those between two edges."""
    bounds = places.searchsorted(edges)
    return places - edges[:-1].repeat(bounds[1:] - bounds[:-1]), pairwise(bounds.tolist())


def _extend_mask(mask: NDArray[np.bool_], packer: Packer, spans: TokenSpans, places: Ints) -> None:
    """The ids that a packing puts around a span are scored if the token beside them is."""
    if spans.opens is not None:
        firsts = places[spans.opens & (spans.length > 0)]
        for distance in range(len(packer.before)):
            mask[firsts - 1 - distance] = mask[firsts]
    if spans.closes is not None:
        ends = (places + spans.length)[spans.closes & (spans.length > 0)]
        for distance in range(len(packer.after)):
            mask[ends + distance] = mask[ends - 1]


def _in_rows(places: Ints, rows: Ints, width: int) -> tuple[Any, Ints]:
    """Which places lie in some rows, and where they are in a grid of just those."""
    row, column = np.divmod(places, width)
    kept = np.isin(row, rows)
    return kept, rows.searchsorted(row[kept]) * width + column[kept]


def _put(flat: Any, places: Ints, ids: Sequence[int]) -> None:
    for distance, token in enumerate(ids):
        flat[places + distance] = token
