"""An import's second pass, which writes the shards that the scan found."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, TypeAlias

import numpy as np

from tokenmill.cache.documents import Documents
from tokenmill.cache.stored.commits import (
    CommitRecord,
    added_or_removed,
    first_changed,
    listed_names,
    read_commits,
)
from tokenmill.cache.stored.format import KEY_VERSION, PADDING
from tokenmill.cache.stored.manifest import Manifest
from tokenmill.cache.stored.shards import Shard
from tokenmill.cache.writing.cache_writer import CacheWriter
from tokenmill.cache.writing.shard_writer import ShardWriter
from tokenmill.convert.inputs import RawDocuments, TokenInput, with_end_token
from tokenmill.convert.scanning import InputScanner, ScannedShard
from tokenmill.errors import TokenmillError
from tokenmill.prepare.jobs.executors.base import emit
from tokenmill.prepare.jobs.job import Job, Pass
from tokenmill.prepare.jobs.progress import ProgressEvent

ImportUnit: TypeAlias = tuple[TokenInput, ScannedShard]


@dataclass(frozen=True, kw_only=True)
class ShardImporter(Pass[ImportUnit, CommitRecord]):
    """Reads each shard's records again, and writes them."""

    in_place: ClassVar[bool] = False

    writer: CacheWriter
    scanner: InputScanner
    add_eos: bool = False
    # Reading goes on from the shard before, since Parquet cannot seek within a row group.
    _open: dict[object, Iterator[Iterator[RawDocuments]]] = field(default_factory=dict)

    def make(self, job: Job, units: list[ImportUnit], tokenizer: Mapping[str, bytes]) -> Manifest:
        """Reuse or write the cache. `tokenizer` has the files of its tokenizer, if any."""

        def work() -> Manifest:
            return self._finish(job.run("Importing", self, units), tokenizer)

        return job.write_cache(self.writer, work, partial(self._changes, units))

    @property
    def log(self) -> CacheWriter:
        return self.writer

    def identity(self, unit: ImportUnit) -> object:
        source, shard = unit
        return [KEY_VERSION, self.writer.spec, source.split, shard.file, shard.digest]

    def size(self, unit: ImportUnit) -> int:
        return unit[1].tokens * self.writer.spec.vocabulary.dtype.itemsize

    def read(self, key: str) -> CommitRecord | None:
        return self.writer.committed(key)

    def write(self, unit: ImportUnit) -> CommitRecord:
        source, shard = unit
        commit = CommitRecord(
            key=self.key(unit),
            shards=self._write_shard(unit),
            records=[(shard.file, shard.records)],
            digests=[shard.digest],
            dropped=dict(+Counter({"empty": shard.empty, PADDING: shard.padding})),
            unread=listed_names(source.unread),
        )
        emit(ProgressEvent(0, shard.tokens))
        return commit

    def _write_shard(self, unit: ImportUnit) -> dict[str, Shard]:
        """Return the shard by its split, or nothing if its records gave no document."""
        source, shard = unit
        ids, name = self.writer.spec.vocabulary, source.files[0].name
        reading = self._open.pop((name, shard.start), None) or self.scanner.cut(source, shard.start)
        self._open.clear()
        found = ScannedShard(start=shard.start, stop=shard.start)
        folder = self.writer.folder
        with ShardWriter(folder, source.split, ids.dtype, in_place=self.in_place) as writer:
            for documents in self.scanner.check(next(reading, iter(())), found):
                stored = as_stored(documents, ids.dtype, ids.eos_id)
                if self.add_eos and ids.eos_id is not None:
                    stored = with_end_token(stored, ids.eos_id)
                writer.add(stored)
            written = writer.commit()
        found.edge_runs = shard.edge_runs  # they depend on where the reading began
        if found != shard:
            self.scanner.memos(source).clear()
            raise TokenmillError(
                f"{shard.file} changed while it was being read. Run again once it is complete."
            )
        self._open[name, shard.stop] = reading
        return {source.split: written} if written else {}

    def _finish(self, commits: list[CommitRecord], tokenizer: Mapping[str, bytes]) -> Manifest:
        return self.writer.finish(commits, tokenizer)

    def _changes(self, units: list[ImportUnit], manifest: Manifest) -> list[str]:
        """How the input differs from that of a finished cache."""
        commits = read_commits(self.writer.folder, manifest)
        stored = [(commit.records[0][0], commit.key) for commit in commits]
        wanted = [(unit[1].file, self.key(unit)) for unit in units]
        names = ({file for file, _ in each} for each in (stored, wanted))
        return added_or_removed(*names) or first_changed(stored, wanted)


def as_stored(documents: Documents, token_type: np.dtype[Any], eos_id: int | None) -> Documents:
    """Documents with the cache's type of tokens, and with last lines that end before `eos_id`."""
    documents = replace(documents, tokens=documents.tokens.astype(token_type, copy=False))
    closed = documents.tokens[np.cumsum(documents.lengths) - 1] == eos_id
    return documents.clip_marks(tails=closed)
