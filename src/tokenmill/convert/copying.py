"""An import's second pass, which copies the input into the shards that the scan found."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from tokenmill.cache.cache_writer import CacheWriter
from tokenmill.cache.commits import (
    CommitRecord,
    added_or_removed,
    first_changed,
    listed_names,
    read_commits,
)
from tokenmill.cache.documents import Documents
from tokenmill.cache.format import KEY_VERSION, PADDING
from tokenmill.cache.manifest import Manifest
from tokenmill.convert.inputs import RawDocuments, TokenInput, with_end_token
from tokenmill.convert.scanning import InputScanner, ScannedShard
from tokenmill.errors import TokenmillError
from tokenmill.prepare.jobs.executors.base import emit
from tokenmill.prepare.jobs.job import Pass
from tokenmill.prepare.jobs.progress import ProgressEvent

CopyUnit: TypeAlias = tuple[TokenInput, ScannedShard]


@dataclass(frozen=True)
class InputCopier(Pass[CopyUnit, CommitRecord]):
    """The pass in which an import writes its shards."""

    writer: CacheWriter
    scanner: InputScanner
    add_eos: bool
    # Reading goes on from the shard before, since Parquet cannot seek within a row group.
    _open: dict[object, Iterator[Iterator[RawDocuments]]] = field(default_factory=dict)

    @property
    def log(self) -> CacheWriter:
        return self.writer

    def identity(self, unit: CopyUnit) -> object:
        source, shard = unit
        return [KEY_VERSION, self.writer.spec, source.files[0].split, shard.file, shard.digest]

    def write(self, unit: CopyUnit) -> CommitRecord:
        source, shard = unit
        name, split = source.files[0].name, source.files[0].split
        reading = self._open.pop((name, shard.start), None) or self.scanner.cut(source, shard.start)
        self._open.clear()
        found = ScannedShard(start=shard.start, stop=shard.start)
        runs = self.scanner.check(next(reading, iter(())), found)
        shards = self.writer.write_shard(split, map(self._stored, runs))
        if found != shard:
            self.scanner.memos(source).clear()
            raise TokenmillError(
                f"{shard.file} changed while it was being read. Run again once it is complete."
            )
        commit = CommitRecord(
            key=self.key(unit),
            shards=shards,
            records=[(shard.file, shard.records)],
            digests=[shard.digest],
            dropped=dict(+Counter({"empty": shard.empty, PADDING: shard.padding})),
            unread=listed_names(source.unread),
        )
        emit(ProgressEvent(0, shard.tokens))
        self._open[name, shard.stop] = reading
        return commit

    def size(self, unit: CopyUnit) -> int:
        return unit[1].tokens * self.writer.spec.vocabulary.dtype.itemsize

    def read(self, key: str) -> CommitRecord | None:
        return self.writer.committed(key)

    def changes(self, units: list[CopyUnit], manifest: Manifest) -> list[str]:
        """How the input differs from that of a finished cache."""
        commits = read_commits(self.writer.folder, manifest)
        stored = [(commit.records[0][0], commit.key) for commit in commits]
        wanted = [(unit[1].file, self.key(unit)) for unit in units]
        names = ({file for file, _ in each} for each in (stored, wanted))
        return added_or_removed(*names) or first_changed(stored, wanted)

    def _stored(self, documents: Documents) -> Documents:
        vocabulary = self.writer.spec.vocabulary
        documents = replace(documents, tokens=documents.tokens.astype(vocabulary.dtype, copy=False))
        # A document's last line ends where its end token begins.
        closed = documents.tokens[np.cumsum(documents.lengths) - 1] == vocabulary.eos_id
        documents = documents.clip_marks(tails=closed)
        if self.add_eos and vocabulary.eos_id is not None:
            return with_end_token(documents, vocabulary.eos_id)
        return documents
