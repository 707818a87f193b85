"""`Dataset`: some parts, and a selection of their documents.

A cache is one part and all of it, a union has more parts, and a view has steps that select. All of
tokenmill reads these through `Dataset`. Users hold a `Cache`, which wraps one.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.cache.attributes.reader import AttributeReader
from tokenmill.cache.parts.part import Part
from tokenmill.cache.parts.store import TokenStore
from tokenmill.cache.parts.union import Parts
from tokenmill.cache.stored.manifest import checksum, to_json
from tokenmill.cache.stored.origins import SourceTable
from tokenmill.cache.views.erased_copies import (
    SavedView,
)
from tokenmill.cache.views.formulas import Formula
from tokenmill.cache.views.nested_steps import (
    Shared,
    Without,
    any_repeats,
    sample_draws,
    with_one_draw,
)
from tokenmill.cache.views.steps import Group, Grouping, NotErased, ViewStep
from tokenmill.cache.views.upsampling import SavedCurve, Upsample, with_saved_curve
from tokenmill.cache.views.view_index import ViewIndex
from tokenmill.errors import TokenmillError, counted, warn

if TYPE_CHECKING:
    import pyarrow as pa

    from tokenmill.tokenization.tokenizer import Tokenizer

_MOST_STEPS_TRIED = 8  # to explain a changed view, since each try builds an index


class Dataset:
    """Reads as one cache of just its documents would. A selection is worked out on first use.

    A function that takes a user's `Cache` or path calls `open_dataset` once, and passes this on.
    """

    def __init__(
        self,
        parts: Parts,
        steps: tuple[ViewStep, ...] = (),
        index_dir: Path | None = None,
        ranks: int = 1,
        recovered: Ints | None = None,
    ) -> None:
        """The selection's index goes in `index_dir`. `ranks` processes may wait for it.

        `recovered` is how often it holds each of `undecided`, if a loader's state has said so.
        """
        self._view = ViewIndex(parts, steps, index_dir, ranks, recovered)
        self.parts, self.steps = parts, steps
        self.location, self.split = parts.location, parts.split
        self.vocabulary, self.columns = parts.vocabulary, parts.columns

    @classmethod
    def of(cls, part: Part) -> "Dataset":
        return cls(Parts([part]))

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self.parts, self.steps, self._view.index_dir, 1, self._view.recovered)

    def __str__(self) -> str:
        return ".".join(map(str, self.steps))

    @property
    def whole(self) -> "Dataset":
        """All the documents of its parts."""
        return Dataset(self.parts) if self.steps else self

    @cached_property
    def without_erased(self) -> "Dataset":
        """What a job reads: the documents that are not erased. Only a loader wants the others."""
        if not len(self.parts.erased) or self.with_erased is not self:
            return self
        return self.then(NotErased(self.parts.erased))

    @property
    def with_erased(self) -> "Dataset":
        """The dataset before `without_erased`. An erasure does not change its fingerprint."""
        if self.steps and isinstance(self.steps[-1], NotErased):
            return Dataset(self.parts, self.steps[:-1], self._view.index_dir)
        return self

    @property
    def part(self) -> Part:
        """Its only part, for what cannot work on a union."""
        if len(self.parts) > 1:
            raise TokenmillError(
                f"This works on one cache, and {self.location} are a union. Do it for each "
                "member, or make them one cache with `tokenmill copy`."
            )
        return self.parts[0]

    @cached_property
    def num_documents(self) -> int:
        return self._view.num_documents

    @cached_property
    def num_tokens(self) -> int:
        return self._view.index.totals["tokens"] if self.steps else self.parts.num_tokens

    @property
    def distinct_documents(self) -> int:
        """The documents held, without counting a view's copies."""
        return self.documents_left()[-1]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the documents held, however they were chosen or stored."""
        return self._view.fingerprint

    @cached_property
    def store(self) -> TokenStore:
        return self._view.selected(self.parts.store)

    @property
    def attributes(self) -> AttributeReader:
        """The attributes as they are now. Each use looks for new ones, so hold on to the result."""
        return _SelectedAttributes(self) if self.steps else AttributeReader(self.parts)

    @property
    def sources(self) -> SourceTable:
        return self.parts.sources

    @property
    def tokenizer_files(self) -> dict[str, bytes]:
        return self.parts.widest.tokenizer_files

    @property
    def tokenizer(self) -> "Tokenizer":
        return self.parts.widest.tokenizer

    def open_store(self) -> TokenStore:
        """A new store for one pass. The pages that it keeps in memory are freed with it."""
        return self._view.selected(self.parts.open_store())

    def then(self, step: ViewStep) -> "Dataset":
        """The view that one more step makes."""
        return Dataset(self.parts, (*self.steps, step))

    def without(self, other: "Dataset") -> "Dataset":
        """The view of the documents that another dataset, which shares some parts, lacks."""
        shared = self.parts.shared_with(other.parts)
        same = self.parts.fingerprint == other.parts.fingerprint and len(shared) == 1
        if same:
            return self.then(Without.of(other.steps, self.steps))
        return self.then(Without((Shared(other.parts, other.steps, shared),)))

    def groups(self, by: str) -> dict[str, "Dataset"]:
        """A view for each value of an attribute or an expression. One index serves them all."""
        grouping = Grouping(Formula.of(by, self.whole.attributes, "VARCHAR"))
        index = self._view.group_index(grouping)
        grouping.formula.check_count(len(index.numbers))
        if nameless := index.totals["nameless"]:
            text = grouping.formula.text
            warn(
                f"{by} is null for {counted(nameless, 'document')} of {self.location}, which no "
                f"group holds. If that is meant, first choose where({f'{text} IS NOT NULL'!r}). "
                f"To give them a group, group by COALESCE({text}::VARCHAR, 'none')."
            )
        # An index from before an erasure has groups that one on another machine would lack.
        names = index.names_with_more_than(self._view.in_no_group(grouping))
        steps = {name: (*self.steps, Group(grouping, name)) for name in names}
        return {name: Dataset(self.parts, own, self._view.index_dir) for name, own in steps.items()}

    def sibling(self, own_name: str, name: str) -> "Dataset | None":
        """Another group of the same view, if this is the group that has `own_name`."""
        if not (self.steps and isinstance(last := self.steps[-1], Group) and last.name == own_name):
            return None
        return Dataset(
            self.parts, (*self.steps[:-1], replace(last, name=name)), self._view.index_dir
        )

    def upsample(
        self, percentile: str, tokens: Any, *, by: str | None = None, **settings: Any
    ) -> "Dataset":
        """The view of `Cache.upsample`. With `by`, each group meets its own entry of `tokens`."""
        if any_repeats(self.steps):
            raise TokenmillError(
                f"upsample decides how often each document comes, and {self} repeats some "
                "already. Upsample a view without repeats."
            )
        attributes = self.whole.attributes
        groups = None if by is None else Formula.of(by, attributes, "VARCHAR")
        step = Upsample.of(Formula.of(percentile, attributes, "DOUBLE"), groups, tokens, **settings)
        fitted = replace(step, curves=self._view.curves(step))
        return Dataset(self.parts, (*self.steps, fitted), self._view.index_dir)

    @cached_property
    def group(self) -> tuple[str, str] | None:
        """The key of the first grouping among its steps, and its group's name."""
        for step in self.steps:
            if isinstance(step, Group):
                return checksum(to_json(step.grouping.formula.key)), step.name
        return None

    def indexed_in(self, index_dir: Path | None, ranks: int) -> "Dataset":
        """This dataset, with the index of its selection kept in a loader's folder."""
        if not self.steps or (
            "index" in vars(self._view) and index_dir in (None, self._view.index_dir)
        ):
            return self
        return Dataset(
            self.parts, self.steps, index_dir or self._view.index_dir, ranks, self._view.recovered
        )

    @property
    def undecided(self) -> Ints:
        """The erased documents that its steps cannot judge, since they would read the values."""
        return self._view.undecided

    @property
    def has_unrecorded_index(self) -> bool:
        return self._view.has_unrecorded_index

    @property
    def is_as_before_erasure(self) -> bool:
        return self._view.is_as_before_erasure

    @cached_property
    def sketch(self) -> str | None:
        """What a state needs to outlast the erasure of values that this view reads, if any."""
        if (
            not any(step.reads_values for step in self.steps)
            or not self._view.index.totals["changed"]
        ):
            return None
        return self._view.sketch()

    def as_saved(self, saved: SavedView) -> "Dataset":
        """This view, with the erased documents that give it a saved fingerprint, if any do."""
        return self._with_index(self._view.as_saved(saved))

    def as_recorded(self) -> "Dataset":
        """This view, with the erased documents that `erase` recorded for it in another spelling."""
        return self._with_index(self._view.as_recorded())

    def with_curve(self, saved: SavedCurve | None) -> "Dataset":
        """This view, upsampled on the curve that it had before some percentiles were erased."""
        steps = with_saved_curve(self.steps, saved) if saved else self.steps
        if steps is self.steps:
            return self
        return Dataset(self.parts, steps, self._view.index_dir, self._view.ranks)

    def is_same_view(self, other: "Dataset") -> bool:
        same_parts = self.parts.fingerprint == other.parts.fingerprint
        return same_parts and bool(other.steps) and self._view.name == other._view.name

    def with_split(self, split: str) -> "Dataset":
        """All of another split."""
        return Dataset(self.parts.with_split(split))

    def other_splits(self) -> list["Dataset"]:
        return [self.with_split(name) for name in self.parts.splits if name != self.split]

    def require_documents(self) -> None:
        """Refuse a view that is empty, and say why it is."""
        if self.steps and not self.num_documents:
            left = self.documents_left()
            last = left.index(0) - 1
            advice = "`tokenmill info` lists the attributes' values."
            if erased := len(self.undecided):
                advice += (
                    f" If it held only some of the {counted(erased, 'erased document')}, take it "
                    "out of the run. To keep a run's order instead, run `tokenmill erase CACHE "
                    "--index-dir FOLDER` with the indexes that the run had before the erasure."
                )
            raise TokenmillError(
                f"The view of {self.location} is empty: {self.steps[last]} keeps none of "
                f"{'its' if last == 0 else 'the remaining'} {left[last]:,} documents. {advice}"
            )

    def verify(self) -> None:
        """Read every file of every member, and raise an error for the first damaged one."""
        for member in {member.location: member for member in self.parts.members}.values():
            member.verify()

    def change_that_gives(self, fingerprint: str) -> str | None:
        """Advice on the one change to a view, if any, that gives it a saved fingerprint."""
        steps = self.steps
        if len(steps) > _MOST_STEPS_TRIED:
            return None
        changes = {}
        if any(draw.number for draw in sample_draws(steps)):
            changes["give each sample that has no seed seed=0"] = with_one_draw(steps)
        for number, step in enumerate(steps):
            advice = (
                f"leave out {step}. A recipe's top-level filter holds in every stage, so move it "
                "into the stages that had it. To take documents out from here on, use Exclude"
            )
            changes[advice] = steps[:number] + steps[number + 1 :]
        for advice, changed in changes.items():
            with suppress(TokenmillError):  # a later step may fail on what another left out
                if Dataset(self.parts, changed).fingerprint == fingerprint:
                    return f"To continue that run, {advice}."
        return None

    def documents_left(self) -> list[int]:
        """The distinct documents before the first step, and after each."""
        after = [self._view.index.totals[f"after {number}"] for number in range(len(self.steps))]
        return [self.parts.num_documents, *after]

    def _with_index(self, view: ViewIndex) -> "Dataset":
        if view is self._view:
            return self
        return Dataset(self.parts, self.steps, view.index_dir, view.ranks, view.recovered)


class _SelectedAttributes(AttributeReader):
    """The attributes of a view's documents, in its order."""

    def __init__(self, view: Dataset) -> None:
        super().__init__(view.parts)
        self._view = view

    @property
    def num_documents(self) -> int:
        return self._view.num_documents

    def digest(self, name: str) -> str:
        return checksum(to_json([super().digest(name), self._view.fingerprint]))

    def read(self, names: Sequence[str], start: int, stop: int) -> "pa.Table":
        return self.take(names, np.arange(start, min(stop, self.num_documents)))

    def take(self, names: Sequence[str], documents: Ints) -> "pa.Table":
        return super().take(names, self._view.store.numbers(documents))
