"""Receipts for committed work, and the manifest and tables that a list of them adds up to."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from tokenmill.cache.format import RECEIPTS, SOURCES, TOKENIZER
from tokenmill.cache.manifest import Manifest, SkippedRecord, Split, checksum, to_json
from tokenmill.cache.origins import SourceTable
from tokenmill.cache.plan import Plan
from tokenmill.cache.shards import Shard, ShardFile, ShardTable, fingerprint, table_name

LISTED_BAD_RECORDS = 20


class Receipt(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What one stretch of input became: at most one shard in each split."""

    key: str  # a checksum of the input, and of every setting that shaped the result
    shards: dict[str, Shard]
    records: list[tuple[str, int]] = []  # runs of (file, records); origins count from the first
    digests: list[str] = []  # a hash of each run's input
    dropped: dict[str, int] = {}
    bad: list[tuple[int, str]] = []  # the first few, as (record, problem)
    skipped_under: str | None = None  # the limits that were in force, if there were bad records
    capped: bool = False  # a cap on the cache's size left some of the input unused

    @property
    def documents(self) -> int:
        return sum(shard.documents for shard in self.shards.values())

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards.values())

    def files(self, token_type: np.dtype[Any]) -> Iterator[ShardFile]:
        for split, shard in self.shards.items():
            yield from ShardTable.of(split, [(shard, 0)], token_type).files()


def add_up(
    plan: Plan,
    receipts: Sequence[Receipt],
    tokenizer_files: Mapping[str, bytes],
    inherited: SourceTable | None,
    dropped_before: Mapping[str, int],
) -> tuple[Manifest, dict[str, bytes]]:
    """The manifest, and the files that it lists."""
    sources = inherited or SourceTable(run for receipt in receipts for run in receipt.records)
    placed: dict[str, list[tuple[Shard, int]]] = {}
    dropped = Counter(dropped_before)
    skipped: list[SkippedRecord] = []
    first_record = 0
    for receipt in receipts:
        for split, shard in receipt.shards.items():
            placed.setdefault(split, []).append((shard, first_record))
        dropped.update(receipt.dropped)
        for record, problem in receipt.bad[: LISTED_BAD_RECORDS - len(skipped)]:
            origin = sources.origin(first_record + record)
            skipped.append(SkippedRecord(file=origin.file, record=origin.record, problem=problem))
        first_record += sum(count for _, count in receipt.records)

    files = {TOKENIZER + name: data for name, data in tokenizer_files.items()}
    files |= {SOURCES: sources.encode(), RECEIPTS: to_json(receipts)}
    splits = {}
    for split, shards in sorted(placed.items()):
        table = ShardTable.of(split, shards, plan.vocabulary.dtype)
        files[table_name(split)] = table.rows.tobytes()
        splits[split] = Split(
            documents=int(table.rows["documents"].sum()),
            tokens=int(table.rows["tokens"].sum()),
            shards=len(shards),
            fingerprint=fingerprint((shard for shard, _ in shards), plan.vocabulary),
        )
    manifest = Manifest(
        settings=plan.settings,
        vocabulary=plan.vocabulary,
        line_ends=plan.line_ends,
        splits=splits,
        dropped=dict(sorted((+dropped).items())),
        skipped=skipped,
        files={name: checksum(data) for name, data in files.items()},
    )
    return msgspec.structs.replace(manifest, checksum=manifest.own_checksum()), files
