"""Writing attributes as Parquet files, and adding them to a finished cache."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.cache.attributes import index
from tokenmill.cache.attributes.conversion import plain_array, without_nan
from tokenmill.cache.attributes.index import AttributeFile, StoredAttribute
from tokenmill.cache.attributes.types import type_name
from tokenmill.cache.manifest import Manifest, checksum
from tokenmill.errors import TokenmillError
from tokenmill.storage.folder import Folder

# A reader holds one file of each attribute that it reads.
_FILE_DOCUMENTS = 2**20
_FILE_BYTES = 2**24


def write_attributes(
    folder: Folder, split: str, tables: Iterable[pa.Table]
) -> list[StoredAttribute]:
    """Write tables of one schema, in the order of the documents. No index lists them yet."""
    writers: dict[str, _AttributeWriter] = {}
    for table in tables:
        for field, values in zip(table.schema, table.columns, strict=True):
            if field.name not in writers:
                writers[field.name] = _AttributeWriter(folder, split, field)
            writers[field.name].add(values)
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
        self._first = self._documents = self._bytes = 0

    def add(self, values: pa.ChunkedArray) -> None:
        for chunk in values.chunks:
            for piece in map(without_nan, _pieces(chunk)):
                if self._documents + len(piece) > _FILE_DOCUMENTS or self._bytes >= _FILE_BYTES:
                    self._flush()
                self._held.append(piece)
                self._documents += len(piece)
                self._bytes += piece.nbytes

    def finish(self) -> StoredAttribute:
        self._flush()
        return self._stored

    def _flush(self) -> None:
        split, name, first = self._stored.split, self._stored.name, self._first
        documents = plain_array(np.arange(first, first + self._documents), int)
        sink = pa.BufferOutputStream()
        pq.write_table(
            pa.table({"document": documents, name: pa.concat_arrays(self._held)}),
            sink,
            compression="zstd",
            use_dictionary=[name],
            column_encoding={"document": "DELTA_BINARY_PACKED"},
        )
        data = sink.getvalue().to_pybytes()
        file = AttributeFile(self._documents, len(data), checksum(data))
        self._folder.write(index.file_name(split, name, first, file.checksum), data)
        self._stored.files.append(file)
        self._held, self._first = [], first + self._documents
        self._documents = self._bytes = 0


def _pieces(values: pa.Array) -> Iterator[pa.Array]:
    if len(values) > _FILE_DOCUMENTS or (values.nbytes > _FILE_BYTES and len(values) > 1):
        yield from _pieces(values[: len(values) // 2])
        yield from _pieces(values[len(values) // 2 :])
    elif len(values):
        yield values
