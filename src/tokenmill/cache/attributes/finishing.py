"""The attributes of a cache that is being made: from its shards' staged tables to its own files."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from tokenmill.cache.attributes import staging
from tokenmill.cache.attributes.index import FOLDER, StoredAttribute
from tokenmill.cache.attributes.writer import write_attributes
from tokenmill.cache.commits import CommitLog, CommitRecord
from tokenmill.cache.format import ORIGINS
from tokenmill.cache.origins import SourceTable
from tokenmill.cache.shards import Shard, ShardTable
from tokenmill.storage.folder import UNFINISHED


def finish_attributes(
    log: CommitLog, commits: Sequence[CommitRecord], sources: SourceTable, *, alike: bool
) -> list[StoredAttribute]:
    """Write every split's attributes. If `alike`, an attribute has one type in all the splits."""
    folder = log.folder

    def tables(commit: CommitRecord, shard: Shard) -> list[object]:
        try:
            return staging.read_staged(folder, shard.attributes)
        except staging.StagingLost:
            folder.delete([f"{UNFINISHED}/{commit.key}.json"])
            raise

    def where(split: str, shard: Shard, first_record: int, row: int) -> str:
        file = ShardTable.of(split, [(shard, 0)], np.dtype("u1")).file(0, ORIGINS)
        number = int.from_bytes(folder.read_range(file.name, 8 * row, 8 * row + 8), "little")
        return "{}, record {}".format(*sources.origin(first_record + number))

    runs: dict[str, list[staging.StagedRun]] = {}
    first = 0
    for commit in commits:
        for split, shard in commit.shards.items():
            if shard.attributes:
                run = partial(tables, commit, shard), partial(where, split, shard, first)
                runs.setdefault(split, []).append(staging.StagedRun(*run))
        first += sum(count for _, count in commit.records)
    shared = staging.common_schema(run for own in runs.values() for run in own) if alike else None
    stored = []
    for split, own in sorted(runs.items()):
        schema = shared or staging.common_schema(own)
        stored += write_attributes(folder.child(FOLDER), split, staging.with_schema(own, schema))
    return stored
