"""`erase`: documents removed from a cache for good, with every other token where it was.

New shards are stored beside the old. One write of the manifest then switches to them, and only
after that is anything deleted. So a reader, or a kill, finds the cache as it was or as it will be.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.cache.cache import Cache, CacheSource, open_dataset
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.parts.part import Part
from tokenmill.cache.stored.commits import CommitLog
from tokenmill.cache.stored.erasures import ErasedInSplit, read_erased, with_erased
from tokenmill.cache.stored.format import MANIFEST
from tokenmill.cache.stored.manifest import Erasure, find_manifest, read_manifest, with_attached
from tokenmill.cache.stored.verify import damaged_shards, shard_files
from tokenmill.cache.writing.lease import lease
from tokenmill.errors import TokenmillError, counted, printable, switch
from tokenmill.prepare.erase.choosing import Chosen, named_documents, not_yet_erased, with_copies
from tokenmill.prepare.erase.known_views import fitted_curves, view_identities, views_holding
from tokenmill.prepare.erase.leftovers import remove_leftovers
from tokenmill.prepare.erase.shards import rewrite_shard, shards_holding
from tokenmill.prepare.jobs.job import Job
from tokenmill.prepare.jobs.options import JobOptions, WorkerKeywords, job_function
from tokenmill.storage.folder import Location, StorageOptions

_PENDING = "erase"  # the key under which a cache keeps its part of a union's erasure
_OUT_OF_REACH = (
    "erase cannot reach the source files, copies and exports of the cache, caches that were made "
    "from it, later snapshots, another attributes_dir, a bucket's old versions, backups, or a "
    "model that was trained on the text. "
    "A value that was typed into annotate, or into a setting of the cache other than a "
    "condition, stays in its history, which `tokenmill info` shows. A loader that is "
    "running may serve the text until it is started again. Resume each run from its state."
)


@job_function
def erase(
    cache: CacheSource,
    documents: Any,
    *,
    split: str | None = None,
    keep_copies: bool = False,
    attributes_dir: Location | None = None,
    index_dir: Location | None = None,
    storage_options: StorageOptions = None,
    progress: bool = True,
    **job: Unpack[WorkerKeywords],
) -> Cache:
    """Remove documents' text and attribute values from a cache for good, and return the cache.

    Every other document keeps its number, and every other token its place in every run, which
    serves padding in theirs. Copies of the same text go too, in every split. After a kill, call it
    again.

    It also deletes the files of unfinished jobs, and the cache's MinHash keys, which are computed
    again when they are needed. A cache that reads another tool's tokens in place is refused.

    Args:
        cache: A cache or a union, or whatever `open_cache` takes. Open it again afterwards.
        documents: An SQL condition, for every split; numbers in one split; hits of `search`; or a
            view.
        split: The split that the numbers or the condition are for. Numbers are by default for the
            `Cache`'s own split, or `train`, or the only one.
        keep_copies: Leave the documents that have the same tokens as one that is erased.
        attributes_dir: A folder with more of the cache's attributes, which are erased too.
        index_dir: A folder of indexes from another machine or user. Its views go on holding the
            erased documents' places, as those of this machine do.
        storage_options: fsspec's options for a URL.
        progress: Show progress on standard error, and then what could not be reached.
        **job: `workers`, `executor` and `ray_address`.
    """
    erasing = Erasing.of(
        cache, documents, split, keep_copies, attributes_dir, storage_options, progress, job
    )
    erased = erasing.run(index_dir)
    if progress:
        print(printable(erasing.outcome()), file=sys.stderr)
    return erased


@dataclass(frozen=True)
class Erasing:
    """An erasure that is worked out, and has changed nothing yet."""

    main: Dataset  # the split that the user opened
    named: Chosen
    chosen: Chosen  # those, and their copies
    options: JobOptions

    @classmethod
    def of(
        cls,
        cache: CacheSource,
        documents: Any,
        split: str | None,
        keep_copies: bool,
        attributes_dir: Location | None,
        storage_options: StorageOptions,
        progress: bool,
        job: WorkerKeywords,
    ) -> "Erasing":
        options = JobOptions(progress=progress, **job)
        switch("keep_copies", keep_copies)
        opened = open_dataset(cache, split, storage_options, attributes_dir)
        if opened.steps:
            raise TokenmillError(
                "erase takes the whole cache first, and then what to erase from it. For all the "
                "documents of a view, call erase(cache, view)."
            )
        main = _as_it_is_now(opened)
        splits = [main, *main.other_splits()]
        named = named_documents(documents, splits, main, only_main=split is not None)
        named = {each: not_yet_erased(each, [named[each], *_pending(each)]) for each in splits}
        with Job(options, most_workers=options.workers or 1) as running:
            chosen = named if keep_copies else with_copies(running, named)
        erasing = cls(main, named, chosen, options)
        for part, _ in erasing.by_part():
            if part.manifest.in_place:
                raise TokenmillError(
                    f"The cache at {part.location} reads its tokens in place, from files that are "
                    "another tool's, so erase cannot remove any. Make a cache of your own with "
                    "`tokenmill copy`, erase from that, and delete those files."
                )
        return erasing

    def by_part(self) -> Iterator[tuple[Part, Ints]]:
        """Each split of each cache that loses documents, with their numbers there."""
        for split, numbers in self.chosen.items():
            edges = numbers.searchsorted(split.parts.firsts)
            for place in np.flatnonzero(np.diff(edges)).tolist():
                own = numbers[edges[place] : edges[place + 1]]
                yield split.parts[place], own - split.parts.firsts[place]

    def run(self, index_dir: Location | None) -> Cache:
        indexes = None if index_dir is None else Path(index_dir).expanduser().absolute()
        if indexes and not indexes.is_dir():
            raise TokenmillError(f"There is no folder of indexes at {indexes}. Check the path.")
        caches = {member.location: member for member in self.main.parts.members}
        try:
            records = self._write_shards(caches, indexes)
            chosen: dict[str, dict[str, Ints]] = {location: {} for location in caches}
            for part, numbers in self.by_part():
                chosen[part.location][part.split] = numbers
            # Once one member has lost a text, a rerun could not find its copies in the others.
            for location, own in chosen.items() if len(caches) > 1 else ():
                if own:
                    pending = {name: numbers.tolist() for name, numbers in own.items()}
                    CommitLog(caches[location].folder).write(_PENDING, pending)
            for location, member in caches.items():
                if records[location]:
                    _commit(member, records[location], chosen[location])
        except OSError as error:
            raise TokenmillError(
                f"Cannot erase from {self.main.location}: {error}. Put that right, and run this "
                "again."
            ) from error
        return Cache(_as_it_is_now(self.main))

    def outcome(self) -> str:
        count = sum(map(len, self.chosen.values()))
        if not count:
            return "No document was erased: none that the cache still holds was named."
        copies = count - sum(map(len, self.named.values()))
        among = f", of which {copies:,} had the same text as one that was named" if copies else ""
        return f"Erased {counted(count, 'document')}{among}.\n{_OUT_OF_REACH}"

    def _write_shards(
        self, caches: dict[str, Part], index_dir: Path | None
    ) -> dict[str, dict[str, ErasedInSplit]]:
        """Store the new shards, and return what each cache is to record of each split."""
        records = {name: read_erased(each.folder, each.manifest) for name, each in caches.items()}
        units = []
        for part, numbers in self.by_part():
            record = records[part.location].setdefault(part.split, ErasedInSplit())
            record.documents = sorted([*record.documents, *numbers.tolist()])
            units += shards_holding(part, numbers)
        for location, own in records.items():
            for name, record in own.items():
                part = caches[location].with_split(name)
                record.views = views_holding(part, np.array(record.documents), index_dir)
                record.identities = view_identities(part, index_dir)
                record.curves = fitted_curves(part, index_dir)
        if not units:
            return records
        most = min(self.options.workers_to_copy(sum(unit.size for unit in units)), len(units))
        with Job(self.options, most_workers=most) as job:
            for number, checksums in job.map("Erasing", rewrite_shard, units, lambda u: u.size):
                part, shard, *_ = units[number]
                records[part.location][part.split].shards[shard] = checksums
        return records


def _commit(cache: Part, records: dict[str, ErasedInSplit], chosen: dict[str, Ints]) -> None:
    folder = cache.folder
    with lease(folder):
        stored = find_manifest(folder)
        if stored is None or with_attached(folder, stored) != cache.manifest:
            raise TokenmillError(f"{cache.location} has changed meanwhile. Run this again.")
        erasures = [*stored.erasures, *([_erasure(cache, chosen)] if chosen else [])]
        manifest, data = with_erased(stored, records, erasures)
        if manifest != stored:
            assert manifest.erased
            folder.write(manifest.erased.file, data)
            files = shard_files(folder, manifest, chosen)
            for name, problem in damaged_shards(folder, files, thorough=False).items():
                raise TokenmillError(
                    f"{folder.locate(name)} {problem}, so nothing was erased. If another command "
                    "was writing to the cache, run this again."
                )
            folder.write(MANIFEST, manifest.encode())
        remove_leftovers(replace(cache, manifest=manifest))


def _erasure(cache: Part, chosen: dict[str, Ints]) -> Erasure:
    spans = [Dataset.of(cache.with_split(name)).store.spans(own) for name, own in chosen.items()]
    return Erasure(
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        documents=sum(map(len, chosen.values())),
        tokens=sum(int((ends - starts).sum()) for starts, ends in spans),
    )


def _pending(split: Dataset) -> Iterator[Ints]:
    """The documents that a killed erasure of a union had still to take."""
    for part, first in zip(split.parts, split.parts.firsts, strict=False):
        if pending := CommitLog(part.folder).read(_PENDING, dict[str, list[int]]):
            yield np.array(pending.get(part.split, []), np.int64) + first


def _as_it_is_now(dataset: Dataset) -> Dataset:
    return Dataset(dataset.parts.replaced(lambda p: replace(p, manifest=read_manifest(p.folder))))
