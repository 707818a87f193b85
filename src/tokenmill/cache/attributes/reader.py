"""Reading attributes. pyarrow is imported only once a type or a value is asked for."""

import difflib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tokenmill.arrays import Ints, bounds_of
from tokenmill.cache.parts.part import Part
from tokenmill.cache.parts.union import Parts, listed_locations
from tokenmill.cache.stored.attribute_index import (
    BUILT_IN,
    LocatedAttribute,
    file_name,
    read_file,
    read_index,
)
from tokenmill.cache.stored.manifest import checksum, to_json
from tokenmill.errors import TokenmillError

if TYPE_CHECKING:
    import pyarrow as pa

BLOCK_DOCUMENTS = 2**18


def attributes_digest(splits: Sequence["AttributeReader"]) -> str | None:
    """A hash of all the stored attributes of some splits, or None if they have none."""
    digests = [[(name, each.digest(name)) for name in each.stored_names] for each in splits]
    return checksum(to_json(digests)) if any(digests) else None


def stored_attributes(part: Part) -> dict[str, LocatedAttribute]:
    """A part's attributes, by name in lower case."""
    index = read_index(part.folder, part.manifest, part.attributes_folder)
    return {name: at for (split, name), at in index.items() if split == part.split}


def with_nulls_at(values: "pa.ChunkedArray", rows: Ints) -> "pa.ChunkedArray":
    if not len(rows):
        return values
    import pyarrow as pa

    nulls = np.zeros(len(values), bool)
    nulls[rows] = True
    return values.take(pa.array(np.arange(len(values)), mask=nulls))


class AttributeReader:
    """The attributes of some parts, as they were when this was made.

    Names match in any letter case. Where a part lacks an attribute, its documents read as null,
    as erased documents do.
    """

    def __init__(self, parts: Parts) -> None:
        self._parts, self._stored = parts, parts.map(stored_attributes)
        spellings: dict[str, str] = {}
        for stored in self._stored:
            for key, at in stored.items():
                spellings.setdefault(key, at.stored.name)
        self.stored_names = tuple(spellings.values())
        self.names = (*BUILT_IN, *self.stored_names)
        self._last_read: dict[str, tuple[str, pa.ChunkedArray]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last_read": {}}

    @property
    def num_documents(self) -> int:
        return self._parts.num_documents

    @cached_property
    def schema(self) -> "pa.Schema":
        """Each attribute's type. It is null if the parts' types conflict."""
        import pyarrow as pa

        return pa.schema({name: self._types[name] or pa.null() for name in self.names})

    def resolve(self, name: str) -> str:
        """A name as it is stored, or an error that suggests the nearest."""
        known = {each.lower(): each for each in self.names}
        if isinstance(name, str) and name.lower() in known:
            return known[name.lower()]
        nearest = difflib.get_close_matches(str(name).lower(), known, 1)
        raise TokenmillError(
            f"The {self._parts.split} split of {self._parts.location} has no attribute {name!r}. "
            + (f"Did you mean {known[nearest[0]]!r}? " if nearest else "")
            + f"It has {', '.join(map(repr, self.names))}. Keep a field of the records with "
            "`tokenmill build --fields`, or add a column with `tokenmill annotate`."
        )

    def lacking(self, name: str) -> list[Part]:
        """The parts that do not have an attribute."""
        pairs = zip(self._parts, self._stored, strict=True)
        return [] if name in BUILT_IN else [part for part, own in pairs if name.lower() not in own]

    def require_values(self, name: str) -> None:
        """Refuse an attribute that cannot tell apart the documents of every part."""
        if lacking := self.lacking(name):
            raise TokenmillError(
                f"Only some members of the union have the attribute {name!r}. It is missing from "
                f"{listed_locations(lacking, 10)}. Annotate the union, which does only those, or "
                "make the view from the members that have it, and a union from that."
            )
        self._require_one_type(name)
        for part, own in zip(self._parts, self._stored, strict=True):
            # A kept field that no record had was probably misspelled.
            fields = (each.get("fields", {}).get(name) for each in part.manifest.builds())
            field = next(filter(None, fields), None)
            if field and name.lower() in own and own[name.lower()].stored.type == "null":
                raise TokenmillError(
                    f"No record of {part.location} had a value of {field!r}, so {name!r} cannot "
                    "tell its documents apart. Leave it out, or add the right field with "
                    f"`tokenmill annotate CACHE SOURCES --on file,record --fields {name}=FIELD "
                    "--overwrite`."
                )

    def digest(self, name: str) -> str:
        """A hash that changes whenever any of an attribute's values does. It reads no file."""
        key, digests = self.resolve(name).lower(), []
        for part, own in zip(self._parts, self._stored, strict=True):
            if key in own:
                digests.append(own[key].stored.digest)
            elif key in ("file", "record"):
                digests.append(checksum(to_json([part.manifest.checksum, part.split])))
            else:
                digests.append(part.fingerprint)
        return digests[0] if len(digests) == 1 else checksum(to_json(digests))

    def read(self, names: Sequence[str], start: int, stop: int) -> "pa.Table":
        """The named attributes of consecutive documents. Reading onwards decodes each file once."""
        return self._read_range(names, start, stop)

    def take(self, names: Sequence[str], documents: Ints) -> "pa.Table":
        """The named attributes of the given documents, in that order."""
        import pyarrow as pa

        if not len(documents):
            return self._read_range(names, 0, 0)
        order = np.argsort(documents, kind="stable")
        ascending = documents[order]
        runs = np.split(ascending, np.flatnonzero(np.diff(ascending // BLOCK_DOCUMENTS)) + 1)
        tables = [self._read_range(names, run[0], run[-1] + 1).take(run - run[0]) for run in runs]
        return pa.concat_tables(tables).take(order.argsort())

    def blocks(self, names: Sequence[str]) -> Iterator["pa.Table"]:
        """The named attributes of every document, some at a time."""
        for start in range(0, self.num_documents, BLOCK_DOCUMENTS):
            yield self.read(names, start, start + BLOCK_DOCUMENTS)

    @cached_property
    def _types(self) -> dict[str, "pa.DataType | None"]:
        """The type that holds every part's values of each attribute, if there is one."""
        from tokenmill.cache.attributes.types import parse_type, wider_type

        types = {name: parse_type(kind) for name, kind in BUILT_IN.items()}
        for name in self.stored_names:
            common = parse_type("null")
            for kind in self._parts_by_type(name):
                common = common and wider_type(common, parse_type(kind))
            types[name] = common
        return types

    def _parts_by_type(self, name: str) -> dict[str, list[Part]]:
        found: dict[str, list[Part]] = {}
        for part, own in zip(self._parts, self._stored, strict=True):
            if at := own.get(name.lower()):
                found.setdefault(at.stored.type, []).append(part)
        return found

    def _require_one_type(self, name: str) -> None:
        if self._types[name] is None:
            raise self._conflict(name)

    def _conflict(self, name: str) -> TokenmillError:
        kinds = self._parts_by_type(name).items()
        listed = "; ".join(f"{kind} in {listed_locations(parts)}" for kind, parts in kinds)
        return TokenmillError(
            f"No one type holds the values of {name!r} in all the union's members: it is {listed}. "
            "Annotate some of them again, so that the types agree."
        )

    def _read_range(self, names: Sequence[str], start: int, stop: int) -> "pa.Table":
        import pyarrow as pa

        stop = min(stop, self._parts.num_documents)
        start, columns = min(start, stop), dict[str, Any]()
        for name in map(self.resolve, names):
            self._require_one_type(name)
            if name == "document":
                columns[name] = np.arange(start, stop)
            elif name == "tokens":
                columns[name] = np.diff(self._parts.store.bounds(start, stop))
            else:
                values = pa.chunked_array(self._chunks(name, start, stop), self._types[name])
                # Another folder of attributes may still have the values of erased documents.
                erased = self._parts.erased_within(start, stop) - start
                columns[name] = values if name in BUILT_IN else with_nulls_at(values, erased)
        return pa.table(columns)

    def _chunks(self, name: str, start: int, stop: int) -> list["pa.Array"]:
        import pyarrow as pa

        firsts, chunks = self._parts.firsts, []
        while start < stop:
            number = bisect_right(firsts, start) - 1
            first, end = firsts[number], min(stop, firsts[number + 1])
            if name in BUILT_IN:
                chunks.append(self._origins(name, self._parts[number], start, end))
            elif attribute := self._stored[number].get(name.lower()):
                chunks += self._stored_chunks(name, attribute, start - first, end - first)
            else:
                chunks.append(pa.nulls(end - start, self._types[name]))
            start = end
        return chunks

    def _origins(self, name: str, part: Part, start: int, stop: int) -> "pa.Array":
        """The `file` or the `record` of some of one part's documents."""
        import pyarrow as pa

        origins = self._parts.store.own_origins(np.arange(start, stop))
        firsts = bounds_of(np.fromiter(part.sources.records.values(), np.int64))
        files = firsts.searchsorted(origins, "right") - 1
        if name == "file":
            return pa.array(list(part.sources.records), pa.string()).take(files)
        return pa.array(origins - firsts[files] + 1)

    def _stored_chunks(
        self, name: str, attribute: LocatedAttribute, start: int, stop: int
    ) -> Iterator["pa.Array"]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        folder, stored = attribute
        first = 0
        for file in stored.files:
            if max(start, first) < min(stop, first + file.documents):
                held = self._last_read.get(name)
                if held is None or held[0] != file.checksum:
                    path = file_name(stored.split, stored.name, first, file.checksum)
                    parquet = pq.ParquetFile(pa.BufferReader(read_file(folder, path, file)))
                    values, kind = parquet.reader.read_column(1), self._types[name]
                    try:  # Arrow's cast of a list of nulls to its own type gives a broken array
                        values = values if values.type == kind else values.cast(kind)
                    except pa.ArrowInvalid:  # such as a 64-bit id beside another member's floats
                        raise self._conflict(name) from None
                    held = self._last_read[name] = file.checksum, values
                yield from held[1][max(start - first, 0) : stop - first].chunks
            first += file.documents
