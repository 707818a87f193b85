"""The unit function: the same code turns a task into shards in this process, a worker or Ray."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property

import msgspec
import numpy as np

from tokenmill.cache.documents import ORIGINS
from tokenmill.cache.draft import Draft
from tokenmill.cache.format import KEY_VERSION
from tokenmill.cache.manifest import checksum, to_json
from tokenmill.cache.origins import SourceTable
from tokenmill.cache.receipts import LISTED_BAD_RECORDS, Receipt
from tokenmill.cache.writer import ShardWriter
from tokenmill.errors import TokenmillError
from tokenmill.prepare.build.chunks import Chunk, Task, gather
from tokenmill.prepare.build.converter import Converted, Converter
from tokenmill.prepare.build.workload import VALIDATION, Room
from tokenmill.prepare.cleaning.drops import Drop
from tokenmill.prepare.cleaning.pipeline import Cleaning
from tokenmill.prepare.jobs.progress import Advance
from tokenmill.prepare.sources.records import ReadOptions
from tokenmill.prepare.sources.units import Unit
from tokenmill.tokenization.encoder import EngineMismatch

_BATCH_BYTES = 2**20
# These decide which chunks there are, but not what a given chunk becomes.
_OUTSIDE_KEYS = {"max_documents", "max_tokens", "shard_bytes", "config", "split", "revision"}


@dataclass(frozen=True, kw_only=True)
class Job:
    draft: Draft
    options: ReadOptions
    cleaning: Cleaning
    converter: Converter
    shard_bytes: int
    held_out_from: str | None  # the split that gives up the validation documents

    def __call__(self, task: Task) -> Iterator[Advance | str]:
        """Commit a task's chunks, except those that are there. Yield progress and warnings."""
        name = task.index, task.lane
        if self.receipts(task.unit) is not None:
            yield Advance(name, task.size, 0, task.size)
            return
        keys, done, tokens, reused = [], 0, 0, 0
        before: Counter[str] = Counter()
        for number, chunk in enumerate(self.chunks(task.unit)):
            keys.append(self._key(task.unit, chunk))
            if number % task.lanes == task.lane:
                receipt, fresh, warning = self.process(task.unit, chunk, before, Room())
                done += chunk.consumed
                tokens += receipt.tokens if fresh else 0
                reused += 0 if fresh else chunk.consumed
                if warning:
                    yield warning
                yield Advance(name, done, tokens, reused)
            before.update({file: count for file, count, _ in chunk.runs})
            chunk.blocks.clear()  # or two chunks would be in memory while the next is read
        self.draft.note(self._unit_key(task.unit), keys)

    def chunks(self, unit: Unit) -> Iterator[Chunk]:
        # A bounded unit is one shard, unless a file understated its size, as Parquet's footer can.
        limit = max(4 * self.shard_bytes, 64 * 2**20) if unit.bounded else self.shard_bytes
        blocks = self.cleaning.blocks(unit.blocks(self.options), self.options)
        return map(Chunk, gather(blocks, limit))

    def receipts(self, unit: Unit) -> list[Receipt] | None:
        """A unit's receipts, if all its chunks are committed and its files are untouched since."""
        keys = self.draft.recall(self._unit_key(unit), list[str])
        if keys is None:
            return None
        receipts = [receipt for key in keys if (receipt := self._committed(key))]
        return receipts if len(receipts) == len(keys) else None

    def process(
        self, unit: Unit, chunk: Chunk, before: Counter[str], room: Room
    ) -> tuple[Receipt, bool, str | None]:
        """A chunk's receipt, whether it had to be made, and any warning.

        `before` counts each file's records in the unit's earlier chunks.
        """
        known = self._committed(self._key(unit, chunk))
        if known and known.documents < room.documents and known.tokens < room.tokens:
            return known, False, None
        warning = None
        try:
            receipt = self._write(unit, chunk, before, room, reference=False)
        except EngineMismatch as error:
            receipt = self._write(unit, chunk, before, room, reference=True)
            warning = f"In {chunk.runs[0][0]}: {error} The shard was redone with the reference."
        if not receipt.capped:
            self.draft.commit(receipt)
        return receipt, True, warning

    def accepts(self, receipt: Receipt) -> bool:
        return receipt.skipped_under is None or (
            self.options.skip and receipt.skipped_under == self._limits
        )

    def _write(
        self, unit: Unit, chunk: Chunk, before: Counter[str], room: Room, *, reference: bool
    ) -> Receipt:
        dropped: Counter[str] = Counter()
        bad: list[tuple[int, str]] = []
        first_record, capped = 0, False
        splits = [unit.split, VALIDATION] if unit.split == self.held_out_from else [unit.split]
        dtype = self.converter.vocabulary.dtype
        with ExitStack() as stack:
            writers = [
                stack.enter_context(ShardWriter(self.draft.folder, s, dtype)) for s in splits
            ]
            for blocks in gather(chunk.blocks, _BATCH_BYTES):
                converted = self.converter.convert(blocks, first_record, reference=reference)
                (documents, held_out, drops), capped = _fit(converted, room)
                first_record += sum(block.count for block in blocks)
                dropped.update(drop.reason for drop in drops)
                for drop in drops:
                    if drop.problem and not self.options.skip:
                        raise self._bad_record(unit, chunk, before, drop)
                    if drop.problem and len(bad) < LISTED_BAD_RECORDS:
                        bad.append((drop.record, drop.problem))
                if len(writers) == 1:
                    writers[0].add(documents)
                else:
                    writers[0].add(documents.where(~held_out))
                    writers[1].add(documents.where(held_out))
                room = room.less(len(documents), len(documents.tokens))
                if capped:
                    break
            shards = {split: writer.commit() for split, writer in zip(splits, writers, strict=True)}
        return Receipt(
            key=self._key(unit, chunk),
            shards={split: shard for split, shard in shards.items() if shard},
            records=[(file, count) for file, count, _ in chunk.runs],
            digests=[digest for _, _, digest in chunk.runs],
            dropped=dict(dropped),
            bad=bad,
            skipped_under=self._limits if bad else None,
            capped=capped,
        )

    def _committed(self, key: str) -> Receipt | None:
        receipt = self.draft.receipt(key)
        return receipt if receipt and self.accepts(receipt) else None

    def _bad_record(
        self, unit: Unit, chunk: Chunk, before: Counter[str], drop: Drop
    ) -> TokenmillError:
        name, record = SourceTable(run[:2] for run in chunk.runs).origin(drop.record)
        part = next(part for part in unit.parts if part.file.name == name)
        noun = next(block.noun for block in chunk.blocks if block.file == name)
        record += before[name] + part.records_before(self.options)
        return TokenmillError(
            f"{part.file.location}, {noun} {record}: {drop.problem}. Repair it, or "
            "pass --on-error skip to leave out bad records and count them. Finished work is kept."
        )

    def _key(self, unit: Unit, chunk: Chunk) -> str:
        return checksum(to_json([self._salt, unit.split, chunk.runs]))

    def _unit_key(self, unit: Unit) -> str:
        parts = [(p.file.name, p.file.location, p.file.stamp, p.start, p.stop) for p in unit.parts]
        return checksum(to_json([self._salt, self.shard_bytes, unit.split, parts]))

    @cached_property
    def _salt(self) -> str:
        plan = self.draft.plan
        settings = {key: value for key, value in plan.settings.items() if key not in _OUTSIDE_KEYS}
        shaping = msgspec.structs.replace(plan, settings=settings)
        return checksum(to_json([KEY_VERSION, shaping, self.held_out_from]))

    @property
    def _limits(self) -> str:
        return f"{self.options.max_document_bytes} bytes, depth {self.options.max_depth}"


def _fit(converted: Converted, room: Room) -> tuple[Converted, bool]:
    """The longest prefix that fits, and whether the cap is reached. What follows is ignored."""
    documents, held_out, drops = converted
    if len(documents) < room.documents and len(documents.tokens) < room.tokens:
        return converted, False
    kept = (np.arange(len(documents)) < room.documents) & (
        documents.lengths.cumsum() <= room.tokens
    )
    exact = kept.sum() == room.documents or documents.lengths[kept].sum() == room.tokens
    end = documents.columns[ORIGINS][kept.sum() - exact]
    return Converted(documents.where(kept), held_out[kept], [d for d in drops if d[0] < end]), True
