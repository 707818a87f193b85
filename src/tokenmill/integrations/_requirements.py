"""What a trainer requires of a run, checked before it trains."""

import copy
import os
import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from tokenmill.errors import TokenmillError
from tokenmill.load.loader import Loader, cursor_of
from tokenmill.load.packing.concat import Windows
from tokenmill.load.packing.one_per_row import SplitDocuments, Truncate
from tokenmill.load.run.run import Run
from tokenmill.load.run.stage_run import StageRun
from tokenmill.recipe.opening import load_recipe
from tokenmill.recipe.variants import parse_settings

LoaderOrRecipe: TypeAlias = str | os.PathLike[str] | Loader


def as_loader(data: LoaderOrRecipe) -> Loader:
    """A loader, from a recipe's path if need be. `--set KEY=VALUE` may follow that path."""
    if isinstance(data, str) and (flags := re.search(r"\s--set\b", data)):
        text = re.sub(r"(--set)=", r"\1 ", data[flags.start() :])
        words = shlex.split(text)
        if set(words[::2]) != {"--set"} or len(words) % 2:
            raise TokenmillError(f"Only `--set KEY=VALUE` may follow a recipe's path, in {data!r}.")
        return load_recipe(data[: flags.start()].strip(), overrides=parse_settings(words[1::2]))
    if isinstance(data, str | os.PathLike):
        return load_recipe(data)
    cursor_of(data, "An adapter takes a recipe's path or")
    return data


def for_evaluation(loader: Loader) -> Loader:
    """A copy at step 0 that pads its last batch, so that no held-out row is left out."""
    loader = copy.copy(loader)  # it may be the training loader too
    cursor_of(loader).pad_last_batch()
    loader.seek(0)
    return loader


def packs_isolated_documents(run: Run) -> bool:
    """Whether some row holds several documents that the model must keep apart."""
    return any(stage.isolated and packs_documents(stage) for stage in run.stages)


def packs_documents(stage: StageRun) -> bool:
    """Whether a row may hold several documents."""
    one_a_row = SplitDocuments | Truncate | Windows
    return not all(isinstance(each, one_a_row) for each in stage.context.packings)


def needs_boundaries(stage: StageRun) -> bool:
    """Whether a model that takes each row for one plain sequence would go wrong."""
    if stage.config.layout == "varlen":
        return True
    masked = stage.config.objective.bidirectional
    return stage.isolated and (masked or packs_documents(stage))


def require_next_tokens(run: Run, trainer: str) -> None:
    for config in run.configs:
        if config.objective.bidirectional or config.seq_len != config.input_len:
            raise TokenmillError(
                f"The adapter for {trainer} gives next-token targets, which "
                f"{type(config.objective).__name__} has none of. Use CausalLM."
            )


def require_shifted(run: Run, trainer: str) -> None:
    """Refuse a loader that does not give inputs and targets, with positions from 0."""
    for config in run.configs:
        if config.layout != "shifted":
            raise TokenmillError(f'{trainer} needs layout="shifted", not "{config.layout}".')
        if config.position_offset or config.extras:
            name = "extras" if config.extras else "position_offset"
            raise TokenmillError(f"{trainer} has no use for {name}=. Leave it out.")


def require_one_state(run: Run, trainer: str) -> None:
    if run.per_rank:
        raise TokenmillError(
            f"The adapter for {trainer} saves one state for all ranks, and with Stream(shard=True) "
            "each has its own. Use shard=False, or build a cache."
        )


def require_vocabulary(run: Run, size: int, option: str) -> None:
    if size < (needed := max(stage.context.vocabulary.size for stage in run.stages)):
        raise TokenmillError(
            f"The data has {needed:,} token ids, and {option} is {size:,}. Raise it."
        )


class Phase(NamedTuple):
    """Steps whose batches have one shape."""

    steps: range
    batch_size: int
    seq_len: int


def phases(run: Run, start: int, stop: int) -> Iterator[Phase]:
    firsts = [start, *(each.step for each in run.schedule.phases if start < each.step < stop)]
    for first, end in zip(firsts, [*firsts[1:], stop], strict=True):
        if first < end:
            seq_len = run.stage_at(first).config.input_len
            yield Phase(range(first, end), run.schedule.batch_size(first), seq_len)


def require_length(run: Run, stop: int, option: str) -> None:
    if run.steps is not None and stop > run.steps:
        raise TokenmillError(
            f"{option} asks for {stop:,} steps, and the loader has {run.steps:,}. Lower it, or "
            "raise the loader's steps= or epochs=."
        )


def require_same(
    name: str, wanted: int, option: str, phase: Phase, *, steps_option: str | None = None
) -> None:
    """Refuse a phase whose `batch_size` or `seq_len` is not the one that a trainer was given."""
    if (own := getattr(phase, name)) != wanted:
        first, keyword = phase.steps.start, name.replace("batch", "global_batch")
        later = f", or end this job there with {steps_option} and resume" if steps_option else ""
        raise TokenmillError(
            f"From step {first:,} the loader has {keyword}={own}, and {option} is {wanted}. "
            f"Make them agree{later if first else ''}."
        )
