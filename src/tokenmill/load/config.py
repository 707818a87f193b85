"""A run's one config: every keyword of a loader but its ranks, checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenmill.cache.reader import Cache, open_cache
from tokenmill.errors import TokenmillError, one_of, whole_number
from tokenmill.load.batching.causal import CausalLM
from tokenmill.load.batching.layouts import LAYOUTS
from tokenmill.load.batching.objective import Objective
from tokenmill.load.batching.rows import Transform
from tokenmill.load.choices import CHOICES, PLAIN_PACKINGS, serialize
from tokenmill.load.ordering.block_shuffle import BlockOrder, BlockShuffle
from tokenmill.load.ordering.orders import ExactShuffle, Order, StoredOrder
from tokenmill.load.packing.packer import BasePacking
from tokenmill.load.sampler import Dataset
from tokenmill.load.schedule import batch_sizes_of
from tokenmill.storage.folder import StorageOptions


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The settings of a run. `Loader` documents them."""

    data: Cache | Dataset
    seq_len: int
    batch_sizes: dict[int, int]  # from each step on
    packing: BasePacking
    transforms: tuple[Transform, ...]
    objective: Objective
    layout: str
    position_offset: int | None  # None if it was not given: 0, but the Trainer asks its model
    shuffle: bool | BlockShuffle
    seed: int
    epochs: int | None
    steps: int | None
    drop_last: bool
    index_dir: Path | None
    lanes: int  # BlockShuffle's default: the largest batch size that the run began with
    processes: int = 1  # about how many are starting this run at once

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "RunConfig":
        """The config that a loader's keywords describe."""
        epochs, steps = _run_length(given["epochs"], given["steps"])
        batch_sizes, index_dir = batch_sizes_of(given["global_batch_size"]), given["index_dir"]
        offset = given["position_offset"]
        return cls(
            data=_open(
                given["data"], given["split"], given["storage_options"], given["verify_checksums"]
            ),
            seq_len=whole_number("seq_len", given["seq_len"], least=2),
            batch_sizes=batch_sizes,
            packing=_packing(given["packing"]),
            transforms=_transforms(given["transforms"]),
            objective=_objective(given["objective"]),
            layout=one_of("layout", given["layout"], LAYOUTS),
            position_offset=None
            if offset is None
            else whole_number("position_offset", offset, least=0),
            shuffle=_shuffle(given["shuffle"]),
            seed=whole_number("seed", given["seed"], least=0),
            epochs=epochs,
            steps=steps,
            drop_last=given["drop_last"],
            index_dir=None if index_dir is None else Path(index_dir).expanduser().absolute(),
            lanes=max(batch_sizes.values()),
        )

    @cached_property
    def order(self) -> Order:
        if isinstance(self.shuffle, bool):
            return ExactShuffle() if self.shuffle else StoredOrder()
        return BlockOrder(
            block_rows=max(self.shuffle.block_tokens // self.seq_len, 1),
            window_blocks=self.shuffle.window_blocks,
            lanes=self.shuffle.lanes or self.lanes,
        )

    def saved(self) -> dict[str, Any]:
        """The settings that cannot change during a run, as a state holds them."""
        shuffle: Any = self.shuffle
        if not isinstance(shuffle, bool):
            shuffle = serialize(replace(shuffle, lanes=shuffle.lanes or self.lanes))
        packing = serialize(self.packing)
        return {"seq_len": self.seq_len, "packing": packing, "shuffle": shuffle, "seed": self.seed}


def _open(
    data: Any, split: str | None, storage_options: StorageOptions, verify: bool
) -> Cache | Dataset:
    if isinstance(data, str) or hasattr(data, "__fspath__"):
        return open_cache(data, split, storage_options=storage_options, verify_checksums=verify)
    if not isinstance(data, Cache | Dataset):
        raise TokenmillError(
            "A loader reads a cache, a cache's path or URL, a Mixture or a Stream, "
            f"not a {type(data).__name__}."
        )
    if storage_options or verify is not True or split not in (None, getattr(data, "split", None)):
        raise TokenmillError(
            "split=, storage_options= and verify_checksums= go with a cache's path or URL, and "
            "this data is already open. Pass them where it is opened, as in "
            "open_cache(path, split=...)."
        )
    return data


def _run_length(epochs: int | None, steps: int | None) -> tuple[int | None, int | None]:
    if steps is None:
        return None if epochs is None else whole_number("epochs", epochs, least=1), None
    if epochs not in (1, None):
        raise TokenmillError(
            f"epochs={epochs} and steps={steps} both say how long the run is. Pass one of them."
        )
    return None, whole_number("steps", steps, least=1)


def _packing(packing: Any) -> BasePacking:
    if isinstance(packing, str) and packing in PLAIN_PACKINGS:
        packing = CHOICES["packing"][packing]()
    if not isinstance(packing, BasePacking):
        raise TokenmillError(
            f"packing must be one of {', '.join(PLAIN_PACKINGS)}, or Concat(...), BestFit(...), "
            f"Windows(stride=...), SentencePairs(...) or a Packing of your own, not {packing!r}."
        )
    return packing


def _objective(objective: Any) -> Objective:
    if not isinstance(objective, Objective | None):
        raise TokenmillError(
            "objective must be tokenmill.CausalLM(), tokenmill.MaskedLM() or an Objective of your "
            f"own, not {objective!r}."
        )
    return CausalLM() if objective is None else objective


def _transforms(transforms: Any) -> tuple[Transform, ...]:
    if not isinstance(transforms, Sequence) or any(
        isinstance(each, type | Objective) or not callable(each) for each in transforms
    ):
        raise TokenmillError(
            "transforms must be a list of functions, or callable objects, that each take a "
            f"batch's Rows and edit them, not {transforms!r}."
        )
    return tuple(transforms)


def _shuffle(shuffle: Any) -> bool | BlockShuffle:
    if not isinstance(shuffle, bool | BlockShuffle):
        raise TokenmillError(
            f"shuffle must be True, False or tokenmill.BlockShuffle(), not {shuffle!r}."
        )
    return shuffle
