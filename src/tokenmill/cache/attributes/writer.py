"""Writing attributes as Parquet files, for a cache that is being made or a finished one."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.arrays import Ints
from tokenmill.cache.attributes import staging
from tokenmill.cache.attributes.conversion import plain_array, without_nan
from tokenmill.cache.attributes.types import type_name
from tokenmill.cache.stored import attribute_index as index
from tokenmill.cache.stored.attribute_index import FOLDER, AttributeFile, Revision, StoredAttribute
from tokenmill.cache.stored.commits import CommitLog, CommitRecord
from tokenmill.cache.stored.format import ORIGINS
from tokenmill.cache.stored.manifest import Manifest, checksum
from tokenmill.cache.stored.origins import SourceTable
from tokenmill.cache.stored.shards import Shard, ShardTable
from tokenmill.errors import TokenmillError, warn
from tokenmill.option_names import option
from tokenmill.storage.folder import Folder

# A reader holds one file of each attribute that it reads.
_FILE_DOCUMENTS = 2**20
_FILE_BYTES = 2**24
_FILES_AT_ONCE = 3  # encoded and written on threads, while the next is gathered


def write_attributes(
    folder: Folder, split: str, tables: Iterable[pa.Table]
) -> list[StoredAttribute]:
    """Write tables of one schema, in the order of the documents. No index lists them yet."""
    writers: dict[str, _AttributeWriter] = {}
    pending = deque[Future[AttributeFile]]()
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:

        def start(write: Callable[[], AttributeFile]) -> Future[AttributeFile]:
            if len(pending) == _FILES_AT_ONCE:
                pending.popleft().result()
            pending.append(pool.submit(write))
            return pending[-1]

        for table in tables:
            for field, values in zip(table.schema, table.columns, strict=True):
                if field.name not in writers:
                    writers[field.name] = _AttributeWriter(folder, split, field)
                writers[field.name].add(values, start)
        return [writer.finish() for writer in writers.values()]


def add_attributes(
    folder: Folder, manifest: Manifest, attributes: list[StoredAttribute], check: Callable[[], None]
) -> None:
    """List written attributes, all in one step, and delete the files of any that they replace.

    `check` may refuse, and is called again whenever another writer gets in between.
    """
    used = {name for each in attributes for name, _ in each.paths()}
    while True:
        earlier = list(index.read_additions(folder, manifest))
        check()
        if lost := used - folder.sizes_of(used).keys():
            raise TokenmillError(
                f"{folder.locate(min(lost))} was deleted by another command, which replaced the "
                "same attribute meanwhile. To replace that, run this again."
            )
        name = index.addition_name(manifest, len(earlier))
        if folder.write(name, index.encode_addition(attributes), replace=False):
            break
    own = {index.column_folder(each.split, each.name).lower() for each in attributes}
    replaced = (n for n in folder.sizes() if f"{n.rpartition('/')[0]}/".lower() in own)
    folder.delete(name for name in replaced if name not in used and index.OURS.fullmatch(name))


class _AttributeWriter:
    def __init__(self, folder: Folder, split: str, field: pa.Field) -> None:
        self._folder = folder
        self._stored = StoredAttribute(split, field.name, type_name(field.type), [])
        self._held: list[pa.Array] = []
        self._started: list[Future[AttributeFile]] = []
        self._first = self._documents = self._bytes = 0

    def add(self, values: pa.ChunkedArray, start: Callable[..., Future[AttributeFile]]) -> None:
        for chunk in values.chunks:
            for piece in map(without_nan, _pieces(chunk)):
                if self._documents + len(piece) > _FILE_DOCUMENTS or self._bytes >= _FILE_BYTES:
                    self._started.append(start(self._next_file()))
                self._held.append(piece)
                self._documents += len(piece)
                self._bytes += piece.nbytes

    def finish(self) -> StoredAttribute:
        last = self._next_file()()
        self._stored.files.extend([*(each.result() for each in self._started), last])
        return self._stored

    def _next_file(self) -> Callable[[], AttributeFile]:
        """Give up the held values, and return the call that writes them."""
        split, name, first = self._stored.split, self._stored.name, self._first
        values = pa.concat_arrays(self._held)
        self._held, self._first = [], first + self._documents
        self._documents = self._bytes = 0
        return partial(write_file, self._folder, split, name, first, values)


def write_file(
    folder: Folder, split: str, name: str, first: int, values: pa.Array
) -> AttributeFile:
    """Store an attribute's values for the documents from `first` on."""
    documents = plain_array(np.arange(first, first + len(values)), int)
    sink = pa.BufferOutputStream()
    pq.write_table(
        pa.table({"document": documents, name: values}),
        sink,
        compression="zstd",
        use_dictionary=[name],
        column_encoding={"document": "DELTA_BINARY_PACKED"},
    )
    data = sink.getvalue().to_pybytes()
    file = AttributeFile(len(values), len(data), checksum(data))
    folder.write(index.file_name(split, name, first, file.checksum), data)
    return file


def _pieces(values: pa.Array) -> Iterator[pa.Array]:
    if len(values) > _FILE_DOCUMENTS or (values.nbytes > _FILE_BYTES and len(values) > 1):
        yield from _pieces(values[: len(values) // 2])
        yield from _pieces(values[len(values) // 2 :])
    elif len(values):
        yield values


def finish_attributes(
    log: CommitLog,
    commits: Sequence[CommitRecord],
    inherited: SourceTable | None,
    fields: Mapping[str, str],
    revise: Revision | None,
) -> list[StoredAttribute]:
    """Write a new cache's attributes from its staged tables. A build's splits share one schema."""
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
