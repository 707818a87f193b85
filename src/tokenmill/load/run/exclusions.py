"""A run's exclusions: the sources that each `Exclude` applies to, and the steps in which it holds.

A state remembers those steps, so an exclusion that is added on resuming holds only from there.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, islice
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.cache.cache import Cache, open_dataset
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.parts.union import Parts, covering_parts
from tokenmill.cache.stored.manifest import checksum
from tokenmill.cache.views.selection import Selection
from tokenmill.cache.views.steps import Select
from tokenmill.errors import TokenmillError, counted
from tokenmill.load.batching.exclude import Exclude, ExcludedDocuments
from tokenmill.load.config import RunConfig
from tokenmill.load.frozen import LaterExclusion, SavedExclusion, StepRange
from tokenmill.load.mixtures.mixture import Mixture
from tokenmill.load.source import Source
from tokenmill.load.tables import suggestion

_NEVER = 2**62
# In numbers that are hashed, to find which erased documents a saved exclusion had.
_MOST_HASHED, _COST_OF_A_TRY = 2**26, 2**10
_IF_ERASED = (
    " If they were hits of a search, it no longer finds those that have been erased. Then give "
    "that Exclude all the erased documents too, as in "
    "Exclude([*(hit.document for hit in hits), *cache.erased], cache=cache)."
)


@dataclass(frozen=True)
class Exclusion:
    """Some documents of one source of one stage."""

    documents: Ints | Dataset  # ascending numbers, or a view without copies
    saved: SavedExclusion
    erased: Ints  # all the erased documents of the source's cache
    merged: int = 1  # how many Excludes have these same documents

    def may_be(self, was: SavedExclusion | LaterExclusion) -> bool:
        """Whether it may be a saved one, but for documents that have been erased since."""
        lost = was.documents - self.saved.documents
        if isinstance(self.documents, Dataset):
            undecided = len(self.documents.undecided)
            return undecided > 0 and abs(lost) <= undecided
        erased = np.setdiff1d(self.erased, self.documents).tolist()
        if not erased:  # it lists them all, which is how a user says that some were among them
            return len(self.erased) > 0 and 0 <= -lost <= len(self.erased)
        # A search no longer finds the hits in erased documents.
        if not 0 < lost <= len(erased):
            return False
        if not self.saved.documents:
            return True
        tries = max(_MOST_HASHED // (was.documents + _COST_OF_A_TRY), 1)
        return any(
            _digest(np.sort(np.append(self.documents, chosen), kind="stable")) == was.digest
            for chosen in islice(combinations(erased, lost), tries)
        )

    def holds_at(self, step: int) -> bool:
        return within(self.saved.followed, step)

    def holds(self, documents: Ints) -> NDArray[np.bool_]:
        own: Any = self.documents
        if not self.saved.documents:
            return np.zeros(len(documents), bool)
        own = cast(Selection, own.store).number_column if isinstance(own, Dataset) else own
        found: Ints = own[np.maximum(own.searchsorted(documents, side="right") - 1, 0)]
        return found == documents  # type: ignore[no-any-return]

    def steps_with(self, others: list[StepRange], first: int, stop: int | None) -> list[StepRange]:
        """Some steps, and those from `first` to `stop` in which this holds."""
        own = _clipped(self.saved.followed, first, _NEVER if stop is None else stop)
        return _merged([*others, *own])

    def tokens(self, whole: Dataset) -> int:
        if isinstance(self.documents, Dataset):
            return self.documents.num_tokens
        starts, ends = whole.store.spans(self.documents)
        return int((ends - starts).sum())


def exclusions_of(configs: Sequence[RunConfig]) -> list[list[Exclusion]]:
    """Each stage's exclusions, as they were asked for."""
    stages = [_sources(config.data) for config in configs]
    scopes: dict[Exclude, list[tuple[int, str | None]]] = {}
    for number, (config, sources) in enumerate(zip(configs, stages, strict=True)):
        if config.exclusions and not sources:
            raise TokenmillError(
                "A stream's documents have no numbers, so none can be excluded. Build a cache "
                "with tokenmill.build."
            )
        for name, source in sources.items():
            for exclude in (*config.exclusions, *source.exclusions):
                scopes.setdefault(exclude, []).append((number, name))
    found: list[dict[tuple[str | None, str], Exclusion]] = [{} for _ in configs]
    for exclude, scope in scopes.items():
        read = {(number, name): stages[number][name].dataset.parts for number, name in scope}
        for group in _without_other_splits(exclude.groups, read.values()):
            owner = _owner(group, read, configs)
            known: dict[Parts, tuple[Ints | Dataset, int, str]] = {}
            for (number, name), parts in read.items():
                if not parts.overlaps(owner):
                    continue
                if parts not in known:
                    known[parts] = _documents(group.documents, owner, parts, configs[0])
                documents, count, digest = known[parts]
                same = found[number].get((name, digest))
                steps = _merged([exclude.steps, *(same.saved.asked if same else ())])
                saved = SavedExclusion(name, digest, count, steps, steps)
                merged = same.merged + 1 if same else 1
                found[number][name, digest] = Exclusion(documents, saved, parts.erased, merged)
    return [list(each.values()) for each in found]


def resumed(
    asked: Sequence[Exclusion], saved: Sequence[SavedExclusion], steps: range
) -> list[Exclusion]:
    """The exclusions of a stage that has taken some steps: as they were in those, and as asked."""
    saved = _under_current_names(saved, asked)
    now = {(each.saved.source, each.saved.digest): each.saved.asked for each in asked}
    for was in saved:
        coming = now.get((was.source, was.digest))
        what = f"{counted(was.documents, 'document')}{_of(was.source)}"
        hint = _hint([each for each in asked if each.saved.source == was.source])
        if past := _clipped(was.followed, steps.start, steps.stop):
            resumes_later = coming and min(first for first, _ in coming) > steps.stop
            if coming is None or (resumes_later and within(was.followed, steps.stop)):
                raise TokenmillError(
                    f"The state's run has excluded {what} since step {past[0][0]:,}, and this one "
                    "does not. Keep that Exclude as it was, and add another for more documents. "
                    f"To bring them back, give it until_step={steps.stop}.{hint}"
                )
        elif coming is None and (planned := _clipped(was.followed, steps.stop, _NEVER)):
            raise _dropped(f"{what} from step {planned[0][0]:,}", hint)
    before = {(each.source, each.digest): each for each in saved}
    exclusions = []
    for each in asked:
        old = before.get((each.saved.source, each.saved.digest))
        if old is None or old.asked != each.saved.asked:
            earlier = _clipped(old.followed if old else [], 0, steps.stop)
            followed = _merged([*earlier, *_clipped(each.saved.asked, steps.stop, _NEVER)])
            old = each.saved._replace(followed=followed)
        exclusions.append(replace(each, saved=old))
    return exclusions


def _under_current_names(
    saved: Sequence[SavedExclusion], asked: Sequence[Exclusion]
) -> list[SavedExclusion]:
    """Erasing changes what a search or a condition finds. Those places are padding anyway."""
    names = {(each.source, each.digest) for each in saved}
    new = [each for each in asked if (each.saved.source, each.saved.digest) not in names]
    names -= {(each.saved.source, each.saved.digest) for each in asked}
    found, taken = [], Counter[tuple[str | None, str]]()

    def is_free(each: Exclusion) -> bool:
        """A list stands for one saved exclusion, so that dropping another is still refused."""
        is_list = not isinstance(each.documents, Dataset)
        return not is_list or taken[each.saved.source, each.saved.digest] < each.merged

    for was in saved:
        free = filter(is_free, new if (was.source, was.digest) in names else ())
        if alike := [e for e in free if e.saved.source == was.source and e.may_be(was)]:
            now = min(
                alike,
                key=lambda e: (e.saved.asked != was.asked, abs(e.saved.documents - was.documents)),
            ).saved
            taken[now.source, now.digest] += 1
            was = was._replace(digest=now.digest, documents=now.documents)
        found.append(was)
    return found


def check_later_exclusions(
    saved: Sequence[LaterExclusion],
    caches: Collection[str],
    asked: Sequence[LaterExclusion],
    exclusions: Sequence[Exclusion],
) -> None:
    """The stages that have not begun keep their exclusions, if they still read those caches."""
    for was in saved:
        is_kept = was in asked or any(each.may_be(was) for each in exclusions)
        if was.cache in caches and not is_kept:
            raise _dropped(
                f"{counted(was.documents, 'document')} in a later stage", _hint(exclusions)
            )


def _hint(asked: Sequence[Exclusion]) -> str:
    lists = (each for each in asked if not isinstance(each.documents, Dataset))
    return _IF_ERASED if any(len(each.erased) for each in lists) else ""


def _dropped(what: str, hint: str) -> TokenmillError:
    return TokenmillError(
        f"The state's run was to exclude {what}, and this one does not. Keep that Exclude as it "
        "was, and add another for more documents. To call it off, give it an until_step that "
        f"equals its from_step.{hint}"
    )


def _sources(data: Any) -> Mapping[Any, Source]:
    if isinstance(data, Mixture):
        return data.configured_sources
    if isinstance(data, Cache):
        data = Source(data)
    return {None: data} if isinstance(data, Source) else {}


def _without_other_splits(
    groups: Sequence[ExcludedDocuments], read: Collection[Parts]
) -> Sequence[ExcludedDocuments]:
    """A search finds hits in every split. Those of a split that is not read need no excluding."""
    if len(groups) == 1:
        return groups
    splits = {parts.with_split(name).fingerprint for parts in read for name in parts.splits}
    members = (member for parts in read for member in parts.members)
    splits |= {split.fingerprint for each in members for split in each.manifest.splits.values()}
    unread = {each for each in splits if not any(parts.named(each) for parts in read)}
    return [group for group in groups if group.fingerprint not in unread] or groups


def _owner(
    group: ExcludedDocuments,
    read: Mapping[tuple[int, str | None], Parts],
    configs: Sequence[RunConfig],
) -> Parts:
    """The cache whose documents a group names, given what each stage and source reads."""
    names = list(dict.fromkeys(name for _, name in read if name is not None))
    mixtures = (config.data for config in configs if isinstance(config.data, Mixture))
    inner = {name for each in mixtures for name in each.groups.get(group.source or "", ())}
    meant = [
        parts for (_, name), parts in read.items() if group.source in (None, name) or name in inner
    ]
    if not meant:
        remedy = suggestion(str(group.source), names) if names else "This is no mixture."
        raise TokenmillError(f"Exclude names the source {group.source!r}. {remedy}")
    if group.fingerprint is None:
        if owner := covering_parts(meant):
            return owner
        by_name = f", or source=, one of: {', '.join(names)}" if names and not group.source else ""
        raise TokenmillError(
            "Each cache numbers its own documents, and Exclude could mean several caches. Give it "
            f"cache={by_name}."
        )
    for parts in meant:
        if owner := parts.named(group.fingerprint):
            return owner
    if isinstance(group.cache, Parts) and any(map(group.cache.overlaps, meant)):
        return group.cache
    raise TokenmillError(
        f"Exclude has documents of the cache with the fingerprint {group.fingerprint}, and no "
        f"source{_named(group.source)} reads that cache and split. Each numbers its own "
        "documents, so look for them in the cache and split that the run reads."
    )


def _documents(
    given: Ints | Cache | str, owner: Parts, parts: Parts, config: RunConfig
) -> tuple[Ints | Dataset, int, str]:
    """The excluded documents that some parts hold, with their count and a digest of them."""
    if isinstance(given, np.ndarray):
        numbers = parts.renumbered(Select.of(given, owner.num_documents).numbers, owner)
        return numbers, len(numbers), _digest(numbers)
    view = (
        open_dataset(Dataset(owner), where=given) if isinstance(given, str) else open_dataset(given)
    )
    whole = Dataset(parts)
    distinct = whole.without(whole.without(view)).indexed_in(config.index_dir, config.processes)
    return distinct, distinct.num_documents, distinct.fingerprint


def _digest(numbers: Ints) -> str:
    return checksum(numbers.astype("<i8").tobytes())


def within(ranges: Sequence[StepRange], step: int) -> bool:
    return any(first <= step and (stop is None or step < stop) for first, stop in ranges)


def _clipped(ranges: Sequence[StepRange], low: int, high: int) -> list[StepRange]:
    return _merged([(max(a, low), min(_NEVER if b is None else b, high)) for a, b in ranges])


def _merged(ranges: Sequence[StepRange]) -> list[StepRange]:
    merged: list[tuple[int, int]] = []
    for first, stop in sorted((a, _NEVER if b is None else b) for a, b in ranges):
        if merged and first <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        elif first < stop:
            merged.append((first, stop))
    return [(first, None if stop == _NEVER else stop) for first, stop in merged]


def _of(source: str | None) -> str:
    return "" if source is None else f" from {source!r}"


def _named(source: str | None) -> str:
    return "" if source is None else f" named {source!r}"
