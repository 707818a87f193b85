"""The one assembler: it reads the pieces of any packers into a grid of tokens.

A "place" is an index into the flattened grid. A segment is a run of places that attend to each
other: a piece, or a row's whole text when documents are not isolated, or a row's padding.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from tokenmill.arrays import Ints, Tokens, bounds_of, ranges
from tokenmill.errors import TokenmillError
from tokenmill.load.packing.packer import Packer

# A list of places takes four times the memory of their tokens, so few are listed at a time.
_PLACES_AT_ONCE = 2**17


class Selection(NamedTuple):
    """Some of one packer's rows, and the slot of the grid that each goes to."""

    source: str | None
    packer: Packer
    rows: Ints
    slots: Ints


@dataclass(slots=True)
class Rows:
    """Assembled rows. The arrays may be views of a larger grid, so none is handed to a user."""

    tokens: Tokens  # rows by seq_len, padded
    positions: Ints  # of each row in the run; -1 for a row of padding
    filled: Ints  # how many of each row's tokens are not padding
    first_width: Ints  # of each row's first stretch, with its added ids
    following: Ints  # the target of each row's last token, or -1
    segment_starts: Ints
    segment_lengths: Ints
    unscored: Ints  # places that no earlier token of the row predicts, and padding

    def cut(self, bounds: Sequence[int]) -> Iterator["Rows"]:
        """The rows between each two neighbouring bounds."""
        places = np.array(bounds) * self.tokens.shape[1]
        starts, segments = _from_edges(self.segment_starts, places)
        unscored, ignored = _from_edges(self.unscored, places)
        for (a, b), (c, d), (e, f) in zip(pairwise(bounds), segments, ignored, strict=True):
            yield Rows(
                self.tokens[a:b],
                self.positions[a:b],
                self.filled[a:b],
                self.first_width[a:b],
                self.following[a:b],
                starts[c:d],
                self.segment_lengths[c:d],
                unscored[e:f],
            )


class _Grid(NamedTuple):
    """Rows whose text has been read, and whose padding is still to be written."""

    tokens: Tokens
    positions: Ints
    filled: Ints
    first_width: Ints
    following: Ints
    context: Ints


@dataclass(frozen=True, kw_only=True)
class Assembler:
    seq_len: int
    dtype: np.dtype[Any]
    pad_id: int
    isolated: bool
    reads_following: bool

    def assemble(self, steps: Sequence[Ints], selections: Sequence[Selection]) -> Iterator[Rows]:
        """Read now a row for each position of each step. Slots of no selection are padding."""
        positions = np.concatenate(steps)
        count, size = len(positions), len(positions) * self.seq_len
        buffer = np.empty(size + count, self.dtype)  # the grid, then each row's following token
        filled, first_width, context, follows = np.zeros((4, count), np.int64)

        def read(selection: Selection) -> Ints:
            _, packer, rows, slots = selection
            starts, filled[slots], first_width[slots], follows[slots] = self._read(
                packer, rows, slots, buffer, size
            )
            context[slots] = packer.context(rows)
            return starts

        if any(selection.packer.store.remote for selection in selections):
            from tokenmill.storage.bucket import concurrently

            piece_starts = concurrently(read, selections)
        else:
            piece_starts = [read(selection) for selection in selections]

        row_starts = np.arange(count) * self.seq_len
        text_starts = piece_starts if self.isolated else [row_starts[filled > 0]]
        starts = np.sort(
            np.concatenate([*text_starts, (row_starts + filled)[filled < self.seq_len]])
        )
        tokens = buffer[:size].reshape(count, self.seq_len)
        following = np.where(follows, buffer[size:].astype(np.int64), -1)
        grid = _Grid(tokens, positions, filled, first_width, following, context)
        return self._steps(grid, starts, [0, *accumulate(map(len, steps))])

    def _steps(self, grid: _Grid, starts: Ints, bounds: list[int]) -> Iterator[Rows]:
        unscored = int((self.seq_len - grid.filled + grid.context).sum())
        count = len(bounds) - 1
        at_once = max(count * _PLACES_AT_ONCE // max(unscored, 1), 1)
        for step in range(0, count, at_once):
            own = bounds[step : step + at_once + 1]
            low, high = own[0] * self.seq_len, own[-1] * self.seq_len
            rows = self._padded(
                _Grid._make(column[own[0] : own[-1]] for column in grid),
                starts[starts.searchsorted(low) : starts.searchsorted(high)] - low,
            )
            yield from rows.cut([bound - own[0] for bound in own])

    def _padded(self, grid: _Grid, starts: Ints) -> Rows:
        row_starts = np.arange(len(grid.tokens)) * self.seq_len
        padded = np.flatnonzero(grid.filled < self.seq_len)
        unscored = starts
        if len(padded) or grid.context.any():
            filled = grid.filled[padded]
            padding = ranges(row_starts[padded] + filled, self.seq_len - filled)
            grid.tokens.ravel()[padding] = self.pad_id
            parts = starts, padding, ranges(row_starts, grid.context)
            unscored = np.sort(np.concatenate(parts), kind="stable")  # merges three sorted runs
        return Rows(
            tokens=grid.tokens,
            positions=grid.positions,
            filled=grid.filled,
            first_width=grid.first_width,
            following=grid.following,
            segment_starts=starts,
            segment_lengths=np.diff(starts, append=grid.tokens.size),
            unscored=unscored,
        )

    def _read(
        self, packer: Packer, rows: Ints, slots: Ints, buffer: Tokens, size: int
    ) -> tuple[Ints, Ints, Ints, Ints | int]:
        """Fill some slots. Returns each piece's place, and three of `assemble`'s row columns."""
        stretches = packer.stretches(rows, isolated=self.isolated)
        widths = packer.widths(stretches)
        bounds = bounds_of(np.bincount(stretches.row))
        edges = bounds_of(widths)
        row_edges = edges[bounds]
        filled = row_edges[1:] - row_edges[:-1]
        if filled.max() > self.seq_len or stretches.length.min() < 0:
            raise TokenmillError(
                "The packing index is damaged: it makes a row that is too long. Delete the index "
                "folder, and it will be built again."
            )
        starts = edges[:-1] + (slots * self.seq_len - row_edges[:-1])[stretches.row]

        offsets, lengths, places = stretches.offset, stretches.length, starts
        if stretches.opens is not None:
            _put(buffer, starts[stretches.opens], packer.before)
            places = starts + stretches.opens * len(packer.before)
        if stretches.closes is not None:
            _put(buffer, (places + lengths)[stretches.closes], packer.after)
        follows: Ints | int = 0
        if self.reads_following:
            following = packer.following(stretches, isolated=self.isolated)[bounds[1:] - 1]
            follows = (following >= 0).astype(np.int64)
            offsets = np.concatenate([offsets, following])
            lengths = np.concatenate([lengths, follows])
            places = np.concatenate([places, size + slots])
        packer.store.copy(offsets, lengths, buffer, places)
        if stretches.parts:
            count, part_offsets = stretches.parts
            starts = part_offsets + (starts - stretches.offset).repeat(count)
        return starts, filled, widths[bounds[:-1]], follows


def _from_edges(places: Ints, edges: Ints) -> tuple[Ints, Iterator[tuple[int, int]]]:
    """Ascending places, each counted from the edge before it, and which lie between two edges."""
    bounds = places.searchsorted(edges)
    return places - edges[:-1].repeat(bounds[1:] - bounds[:-1]), pairwise(bounds.tolist())


def _put(buffer: Tokens, places: Ints, ids: Sequence[int]) -> None:
    for distance, token in enumerate(ids):
        buffer[places + distance] = token
