"""The order of a source's rows, epoch after epoch."""

from abc import ABC, abstractmethod

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.load.ordering.permutation import permute, unpermute
from tokenmill.randomness import Hashes, hashes, key_for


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
        """Every turn before `stop` at which a source gives one of these rows, in order."""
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
