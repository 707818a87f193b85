"""A build's unit function, which reads, cleans and tokenizes a unit, and commits its shards."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial

import msgspec
import numpy as np

from tokenmill.cache.documents import ORIGINS, Documents
from tokenmill.cache.stored.commits import LISTED_BAD_RECORDS, CommitRecord, key_of, listed_names
from tokenmill.cache.stored.format import KEY_VERSION
from tokenmill.cache.stored.origins import SourceTable
from tokenmill.cache.writing.cache_writer import CacheWriter
from tokenmill.cache.writing.shard_writer import ShardWriter
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.prepare.build.converter import ConvertedRecords, RecordConverter
from tokenmill.prepare.build.inputs import (
    VALIDATION,
    ShardInput,
    SizeCap,
    UnitLane,
    block_runs,
    spread,
)
from tokenmill.prepare.cleaning.drops import count_drops, count_edits
from tokenmill.prepare.jobs.executors.base import emit
from tokenmill.prepare.jobs.job import Pass
from tokenmill.prepare.jobs.progress import ProgressEvent
from tokenmill.prepare.sources.records import ReadOptions
from tokenmill.prepare.sources.units import Unit
from tokenmill.storage.local import LocalFolder
from tokenmill.tokenization.encoder import EngineMismatch

_BATCH_BYTES = 2**20
# Raise it when the same input could give other documents. It covers conversations, ready-made ids,
# and text under a tokenizer that cannot spell every character.
_RULES = 1
# These decide which chunks there are, but not what a given chunk becomes.
_OUTSIDE_KEYS = {"max_documents", "max_tokens", "shard_bytes", "config", "split", "revision"}


@dataclass(frozen=True, kw_only=True)
class UnitTokenizer(Pass[UnitLane, list[CommitRecord]]):
    """Turns units into committed shards, alike in this process, in a worker and on Ray."""

    writer: CacheWriter
    converter: RecordConverter
    shard_bytes: int
    held_out_from: str | None  # the split that gives up the validation documents

    @property
    def options(self) -> ReadOptions:
        return self.converter.config.reading

    @property
    def rules(self) -> int:
        tokenizer = self.converter.tokenizer
        if self.options.ids or self.options.conversations or tokenizer is None:
            return _RULES
        return 0 if tokenizer.backend.fallback() == "bytes" else _RULES

    @property
    def log(self) -> CacheWriter:
        return self.writer

    def identity(self, task: UnitLane) -> object:
        """The settings, and the names and versions of the unit's files."""
        unit = task.unit
        parts = [
            (p.file.name, p.file.location, p.file.version, p.start, p.stop) for p in unit.parts
        ]
        return [self._salt, self.shard_bytes, unit.split, parts]

    def size(self, task: UnitLane) -> int:
        return task.size

    def divide(self, tasks: Sequence[UnitLane], workers: int) -> list[UnitLane]:
        return spread(tasks, workers, self.shard_bytes)

    def write(self, task: UnitLane) -> list[str]:
        """Commit a lane's chunks that are not there yet, and return the keys of the whole unit."""
        keys, before = [], Counter[str]()
        for number, chunk in enumerate(self.chunks(task.unit)):
            keys.append(self._key(task.unit, chunk))
            if number % task.lanes == task.lane:
                self.commit(task.unit, chunk, before, SizeCap())
            before.update({file: count for file, count, _ in chunk.runs})
            chunk.blocks.clear()  # or two chunks would be in memory while the next is read
        return keys

    def chunks(self, unit: Unit) -> Iterator[ShardInput]:
        # A bounded unit is one shard, unless a file understated its size, as Parquet's footer can.
        limit = max(4 * self.shard_bytes, 64 * 2**20) if unit.bounded else self.shard_bytes
        blocks = self.converter.config.cleaning.blocks(unit.blocks(self.options), self.options)
        return map(ShardInput, block_runs(blocks, limit))

    def read(self, key: str) -> list[CommitRecord] | None:
        """A unit's records, if all its chunks are committed."""
        keys = self.writer.read(key, list[str])
        if keys is None:
            return None
        commits = [commit for each in keys if (commit := self._committed(each))]
        return commits if len(commits) == len(keys) else None

    def commit(
        self, unit: Unit, chunk: ShardInput, before: Counter[str], cap: SizeCap
    ) -> CommitRecord:
        """Write a chunk's shards unless they are there, and return its commit record.

        `before` counts each file's records in the unit's earlier chunks.
        """
        size = chunk.consumed if unit.size else sum(block.size for block in chunk.blocks)
        self._restage(self._key(unit, chunk), chunk)
        known = self._committed(self._key(unit, chunk))
        if known and known.documents < cap.documents and known.tokens < cap.tokens:
            emit(ProgressEvent(size, reused=True))
            return known
        try:
            commit = self._write(unit, chunk, before, cap, reference=False)
        except EngineMismatch as error:
            commit = self._write(unit, chunk, before, cap, reference=True)
            emit(f"In {chunk.runs[0][0]}: {error} The shard was redone with the reference.")
        if not commit.capped:
            self.writer.write(commit.key, commit)
        emit(ProgressEvent(size, commit.tokens))
        return commit

    def trial(
        self, unit: Unit, chunk: ShardInput, before: Counter[str], cap: SizeCap
    ) -> CommitRecord:
        """The record that a chunk would get. Nothing is written to the cache."""
        with tempfile.TemporaryDirectory() as scratch:
            trying = replace(self, writer=replace(self.writer, folder=LocalFolder(scratch)))
            try:
                return trying._write(unit, chunk, before, cap, reference=False)
            except EngineMismatch:
                return trying._write(unit, chunk, before, cap, reference=True)

    def accepts(self, commit: CommitRecord) -> bool:
        return commit.skipped_under is None or (
            self.options.skip and commit.skipped_under == self._limits
        )

    def _write(
        self, unit: Unit, chunk: ShardInput, before: Counter[str], cap: SizeCap, *, reference: bool
    ) -> CommitRecord:
        dropped: Counter[str] = Counter()
        edits = defaultdict[str, Counter[str]](Counter)
        bad: list[tuple[int, str]] = []
        unread: set[str] = set()
        first_record, capped = 0, False
        splits = [unit.split, VALIDATION] if unit.split == self.held_out_from else [unit.split]
        dtype = self.converter.vocabulary.dtype
        place = partial(self._place, unit, chunk, before)
        with ExitStack() as stack:
            writers = [
                stack.enter_context(ShardWriter(self.writer.folder, s, dtype)) for s in splits
            ]
            for blocks in block_runs(chunk.blocks, _BATCH_BYTES):
                converted = self.converter.convert(blocks, first_record, reference=reference)
                (documents, held_out, drops, _), capped = _fit(converted, cap)
                unread.update(converted.unread)
                first_record += sum(block.count for block in blocks)
                dropped.update(count_drops(drops))
                count_edits(drops, edits)
                for drop in drops:
                    if drop.problem and not self.options.skip:
                        raise _bad_record(place(drop.record), drop.problem)
                    if drop.problem and len(bad) < LISTED_BAD_RECORDS:
                        bad.append((drop.record, drop.problem))
                if len(writers) == 1:
                    self._add(writers[0], documents, place)
                else:
                    self._add(writers[0], documents.where(~held_out), place)
                    self._add(writers[1], documents.where(held_out), place)
                cap = cap.less(len(documents), len(documents.tokens))
                if capped:
                    break
            shards = {split: writer.commit() for split, writer in zip(splits, writers, strict=True)}
        return CommitRecord(
            key=self._key(unit, chunk),
            shards={split: shard for split, shard in shards.items() if shard},
            records=[(file, count) for file, count, _ in chunk.runs],
            digests=[digest for _, _, digest in chunk.runs],
            dropped=dict(dropped),
            edits={step: dict(counts) for step, counts in edits.items()},
            bad=bad,
            skipped_under=self._limits if bad else None,
            capped=capped,
            engine=self.converter.engine(reference=reference),
            unread=listed_names(unread),
            rules=self.rules,
        )

    def _committed(self, key: str) -> CommitRecord | None:
        commit = self.writer.committed(key)
        return commit if commit and commit.rules == self.rules and self.accepts(commit) else None

    def _add(self, writer: ShardWriter, documents: Documents, place: Callable[[int], str]) -> None:
        if not (fields := self.converter.config.fields):
            return writer.add(documents)
        from tokenmill.cache.attributes.conversion import UnfitValue  # these import pyarrow
        from tokenmill.prepare.build.fields import with_attributes

        try:
            for run in with_attributes(documents, fields):
                writer.add(run)
        except UnfitValue as unfit:
            raise unfit.at(place(int(documents.columns[ORIGINS][unfit.row]))) from None

    def _restage(self, key: str, chunk: ShardInput) -> None:
        """Stage a reusable shard's attributes again, since finishing a cache deletes them."""
        fields = self.converter.config.fields
        if (
            fields
            and (old := self.writer.read(key, CommitRecord))
            and not self.writer.committed(key)
        ):
            from tokenmill.prepare.build.fields import restage

            restage(self.writer.folder, old, block_runs(chunk.blocks, _BATCH_BYTES), fields)

    def _place(self, unit: Unit, chunk: ShardInput, before: Counter[str], number: int) -> str:
        """The file and line of one of a chunk's records."""
        name, record = SourceTable(run[:2] for run in chunk.runs).origin(number)
        part = next(part for part in unit.parts if part.file.name == name)
        noun = next(block.noun for block in chunk.blocks if block.file == name)
        record += before[name] + part.records_before(self.options)
        return f"{part.file.location}, {noun} {record}"

    def _key(self, unit: Unit, chunk: ShardInput) -> str:
        return key_of([self._salt, unit.split, chunk.runs])

    @cached_property
    def _salt(self) -> str:
        spec = self.writer.spec
        settings = {key: value for key, value in spec.settings.items() if key not in _OUTSIDE_KEYS}
        shaping = msgspec.structs.replace(spec, settings=settings)
        return key_of([KEY_VERSION, shaping, self.held_out_from])

    @property
    def _limits(self) -> str:
        return f"{self.options.max_document_bytes} bytes, depth {self.options.max_depth}"


def _bad_record(place: str, problem: str) -> TokenmillError:
    return TokenmillError(
        f"{place}: {problem}. Repair it, or pass {option('on_error', 'skip')} to leave out bad "
        "records and count them. Finished work is kept."
    )


def _fit(converted: ConvertedRecords, cap: SizeCap) -> tuple[ConvertedRecords, bool]:
    """The first records that fit under the cap, and whether the cap is reached."""
    documents, held_out, drops, _ = converted
    if len(documents) < cap.documents and len(documents.tokens) < cap.tokens:
        return converted, False
    kept = (np.arange(len(documents)) < cap.documents) & (documents.lengths.cumsum() <= cap.tokens)
    count = kept.sum()
    is_full = count == cap.documents or documents.lengths[kept].sum() == cap.tokens
    end = documents.columns[ORIGINS][count - 1 if is_full else count]  # the last record looked at
    drops = [drop for drop in drops if drop.record < end]
    return ConvertedRecords(documents.where(kept), held_out[kept], drops), True
