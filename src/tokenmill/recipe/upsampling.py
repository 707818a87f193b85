"""A table's `groups` and `upsample`, which apply after every filter so that budgets hold.

Without `tokens`, a budget is what the run takes from its source. To learn that, the run is first
planned on views that are not upsampled, and each stage is given the result as its `takes`.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenmill.cache.cache import Cache, open_dataset
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.views.upsampling import Budget
from tokenmill.errors import TokenmillError, count_of_tokens
from tokenmill.load.inspection import rows_by_source
from tokenmill.load.mixtures.mixture import Mixture
from tokenmill.load.mixtures.rules import Rule, Temperature, UniMax
from tokenmill.load.run.run import Run
from tokenmill.recipe.schema import Recipe, SourceTable, Takes, UpsampleTable, Weights

_SPARE_ROWS = 2  # for the rounding of weights, so that no source begins a second epoch
_GIVE_TOKENS = 'Give upsample its own budget, as in {percentile = "percentile", tokens = "2T"}.'


def grouped_and_upsampled(
    view: Cache, table: Recipe | SourceTable, stage: Recipe, name: str | None, by_epochs: bool
) -> Cache | Mixture:
    """What a table makes of its filtered view. `name` is its whole name as a source.

    `by_epochs` says that this source, or one that holds it, asks for epochs.
    """
    index_dir = Path(stage.index_dir) if stage.index_dir else None
    dataset = open_dataset(view)
    dataset = Dataset(dataset.parts, dataset.steps, index_dir)
    if table.groups is not None:
        prefix = "" if name is None else f"{name}/"
        return _mixture_of_groups(dataset, table, stage, prefix, by_epochs)
    if (upsample := table.upsample) is None:
        return view
    if upsample.tokens is not None:
        return Cache(_upsampled(dataset, upsample, upsample.tokens))
    assert stage.takes is not None
    if not stage.takes.budgets:
        return view
    return Cache(_upsampled(dataset, upsample, stage.takes.budgets[name]))


def awaits_takes(stage: Recipe) -> bool:
    """Whether a stage has an `upsample` whose budget the run has yet to give."""
    return stage.takes is None and bool([*_without_tokens([stage], None)])


def takes_of(run: Run, stages: Sequence[Recipe]) -> list[Takes]:
    """What a run takes from the sources that lack a budget. Stages with one view share it."""
    needed, rows_tokens = Counter[Any](), Counter[Any]()
    taken: list[dict[tuple[str | None, str], int]] = []
    for stage, planned in zip(stages, run.stages, strict=True):
        taken.append(own := {})
        if not (names := list(_without_tokens([stage], None))):
            continue
        if planned.config.steps is None:
            raise TokenmillError(
                "upsample has no tokens, and the run has no steps or tokens to take them from. "
                + _GIVE_TOKENS
            )
        rows = rows_by_source(planned, planned.position(planned.config.steps))
        least = rows
        if (
            tokens := planned.config.tokens
        ):  # the same for any batch size, so a resume may change it
            least = rows_by_source(planned, -(-tokens // planned.config.seq_len))
        for name, source in planned.sources.items():
            if any(each in (None, name) or str(name).startswith(f"{each}/") for each in names):
                if not source.packing.packs_pieces:
                    raise TokenmillError(
                        "This packing leaves tokens out, so the run does not say how many "
                        f"upsample is to give. {_GIVE_TOKENS}"
                    )
                key = name, source.reader.fingerprint
                own[key] = -(-least[name] * source.reader.num_tokens // source.packer.num_rows)
                rows_tokens[key] += (rows[name] + _SPARE_ROWS) * planned.config.seq_len
        needed.update(own)
    _refuse_other_views(run, taken)
    budgets = {key: Budget(count, max(count, rows_tokens[key])) for key, count in needed.items()}
    return [
        Takes({key[0]: own[key] for key in own}, {key[0]: budgets[key] for key in own})
        for own in taken
    ]


def _refuse_other_views(run: Run, taken: Sequence[Collection[tuple[str | None, str]]]) -> None:
    """Refuse stages that upsample one cache through different views. No cap would hold for both."""
    by_cache: dict[str, list[set[tuple[str | None, str]]]] = {}
    for stage, keys in zip(run.stages, taken, strict=True):
        own: dict[str, set[tuple[str | None, str]]] = {}
        for key in keys:
            for part in stage.sources[key[0]].reader.parts:
                own.setdefault(part.fingerprint, set()).add(key)
        for cache, views in own.items():
            if any(not (views <= other or other <= views) for other in by_cache.get(cache, ())):
                raise TokenmillError(
                    "Two stages upsample different views of one cache, or one view under two "
                    "names, so max_repeats would hold in each and not in the run. Give them the "
                    f"same source. To accept more repeats: {_GIVE_TOKENS}"
                )
            by_cache.setdefault(cache, []).append(views)


def _without_tokens(tables: list[Recipe | SourceTable], name: str | None) -> Iterator[str | None]:
    """The names of the tables in or below the last one whose `upsample` has no budget."""
    table = tables[-1]
    if table.upsample and table.upsample.tokens is None:
        by_epochs = any(isinstance(each, SourceTable) and each.epochs for each in tables)
        if by_epochs or any(map(_follows_sizes, tables[:-1])):
            raise TokenmillError(
                f"What the run takes from {name!r} depends on its size, and upsample would take "
                f"its size from the run. Give the sources weights as numbers. Or: {_GIVE_TOKENS}"
            )
        yield name
    for key, source in (table.sources or {}).items():
        yield from _without_tokens([*tables, source], key if name is None else f"{name}/{key}")


def _follows_sizes(mixture: Recipe | SourceTable) -> bool:
    weights = {0: mixture.weights} | (mixture.schedule or {})
    weighed = [each for each in (mixture.sources or {}).values() if not each.epochs]
    if isinstance(mixture.weights, UniMax):
        return True
    return len(weighed) > 1 and not all(isinstance(each, dict) for each in weights.values())


def _mixture_of_groups(
    dataset: Dataset, table: Recipe | SourceTable, stage: Recipe, prefix: str, by_epochs: bool
) -> Mixture:
    assert table.groups is not None
    groups = _groups(dataset, table.groups)
    keys = table.given("weights", "schedule", "max_epochs", "allow_changes")
    plain = Mixture(groups, **keys)  # which checks the keys
    if (upsample := table.upsample) is None:
        return plain

    # Rules must see the groups' sizes as they are before upsampling, so they become numbers here.
    sizes = {name: group.num_tokens for name, group in groups.items()}
    given = {0: table.weights} | (table.schedule or {})
    schedule = {step: _from_sizes(each, sizes) for step, each in given.items()}
    keys = {key: keys[key] for key in keys.keys() - {"weights", "schedule"}}
    budgets: Mapping[str, Any]
    if upsample.tokens is None:
        assert stage.takes is not None
        if not stage.takes.budgets:
            return Mixture(groups, schedule=schedule, **keys)
        taken = {name: stage.takes.tokens[prefix + name] for name in groups}
        budgets = {name: stage.takes.budgets[prefix + name] for name in groups}
    else:
        taken = budgets = _divided(upsample.tokens, schedule, sizes)
    # A group that the run takes nothing from may be left with no documents.
    groups = _groups(_upsampled(dataset, upsample, budgets, by=table.groups), table.groups)

    def of_groups(numbers: Mapping[str, float]) -> dict[str, float]:
        return {name: numbers[name] for name in groups if name in numbers}

    schedule = {
        step: of_groups(each if isinstance(each, dict) else taken)
        for step, each in schedule.items()
    }
    # Each group passes its budget a little, so only its size gives all the same number of passes.
    if by_epochs:
        schedule = {0: {name: group.num_tokens for name, group in groups.items()}}
    if isinstance(table.max_epochs, dict):
        keys["max_epochs"] = of_groups(table.max_epochs)
    return Mixture(groups, schedule=schedule, **keys)


def _groups(dataset: Dataset, by: str) -> dict[str, Cache]:
    if not (groups := Cache(dataset).groups(by)):
        dataset.require_documents()
        raise TokenmillError(f"There are no groups: {by} is null for every document.")
    return groups


def _from_sizes(weights: Weights | None, sizes: Mapping[str, int]) -> Weights:
    """Numbers in place of any weights that depend only on the sizes."""
    if weights is None:
        return {name: float(size) for name, size in sizes.items()}
    return weights.weights(sizes) if isinstance(weights, Temperature) else weights


def _divided(
    tokens: Any, schedule: Mapping[int, dict[str, float] | Rule], sizes: Mapping[str, int]
) -> dict[str, int]:
    """Each group's part of a budget that was given."""
    if len(schedule) > 1:
        raise TokenmillError(
            "Under a schedule, the groups' budgets depend on the run. Leave tokens out of upsample."
        )
    total, weights = count_of_tokens(tokens), schedule[0]
    if isinstance(weights, UniMax):
        limits = {name: weights.max_epochs * size for name, size in sizes.items()}
        if (most := math.fsum(limits.values())) < total:
            raise TokenmillError(
                f"Under {weights}, the groups can give at most {most:,.0f} tokens, and upsample "
                f"asks for {total:,}. Ask for fewer, or raise max_epochs."
            )
        weights = weights.divide(total, limits)
    assert isinstance(weights, dict)
    whole = math.fsum(weights.values())
    return {name: math.ceil(total * each / whole) for name, each in weights.items() if each}


def _upsampled(
    dataset: Dataset, table: UpsampleTable, tokens: Any, by: str | None = None
) -> Dataset:
    settings = table.given("drop", "max_repeats", "seed")
    return dataset.upsample(table.percentile, tokens, by=by, **settings)
