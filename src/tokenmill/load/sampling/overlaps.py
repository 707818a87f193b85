"""Documents that a run reaches in two ways, and so repeats sooner than either one's epochs say.

Sources of one stage do not know of each other, though they may share a cache or a union's member.
Nor does a cache know what was served of its original, or of a copy.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations, product
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from tokenmill.arrays import Ints, bounds_of, distinct
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.index import IndexBlock
from tokenmill.cache.parts.roots import common_roots, roots
from tokenmill.cache.parts.store import locate
from tokenmill.cache.stored.manifest import checksum, to_json
from tokenmill.errors import TokenmillError, counted, warn
from tokenmill.load.frozen import BLOCK_DOCUMENTS
from tokenmill.load.sampling.source_order import EarlierStages, SourceOrder, UsedOrder, corpus_of
from tokenmill.randomness import hashes, key_for

if TYPE_CHECKING:
    from tokenmill.load.config import RunConfig

Sources: TypeAlias = Mapping[str | None, SourceOrder]

_RECORDS_COMPARED = 2**24  # of larger caches, an even sample of about so many
_PASS = 2**20  # passes are stored as whole numbers, in parts of this


def warn_of_overlaps(sources: Sources, config: "RunConfig") -> None:
    groups = _by_cache(sources.values())
    for group in groups:
        if len(group) > 1 and not _are_distinct_groups(group):
            _warn_of_shared_documents(group, config)
    for one, other in combinations(groups, 2):
        if _share_records(one, other, config, in_shared_parts=True):
            shares = one[0].reader.parts.overlaps(other[0].reader.parts)
            cause = "they share a member" if shares else "their caches were made from one cache"
            warn(
                f"The sources {one[0].name!r} and {other[0].name!r} overlap: {cause}, and hold "
                "some of the same records. The run repeats those sooner than their epochs say."
            )


def refuse_copies(sources: Sources, earlier: EarlierStages, config: "RunConfig") -> None:
    """Refuse a stage that reads records which an earlier stage read in another cache."""
    before = _by_cache(entry.order for entry in earlier.orders)
    for group, orders in product(_by_cache(sources.values()), before):
        if _share_records(group, orders, config, in_shared_parts=False):
            raise TokenmillError(
                f"The cache at {group[0].reader.location} holds records that an earlier stage "
                f"read from {orders[0].reader.location}. A copy numbers its documents "
                "anew, so this stage cannot tell which tokens have been served, and would repeat "
                "them. Give both stages views of one cache, or pass allow_repeats=True to this "
                "stage."
            )


def passes_through_others(
    source_names: Iterable[str],
    sources: Sources,
    orders: Sequence[UsedOrder],
    config: "RunConfig",
) -> dict[str, float]:
    """For each source, the most passes that other sources make over one of its documents.

    Their orders are unrelated to its own, so a pass that has only begun counts as a whole one.
    """
    passes = {}
    for group in _by_cache(sources[name] for name in source_names):
        cache = group[0].reader.parts.fingerprint
        entries = [entry for entry in orders if entry.order.reader.parts.fingerprint == cache]
        others = [entry for entry in orders if entry.order.reader.parts.fingerprint != cache]
        for source, count in zip(group, _passes_in_cache(group, entries, config), strict=True):
            passes[str(source.name)] = count + sum(
                order.passes_begun(turns)
                for order, turns, position in others
                if _share_records(
                    [source], [order], config, in_shared_parts=position >= source.began
                )
            )
    return passes


def _by_cache(sources: Iterable[SourceOrder]) -> list[list[SourceOrder]]:
    groups: dict[str, list[SourceOrder]] = {}
    for source in sources:
        groups.setdefault(source.reader.parts.fingerprint, []).append(source)
    return list(groups.values())


def _are_distinct_groups(sources: Iterable[SourceOrder]) -> bool:
    """Whether each lies in its own group of one grouping. They then share no document."""
    groups = [source.reader.group for source in sources]
    groupings = {group and group[0] for group in groups}
    return len(groupings) == 1 and None not in groupings and len(set(groups)) == len(groups)


def _warn_of_shared_documents(group: Sequence[SourceOrder], config: "RunConfig") -> None:
    """The shared documents are counted once, as an index."""
    readers = [each.reader for each in group]

    def count_shared(first: int, stop: int) -> IndexBlock:
        owners, shared = np.full(stop - first, -1), dict[str, int]()
        for later, reader in enumerate(readers):
            held = distinct(reader.store.held(first, stop)) - first
            counts = np.bincount(owners[held] + 1)[1:]
            shared |= {f"{later} {earlier}": counts[earlier] for earlier in np.flatnonzero(counts)}
            owners[held] = later
        return IndexBlock({}, shared)

    name = f"overlap-{checksum(to_json([reader.fingerprint for reader in readers]))}"
    shared: Mapping[str, int] = {"1 0": readers[0].num_documents}
    if readers[0].steps or readers[1].steps:
        cache = corpus_of(readers[0].whole, config)
        shared = cache.index(name, count_shared, BLOCK_DOCUMENTS).totals
    if shared:
        later, earlier = min(tuple(map(int, pair.split())) for pair in shared)
        warn(
            f"The sources {group[earlier].name!r} and {group[later].name!r} overlap: both hold "
            f"{counted(shared[f'{later} {earlier}'], 'document')} of one cache, which the run "
            "repeats sooner than their epochs say. If that is not meant, use without()."
        )


def _passes_in_cache(
    group: Sequence[SourceOrder], entries: Sequence[UsedOrder], config: "RunConfig"
) -> list[float]:
    """The same for the sources and orders of one cache. A source knows what came before it."""
    since = min(source.began for source in group)
    entries = [entry for entry in entries if entry.position >= since]
    if len(entries) < 2 or _are_distinct_groups({*group, *(entry.order for entry in entries)}):
        return [0.0] * len(group)
    passes = {order: order.passes_begun(turns) for order, turns, _ in entries}

    def plan(first: int, stop: int) -> IndexBlock:
        most = np.zeros(len(group), np.int64)
        for began in {source.began for source in group}:
            served = np.zeros(stop - first, np.int64)
            for order, _, position in entries:
                if position >= began:
                    served += passes[order] * order.reader.store.copies(first, stop)
            for number, source in enumerate(group):
                if source.began == began and source in passes:
                    copies = source.reader.store.copies(first, stop)
                    times = served[copies > 0] / copies[copies > 0] - passes[source]
                    most[number] = math.ceil(times.max(initial=0) * _PASS)
        return IndexBlock({"most": most}, {})

    asked = [[each.reader.fingerprint, each.began, passes.get(each, 0)] for each in group]
    given = [[order.reader.fingerprint, position, passes[order]] for order, _, position in entries]
    name = f"passes-{checksum(to_json([asked, given]))}"
    index = corpus_of(group[0].reader.whole, config).index(name, plan, BLOCK_DOCUMENTS)
    return [int(most) / _PASS for most in index.columns["most"][:].reshape(-1, len(group)).max(0)]


def _share_records(
    one: Sequence[SourceOrder],
    other: Sequence[SourceOrder],
    config: "RunConfig",
    *,
    in_shared_parts: bool,
) -> bool:
    """Whether some sources of one cache and some of another hold the same source record."""
    own, theirs = one[0].reader, other[0].reader
    if own.parts.fingerprint == theirs.parts.fingerprint:
        return False
    if in_shared_parts and not (own.steps or theirs.steps) and own.parts.overlaps(theirs.parts):
        return True
    if not (common := common_roots(own.parts, theirs.parts, in_shared_parts=in_shared_parts)):
        return False
    sides = [{each.reader.fingerprint: each.reader for each in side} for side in (one, other)]
    largest = max(sum(reader.num_documents for reader in side.values()) for side in sides)
    one_in = -(-largest // _RECORDS_COMPARED)

    def plan(*_: int) -> IndexBlock:
        first, second = (_sampled_records(side.values(), common, one_in) for side in sides)
        return IndexBlock({}, {"shared": int(np.isin(first, second).sum())})

    # The manifests' checksums cover the origins.
    caches = [[part.manifest.checksum for part in each.parts] for each in (own, theirs)]
    name = f"records-{checksum(to_json([caches, common, *map(sorted, sides)]))}"
    index = corpus_of(own.whole, config).index(name, plan, documents=1)
    return index.totals["shared"] > 0


def _sampled_records(readers: Iterable[Dataset], common: Sequence[str], one_in: int) -> Ints:
    """Some of the records that go back to the common roots, numbered alike in any dataset."""
    found, key = [], key_for(0, "shared records")
    numbers = {fingerprint: number for number, fingerprint in enumerate(common)}
    for reader in readers:
        own = roots(reader.parts)
        firsts = bounds_of(np.array([root.records for root in own]))
        root_numbers = np.array([numbers.get(root.fingerprint, -1) for root in own])
        for first in range(0, reader.num_documents, BLOCK_DOCUMENTS):
            stop = min(first + BLOCK_DOCUMENTS, reader.num_documents)
            root, records = locate(firsts, reader.store.origins(np.arange(first, stop)))
            records = (records * len(common) + root_numbers[root])[root_numbers[root] >= 0]
            found.append(records[hashes(key, records) % np.uint64(one_in) == 0])
    return np.concatenate(found)
