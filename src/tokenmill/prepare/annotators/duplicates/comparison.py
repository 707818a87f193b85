"""Turning the documents' keys into attributes: link, group, judge, and order the verdicts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.cache.attributes.reader import BLOCK_DOCUMENTS
from tokenmill.cache.dataset import Dataset
from tokenmill.prepare.annotate.annotator import AnnotationJob, Annotations
from tokenmill.prepare.annotators.duplicates import clusters
from tokenmill.prepare.annotators.duplicates.clusters import Clusterer, Members
from tokenmill.prepare.annotators.duplicates.groups import GroupedDocuments, Groups, mapped_zeros
from tokenmill.prepare.annotators.duplicates.key_files import KeyFile, read_keys
from tokenmill.prepare.annotators.duplicates.matching import PlacedKeys, find_links
from tokenmill.prepare.annotators.duplicates.minhash import MinHash
from tokenmill.prepare.jobs.spill import FORMAT, SpillFolder
from tokenmill.randomness import Hashes

if TYPE_CHECKING:
    from tokenmill.cache.views.conditions import Expression

NAMES = "duplicate", "cluster", "cluster_size", "duplicate_similarity"
_LEAST_UNIT, _MOST_UNITS = 2**10, 2**12  # documents that are judged together, and such units
_NO_CLUSTER = -1  # of an old member's document that was never compared


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The splits that one call compares. Documents are numbered through `readers`."""

    run: AnnotationJob
    minhash: MinHash
    threshold: float | None
    old: Sequence[Dataset]  # members of a union that have their verdicts
    old_names: Sequence[str]  # under which those have `duplicate` and `cluster`
    references: Sequence[Dataset]
    scores: Mapping[Dataset, "Expression"]

    @property
    def readers(self) -> list[Dataset]:
        return [*self.run.splits, *self.old, *self.references]

    def annotations(self, keys: Mapping[Dataset, Sequence[KeyFile]]) -> Annotations:
        """The attributes of `run.splits`, from the keys of all the readers."""
        spill = self.run.spill / f"groups-{FORMAT}"
        sizes = self._spill_groups(keys, spill)
        judge = partial(_judge, spill, self._clusterer)
        done = spill.names()
        judged = self.run.job.map(
            "Checking", judge, list(sizes), sizes.__getitem__, lambda n: f"{n}-verdicts" in done
        )
        for _ in judged:
            pass

        # A size of 0 is left for the documents that are in no group.
        total, types = int(self._clusterer.firsts[len(self.run.splits)]), clusters.VERDICT_TYPES
        columns = [mapped_zeros(self.run.spill.path, total, dtype) for dtype in types[1:]]
        for name in sizes:
            documents, *values = spill.read(f"{name}-verdicts", 0, types)
            for column, own in zip(columns, values, strict=True):
                column[documents] = own
        return {split: self._tables(n, columns) for n, split in enumerate(self.run.splits)}

    def _tables(self, number: int, verdicts: Sequence[NDArray[Any]]) -> Iterator[pa.Table]:
        first = self._clusterer.firsts[number]
        for start, stop in _blocks(self.run.splits[number]):
            rows = slice(first + start, first + stop)
            duplicate, cluster, size, similarity = (column[rows] for column in verdicts)
            columns = [
                duplicate,
                np.where(size == 0, self._own_clusters(number, np.arange(start, stop)), cluster),
                np.maximum(size, 1),
                np.where(duplicate, similarity, np.nan),  # stored as null
            ]
            yield pa.table(columns, names=NAMES)

    def _spill_groups(
        self, keys: Mapping[Dataset, Sequence[KeyFile]], spill: SpillFolder
    ) -> dict[str, int]:
        """Write the linked documents in files of whole groups. Return each one's bytes of ids."""
        files = [file for reader in self.readers for file in keys[reader]]
        firsts = accumulate((file.documents for file in files), initial=0)
        placed = list(map(PlacedKeys, files, firsts))
        grouped, shared_keys = self._grouped(placed)
        members = self._members(grouped, shared_keys, placed)
        total = len(grouped.roots)
        usual_bytes = sum(r.num_tokens * r.vocabulary.dtype.itemsize for r in self.readers) // total
        sizes = {}
        for number, batch in enumerate(grouped.batches(max(_LEAST_UNIT, total // _MOST_UNITS))):
            own = Members._make(column[batch] for column in members)
            open_groups = own.groups[own.ranks >= clusters.HELD_OUT]
            own = own.take(np.isin(own.groups, open_groups) & (own.clusters != _NO_CLUSTER))
            if len(own.documents):
                spill.write(str(number), own)
                sizes[str(number)] = len(own.documents) * usual_bytes
        return sizes

    def _grouped(self, files: Sequence[PlacedKeys]) -> tuple[GroupedDocuments, Hashes]:
        """The groups, and `Members.shared_keys` for every document."""
        run, total, width = self.run, int(self._clusterer.firsts[-1]), self.minhash.bands + 1
        links = find_links(run.job, run.spill / "keys", files, width)
        groups = Groups(total, run.spill.path)
        shared_keys = mapped_zeros(run.spill.path, total, np.uint64)
        for pair in links:
            documents, keys = np.divmod(np.stack(pair), width)
            groups.join(*documents)
            bits = np.uint64(1) << (keys % 64).astype(np.uint64)
            np.bitwise_or.at(shared_keys, documents.ravel(), bits.ravel())
        return groups.finish(), shared_keys

    def _members(
        self, grouped: GroupedDocuments, shared_keys: Hashes, files: Sequence[PlacedKeys]
    ) -> Members:
        """All the groups' members, in mapped files. Their sources are read from front to back."""
        folder, count = self.run.spill.path, len(grouped.members)
        columns = [mapped_zeros(folder, count, dtype) for dtype in clusters.MEMBER_TYPES[1:-1]]
        width = self.minhash.bands + 1
        keys = mapped_zeros(folder, count * width, np.uint64).reshape(count, width)
        members = Members._make([grouped.members, *columns, keys])
        for file, first in files:
            places = grouped.places[first : first + file.documents]
            if len(rows := np.flatnonzero(places >= 0)):
                members.keys[places[rows]] = read_keys(file)[rows]
                members.groups[places[rows]] = grouped.roots[first + rows]
                members.shared_keys[places[rows]] = shared_keys[first + rows]
        for number in range(len(self.readers)):
            self._describe(members, number, grouped.places[self._clusterer.firsts[number] :])
        return members

    def _describe(self, members: Members, number: int, all_places: Ints) -> None:
        """Fill in the ranks, scores and clusters of one reader's members."""
        reader = self._clusterer.readers[number]
        rank = self._rank(number)
        old = reader.attributes if rank in (clusters.OLD_HELD_OUT, clusters.OLD_TRAINING) else None
        for start, stop in _blocks(reader):
            rows = np.flatnonzero(all_places[start:stop] >= 0)
            places = all_places[start + rows]
            members.ranks[places] = rank
            if reader in self.scores:
                found = self.scores[reader].evaluate(start, np.ones(stop - start, bool))
                scores = found.to_numpy()[rows]
                members.scores[places] = np.where(np.isnan(scores), -np.inf, scores)  # a null too
            if old is None:
                members.clusters[places] = self._own_clusters(number, start + rows)
            else:
                duplicate, cluster = old.read(self.old_names, start, stop).take(rows).columns
                members.old_duplicates[places] = duplicate.fill_null(True).to_numpy()
                members.clusters[places] = cluster.fill_null(_NO_CLUSTER).to_numpy()

    def _rank(self, number: int) -> int:
        is_training = self._clusterer.readers[number].split == "train"
        if number < len(self.run.splits):
            return clusters.TRAINING if is_training else clusters.HELD_OUT
        if number < len(self.run.splits) + len(self.old):
            return clusters.OLD_TRAINING if is_training else clusters.OLD_HELD_OUT
        return clusters.REFERENCE

    def _own_clusters(self, number: int, documents: Ints) -> Ints:
        """The cluster that each of a reader's documents is if it is alone."""
        reader = self._clusterer.readers[number]
        return self._first_clusters[number] + reader.store.numbers(documents)

    @cached_property
    def _first_clusters(self) -> list[int]:
        """Clusters are numbered through the whole splits, after any that the old members use."""
        first = sum(reader.parts.num_documents for reader in self.old)
        for reader in self.old:
            for block in reader.whole.attributes.blocks(self.old_names[1:]):
                first = max(first, int(block.column(0).fill_null(0).to_numpy().max()) + 1)
        sizes = [0 if each in self.old else each.parts.num_documents for each in self.readers]
        return list(accumulate(sizes, initial=first))

    @cached_property
    def _clusterer(self) -> Clusterer:
        return Clusterer(self.readers, self.minhash, self.threshold)


def _judge(spill: SpillFolder, clusterer: Clusterer, name: str) -> None:
    *columns, keys = spill.read(name, 0, clusters.MEMBER_TYPES)
    members = Members._make([*columns, keys.reshape(len(columns[0]), -1)])
    spill.write(f"{name}-verdicts", clusterer.judge(members))


def _blocks(reader: Dataset) -> Iterator[tuple[int, int]]:
    for start in range(0, reader.num_documents, BLOCK_DOCUMENTS):
        yield start, min(start + BLOCK_DOCUMENTS, reader.num_documents)
