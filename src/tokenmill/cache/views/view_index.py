"""`ViewIndex`: which documents some steps select, as it is worked out, stored and found again."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tokenmill.arrays import Ints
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
from tokenmill.cache.views.erased_copies import (
    Recovery,
    SavedView,
    copies_in,
    group_sketches,
    occurrences,
    sketch_of,
)
from tokenmill.cache.views.group_index import (
    GroupIndex,
    group_block,
    group_view_name,
    one_of_groups,
)
from tokenmill.cache.views.nested_steps import (
    Members,
    block_starts,
)
from tokenmill.cache.views.selection import Selection, fingerprint_of, in_passes, piece_block
from tokenmill.cache.views.steps import Block, Group, Grouping, ViewStep
from tokenmill.cache.views.upsampling import Curve, Upsample
from tokenmill.errors import TokenmillError

BLOCK_DOCUMENTS = 2**18  # frozen: a view's order and its fingerprint depend on it
_MOST_IN_A_BLOCK = 2**24  # copies of documents, which bounds the memory


@dataclass(frozen=True, eq=False)
class ViewIndex:
    """The index of a view, and those that its groups, curves and sketch need. Each is lazy."""

    parts: Parts
    steps: tuple[ViewStep, ...]
    index_dir: Path | None = None
    ranks: int = 1  # the processes that may wait for it
    recovered: Ints | None = None  # how often it holds each of `undecided`, if that was found out

    @cached_property
    def num_documents(self) -> int:
        return self.index.totals["pieces"] if self.steps else self.parts.num_documents

    @cached_property
    def fingerprint(self) -> str:
        if self.steps and self.index.totals["changed"]:
            return fingerprint_of(self.index, self.parts.fingerprint)
        return self.parts.fingerprint

    @cached_property
    def index(self) -> Index:
        folder, undecided = index_folder(self.index_dir, self.parts.fingerprint), self.undecided
        if isinstance(last := self.steps[-1], Group) and self.recovered is None:
            index = self._index_of_group(last)
            # A shared index that was built after an erasure lacks what a group held of that.
            if not len(undecided) or (copies_in(index, undecided) >= self._erased_copies).all():
                return index
        folder /= self.name
        if len(undecided):
            folder = after_erasure(
                folder, np.stack([undecided, self._erased_copies]), reuse=self.recovered is None
            )
        return self._load(folder, self._plan)

    @cached_property
    def name(self) -> str:
        if isinstance(last := self.steps[-1], Group):
            view = ViewIndex(self.parts, self.steps[:-1])
            return group_view_name(
                view._folder("groups", last.grouping.formula.key).name, last.name
            )
        return self._folder("view").name

    def selected(self, whole: ShardStore) -> TokenStore:
        return Selection(whole, self.index, self._block_starts) if self.steps else whole

    @cached_property
    def _block_starts(self) -> Sequence[int]:
        return block_starts(self.steps, self.parts.num_documents, BLOCK_DOCUMENTS)

    def group_index(self, grouping: Grouping) -> GroupIndex:
        formula = grouping.formula

        def plan(start: int, stop: int) -> IndexBlock:
            (counts, left), bounds = self._counts(start, stop), self.parts.store.bounds(start, stop)
            erased = self.in_no_group(grouping)
            counts[erased[slice(*erased.searchsorted([start, stop]))] - start] = 0
            columns, totals = group_block(formula.classes(counts, start), counts, bounds, start)
            return IndexBlock(columns, {**totals, **left})

        folder = after_erasure(self._folder("groups", formula.key), self.parts.erased)
        if folder not in grouping.opened:
            grouping.opened[folder] = GroupIndex(self._load(folder, plan))
        index: GroupIndex = grouping.opened[folder]
        return index

    def in_no_group(self, grouping: Grouping) -> Ints:
        """The erased documents that a new index of the groups cannot place."""
        return self.parts.erased if grouping.formula.reads_values else self.undecided

    def curves(self, step: Upsample) -> tuple[Curve, ...]:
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
        if not len(self.undecided) or self.recovered is not None:
            return False
        return bool((copies_in(self.index, self.undecided) != self._recorded_copies).any())

    @property
    def is_as_before_erasure(self) -> bool:
        """Whether it is certain to hold the places that it would hold with nothing erased."""
        if not len(self.undecided):
            return True
        name = self.name
        if isinstance(last := self.steps[-1], Group):
            view = ViewIndex(self.parts, self.steps[:-1], self.index_dir, self.ranks)
            shared = view.group_index(last.grouping)
            if shared.left is None:
                shared.left = len(shared.names_with_more_than(view.in_no_group(last.grouping)))
            name = one_of_groups(name, shared.left)
        own = Identity(fingerprint_of(self.index, self.parts.fingerprint), self.num_documents)
        return any(
            part.erased.identities.get(label) == own for part, _, label in self._labels(name)
        )

    def sketch(self) -> str:
        """That of a large view is kept. So are those of groups, which are made together."""
        is_shared = "nameless" in self.index.totals  # which only the index of all groups counts
        if isinstance(last := self.steps[-1], Group) and is_shared and self.num_documents:
            view = ViewIndex(self.parts, self.steps[:-1], self.index_dir, self.ranks)
            shared = view.group_index(last.grouping)
            if not shared.sketches:
                held = fingerprint_of(shared.index, self.parts.fingerprint)
                folder = view._folder("sketches", last.grouping.formula.key, held)
                shared.sketches = kept_bytes(folder, lambda: group_sketches(shared)).splitlines()
            return shared.sketches[shared.numbers[last.name]].decode()
        if self.num_documents <= BLOCK_DOCUMENTS:
            return sketch_of(self.index).decode()
        folder = index_folder(self.index_dir, self.parts.fingerprint) / self.fingerprint / "sketch"
        return kept_bytes(folder, lambda: sketch_of(self.index)).decode()

    def as_saved(self, saved: SavedView) -> "ViewIndex":
        """This view, with the erased documents that give it a saved fingerprint, if any do."""
        if not len(self.undecided) or self.fingerprint == saved.fingerprint:
            return self
        counts = self._recovery.counts(saved, self.sketch(), self._known_copies())
        if counts is None:
            return self
        return replace(self, recovered=counts)

    def as_recorded(self) -> "ViewIndex":
        """This view, with the erased documents of a recorded one that has its other documents.

        That is the same view in another spelling, or over the same values stored anew.
        """
        labels = self._labels(self.name)
        if any(isinstance(step, Group) for step in self.steps) or any(
            label in part.erased.identities or label in part.erased.views
            for part, _, label in labels
        ):
            return self
        held: dict[Identity, dict[int, Ints]] = {}
        for part, first, _ in labels:
            for label, identity in part.erased.identities.items():
                if numbers := part.erased.views.get(label):
                    held.setdefault(identity, {})[first] = np.array(numbers, np.int64) + first
        own, found = copies_in(self.index, self.undecided), []
        for (fingerprint, pieces), by_part in held.items():
            counts = occurrences(self.undecided, np.concatenate([*by_part.values()]))
            is_as_large = self.num_documents - own.sum() + counts.sum() == pieces
            if is_as_large and self._recovery.fingerprint(counts) == fingerprint:
                found.append(counts)
        # An index from before the erasure knows better.
        if len(found) != 1 or (own.any() and (own != found[0]).any()):
            return self
        return replace(self, recovered=found[0])

    def _labels(self, index_name: str) -> list[tuple[Part, int, str]]:
        """Each part, with its first document and the label under which it records an index."""
        places = zip(self.parts, self.parts.firsts, strict=False)
        return [(p, at, view_label(self.parts.fingerprint, index_name, at)) for p, at in places]

    @property
    def _recovery(self) -> Recovery:
        whole = self.parts.fingerprint
        return Recovery(
            self.selected(self.parts.store), self.index, self._block_starts, whole, self.undecided
        )

    @cached_property
    def _recorded_copies(self) -> Ints:
        """How often it holds each of `undecided`, as far as `erase` has recorded that."""
        held = [np.empty(0, np.int64)]
        for part, first, label in self._labels(self.name):
            held.append(np.array(part.erased.views.get(label, []), np.int64) + first)
        return occurrences(self.undecided, np.concatenate(held))

    @cached_property
    def _erased_copies(self) -> Ints:
        """The same, from a state if one was loaded, or else with what earlier indexes hold."""
        if self.recovered is not None:
            return self.recovered
        folders = index_folder(self.index_dir, self.parts.fingerprint).glob(f"{self.name}*")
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
        yield from self._copies_in(stored_views(self.index_dir, self.parts.fingerprint))

    def _index_of_group(self, last: Group) -> Index:
        view = ViewIndex(self.parts, self.steps[:-1], self.index_dir, self.ranks)
        shared = view.group_index(last.grouping)
        columns, own = shared.of(last.name)
        changed = not own["pieces"] == own["distinct"] == self.parts.num_documents
        more = {f"after {len(view.steps)}": own["distinct"], "changed": changed}
        return Index(columns, {**shared.totals, **own, **more})

    def _folder(self, kind: str, *more: Any) -> Path:
        """The folder of an index that the steps decide, with anything more."""
        name = f"{kind}-{checksum(to_json([*(step.key() for step in self.steps), *more]))}"
        return index_folder(self.index_dir, self.parts.fingerprint) / name

    def _note(self, folder: Path) -> None:
        fingerprints = (part.fingerprint for part in self.parts)
        note_index_folder(folder.parent, list(zip(fingerprints, self.parts.firsts, strict=False)))

    def _load(self, folder: Path, plan: BlockPlanner) -> Index:
        documents, starts = self.parts.num_documents, self._block_starts
        self._note(folder)
        if self.index_dir:
            self._keep_curves()
        return load_index(folder, documents, plan, BLOCK_DOCUMENTS, ranks=self.ranks, starts=starts)

    def _keep_curves(self) -> None:
        """Put its curves in a loader's folder too, so that `erase` finds them with the indexes."""
        for number, step in enumerate(self.steps):
            if isinstance(step, Members):
                for member in step.members:
                    ViewIndex(member.parts, member.steps, self.index_dir)._keep_curves()
            elif isinstance(step, Upsample):
                view = ViewIndex(self.parts, self.steps[:number], self.index_dir)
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
            view = ".".join(map(str, self.steps))
            raise TokenmillError(
                f"{view} holds more than {_MOST_IN_A_BLOCK:,} copies of {len(counts):,} "
                "neighbouring documents. Repeat them less, and give them more weight in a Mixture."
            )
        return counts, left

    def _plan(self, start: int, stop: int) -> IndexBlock:
        counts, left = self._counts(start, stop)
        held, bounds = in_passes(counts)[0], self.parts.store.bounds(start, stop)
        offsets, ends = bounds.take(held), bounds[1:].take(held)
        columns, totals = piece_block(start + held, offsets, ends - offsets)
        return IndexBlock(columns, {**totals, **left, "changed": int((counts != 1).any())})
