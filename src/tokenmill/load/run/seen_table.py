"""What a run has served as an Arrow table, with origins and attributes, and as a Parquet file."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.arrays import Ints
from tokenmill.cache.attributes.reader import BLOCK_DOCUMENTS, AttributeReader
from tokenmill.cache.attributes.types import wider_type
from tokenmill.cache.parts.union import short_names
from tokenmill.errors import TokenmillError
from tokenmill.load.run.run import Run
from tokenmill.load.run.seen import SeenDocuments, seen_documents
from tokenmill.option_names import option, option_name
from tokenmill.storage.folder import Folder, Location, StorageOptions
from tokenmill.storage.locations import open_folder

_COLUMNS = {
    "source": pa.string(),
    "document": pa.int64(),
    "tokens": pa.int64(),
    "first_step": pa.int64(),
    "cache": pa.string(),
    "file": pa.string(),
    "record": pa.int64(),
}


class SeenTable:
    """A row for each source and document that a run serves before a step."""

    def __init__(self, run: Run, before: int | None, attributes: str | Sequence[str] = ()) -> None:
        run.require_random_access()
        run.check()
        self._run, self._before = run, before
        read = [order.reader.parts for stage in run.stages for order in stage.sources.values()]
        self._readers = {parts: AttributeReader(parts) for parts in read}
        self._cache_names = short_names(part for parts in read for part in parts)
        # By column. A corpus often has an attribute `source` of its own.
        self._attributes = {
            f"{name}_attribute" if name.lower() in _COLUMNS else name: name
            for name in _listed(attributes)
        }
        types = {column: self._type_of(name) for column, name in self._attributes.items()}
        self.schema = pa.schema(_COLUMNS | types)

    def batches(self) -> Iterator[pa.Table]:
        """Its rows, a few hundred thousand at a time, each batch from one source."""
        for seen in seen_documents(self._run, self._before):
            served = np.flatnonzero(seen.tokens)
            for start in range(0, len(served), BLOCK_DOCUMENTS):
                yield self._table(seen, served[start : start + BLOCK_DOCUMENTS])

    def read(self) -> pa.Table:
        return pa.concat_tables([self.schema.empty_table(), *self.batches()])

    def write(self, out: Location, storage_options: StorageOptions = None) -> tuple[int, int]:
        """Write a Parquet file, which appears whole or not at all. Return its rows and tokens."""
        if not str(out).lower().endswith(".parquet"):
            raise TokenmillError(f"{option('out')} must name a .parquet file, not {str(out)!r}.")
        file = open_folder(out, storage_options)
        folder, name = file.child(".."), file.location.rpartition("/")[2]
        if folder.read_range(name, 0, 4) and not _is_a_list_of_seen(folder, name):
            raise TokenmillError(
                f"{file.location} exists, and is not a list of seen documents. Name another file "
                f"with {option('out')}."
            )
        numbers = [name for name, kind in _COLUMNS.items() if kind == pa.int64()]
        options = {
            "compression": "zstd",
            "use_dictionary": [field.name for field in self.schema if field.type == pa.string()],
            "column_encoding": dict.fromkeys(numbers, "DELTA_BINARY_PACKED"),
        }
        rows = tokens = 0
        try:
            with (
                folder.writing_one_file(name) as scratch,
                pq.ParquetWriter(scratch, self.schema, **options) as writer,
            ):
                for table in self.batches():
                    writer.write_table(table)
                    rows += len(table)
                    tokens += int(table["tokens"].to_numpy().sum())
        except OSError as error:
            raise TokenmillError(f"Cannot write {file.location}: {error}.") from error
        return rows, tokens

    def _table(self, seen: SeenDocuments, rows: Ints) -> pa.Table:
        reader, documents = self._readers[seen.parts], seen.documents[rows]
        known = {name.lower(): name for name in reader.names}
        wanted = {column: known.get(name.lower()) for column, name in self._attributes.items()}
        values = reader.take(["file", "record", *filter(None, wanted.values())], documents)
        members = np.searchsorted(seen.parts.firsts, documents, "right") - 1
        caches = pa.array([self._cache_names[part.location] for part in seen.parts])
        columns = [
            pa.repeat(pa.scalar(seen.source, pa.string()), len(rows)),
            documents,
            seen.tokens[rows],
            seen.first_steps[rows],
            caches.take(members),
            values["file"],
            values["record"],
            *(values[name] if name else pa.nulls(len(rows)) for name in wanted.values()),
        ]
        try:
            return pa.table(columns, self.schema.names).cast(self.schema)
        except pa.ArrowInvalid as error:  # such as a 64-bit id beside another source's floats
            raise TokenmillError(
                f"The sources' values do not fit one type: {error}. Leave that attribute out."
            ) from None

    def _type_of(self, name: str) -> pa.DataType:
        """The type for an attribute's values in all the sources that have it."""
        readers = list(self._readers.values())
        having = [each for each in readers if name.lower() in map(str.lower, each.names)]
        common = pa.null()
        for reader in having or readers:  # if none has it, the first one says what it has
            own = reader.read([name], 0, 0).schema[0].type
            if (wider := wider_type(common, own)) is None:
                raise TokenmillError(
                    f"The attribute {name!r} is {common} in one source and {own} in another. "
                    "Annotate one of them again so that they agree, or leave it out."
                )
            common = wider
        return common


def _listed(attributes: Any) -> list[str]:
    given = [attributes] if isinstance(attributes, str) else attributes
    if not isinstance(given, list | tuple) or not all(isinstance(each, str) for each in given):
        raise TokenmillError(
            f"{option_name('attributes')} must be a list of names, not {attributes!r:.80}."
        )
    return [name.strip() for each in given for name in each.split(",")]


def _is_a_list_of_seen(folder: Folder, name: str) -> bool:
    """Whether a Parquet file's footer, which has its schema, names our columns."""
    size = folder.sizes_of([name])[name]
    length = int.from_bytes(folder.read_range(name, max(size - 8, 0), max(size - 4, 0)), "little")
    return b"first_step" in folder.read_range(name, max(size - 8 - length, 0), size)
