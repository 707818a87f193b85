"""Joining a table to a cache's documents by keys. DuckDB does it, and spills what does not fit."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.cache.attributes.types import type_name, wider_type
from tokenmill.cache.dataset import Dataset
from tokenmill.errors import TokenmillError, counted, warn
from tokenmill.option_names import option
from tokenmill.prepare.annotate.annotator import AnnotationJob, Annotations
from tokenmill.prepare.annotate.evidence import EVIDENCE, TEXT, document_hashes, is_capped
from tokenmill.storage.local import make_folder
from tokenmill.tokenization.vocabulary import Vocabulary

# Columns that the rows may have beside their own. No attribute has such a name.
POSITION = "\tposition"  # a key: the row's number among the documents
PART = "\tpart"  # the number of the row's file

_SPACE = "' \t\r\n'"  # in SQL
_MEMORY = "1GB"
_ROWS = 2**16
_BYTES = 2**25  # inserted at once


class TextMismatch(NamedTuple):
    """How the texts of one file's rows differ from those of their documents."""

    part: int
    compared: int
    different: int
    moved: bool  # some document's text is in another row
    first: str  # the keys of the first that differs


class Join:
    """Rows and documents in a database. Columns go by number there, so no name needs quoting."""

    def __init__(
        self, run: AnnotationJob, tables: Iterable[pa.Table], schema: pa.Schema, keys: Sequence[str]
    ) -> None:
        import duckdb  # slow, and only a join needs it

        if lacking := [key for key in keys if key not in schema.names]:
            own = [name for name in schema.names if name.isprintable()]
            raise TokenmillError(
                f"The new attributes have no column {lacking[0]!r} to join on, but "
                f"{', '.join(map(repr, own)) or 'no rows'}. Check {option('on')}."
            )
        self._run, self._keys, self._failure = run, keys, duckdb.Error
        evidence = [name for name in schema.names if name.startswith(EVIDENCE)]
        self._values = pa.schema([f for f in schema if f.name not in (*keys, *evidence, PART)])
        self._identifiers = [name for name in evidence if name != TEXT]
        if not self._values:
            run.lacking([name.removeprefix(EVIDENCE) for name in self._identifiers], run.splits)
            raise TokenmillError(
                f"The rows hold nothing but their keys. Check {option('on')} and "
                f"{option('fields')}."
            )
        # Each split counts from 0, and through all the members of a union.
        self._splits = run.main_splits if {"document", POSITION} & {*keys} else run.splits
        # The others are joined too, so that their rows are checked and count as matched.
        written = set(run.lacking(self._values.names, self._splits))
        self._written = [n for n, split in enumerate(self._splits) if split in written]
        shared = [*keys, *evidence]
        names = [*shared, *(name for name in schema.names if name not in shared)]
        self._column = {name: f"c{number}" for number, name in enumerate(names)}
        self._key_list = ", ".join(self._column[key] for key in keys)
        self._split, self._document = f"c{len(shared)}", f"c{len(shared) + 1}"  # of `documents`
        self._wanted = f"(FROM documents WHERE {self._split} IN ({str(self._written)[1:-1]}))"
        self._pairs = f"documents JOIN side USING ({self._key_list})"

        make_folder(run.spill.path)
        config: dict[str, Any] = {"memory_limit": _MEMORY, "autoinstall_known_extensions": False}
        with self._explaining_failures():
            path = run.spill.path / f"{os.urandom(8).hex()}.duckdb"
            self._database = duckdb.connect(path, config=config)
            run.cleanup.callback(self._close)
            self._database.execute("SET enable_progress_bar = false")
            self._load("side", (table.select(names) for table in tables))
            self._load("documents", _documents(self._splits, schema, keys, evidence))
        self._check_numbers()
        self._check_restarts()
        self._check_origins()
        self._merges = self._check_repeats()
        self._check_identifiers()

    def text_mismatches(self) -> list[TextMismatch]:
        """One for each file in which a row's text is not that of its document."""
        if (text := self._column.get(TEXT)) is None:
            return []
        differs = f"documents.{text} <> side.{text}"
        moved = (
            f"documents.{text} IN (SELECT {text} FROM side) "
            f"AND side.{text} IN (SELECT {text} FROM documents)"
        )
        found = self._rows(
            f"SELECT side.{self._column[PART]} AS part, count(side.{text}), "
            f"count(*) FILTER ({differs}) AS different, bool_or({differs} AND {moved}), "
            f"min(row({self._key_list})) FILTER ({differs}) "
            f"FROM {self._pairs} GROUP BY part HAVING different > 0 ORDER BY part"
        )
        return [TextMismatch._make([*row[:-1], self._shown(row[-1])]) for row in found]

    def annotations(self) -> Annotations:
        """The other columns of each document's rows, or nulls. Whatever is unmatched is counted."""
        total = sum(self._splits[number].num_documents for number in self._written)
        bare, document = self._unmatched(self._wanted, "side")
        unused, row = self._unmatched("side", "documents")
        counts = (
            f"{bare:,} of {counted(total, 'document')} have no row{document}. "
            f"{counted(unused, 'row')} matched no document{row}."
        )
        if total and bare == total:
            raise TokenmillError(f"No key matches. {counts} Check {option('on')}.")
        if bare and unused:
            self._check_spelling()
        if self._merges and (short := self._short_of_rows()):
            counts += f" Documents that only some of the files have a row for: {short:,}."
        elif not bare and not unused:
            counts = ""
        if counts:
            warn(f"{counts} A document without a row gets nulls.")
        return {self._splits[number]: self._joined(number) for number in self._written}

    def _check_numbers(self) -> None:
        """Refuse a document or record that cannot exist, since the other numbers are wrong too."""
        wholes = [reader.whole for reader in self._splits]
        if "document" in self._keys:
            count = sum(each.num_documents for each in wholes)
            wrong = f"side WHERE {self._column['document']} NOT BETWEEN 0 AND {count - 1}"
            rule = f"The {wholes[0].split} split numbers its {counted(count, 'document')} from 0"
        elif {"file", "record"} <= {*self._keys}:
            file, record = self._column["file"], self._column["record"]
            sizes: dict[str, int] = {}
            for name, size in (item for each in wholes for item in each.sources.records.items()):
                sizes[name] = max(size, sizes.get(name, 0))
            with self._explaining_failures():
                self._load("sources", [pa.table({"file": [*sizes], "records": [*sizes.values()]})])
            wrong = f"side JOIN (SELECT c0 AS name, c1 AS size FROM sources) ON {file} = name "
            wrong += f"WHERE {record} < 1"
            if not any(map(is_capped, wholes)):
                wrong += f" OR {record} > size"
            rule = "Records are numbered from 1 to the end of their source"
        else:
            return
        if found := self._rows(f"SELECT {self._key_list} FROM {wrong} ORDER BY ALL LIMIT 1"):
            raise TokenmillError(
                f"The new attributes have a row for {self._shown(found[0])}, which the cache never "
                f"had. {rule}. Check the numbering, and that the rows were made for this cache."
            )

    def _check_restarts(self) -> None:
        """Refuse keys that name one document of each split, as ids that start again do."""
        keys, split = self._key_list, self._split
        for (one, first), (other, second) in combinations(enumerate(self._splits), 2):
            if first.location != second.location:
                continue
            [(most, shared, example)] = self._rows(
                f"SELECT max(copies), count(*) FILTER (splits > 1), min(key) FILTER (splits > 1) "
                f"FROM (SELECT row({keys}) AS key, count(DISTINCT {split}) AS splits, "
                f"count(*) - splits AS copies FROM documents SEMI JOIN side USING ({keys}) "
                f"WHERE {split} IN ({one}, {other}) GROUP BY {keys})"
            )
            if not most and 2 * shared > min(first.num_documents, second.num_documents):
                raise TokenmillError(
                    f"The {first.split} and {second.split} splits each have a document with "
                    f"{self._shown(example)}, and so on, so a row could be for either. Join each "
                    f"split's own rows, with {option('split')}."
                )

    def _check_origins(self) -> None:
        """Refuse a file's name that two members have. Those of other tokenizers are no members."""
        if {*self._keys} != {"file", "record"}:
            return
        rows = f"{self._wanted} SEMI JOIN side USING ({self._key_list})"
        query = f"SELECT DISTINCT {self._column['file']}, {self._split} FROM {rows} ORDER BY ALL"
        holders: dict[tuple[str, Vocabulary], str] = {}
        for file, number in self._rows(query):
            split = self._splits[number]
            first = holders.setdefault((file, split.vocabulary), split.location)
            if first != split.location:
                raise TokenmillError(
                    f"{first} and {split.location} each have a source {file!r}, so a row could be "
                    "for either. Annotate them one at a time, or name a kept field to join on "
                    f"with {option('on')}."
                )

    def _check_repeats(self) -> bool:
        """Whether a key has several rows. They must come from different files, and agree."""
        present = " AND ".join(f"{self._column[key]} IS NOT NULL" for key in self._keys)

        def repeated(table: str, group: str = "", having: str = "count(*) > 1") -> list[Any]:
            return self._rows(
                f"SELECT {self._key_list} FROM {table} WHERE {present} "
                f"GROUP BY {self._key_list}{group} HAVING {having} ORDER BY ALL LIMIT 1"
            )

        if not (found := repeated("side")):
            return False
        if PART in self._column:
            columns = [self._column[name] for name in self._values.names]
            hashes = [f"(hash({column})) FILTER ({column} IS NOT NULL)" for column in columns]
            found = (
                repeated("side", group=f", {self._column[PART]}")
                or repeated("side", having=" OR ".join(f"min{h} <> max{h}" for h in hashes))
                or repeated("documents")
            )
        if found:
            raise TokenmillError(
                f"The new attributes have several rows for {self._shown(found[0])}. Keep one of "
                f"each, or name keys that tell them apart with {option('on')}."
            )
        return True

    def _check_identifiers(self) -> None:
        for name in self._identifiers:
            own, given = (f"{table}.{self._column[name]}" for table in ("documents", "side"))
            query = f"SELECT row({self._key_list}), {own}, {given} FROM {self._pairs}"
            for keys, ours, theirs in self._rows(f"{query} WHERE {own} <> {given} LIMIT 1"):
                plain = name.removeprefix(EVIDENCE)
                raise TokenmillError(
                    f"The row for {self._shown(keys)} has the {plain} {theirs!r:.100}, but its "
                    f"document has {ours!r:.100}. Join by it with {option('on', plain)}. If it "
                    f"means something else there, take it as in {option('fields')} "
                    f"other_{plain}={plain}."
                )

    def _check_spelling(self) -> None:
        """Refuse keys that fail to match only by letter case, outer space or Unicode form."""
        columns = [self._column[key] for key in self._keys]
        loose = ", ".join(f"lower(nfc_normalize(trim({c}::VARCHAR, {_SPACE})))" for c in columns)
        bare, unused = (
            f"(SELECT row({self._key_list}) AS exact, [{loose}] AS loose "
            f"FROM {table} ANTI JOIN {other} USING ({self._key_list}))"
            for table, other in (("documents", "side"), ("side", "documents"))
        )
        query = f"SELECT b.exact, u.exact FROM {bare} b JOIN {unused} u USING (loose)"
        for ours, theirs in self._rows(f"{query} WHERE b.exact <> u.exact LIMIT 1"):
            raise TokenmillError(
                f"The document with {self._shown(ours)} has no row, but there is one for "
                f"{self._shown(theirs)}. Spell the keys as the cache does."
            )

    def _unmatched(self, table: str, other: str) -> tuple[int, str]:
        rows = f"{table} ANTI JOIN {other} USING ({self._key_list})"
        [(count, first)] = self._rows(f"SELECT count(*), min(row({self._key_list})) FROM {rows}")
        return count, f", such as {self._shown(first)}" if count else ""

    def _short_of_rows(self) -> int:
        """The documents that have fewer rows than others."""
        counts = f"SELECT count(*) AS n FROM {self._pairs} GROUP BY {self._key_list}"
        found = self._rows(f"SELECT count(*) FROM ({counts}) GROUP BY n ORDER BY n")
        return sum(count for (count,) in found[:-1])

    def _joined(self, number: int) -> Iterator[pa.Table]:
        columns = ", ".join(f"side.{self._column[name]}" for name in self._values.names)
        query = (
            f"SELECT documents.{self._document} AS document, {columns} "
            f"FROM documents LEFT JOIN side USING ({self._key_list}) "
            f"WHERE documents.{self._split} = {number} ORDER BY document"
        )
        yield self._values.empty_table()  # a view may hold nothing of this split
        with self._explaining_failures():
            batches = self._database.sql(query).to_arrow_reader(_ROWS)
            for batch in _merged(batches) if self._merges else batches:
                arrays = [
                    _cast(array, field.type)
                    for field, array in zip(self._values, batch.columns[1:], strict=True)
                ]
                yield pa.table(arrays, schema=self._values)

    def _load(self, name: str, tables: Iterable[pa.Table]) -> None:
        for number, table in enumerate(gathered(tables)):
            names = [f"c{n}" for n in range(table.num_columns)]
            rows = self._database.from_arrow(table.rename_columns(names))
            (rows.insert_into if number else rows.create)(name)

    def _rows(self, query: str) -> list[Any]:
        with self._explaining_failures():
            return self._database.sql(query).fetchall()

    def _shown(self, values: Sequence[Any]) -> str:
        names = ("document" if key == POSITION else key for key in self._keys)
        return " and ".join(f"{n} {value!r:.100}" for n, value in zip(names, values, strict=True))

    def _close(self) -> None:
        with suppress(self._failure):  # it may fail to save what is about to be deleted
            self._database.close()

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except (self._failure, OSError) as error:
            problem = str(error).partition("\n")[0].rstrip(".")
            raise TokenmillError(
                f"The join failed in {self._run.spill.path}: {problem}. If that disk is full, "
                f"make room or name another with {option('spill_dir')}. Taking only some "
                f"{option('fields')} needs less."
            ) from None


def _documents(
    splits: Sequence[Dataset], side: pa.Schema, keys: Sequence[str], evidence: Sequence[str]
) -> Iterator[pa.Table]:
    """Each document's keys and evidence, the number of its split, and its position there."""
    position = earlier_documents = 0
    for number, reader in enumerate(splits):
        attributes = reader.attributes
        names = {key: attributes.resolve(key) for key in keys if key != POSITION}
        for key, name in names.items():
            own, given = attributes.schema.field(name).type, side.field(key).type
            if wider_type(own, given) is None or pa.null() in (own, given):
                raise TokenmillError(
                    f"The key {key!r} is of type {type_name(own)} in the cache, and "
                    f"{type_name(given)} in the new attributes. Convert it, or check "
                    f"{option('on')}."
                )
        identifiers = [name for name in evidence if name != TEXT]
        names |= {name: attributes.resolve(name.removeprefix(EVIDENCE)) for name in identifiers}
        first = 0
        for block in attributes.blocks([*names.values(), "document"]):
            positions = position + np.arange(first, first := first + len(block))
            columns = {key: block[name] for key, name in names.items()}
            for key in (key for key, name in names.items() if name == "document"):
                columns[key] = pa.array(np.asarray(block["document"]) + earlier_documents)
            for key, values in columns.items():
                if key in keys:
                    _check_exact(key, values, side.field(key).type)
            columns[POSITION] = positions
            columns |= {name: columns[name].cast(pa.string()) for name in identifiers}
            if TEXT in evidence:
                hashes = document_hashes(reader, first - len(block), first)
                erased = reader.parts.is_erased(np.asarray(block["document"]))
                columns[TEXT] = pa.array(hashes, mask=erased)
            arrays = [columns[name] for name in (*keys, *evidence)]
            arrays += [pa.repeat(number, len(block)), positions]
            yield pa.table(arrays, names=list(map(str, range(len(arrays)))))
        position += reader.num_documents
        earlier_documents += reader.parts.num_documents


def _check_exact(key: str, values: Any, given: pa.DataType) -> None:
    """Large integers have lost their last digits as floats, which would match their neighbours."""
    if pa.types.is_integer(values.type) and pa.types.is_floating(given):
        try:
            values.cast(given)
        except pa.ArrowInvalid:
            raise TokenmillError(
                f"The key {key!r} is a float in the new attributes, which cannot tell the cache's "
                "large integers apart. Save it as integers."
            ) from None


def gathered(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Fewer and larger tables, since each one costs a file or a transaction."""
    held: list[pa.Table] = []
    rows = size = 0
    for table in tables:
        if held and (rows >= _ROWS or size >= _BYTES or table.schema != held[0].schema):
            yield pa.concat_tables(held).combine_chunks()
            held, rows, size = [], 0, 0
        held.append(table)
        rows, size = rows + len(table), size + table.nbytes
    if held:
        yield pa.concat_tables(held).combine_chunks()


def _merged(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """One row for each run with the same first column, of the values that are not null."""
    rest = None  # the last run, which may go on in the next batch
    for batch in batches:
        table = pa.table(batch) if rest is None else pa.concat_tables([rest, pa.table(batch)])
        documents = np.asarray(table.column(0))
        last = int(documents.searchsorted(documents[-1]))
        rest = table[last:]
        if last:
            yield _coalesced(table[:last])
    if rest is not None:
        yield _coalesced(rest)


def _coalesced(table: pa.Table) -> pa.Table:
    starts = np.flatnonzero(np.diff(np.asarray(table.column(0)), prepend=-1))
    rows = np.arange(len(table))
    columns = []
    for values in table.columns:
        valid = np.maximum.reduceat(np.where(values.is_valid(), rows, -1), starts)
        columns.append(values.take(np.maximum(valid, starts)))
    return pa.table(columns, schema=table.schema)


def _cast(values: Any, kind: pa.DataType) -> Any:
    """Back from DuckDB's types, which have none for nothing but nulls."""
    if "null" in type_name(kind):
        return pa.array(values.to_pylist(), kind)
    return values.cast(kind)
