"""A loader's settings, checked."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenmill.cache.reader import Cache, open_cache
from tokenmill.errors import TokenmillError, whole_number
from tokenmill.load.batching.objective import Objective
from tokenmill.load.ordering.block_shuffle import BlockOrder, BlockShuffle
from tokenmill.load.ordering.orders import ExactShuffle, Order, StoredOrder
from tokenmill.load.packing.packer import Packing, spelled
from tokenmill.load.supply import Data
from tokenmill.storage.folder import StorageOptions


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Everything but the ranks."""

    data: Cache | Data
    seq_len: int
    batch_sizes: dict[int, int]
    packing: Packing
    objective: Objective
    layout: str
    position_offset: int
    shuffle: bool | BlockShuffle
    seed: int
    epochs: int | None
    steps: int | None
    drop_last: bool
    index_dir: Path | None

    def __post_init__(self) -> None:
        if not isinstance(self.objective, Objective):
            raise TokenmillError(
                "objective must be tokenmill.CausalLM() or tokenmill.MaskedLM(), "
                f"not {self.objective!r}."
            )
        if not isinstance(self.shuffle, bool | BlockShuffle):
            raise TokenmillError(
                f"shuffle must be True, False or tokenmill.BlockShuffle(), not {self.shuffle!r}."
            )

    def order(self, default_lanes: int) -> Order:
        if isinstance(self.shuffle, bool):
            return ExactShuffle() if self.shuffle else StoredOrder()
        return BlockOrder(
            block_rows=max(self.shuffle.block_tokens // self.seq_len, 1),
            window_blocks=self.shuffle.window_blocks,
            lanes=self.shuffle.lanes or default_lanes,
        )

    def fixed(self, default_lanes: int) -> dict[str, Any]:
        """The settings that cannot change during a run."""
        shuffle = self.shuffle
        return {
            "seq_len": self.seq_len,
            "packing": spelled(self.packing),
            "shuffle": shuffle
            if isinstance(shuffle, bool)
            else spelled(replace(shuffle, lanes=shuffle.lanes or default_lanes)),
            "seed": self.seed,
        }


def open_data(data: Any, split: str | None, storage_options: StorageOptions) -> Cache | Data:
    if isinstance(data, str) or hasattr(data, "__fspath__"):
        return open_cache(data, split, storage_options=storage_options)
    if not isinstance(data, Cache | Data):
        raise TokenmillError(
            "A loader reads a cache, a cache's path or URL, a Mixture or a Stream, "
            f"not a {type(data).__name__}."
        )
    if storage_options or split not in (None, getattr(data, "split", None)):
        raise TokenmillError(
            "split= and storage_options= go with a cache's path or URL, and this data is already "
            "open. Pass them where it is opened, as in open_cache(path, split=...)."
        )
    return data


def run_length(epochs: int | None, steps: int | None) -> tuple[int | None, int | None]:
    if steps is None:
        return None if epochs is None else whole_number("epochs", epochs, least=1), None
    if epochs not in (1, None):
        raise TokenmillError(
            f"epochs={epochs} and steps={steps} both say how long the run is. Pass one of them."
        )
    return None, whole_number("steps", steps, least=1)
