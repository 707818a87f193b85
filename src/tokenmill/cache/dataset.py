"""`Dataset`: some parts, and a selection of their documents.

A cache is one part and all of it, a union has more parts, and a view has steps that select. All of
tokenmill reads these through `Dataset`. Users hold a `Cache`, which wraps one.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial, reduce
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from tokenmill.arrays import Ints
from tokenmill.cache.attributes.reader import AttributeReader
from tokenmill.cache.index import (
    BlockPlanner,
    Index,
    IndexBlock,
    after_erasure,
    index_folder,
    kept_bytes,
    load_index,
    note_index_folder,
    stored_index,
    stored_views,
)
from tokenmill.cache.parts.part import Part
from tokenmill.cache.parts.store import ShardStore, TokenStore
from tokenmill.cache.parts.union import Parts
from tokenmill.cache.stored.erasures import Identity, view_label
from tokenmill.cache.stored.manifest import checksum, to_json
from tokenmill.cache.stored.origins import SourceTable
from tokenmill.cache.views.erased_copies import (
    Recovery,
    SavedView,
    copies_in,
    group_sketches,
    occurrences,
    sketch_of,
)
from tokenmill.cache.views.group_index import GroupIndex, group_block, group_view_name
from tokenmill.cache.views.selection import Selection, fingerprint_of, in_passes, piece_block
from tokenmill.cache.views.steps import (
    Block,
    Formula,
    Group,
    Grouping,
    Members,
    NotErased,
    Shared,
    ViewStep,
    Without,
    any_repeats,
    block_starts,
    sample_draws,
    with_one_draw,
)
from tokenmill.cache.views.upsampling import Curve, SavedCurve, Upsample, with_saved_curve
from tokenmill.errors import TokenmillError, counted, warn

if TYPE_CHECKING:
    import pyarrow as pa

    from tokenmill.tokenization.tokenizer import Tokenizer

BLOCK_DOCUMENTS = 2**18  # frozen: a view's order and its fingerprint depend on it
_MOST_IN_A_BLOCK = 2**24  # copies of documents, which bounds the memory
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
        self._recovered = recovered
        self.parts, self.steps = parts, steps
        self._index_dir, self._ranks = index_dir, ranks
        self.location, self.split = parts.location, parts.split
        self.vocabulary, self.columns = parts.vocabulary, parts.columns

    @classmethod
    def of(cls, part: Part) -> "Dataset":
        return cls(Parts([part]))

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self.parts, self.steps, self._index_dir, 1, self._recovered)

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
            return Dataset(self.parts, self.steps[:-1], self._index_dir)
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
        return self._index.totals["pieces"] if self.steps else self.parts.num_documents

    @cached_property
    def num_tokens(self) -> int:
        return self._index.totals["tokens"] if self.steps else self.parts.num_tokens

    @property
    def distinct_documents(self) -> int:
        """The documents held, without counting a view's copies."""
        return self.documents_left()[-1]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the documents held, however they were chosen or stored."""
        if self.steps and self._index.totals["changed"]:
            return fingerprint_of(self._index, self.parts.fingerprint)
        return self.parts.fingerprint

    @cached_property
    def store(self) -> TokenStore:
        return self._selected(self.parts.store)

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
        return self._selected(self.parts.open_store())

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
        index = self._group_index(grouping)
        grouping.formula.check_count(len(index.numbers))
        if nameless := index.totals["nameless"]:
            text = grouping.formula.text
            warn(
                f"{by} is null for {counted(nameless, 'document')} of {self.location}, which no "
                f"group holds. If that is meant, first choose where({f'{text} IS NOT NULL'!r}). "
                f"To give them a group, group by COALESCE({text}::VARCHAR, 'none')."
            )
        # An index from before an erasure has groups that one on another machine would lack.
        names = index.names_with_more_than(self._in_no_group(grouping))
        steps = {name: (*self.steps, Group(grouping, name)) for name in names}
        return {name: Dataset(self.parts, own, self._index_dir) for name, own in steps.items()}

    def sibling(self, own_name: str, name: str) -> "Dataset | None":
        """Another group of the same view, if this is the group that has `own_name`."""
        if not (self.steps and isinstance(last := self.steps[-1], Group) and last.name == own_name):
            return None
        return Dataset(self.parts, (*self.steps[:-1], replace(last, name=name)), self._index_dir)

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
        fitted = replace(step, curves=self._curves(step))
        return Dataset(self.parts, (*self.steps, fitted), self._index_dir)

    @cached_property
    def group(self) -> tuple[str, str] | None:
        """The key of the first grouping among its steps, and its group's name."""
        for step in self.steps:
            if isinstance(step, Group):
                return checksum(to_json(step.grouping.formula.key)), step.name
        return None

    def indexed_in(self, index_dir: Path | None, ranks: int) -> "Dataset":
        """This dataset, with the index of its selection kept in a loader's folder."""
        if not self.steps or ("_index" in vars(self) and index_dir in (None, self._index_dir)):
            return self
        return Dataset(self.parts, self.steps, index_dir or self._index_dir, ranks, self._recovered)

    @cached_property
    def undecided(self) -> Ints:
        """The erased documents that its steps cannot judge, since they would read the values."""
        erased, steps = self.parts.erased, self.steps
        if any(step.reads_values for step in steps[1:]):
            return erased
        if steps and isinstance(union := steps[0], Members):
            reading = np.array([any(s.reads_values for s in each.steps) for each in union.members])
            return erased.compress(reading[union.firsts.searchsorted(erased, "right") - 1])
        return erased if steps and steps[0].reads_values else erased[:0]

    @property
    def has_unrecorded_index(self) -> bool:
        """Whether its index holds other erased documents than one that is built now would."""
        if not len(self.undecided) or self._recovered is not None:
            return False
        return bool((copies_in(self._index, self.undecided) != self._recorded_copies).any())

    @cached_property
    def sketch(self) -> str | None:
        """What a state needs to outlast the erasure of values that this view reads, if any."""
        if not any(step.reads_values for step in self.steps) or not self._index.totals["changed"]:
            return None
        return self._sketch()

    def as_saved(self, saved: SavedView) -> "Dataset":
        """This view, with the erased documents that give it a saved fingerprint, if any do."""
        if not len(self.undecided) or self.fingerprint == saved.fingerprint:
            return self
        counts = self._recovery.counts(saved, self._sketch(), self._known_copies())
        if counts is None:
            return self
        return Dataset(self.parts, self.steps, self._index_dir, self._ranks, counts)

    def as_recorded(self) -> "Dataset":
        """This view, with the erased documents of a recorded one that has its other documents.

        That is the same view in another spelling, or over the same values stored anew.
        """
        labels = self._labels(self._index_name)
        if self.group or any(label in part.erased.identities for part, _, label in labels):
            return self
        held: dict[Identity, dict[int, Ints]] = {}
        for part, first, _ in labels:
            for label, identity in part.erased.identities.items():
                if numbers := part.erased.views.get(label):
                    held.setdefault(identity, {})[first] = np.array(numbers, np.int64) + first
        own, found = copies_in(self._index, self.undecided), []
        for (fingerprint, pieces), by_part in held.items():
            counts = occurrences(self.undecided, np.concatenate([*by_part.values()]))
            is_as_large = self.num_documents - own.sum() + counts.sum() == pieces
            if is_as_large and self._recovery.fingerprint(counts) == fingerprint:
                found.append(counts)
        # An index from before the erasure knows better.
        if len(found) != 1 or (own.any() and (own != found[0]).any()):
            return self
        return Dataset(self.parts, self.steps, self._index_dir, self._ranks, found[0])

    def with_curve(self, saved: SavedCurve | None) -> "Dataset":
        """This view, upsampled on the curve that it had before some percentiles were erased."""
        steps = with_saved_curve(self.steps, saved) if saved else self.steps
        if steps is self.steps:
            return self
        return Dataset(self.parts, steps, self._index_dir, self._ranks)

    def is_same_view(self, other: "Dataset") -> bool:
        same_parts = self.parts.fingerprint == other.parts.fingerprint
        return same_parts and bool(other.steps) and self._index_name == other._index_name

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
        after = [self._index.totals[f"after {number}"] for number in range(len(self.steps))]
        return [self.parts.num_documents, *after]

    def _selected(self, whole: ShardStore) -> TokenStore:
        return Selection(whole, self._index, self._block_starts) if self.steps else whole

    @cached_property
    def _block_starts(self) -> Sequence[int]:
        return block_starts(self.steps, self.parts.num_documents, BLOCK_DOCUMENTS)

    @cached_property
    def _index_name(self) -> str:
        if isinstance(last := self.steps[-1], Group):
            view = Dataset(self.parts, self.steps[:-1])
            return group_view_name(
                view._folder("groups", last.grouping.formula.key).name, last.name
            )
        return self._folder("view").name

    def _labels(self, index_name: str) -> list[tuple[Part, int, str]]:
        """Each part, with its first document and the label under which it records an index."""
        places = zip(self.parts, self.parts.firsts, strict=False)
        return [(p, at, view_label(self.parts.fingerprint, index_name, at)) for p, at in places]

    @property
    def _recovery(self) -> Recovery:
        whole = self.parts.fingerprint
        return Recovery(self.store, self._index, self._block_starts, whole, self.undecided)

    @cached_property
    def _recorded_copies(self) -> Ints:
        """How often it holds each of `undecided`, as far as `erase` has recorded that."""
        held = [np.empty(0, np.int64)]
        for part, first, label in self._labels(self._index_name):
            held.append(np.array(part.erased.views.get(label, []), np.int64) + first)
        return occurrences(self.undecided, np.concatenate(held))

    @cached_property
    def _erased_copies(self) -> Ints:
        """The same, from a state if one was loaded, or else with what earlier indexes hold."""
        if self._recovered is not None:
            return self._recovered
        folders = index_folder(self._index_dir, self.parts.fingerprint).glob(f"{self._index_name}*")
        return reduce(np.maximum, self._copies_in(folders), self._recorded_copies)

    def _copies_in(self, folders: Iterable[Path]) -> Iterator[Ints]:
        for index in filter(None, (stored_index(each, BLOCK_DOCUMENTS) for each in folders)):
            with suppress(TokenmillError):  # it is damaged
                yield copies_in(index, self.undecided)

    def _known_copies(self) -> Iterator[Ints]:
        """How often any known view holds each of `undecided`. One may be this by another name."""
        yield self._recorded_copies
        for part, first in zip(self.parts, self.parts.firsts, strict=False):
            for held in part.erased.views.values():
                yield occurrences(self.undecided, np.array(held, np.int64) + first)
        yield from self._copies_in(stored_views(self._index_dir, self.parts.fingerprint))

    def _sketch(self) -> str:
        """That of a large view is kept. So are those of groups, which are made together."""
        is_shared = "nameless" in self._index.totals  # which only the index of all groups counts
        if isinstance(last := self.steps[-1], Group) and is_shared and self.num_documents:
            view = Dataset(self.parts, self.steps[:-1], self._index_dir, self._ranks)
            shared = view._group_index(last.grouping)
            if not shared.sketches:
                held = fingerprint_of(shared.index, self.parts.fingerprint)
                folder = view._folder("sketches", last.grouping.formula.key, held)
                shared.sketches = kept_bytes(folder, lambda: group_sketches(shared)).splitlines()
            return shared.sketches[shared.numbers[last.name]].decode()
        if self.num_documents <= BLOCK_DOCUMENTS:
            return sketch_of(self._index).decode()
        folder = index_folder(self._index_dir, self.parts.fingerprint) / self.fingerprint / "sketch"
        return kept_bytes(folder, lambda: sketch_of(self._index)).decode()

    @cached_property
    def _index(self) -> Index:
        folder, undecided = index_folder(self._index_dir, self.parts.fingerprint), self.undecided
        if isinstance(last := self.steps[-1], Group) and self._recovered is None:
            index = self._index_of_group(last)
            # A shared index that was built after an erasure lacks what a group held of that.
            if not len(undecided) or (copies_in(index, undecided) >= self._erased_copies).all():
                return index
        folder /= self._index_name
        if len(undecided):
            folder = after_erasure(
                folder, np.stack([undecided, self._erased_copies]), reuse=self._recovered is None
            )
        return self._load(folder, self._plan)

    def _index_of_group(self, last: Group) -> Index:
        view = Dataset(self.parts, self.steps[:-1], self._index_dir, self._ranks)
        shared = view._group_index(last.grouping)
        columns, own = shared.of(last.name)
        changed = not own["pieces"] == own["distinct"] == self.parts.num_documents
        more = {f"after {len(view.steps)}": own["distinct"], "changed": changed}
        return Index(columns, {**shared.totals, **own, **more})

    def _folder(self, kind: str, *more: Any) -> Path:
        """The folder of an index that the steps decide, with anything more."""
        name = f"{kind}-{checksum(to_json([*(step.key() for step in self.steps), *more]))}"
        return index_folder(self._index_dir, self.parts.fingerprint) / name

    def _note(self, folder: Path) -> None:
        fingerprints = (part.fingerprint for part in self.parts)
        note_index_folder(folder.parent, list(zip(fingerprints, self.parts.firsts, strict=False)))

    def _load(self, folder: Path, plan: BlockPlanner) -> Index:
        documents, starts = self.parts.num_documents, self._block_starts
        self._note(folder)
        if self._index_dir:
            self._keep_curves()
        return load_index(
            folder, documents, plan, BLOCK_DOCUMENTS, ranks=self._ranks, starts=starts
        )

    def _in_no_group(self, grouping: Grouping) -> Ints:
        """The erased documents that a new index of the groups cannot place."""
        return self.parts.erased if grouping.formula.reads_values else self.undecided

    def _group_index(self, grouping: Grouping) -> GroupIndex:
        formula = grouping.formula

        def plan(start: int, stop: int) -> IndexBlock:
            (counts, left), bounds = self._counts(start, stop), self.parts.store.bounds(start, stop)
            erased = self._in_no_group(grouping)
            counts[erased[slice(*erased.searchsorted([start, stop]))] - start] = 0
            columns, totals = group_block(formula.classes(counts, start), counts, bounds, start)
            return IndexBlock(columns, {**totals, **left})

        folder = after_erasure(self._folder("groups", formula.key), self.parts.erased)
        if folder not in grouping.opened:
            grouping.opened[folder] = GroupIndex(self._load(folder, plan))
        index: GroupIndex = grouping.opened[folder]
        return index

    def _curves(self, step: Upsample) -> tuple[Curve, ...]:
        """A step's curves for this view. They are fitted once, and kept beside the indexes."""

        def blocks() -> Iterator[tuple[int, Ints, Ints]]:
            for start, stop in pairwise([*self._block_starts, self.parts.num_documents]):
                lengths = np.diff(self.parts.store.bounds(start, stop))
                yield start, self._counts(start, stop)[0], lengths

        folder = self._folder("curves", step.key())
        for part, _, label in self._labels(folder.name):
            if recorded := part.erased.curves.get(label):  # fitted before some values were erased
                return msgspec.json.decode(recorded, type=tuple[Curve, ...])
        self._note(folder)
        folder = after_erasure(folder, self.parts.erased)
        fitted = kept_bytes(folder, lambda: to_json(step.fit(blocks)))
        return msgspec.json.decode(fitted, type=tuple[Curve, ...])

    def _keep_curves(self) -> None:
        """Put its curves in a loader's folder too, so that `erase` finds them with the indexes."""
        for number, step in enumerate(self.steps):
            if isinstance(step, Members):
                for member in step.members:
                    Dataset(*member, self._index_dir)._keep_curves()
            elif isinstance(step, Upsample):
                view = Dataset(self.parts, self.steps[:number], self._index_dir)
                folder = view._folder("curves", replace(step, curves=()).key())
                view._note(folder)
                kept_bytes(after_erasure(folder, self.parts.erased), partial(to_json, step.curves))

    def _counts(self, start: int, stop: int) -> tuple[Ints, dict[str, int]]:
        """The copies of each document of a block, and how many documents each step has left."""
        counts, left, block = np.ones(stop - start, np.int64), {}, Block(start)
        own = slice(*self.undecided.searchsorted([start, stop]))
        erased = self.undecided[own] - start
        copies = self._erased_copies[own] if len(erased) else erased
        counts[erased] = 0
        for number, step in enumerate(self.steps):
            counts = step.apply(counts, block)
            left[f"after {number}"] = int(np.count_nonzero(counts) + np.count_nonzero(copies))
        counts[erased] = copies
        if counts.sum() > _MOST_IN_A_BLOCK:
            raise TokenmillError(
                f"{self} holds more than {_MOST_IN_A_BLOCK:,} copies of {len(counts):,} "
                "neighbouring documents. Repeat them less, and give them more weight in a Mixture."
            )
        return counts, left

    def _plan(self, start: int, stop: int) -> IndexBlock:
        counts, left = self._counts(start, stop)
        held, bounds = in_passes(counts)[0], self.parts.store.bounds(start, stop)
        offsets, ends = bounds.take(held), bounds[1:].take(held)
        columns, totals = piece_block(start + held, offsets, ends - offsets)
        return IndexBlock(columns, {**totals, **left, "changed": int((counts != 1).any())})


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
