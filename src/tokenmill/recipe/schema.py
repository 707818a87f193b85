"""A recipe as typed values. Each class is a kind of TOML table, and each field is one of its keys.

A key that was left out is None, or an empty tuple. The defaults are those of `Loader`, `Mixture`,
`Stage` and `open_cache`, which also document the keys.
"""

from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Self, TypeAlias

from tokenmill.arrays import Ints
from tokenmill.cache.views.upsampling import Budget
from tokenmill.errors import TokenmillError
from tokenmill.load.batching.exclude import Exclude
from tokenmill.load.batching.objective import Objective
from tokenmill.load.batching.rows import Transform
from tokenmill.load.mixtures.rules import Rule
from tokenmill.load.ordering.orders import BlockShuffle
from tokenmill.load.packing.packer import BasePacking
from tokenmill.load.schedule import Ramp

CachePath: TypeAlias = str | tuple[str, ...]  # a path or URL; for a union, a glob or several
Weights: TypeAlias = dict[str, float] | Rule


@dataclass(frozen=True, kw_only=True)
class Table:
    def given(self, *only: str) -> dict[str, Any]:
        """The keys that were not left out, with their values: all of them, or `only` these."""
        return {
            field.name: getattr(self, field.name)
            for field in fields(self)
            if (not only or field.name in only) and getattr(self, field.name) != field.default
        }


@dataclass(frozen=True, kw_only=True)
class SampleTable(Table):
    fraction: float
    seed: int | None = None
    key: str | list[str] | None = None


@dataclass(frozen=True, kw_only=True)
class UpsampleTable(Table):
    percentile: str
    tokens: int | float | str | None = None
    drop: float | None = None
    max_repeats: int | None = None
    seed: int | None = None


class Takes(NamedTuple):
    """What a run takes from the sources whose `upsample` has no `tokens`, by their names.

    Both are empty while the run is planned to find that out.
    """

    tokens: dict[str | None, int]  # in one stage
    budgets: dict[str | None, Budget]  # in all the stages that have the same view


@dataclass(frozen=True, kw_only=True)
class ViewTable(Table):
    """The keys that make a view, in the order in which they apply.

    A table gives each filter once. They are tuples since a stage or a command can add more.
    """

    view: tuple["ViewTable", ...] = ()
    select: tuple[list[int] | Ints, ...] = ()
    where: tuple[str, ...] = ()
    sample: SampleTable | None = None
    without: tuple["ViewTable", ...] = ()
    repeat: float | str | None = None

    def in_order(self) -> list["ViewTable"]:
        """The named views that it begins with, and then itself."""
        return [*(each for named in self.view for each in named.in_order()), self]


@dataclass(frozen=True, kw_only=True)
class SourceTable(ViewTable):
    """One entry of `[sources]`: a cache, or a mixture of `sources` of its own."""

    path: CachePath | None = None
    groups: str | None = None
    upsample: UpsampleTable | None = None
    sources: "dict[str, SourceTable] | None" = None
    weights: Weights | None = None
    schedule: dict[int, Weights] | None = None
    max_epochs: float | dict[str, float] | None = None
    epochs: float | None = None
    split: str | None = None
    attributes_dir: str | None = None
    storage_options: dict[str, Any] | None = None
    verify_checksums: bool | None = None
    packing: BasePacking | None = None
    transforms: list[Transform | Exclude] | None = None


@dataclass(frozen=True, kw_only=True)
class _StageKeys(Table):
    """The keys that a stage may give, and the recipe too as a default for its stages."""

    data: CachePath | None = None
    seq_len: int | None = None
    global_batch_size: int | dict[int, int] | Ramp | None = None
    packing: BasePacking | None = None
    transforms: list[Transform | Exclude] | None = None
    objective: Objective | None = None
    shuffle: bool | BlockShuffle | None = None
    balance_attention: bool | None = None
    epochs: int | float | None = None
    steps: int | None = None
    tokens: int | float | str | None = None
    split: str | None = None
    sources: dict[str, SourceTable] | None = None
    weights: Weights | None = None
    schedule: dict[int, Weights] | None = None
    max_epochs: float | dict[str, float] | None = None
    allow_changes: bool | None = None
    groups: str | None = None
    upsample: UpsampleTable | None = None
    takes: Takes | None = None  # no key: `with_takes` fills it in

    @property
    def has_length(self) -> bool:
        return (self.epochs, self.steps, self.tokens) != (None, None, None)

    @property
    def names_caches(self) -> bool:
        return self.data is not None or self.sources is not None

    def with_length(
        self,
        *,
        epochs: float | None = None,
        steps: int | None = None,
        tokens: float | str | None = None,
    ) -> Self:
        """A copy with this length in place of its own. With no argument, it has none."""
        return replace(self, epochs=epochs, steps=steps, tokens=tokens)


@dataclass(frozen=True, kw_only=True)
class StageTable(ViewTable, _StageKeys):
    """One `[[stages]]` table."""

    allow_repeats: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Recipe(ViewTable, _StageKeys):
    """The whole file, or the keys that a command's flags give."""

    layout: str | None = None
    extras: list[str] | None = None
    position_offset: int | None = None
    seed: int | None = None
    drop_last: bool | None = None
    attributes_dir: str | None = None
    storage_options: dict[str, Any] | None = None
    verify_checksums: bool | None = None
    index_dir: str | None = None
    stages: tuple[StageTable, ...] = ()
    views: dict[str, Any] | None = None  # resolving has put each wherever it is named

    def amended(self, changes: "Recipe | StageTable") -> "Recipe":
        """A copy with a stage's or a command's keys. Filters add up; other keys are replaced."""
        given = changes.given()
        given.pop("allow_repeats", None)  # only a stage has it
        return replace(
            replace(self, **given),
            view=self.view + changes.view,
            select=self.select + changes.select,
            where=self.where + changes.where,
            without=self.without + changes.without,
        )

    def by_stage(self) -> list["Recipe"]:
        """For each stage, a recipe of that stage alone, with this one's keys as its defaults."""
        stages = self.stages or (StageTable(),)
        return [self._of_stage(stage, number) for number, stage in enumerate(stages, 1)]

    def _of_stage(self, stage: StageTable, number: int) -> "Recipe":
        defaults = replace(self, stages=())
        if stage.names_caches:
            defaults = replace(defaults, data=None, sources=None, weights=None, schedule=None)
            defaults = replace(defaults, groups=None, upsample=None)
        merged = defaults.amended(stage)
        if merged.sources is None:
            return merged

        sources = merged.sources
        if stage.sources is None and len(self.stages) > 1:
            _refuse_shared_epochs(sources)
        # With weights of its own, it has only the sources that it names.
        if stage.weights and isinstance(stage.weights, dict) and stage.sources is None:
            if self.schedule and stage.schedule is None:
                raise TokenmillError(
                    f"Stage {number} has weights, which the recipe's own schedule would "
                    "replace. Move the schedule into the stages that are to follow it."
                )
            named = set(stage.weights)
            for later in (merged.schedule or {}).values():
                named |= set(later if isinstance(later, dict) else sources)
            named |= {name for name, source in sources.items() if source.epochs}
            sources = {name: source for name, source in sources.items() if name in named}
            weights = {name: 0.0 for name in sources if not sources[name].epochs} | stage.weights
            merged = replace(merged, sources=sources, weights=weights)
        if isinstance(merged.max_epochs, dict):
            unused = set(self.sources or ()) - set(sources)
            caps = {name: cap for name, cap in merged.max_epochs.items() if name not in unused}
            merged = replace(merged, max_epochs=caps)
        return merged


def _refuse_shared_epochs(sources: dict[str, SourceTable]) -> None:
    for name, source in sources.items():
        if source.epochs is not None:
            raise TokenmillError(
                f"The source {name!r} has epochs, which could mean the run's or each stage's. "
                "List it under [stages.sources], in each stage that is to make those passes."
            )
        _refuse_shared_epochs(source.sources or {})
