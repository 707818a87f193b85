"""One cache, epoch after epoch."""

from collections.abc import Hashable
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.cache.reader import Cache, reader_of
from tokenmill.errors import TokenmillError
from tokenmill.load.batching.rows import Selection
from tokenmill.load.ordering.orders import order_key
from tokenmill.load.state import decode_part
from tokenmill.load.supply import Demand, Resumption, Supply


class Identity(msgspec.Struct, frozen=True):
    """Enough to recognize a cache wherever it has moved, and to describe it if it is another."""

    fingerprint: str
    documents: int
    tokens: int

    @classmethod
    def of(cls, cache: Cache) -> "Identity":
        return cls(cache.fingerprint, len(cache), cache.num_tokens)

    def check(self, cache: Cache, what: str) -> None:
        if cache.fingerprint != self.fingerprint:
            raise TokenmillError(
                f"The state was saved with other data: {what} had {self.documents:,} documents, "
                f"{self.tokens:,} tokens and the fingerprint {self.fingerprint}, and is now "
                f"{cache!r} with the fingerprint {cache.fingerprint}. Use the cache that the run "
                "began with, or a copy, or start without this state."
            )


class _Saved(msgspec.Struct, tag="cache", tag_field="kind"):
    cache: Identity


class CacheSupply(Supply):
    def __init__(self, cache: Cache, demand: Demand, resumption: Resumption | None) -> None:
        if resumption:
            decode_part(resumption.data, _Saved).cache.check(cache, "the cache")
        self._cache = cache
        self._order = demand.order
        self._key = order_key(demand.seed, None)
        self._packer = demand.pack(cache)
        self._size = self._packer.num_rows
        self.vocabulary = reader_of(cache).vocabulary
        self.packers = {None: self._packer}
        self.total_rows = None if demand.epochs is None else demand.epochs * self._size

    def select(self, positions: Ints) -> list[Selection]:
        rows = self._order.rows_at(positions, np.array([self._size]), self._key)
        slots = np.argsort(rows)
        return [Selection(None, self._packer, rows[slots], slots)]

    def window(self, position: int) -> Hashable:
        epoch, index = divmod(position, self._size)
        return (epoch, index // self._order.window) if self._order.window else None

    def saved(self, position: int) -> Any:
        return _Saved(Identity.of(self._cache))

    def rows_used(self, stop: int) -> dict[str | None, int]:
        return {None: stop}

    def positions_of(self, source: str | None, rows: Ints, stop: int) -> Ints:
        return self._order.turns_of(rows, self._size, self._key, stop)

    def word_starts(self) -> NDArray[np.bool_]:
        return reader_of(self._cache).tokenizer.word_starts()
