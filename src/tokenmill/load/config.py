"""A loader's settings as the user gave them, and the checked config of each of its stages."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.cache.cache import Cache, open_cache
from tokenmill.errors import TokenmillError, count_of_tokens, naming, one_of, switch, whole_number
from tokenmill.load.batching.exclude import Exclude
from tokenmill.load.batching.layouts import LAYOUTS, chosen_extras
from tokenmill.load.batching.objective import Objective
from tokenmill.load.batching.rows import Transform
from tokenmill.load.choices import chosen, chosen_transforms, serialize
from tokenmill.load.frozen import LONGER_ROWS
from tokenmill.load.ordering.orders import (
    BlockOrder,
    BlockShuffle,
    ExactShuffle,
    Order,
    StoredOrder,
)
from tokenmill.load.packing.packer import BasePacking
from tokenmill.load.schedule import Ramp, batch_sizes_of, is_ramp_table
from tokenmill.load.source import CompositeData, Source
from tokenmill.load.stages.stage import Stage
from tokenmill.load.tables import from_table
from tokenmill.option_names import option
from tokenmill.storage.folder import Location, StorageOptions


@dataclass(frozen=True, kw_only=True)
class LoaderSettings:
    """Every keyword of `Loader` but its ranks, not yet checked. `Loader` documents them."""

    data: Cache | CompositeData | Location | Sequence[Stage]
    seq_len: int | None = None
    global_batch_size: int | Mapping[int, int] | Ramp | None = None
    packing: BasePacking | str | Mapping[str, Any] | None = None
    transforms: Sequence[Transform | Exclude] = ()
    objective: Objective | str | Mapping[str, Any] | None = None
    layout: str = "transformers"
    extras: Sequence[str] = ()
    position_offset: int | None = None
    shuffle: bool | BlockShuffle | Mapping[str, Any] = True
    balance_attention: bool = False
    seed: int = 0
    epochs: int | float | None = 1
    steps: int | None = None
    tokens: int | float | str | None = None
    drop_last: bool = True
    split: str | None = None
    storage_options: StorageOptions = None
    verify_checksums: bool = True
    index_dir: Location | None = None


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The checked settings of a run, or of one of its stages."""

    data: Cache | Source | CompositeData
    seq_len: int  # of the packed rows
    input_len: int  # the loader's `seq_len`, which is less if the objective shortens rows
    batch_sizes: dict[int, int]  # from each step on
    ramp: Ramp | None  # if they come from one
    packing: BasePacking
    packing_given: bool  # if not, it is concat, and a source with a loss mask is packed whole
    transforms: tuple[Transform, ...]
    exclusions: tuple[Exclude, ...]
    objective: Objective
    layout: str
    extras: tuple[str, ...]
    position_offset: int | None  # None if it was not given: 0, but the Trainer asks its model
    shuffle: bool | BlockShuffle
    balance_attention: bool
    seed: int
    epochs: int | None
    steps: int | None
    tokens: int | None  # a stage that has begun has turned it into `steps`
    drop_last: bool
    index_dir: Path | None
    lanes: int  # BlockShuffle's default: the largest batch size that the run began with
    source_names: tuple[str | None, ...] = (None,)  # of all the stages
    allow_repeats: bool = False  # a stage's own keyword
    last: bool = True  # no stage follows
    replays: bool = False  # follow a state's mixture as it was saved, to look at that run
    processes: int = 1  # about how many are starting this run at once

    @classmethod
    def of(cls, given: LoaderSettings) -> "RunConfig":
        """Check the settings of one stage, and open its data."""
        required = {"seq_len": given.seq_len, "global_batch_size": given.global_batch_size}
        if missing := [option(key) for key, value in required.items() if value is None]:
            raise TokenmillError(f"A loader needs {' and '.join(missing)}.")
        index_dir, offset = given.index_dir, given.position_offset
        if not isinstance(index_dir, str | os.PathLike | None):
            raise TokenmillError(f"index_dir must be a folder's path, not {index_dir!r}.")
        if offset is not None:
            offset = whole_number("position_offset", offset, least=0)

        objective = chosen("objective", "causal_lm" if given.objective is None else given.objective)
        input_len = whole_number("seq_len", given.seq_len, least=2)
        seq_len = objective.packed_length(input_len)
        transforms, exclusions = chosen_transforms(given.transforms)

        epochs, steps, tokens = _run_length(given)
        size: Any = given.global_batch_size
        if is_ramp_table(size):
            size = from_table(Ramp, "global_batch_size", size)
        rows = None if tokens is None else Fraction(tokens, seq_len)
        batch_sizes = batch_sizes_of(size, steps, rows)

        return cls(
            data=_open_data(given),
            seq_len=seq_len,
            input_len=input_len,
            batch_sizes=batch_sizes,
            ramp=size if isinstance(size, Ramp) else None,
            packing=chosen("packing", "concat" if given.packing is None else given.packing),
            packing_given=given.packing is not None,
            transforms=transforms,
            exclusions=exclusions,
            objective=objective,
            extras=chosen_extras(given.extras),
            layout=one_of("layout", given.layout, LAYOUTS),
            position_offset=offset,
            shuffle=_shuffle(given.shuffle),
            balance_attention=switch("balance_attention", given.balance_attention),
            seed=whole_number("seed", given.seed, least=0),
            epochs=epochs,
            steps=steps,
            tokens=tokens,
            drop_last=switch("drop_last", given.drop_last),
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

    def finished_at(self, step: int) -> bool:
        """Whether a state at this step of the stage leaves nothing of it to change."""
        return not self.last and self.steps is not None and step >= self.steps

    def saved(self) -> dict[str, Any]:
        """The settings that cannot change during a run, as a state holds them."""
        shuffle: Any = self.shuffle
        if not isinstance(shuffle, bool):
            shuffle = serialize(replace(shuffle, lanes=shuffle.lanes or self.lanes))
        longer = {} if self.seq_len == self.input_len else {LONGER_ROWS: self.seq_len}
        own = {"packing": serialize(self.packing), "shuffle": shuffle, "seed": self.seed}
        return {"seq_len": self.input_len} | own | longer


def _open_data(given: LoaderSettings) -> Cache | Source | CompositeData:
    data: Any = given.data
    split, storage_options, verify = given.split, given.storage_options, given.verify_checksums
    if isinstance(data, str | list | tuple) or hasattr(data, "__fspath__"):
        return open_cache(data, split, storage_options=storage_options, verify_checksums=verify)
    if not isinstance(data, Cache | Source | CompositeData):
        raise TokenmillError(
            "A loader reads a cache, a cache's path or URL, a Mixture or a Stream, "
            f"not a {type(data).__name__}."
        )
    if isinstance(data, Source) and (data.composite or data.epochs):
        raise TokenmillError(
            "A Source that has epochs, or holds a Mixture, goes inside a Mixture. Give the loader "
            "the data itself, and its own epochs=."
        )
    if storage_options or verify is not True or split not in (None, getattr(data, "split", None)):
        raise TokenmillError(
            "split=, storage_options= and verify_checksums= go with a cache's path or URL, and "
            "this data is already open. Pass them where it is opened, as in "
            "open_cache(path, split=...)."
        )
    return data


def stage_configs(given: LoaderSettings) -> list[RunConfig]:
    """A config for each stage of a loader. Plain data is one stage."""
    if not isinstance(given.data, Stage | list | tuple):
        return [RunConfig.of(given)]
    stages = [given.data] if isinstance(given.data, Stage) else given.data
    if not stages or not all(isinstance(stage, Stage) for stage in stages):
        raise TokenmillError(
            "A list given to a loader holds its stages, each a tokenmill.Stage(data, ...). To read "
            "several caches as one, pass tokenmill.open_cache([...]); to mix them by weight, a "
            "tokenmill.Mixture."
        )
    _refuse_unused_length(given, stages)
    # A stage's transforms replace the loader's, but the loader's exclusions hold in every stage.
    transforms, exclusions = chosen_transforms(given.transforms)
    defaults = replace(given, transforms=transforms)
    configs: list[RunConfig] = []
    for number, stage in enumerate(stages):
        last = number == len(stages) - 1
        with in_stage(number, len(stages)):
            config = RunConfig.of(_stage_settings(stage, defaults, last=last))
            allow_repeats = switch("allow_repeats", stage.allow_repeats)
            if not last and config.steps is None and config.tokens is None:
                raise TokenmillError(
                    f"Every stage but the last needs {option('steps')} or {option('tokens')}."
                )
        configs.append(
            replace(
                config,
                exclusions=exclusions + config.exclusions,
                allow_repeats=allow_repeats,
                last=last,
                lanes=configs[0].lanes if configs else config.lanes,
            )
        )
    return configs


def _stage_settings(stage: Stage, defaults: LoaderSettings, *, last: bool) -> LoaderSettings:
    """The loader's settings, with those that the stage gives in their place."""
    if _has_length(stage):
        defaults = replace(defaults, epochs=1, steps=None, tokens=None)
    elif not last:  # only the last stage can take the loader's epochs
        defaults = replace(defaults, epochs=1)
    own = {key: value for key, value in vars(stage).items() if value is not None}
    own.pop("allow_repeats", None)  # a loader has no such setting
    return replace(defaults, **own)


def _has_length(stage: Stage) -> bool:
    return (stage.steps, stage.tokens, stage.epochs) != (None, None, None)


def _refuse_unused_length(given: LoaderSettings, stages: Sequence[Stage]) -> None:
    """Refuse a length that no stage takes as its default. It was meant for the whole run."""
    if not all(map(_has_length, stages)):
        return
    if named := _lengths_given(given):
        raise TokenmillError(
            f"{named[0]} is only a default for the stages, and each has a length of its own. The "
            "run is as long as its stages together, so leave it out."
        )


def in_stage(number: int, count: int) -> AbstractContextManager[None]:
    """Name the stage in an error, if there are several."""
    return naming(f"In stage {number + 1} of {count}") if count > 1 else nullcontext()


def _lengths_given(given: LoaderSettings) -> list[str]:
    """The settings that limit the run's length, as a message names them."""
    epochs = None if given.epochs in (1, math.inf) else given.epochs
    lengths = {"epochs": epochs, "steps": given.steps, "tokens": given.tokens}
    return [option(key, text=str(value)) for key, value in lengths.items() if value is not None]


def _run_length(given: LoaderSettings) -> tuple[int | None, int | None, int | None]:
    """The run's epochs, steps and tokens. One of them is set, or none if the run is endless."""
    if len(named := _lengths_given(given)) > 1:
        raise TokenmillError(
            f"{' and '.join(named)} both say how long the run is. Pass one of them."
        )
    if given.steps is not None:
        return None, whole_number("steps", given.steps, least=1), None
    if given.tokens is not None:
        return None, None, count_of_tokens(given.tokens)
    if given.epochs in (None, math.inf):
        return None, None, None
    return whole_number("epochs", given.epochs, least=1), None, None


def _shuffle(shuffle: Any) -> bool | BlockShuffle:
    if isinstance(shuffle, Mapping):
        return from_table(BlockShuffle, "shuffle", shuffle)
    if not isinstance(shuffle, bool | np.bool_ | BlockShuffle):
        raise TokenmillError(
            f"shuffle must be True, False or tokenmill.BlockShuffle(), not {shuffle!r}."
        )
    return shuffle if isinstance(shuffle, BlockShuffle) else bool(shuffle)
