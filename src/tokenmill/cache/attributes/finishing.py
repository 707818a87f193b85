"""The attributes of a cache that is being made: from its shards' staged tables to its own files."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.cache.attributes import staging
from tokenmill.cache.attributes.index import FOLDER, Revision, StoredAttribute
from tokenmill.cache.attributes.writer import write_attributes
from tokenmill.cache.commits import CommitLog, CommitRecord
from tokenmill.cache.format import ORIGINS
from tokenmill.cache.origins import SourceTable
from tokenmill.cache.shards import Shard, ShardTable
from tokenmill.errors import warn
from tokenmill.option_names import option
from tokenmill.storage.folder import Folder


def finish_attributes(
    log: CommitLog,
    commits: Sequence[CommitRecord],
    inherited: SourceTable | None,
    fields: Mapping[str, str],
    revise: Revision | None,
) -> list[StoredAttribute]:
    """Write every split's attributes. A build's have one type in all the splits."""
    folder = log.folder
    sources = inherited or SourceTable(run for commit in commits for run in commit.records)

    def tables(commit: CommitRecord, shard: Shard) -> list[Any]:
        try:
            return staging.read_staged(folder, shard.attributes)
        except staging.StagingLost:
            log.discard(commit.key)
            raise

    def where(split: str, shard: Shard, first_record: int, row: int) -> str:
        number = int(read_origins(folder, split, shard)[row])
        return "{}, record {}".format(*sources.origin(first_record + number))

    runs: dict[str, list[staging.StagedRun]] = {}
    first = 0
    for commit in commits:
        for split, shard in commit.shards.items():
            if shard.attributes:
                run = partial(tables, commit, shard), partial(where, split, shard, first)
                runs.setdefault(split, []).append(staging.StagedRun(*run))
        first += sum(count for _, count in commit.records)
    every_run = (run for own in runs.values() for run in own)
    shared = None if inherited else staging.common_schema(every_run)
    stored = []
    for split, own in sorted(runs.items()):
        schema = shared or staging.common_schema(own)
        read = partial(staging.with_schema, own, schema)
        final = revise(split, read) if revise else read()
        stored += write_attributes(folder.child(FOLDER), split, final)
    for name, field in fields.items():
        if any(each.name == name and each.type == "null" for each in stored):
            warn(
                f"No record has a value of {field!r}, so {name!r} is all null. Check "
                f"{option('fields')}."
            )
    return stored


def read_origins(folder: Folder, split: str, shard: Shard) -> Ints:
    """The record of each of a shard's documents, counted from the start of its input."""
    file = ShardTable.of(split, [(shard, 0)], np.dtype("u1")).file(0, ORIGINS)
    return np.frombuffer(folder.read(file.name) or b"", "<i8")
