"""Reading a split's attributes. pyarrow is imported only once a type or a value is asked for."""

import difflib
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tokenmill.arrays import Ints, bounds_of
from tokenmill.cache.attributes.index import (
    BUILT_IN,
    LocatedAttribute,
    file_name,
    read_file,
    read_index,
)
from tokenmill.cache.manifest import checksum, to_json
from tokenmill.errors import TokenmillError

if TYPE_CHECKING:
    import pyarrow as pa

    from tokenmill.cache.dataset import Dataset

BLOCK_DOCUMENTS = 2**18


def attributes_digest(splits: Sequence["Dataset"]) -> str | None:
    """A hash of all the stored attributes of some splits, or None if they have none."""
    each = [reader.attributes for reader in splits]
    digests = [[(name, own.digest(name)) for name in own.stored_names] for own in each]
    return checksum(to_json(digests)) if any(digests) else None


class AttributeReader:
    """A split's attributes as they were when this was made. Names match in any letter case."""

    def __init__(self, cache: "Dataset") -> None:
        self._cache = cache
        index = read_index(cache.folder, cache.manifest, cache.attributes_folder)
        self._stored = {at.stored.name: at for (s, _), at in index.items() if s == cache.split}
        self._last_read: dict[str, tuple[int, pa.ChunkedArray]] = {}
        self.stored_names = tuple(self._stored)
        self.names = (*BUILT_IN, *self._stored)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last_read": {}}

    @cached_property
    def schema(self) -> "pa.Schema":
        import pyarrow as pa

        from tokenmill.cache.attributes.types import parse_type

        types = BUILT_IN | {name: at.stored.type for name, at in self._stored.items()}
        return pa.schema({name: parse_type(kind) for name, kind in types.items()})

    def resolve(self, name: str) -> str:
        """A name as it is stored, or an error that suggests the nearest."""
        known = {each.lower(): each for each in self.names}
        if isinstance(name, str) and name.lower() in known:
            return known[name.lower()]
        nearest = difflib.get_close_matches(str(name).lower(), known, 1)
        raise TokenmillError(
            f"The {self._cache.split} split of {self._cache.location} has no attribute {name!r}. "
            + (f"Did you mean {known[nearest[0]]!r}? " if nearest else "")
            + f"It has {', '.join(map(repr, self.names))}. Keep a field of the records with "
            "`tokenmill build --fields`, or add a column with `tokenmill annotate`."
        )

    def require_values(self, name: str) -> None:
        """Refuse a kept field that no record had. It was probably misspelled."""
        settings = self._cache.manifest.settings
        while "input_settings" in settings:
            settings = settings["input_settings"]
        field = settings.get("fields", {}).get(name)
        if field and name in self._stored and self._stored[name].stored.type == "null":
            raise TokenmillError(
                f"No record of {self._cache.location} had a value of {field!r}, so {name!r} cannot "
                "tell its documents apart. Leave it out, or add the right field with `tokenmill "
                f"annotate CACHE SOURCES --on file,record --fields {name}=FIELD --overwrite`."
            )

    def digest(self, name: str) -> str:
        """A hash that changes whenever any of an attribute's values does. It reads no file."""
        if (name := self.resolve(name)) in self._stored:
            return checksum(to_json(self._stored[name].stored.files))
        if name in ("file", "record"):
            return checksum(to_json([self._cache.manifest.checksum, self._cache.split]))
        return self._cache.fingerprint

    def read(self, names: Sequence[str], start: int, stop: int) -> "pa.Table":
        """The named attributes of consecutive documents. Reading onwards decodes each file once."""
        import pyarrow as pa

        names = [self.resolve(name) for name in names]
        stop = min(stop, self._cache.num_documents)
        columns = self._built_in(names, min(start, stop), stop)
        for name in self._stored.keys() & names:
            parts = list(self._chunks(self._stored[name], start, stop))
            columns[name] = pa.chunked_array(parts, self.schema.field(name).type)
        return pa.table({name: columns[name] for name in names})

    def take(self, names: Sequence[str], documents: Ints) -> "pa.Table":
        """The named attributes of the given documents, in that order."""
        import pyarrow as pa

        order = np.argsort(documents, kind="stable")
        ascending = documents[order]
        runs = np.split(ascending, np.flatnonzero(np.diff(ascending // BLOCK_DOCUMENTS)) + 1)
        tables = [self.read(names, r[0], r[-1] + 1).take(r - r[0]) for r in runs if len(r)]
        return pa.concat_tables(tables).take(order.argsort()) if tables else self.read(names, 0, 0)

    def blocks(self, names: Sequence[str]) -> Iterator["pa.Table"]:
        """The named attributes of every document, some at a time."""
        for start in range(0, self._cache.num_documents, BLOCK_DOCUMENTS):
            yield self.read(names, start, start + BLOCK_DOCUMENTS)

    def _built_in(self, names: Sequence[str], start: int, stop: int) -> dict[str, Any]:
        import pyarrow as pa

        cache, columns = self._cache, dict[str, Any]()
        if "document" in names:
            columns["document"] = np.arange(start, stop)
        if "tokens" in names:
            columns["tokens"] = np.diff(cache.store.bounds(start, stop))
        if "file" in names or "record" in names:
            origins = cache.store.origins(np.arange(start, stop))
            firsts = bounds_of(np.fromiter(cache.sources.records.values(), np.int64))
            files = firsts.searchsorted(origins, "right") - 1
            columns["record"] = origins - firsts[files] + 1
            if "file" in names:
                columns["file"] = pa.array(list(cache.sources.records), pa.string()).take(files)
        return columns

    def _chunks(self, attribute: LocatedAttribute, start: int, stop: int) -> Iterator["pa.Array"]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        folder, stored = attribute
        first = 0
        for file in stored.files:
            if max(start, first) < min(stop, first + file.documents):
                held = self._last_read.get(stored.name)
                if held is None or held[0] != first:
                    name = file_name(stored.split, stored.name, first, file.checksum)
                    parquet = pq.ParquetFile(pa.BufferReader(read_file(folder, name, file)))
                    values = parquet.reader.read_column(1).cast(self.schema.field(stored.name).type)
                    held = self._last_read[stored.name] = first, values
                yield from held[1][max(start - first, 0) : stop - first].chunks
            first += file.documents
