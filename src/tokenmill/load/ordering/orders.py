"""The orders of a source's rows, epoch after epoch: as stored, shuffled, or shuffled by blocks."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.errors import whole_number
from tokenmill.load.ordering.permutation import permute, unpermute
from tokenmill.randomness import Hashes, hashes, key_for

_ROTATION, _BLOCKS, _RUNS = np.arange(3)[:, None]


def order_key(seed: int, source: str | None) -> Hashes:
    """The key of a source's orders. A lone cache has no name."""
    return key_for(seed, "order", *([] if source is None else [source]))


class Order(ABC):
    """A way to order rows. `sizes` and `keys` hold one value, or one for each row asked about."""

    window = 0  # how many positions to read together, so that the reads are large; 0 if any will do

    @abstractmethod
    def rows(self, indices: Ints, sizes: Ints, keys: Hashes) -> Ints:
        """The row at each index of an epoch of `size` rows."""

    @abstractmethod
    def indices(self, rows: Ints, sizes: Ints, keys: Hashes) -> Ints:
        """The inverse of `rows`."""

    def rows_at(self, turns: Ints, sizes: Ints, keys: Hashes) -> Ints:
        """The row that a source gives at each turn. Epochs follow each other without a gap."""
        epochs = turns // sizes
        indices = turns - epochs * sizes
        if len(epochs) and epochs.min() == epochs.max():
            epochs = epochs[:1]
        return self.rows(indices, sizes, hashes(keys, epochs))

    def turns_of(self, rows: Ints, size: int, key: Hashes, stop: int) -> Ints:
        """The indexes in the source's order, below `stop` and ascending, that give these rows."""
        count = -(-stop // size)
        epochs = np.repeat(np.arange(count), len(rows))
        indices = self.indices(np.tile(rows, count), np.array([size]), hashes(key, epochs))
        turns = epochs * size + indices
        return np.sort(turns[turns < stop])


class StoredOrder(Order):
    def rows(self, indices: Ints, sizes: Ints, keys: Hashes) -> Ints:
        return indices

    def indices(self, rows: Ints, sizes: Ints, keys: Hashes) -> Ints:
        return rows


class ExactShuffle(Order):
    def rows(self, indices: Ints, sizes: Ints, keys: Hashes) -> Ints:
        return permute(indices, sizes, keys)

    def indices(self, rows: Ints, sizes: Ints, keys: Hashes) -> Ints:
        return unpermute(rows, sizes, keys)


@dataclass(frozen=True, kw_only=True)
class BlockShuffle:
    """Shuffle blocks of neighbouring rows, and rows within a few blocks: for slow storage.

    The blocks are dealt to lanes, and each row of a batch comes from another lane. By default a
    rank holds 2 MiB of 16-bit ids for each of its rows in a batch, and twice that for a remote
    cache, so lower `block_tokens` if it has hundreds. Reads are whole blocks only for one `concat`
    source: a mixture spreads each block over the ranks, and other packings read from more places.

    Args:
        block_tokens: The size of a read. It is rounded down to whole rows.
        window_blocks: How many blocks a lane mixes at a time.
        lanes: How many windows are open at once. With a multiple of the global batch size, each
            block is read by one rank only. By default it is the (largest) global batch size that
            the run began with.
    """

    block_tokens: int = 2**18
    window_blocks: int = 4
    lanes: int | None = None

    def __post_init__(self) -> None:
        whole_number("block_tokens", self.block_tokens, least=1)
        whole_number("window_blocks", self.window_blocks, least=1)
        if self.lanes is not None:
            whole_number("lanes", self.lanes, least=1)


class BlockOrder(Order):
    """The order of `BlockShuffle`, whose reads are few and large.

    An epoch's rows are rotated by a keyed amount and cut into blocks, and the whole blocks are
    permuted. That sequence is dealt out a window at a time: each lane gets an equal run of it, and
    permutes the rows of its run. Index i reads lane i mod lanes.
    """

    def __init__(self, *, block_rows: int, window_blocks: int, lanes: int) -> None:
        self._block = block_rows
        self._lanes = lanes
        self.window = block_rows * window_blocks * lanes

    def rows(self, indices: Ints, sizes: Ints, keys: Hashes) -> Ints:
        first, short, longer = self._windows(indices, sizes)
        depth, lane = np.divmod(indices - first, self._lanes)
        run_start = _run_start(first, lane, short, longer)
        run_keys = hashes(hashes(keys, _RUNS), run_start)
        dealt = run_start + permute(depth, short + (lane < longer), run_keys)
        return (self._move_blocks(dealt, sizes, keys, True) + _rotation(sizes, keys)) % sizes

    def indices(self, rows: Ints, sizes: Ints, keys: Hashes) -> Ints:
        dealt = self._move_blocks((rows - _rotation(sizes, keys)) % sizes, sizes, keys, False)
        first, short, longer = self._windows(dealt, sizes)
        within = dealt - first
        lane = np.maximum(within // (short + 1), (within - longer) // np.maximum(short, 1))
        run_start = _run_start(first, lane, short, longer)
        run_keys = hashes(hashes(keys, _RUNS), run_start)
        depth = unpermute(dealt - run_start, short + (lane < longer), run_keys)
        return np.asarray(first + depth * self._lanes + lane)

    def _windows(self, indices: Ints, sizes: Ints) -> tuple[Ints, Ints, Ints]:
        """Each index's window: its start, the rows in a lane, and how many lanes have one more."""
        first = indices - indices % self.window
        short, longer = np.divmod(np.minimum(sizes - first, self.window), self._lanes)
        return first, short, longer

    def _move_blocks(self, rows: Ints, sizes: Ints, keys: Hashes, forward: bool) -> Ints:
        blocks, within = np.divmod(rows, self._block)
        count = sizes // self._block
        whole = blocks < count  # a short last block stays last
        move = permute if forward else unpermute
        moved = move(blocks * whole, np.maximum(count, 1), hashes(keys, _BLOCKS))
        return np.where(whole, moved * self._block + within, rows)


def _run_start(first: Ints, lane: Ints, short: Ints, longer: Ints) -> Ints:
    return first + lane * short + np.minimum(lane, longer)


def _rotation(sizes: Ints, keys: Hashes) -> Ints:
    """Moves the blocks' edges, and the rows of the short block, from epoch to epoch."""
    return (hashes(keys, _ROTATION) % sizes.view(np.uint64)).view(np.int64)
