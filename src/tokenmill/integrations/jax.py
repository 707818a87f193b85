"""A loader's batches as global JAX arrays."""

# ruff: noqa: E402
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from tokenmill.errors import TokenmillError, require, whole_number
from tokenmill.integrations._adapter import Adapter, bind
from tokenmill.load.loader import Loader, require_offset
from tokenmill.load.run.run import Run

require("jax", extra="jax", purpose="Training with JAX")

import jax
from jax.sharding import Sharding

__all__ = ["DataLoader", "dataloader"]


def dataloader(loader: Loader, sharding: Sharding, *, prefetch: int = 2) -> "DataLoader":
    """The run's global batches, as dicts of `jax.Array`. Every process must loop over it.

    Each process builds only the rows that the sharding puts on its own devices, so the loader
    needs no ranks, and the arrays are the same under any mesh.

    Args:
        loader: The run, usually with `layout="shifted"`. It shares its place with the result.
        sharding: Of a (rows, seq_len) array, such as `NamedSharding(mesh, P("data"))`.
        prefetch: Batches that are sent to the devices ahead of the one in use.
    """
    return DataLoader(loader, sharding, whole_number("prefetch", prefetch, least=0))


class DataLoader(Adapter):
    """What `dataloader` returns. It needs no thread, since JAX copies and computes meanwhile."""

    def __init__(self, loader: Loader, sharding: Sharding, prefetch: int) -> None:
        super().__init__(loader)
        if not isinstance(sharding, Sharding):
            raise TokenmillError(
                f"sharding must be a jax.sharding.Sharding, not a {type(sharding).__name__}. "
                'For rows along a mesh\'s axis, pass NamedSharding(mesh, PartitionSpec("data")).'
            )
        if self._cursor.run.layout == "varlen":
            raise TokenmillError(
                'layout="varlen" has other shapes at each step and on each process, so it cannot '
                'be a global array. Use layout="shifted".'
            )
        require_offset(self._cursor.run)
        self._sharding, self._prefetch = sharding, prefetch
        self._find_ranks()
        self._rows = {
            size: self._own_rows(size, config.input_len)
            for config in self._cursor.run.configs
            for size in config.batch_sizes.values()
        }

    def __iter__(self) -> Iterator[dict[str, jax.Array]]:
        return self._cursor.loop(self._prefetched)

    def _prefetched(self, run: Run, steps: Iterable[int]) -> Iterator[dict[str, jax.Array]]:
        ready: deque[dict[str, jax.Array]] = deque()
        steps, ahead = itertools.tee(steps)
        for batch, step in zip(run.batches(ahead, self._pick), steps, strict=False):
            size = run.schedule.batch_size(step)
            shapes = {name: (size, *array.shape[1:]) for name, array in batch.items()}
            arrays = jax.make_array_from_process_local_data(self._sharding, batch, shapes)  # type: ignore[no-untyped-call]
            ready.append(arrays)
            if len(ready) > self._prefetch:
                yield ready.popleft()
        yield from ready

    def _pick(self, size: int) -> Sequence[int]:
        if size not in self._rows:  # a size from before a resume
            self._rows[size] = self._own_rows(size, self._loader.seq_len)
        return self._rows[size]

    def _own_rows(self, size: int, seq_len: int) -> Sequence[int]:
        shape = size, seq_len
        try:
            self._sharding.shard_shape(shape)
        except (ValueError, IndexError) as error:
            raise TokenmillError(
                f"A global batch of {size} rows of {shape[1]} tokens does not fit the sharding. "
                "Use a global_batch_size and a seq_len that its mesh's axes divide. "
                f"JAX says: {error}"
            ) from None
        places = self._sharding.addressable_devices_indices_map(shape).values()
        rows = sorted({row for place in places if place for row in range(size)[place[0]]})
        if self.rank_key() is None:
            return rows
        own = self._cursor.ranks.rows(size)
        if len(own) != len(rows):
            raise TokenmillError(
                "With Stream(shard=True) each process has rows of its own, but this sharding puts "
                "the same rows on several processes. Shard the rows over all, or use shard=False."
            )
        return own

    def _find_ranks(self) -> None:
        if self._cursor.run.per_rank:
            bind(self._cursor, jax.process_index(), jax.process_count(), "JAX")
