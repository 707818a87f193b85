"""One cache's rows, epoch after epoch."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.cache.reader import CacheReader
from tokenmill.load.batching.gather import RowSelection
from tokenmill.load.config import RunConfig
from tokenmill.load.frozen import SavedCache
from tokenmill.load.ordering.orders import order_key
from tokenmill.load.sampler import RowSampler, pack
from tokenmill.load.schedule import BatchSchedule
from tokenmill.load.state import LoaderState, check_source, saved_source


class CacheSampler(RowSampler):
    def __init__(
        self,
        cache: CacheReader,
        config: RunConfig,
        schedule: BatchSchedule,
        state: LoaderState | None,
    ) -> None:
        self.config, self.schedule = config, schedule
        self._cache = cache
        self._key = order_key(config.seed, None)
        self._packer = pack(cache, config.packing, config)
        if state:
            check_source(state.data(SavedCache).cache, cache, self._packer, "the cache")
        self._size = self._packer.num_rows
        self.vocabulary = cache.vocabulary
        self.packers = {None: self._packer}
        self.total_rows = None if config.epochs is None else config.epochs * self._size

    def select(self, positions: Ints) -> list[RowSelection]:
        rows = self.config.order.rows_at(positions, np.array([self._size]), self._key)
        slots = np.argsort(rows)
        return [RowSelection(None, self._packer, rows[slots], slots)]

    def window(self, position: int) -> Hashable:
        epoch, index = divmod(position, self._size)
        return (epoch, index // size) if (size := self.config.order.window) else None

    def saved(self, position: int) -> Any:
        return SavedCache(saved_source(self._cache, self._packer))

    def rows_used(self, stop: int) -> dict[str | None, int]:
        return {None: stop}

    def positions_of(self, source: str | None, rows: Ints, stop: int) -> Ints:
        return self.config.order.turns_of(rows, self._size, self._key, stop)

    def word_starts(self) -> NDArray[np.bool_]:
        return self._cache.tokenizer.word_starts()
