"""A run's one config: every keyword of a loader but its ranks, checked."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.cache.cache import Cache, open_cache
from tokenmill.errors import TokenmillError, message_of, one_of, switch, whole_number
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
from tokenmill.load.sampling.sampler import SampledData
from tokenmill.load.sampling.source import Source
from tokenmill.load.schedule import Ramp, batch_sizes_of, is_ramp_table
from tokenmill.load.stages.stage import Stage
from tokenmill.load.tables import arguments
from tokenmill.option_names import option
from tokenmill.storage.folder import StorageOptions


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The settings of a run, or of one of its stages. `Loader` documents them."""

    data: Cache | Source | SampledData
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
    def of(cls, given: Mapping[str, Any]) -> "RunConfig":
        """The config that a loader's keywords describe."""
        if missing := [key for key in ("seq_len", "global_batch_size") if given[key] is None]:
            raise TokenmillError(f"A loader needs {'= and '.join(missing)}=.")
        index_dir, offset = given["index_dir"], given["position_offset"]
        if not isinstance(index_dir, str | os.PathLike | None):
            raise TokenmillError(f"index_dir must be a folder's path, not {index_dir!r}.")
        named = "causal_lm" if given["objective"] is None else given["objective"]
        objective = chosen("objective", named)
        seq_len = whole_number("seq_len", given["seq_len"], least=2)
        transforms, exclusions = chosen_transforms(given["transforms"])
        length = _run_length(given)
        rows = length["tokens"] and Fraction(length["tokens"], objective.packed_length(seq_len))
        if is_ramp_table(size := given["global_batch_size"]):
            size = Ramp(**arguments("global_batch_size", Ramp, dict(size), ()))
        batch_sizes = batch_sizes_of(size, length["steps"], rows)
        return cls(
            data=_open(
                given["data"], given["split"], given["storage_options"], given["verify_checksums"]
            ),
            seq_len=objective.packed_length(seq_len),
            input_len=seq_len,
            batch_sizes=batch_sizes,
            ramp=size if isinstance(size, Ramp) else None,
            packing=chosen("packing", "concat" if given["packing"] is None else given["packing"]),
            packing_given=given["packing"] is not None,
            transforms=transforms,
            exclusions=exclusions,
            objective=objective,
            extras=chosen_extras(given["extras"]),
            layout=one_of("layout", given["layout"], LAYOUTS),
            position_offset=None
            if offset is None
            else whole_number("position_offset", offset, least=0),
            shuffle=_shuffle(given["shuffle"]),
            balance_attention=switch("balance_attention", given["balance_attention"]),
            seed=whole_number("seed", given["seed"], least=0),
            **length,
            drop_last=switch("drop_last", given["drop_last"]),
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


def _open(
    data: Any, split: str | None, storage_options: StorageOptions, verify: bool
) -> Cache | Source | SampledData:
    if isinstance(data, str) or hasattr(data, "__fspath__"):
        return open_cache(data, split, storage_options=storage_options, verify_checksums=verify)
    if not isinstance(data, Cache | Source | SampledData):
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


def stage_configs(given: Mapping[str, Any]) -> list[RunConfig]:
    """A config for each stage of a loader. Plain data is one stage."""
    stages = given["data"] if isinstance(given["data"], list | tuple) else [given["data"]]
    if len(stages) == 1 and not isinstance(stages[0], Stage) and stages is not given["data"]:
        return [RunConfig.of(given)]
    if not stages or not all(isinstance(stage, Stage) for stage in stages):
        raise TokenmillError(
            "A list given to a loader holds its stages, each a tokenmill.Stage(data, ...). To read "
            "several caches at once, pass a tokenmill.Mixture."
        )
    _refuse_unused_length(given, stages)
    configs: list[RunConfig] = []
    transforms, exclusions = chosen_transforms(given["transforms"])
    for number, stage in enumerate(stages):
        own = {key: value for key, value in vars(stage).items() if value is not None}
        last = number == len(stages) - 1
        lengths = {"steps": None, "tokens": None, "epochs": 1}
        if not own.keys() & lengths.keys():
            lengths = {} if last else {"epochs": 1}
        with in_stage(number, len(stages)):
            config = RunConfig.of({**given, "transforms": transforms, **lengths, **own})
            repeats = switch("allow_repeats", stage.allow_repeats)
            own_exclusions = exclusions + config.exclusions
            config = replace(config, exclusions=own_exclusions, allow_repeats=repeats)
            if not last and config.steps is None and config.tokens is None:
                raise TokenmillError(
                    f"Every stage but the last needs {option('steps')} or {option('tokens')}."
                )
        configs.append(replace(config, last=last, lanes=(configs or [config])[0].lanes))
    return configs


def _refuse_unused_length(given: Mapping[str, Any], stages: Sequence[Stage]) -> None:
    """A length that no stage takes was meant for the whole run."""
    if any((stage.steps, stage.tokens, stage.epochs) == (None, None, None) for stage in stages):
        return
    for key in ("steps", "tokens", "epochs"):
        if given[key] is not None and (key != "epochs" or given[key] not in (1, math.inf)):
            raise TokenmillError(
                f"{option(key, text=str(given[key]))} is only a default for the stages, and each "
                "has a length of its own. The run is as long as its stages together, so leave it "
                "out."
            )


@contextmanager
def in_stage(number: int, count: int) -> Iterator[None]:
    """Name the stage in an error, if there are several."""
    try:
        yield
    except TokenmillError as error:
        if count == 1:
            raise
        raise TokenmillError(f"In stage {number + 1} of {count}: {message_of(error)}") from None


def _run_length(given: Mapping[str, Any]) -> dict[str, Any]:
    epochs, steps, tokens = given["epochs"], given["steps"], given["tokens"]
    epochs = None if isinstance(epochs, float) and epochs == math.inf else epochs
    lengths = {"epochs": None if epochs == 1 else epochs, "steps": steps, "tokens": tokens}
    if len(named := [option(k, text=str(v)) for k, v in lengths.items() if v is not None]) > 1:
        raise TokenmillError(
            f"{' and '.join(named)} both say how long the run is. Pass one of them."
        )
    if steps is None and tokens is None and epochs is not None:
        return lengths | {"epochs": whole_number("epochs", epochs, least=1)}
    return lengths | {
        "steps": None if steps is None else whole_number("steps", steps, least=1),
        "tokens": None if tokens is None else _count_of_tokens(tokens),
    }


def _count_of_tokens(value: Any) -> int:
    text = str(value).replace("_", "").strip().upper()
    if found := re.fullmatch(r"(\d{1,20}\.?\d{0,20}(?:E\+?\d\d?)?) ?([KMBT]?)", text):
        count = Fraction(found[1]) * 1000 ** " KMBT".index(found[2] or " ")
        if count.denominator == 1 and 0 < count < 2**60:
            return int(count)
    raise TokenmillError(
        f'tokens must be a whole number, or one such as "500M", "1.5B" or "8T", not {value!r}.'
    )


def _shuffle(shuffle: Any) -> bool | BlockShuffle:
    if isinstance(shuffle, Mapping):
        return BlockShuffle(**arguments("shuffle", BlockShuffle, dict(shuffle), ()))
    if not isinstance(shuffle, bool | np.bool_ | BlockShuffle):
        raise TokenmillError(
            f"shuffle must be True, False or tokenmill.BlockShuffle(), not {shuffle!r}."
        )
    return shuffle if isinstance(shuffle, BlockShuffle) else bool(shuffle)
