"""Joining a table to a cache's documents by keys. DuckDB does it, and spills what does not fit."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from tokenmill.cache.attributes.types import type_name, wider_type
from tokenmill.cache.reader import CacheReader
from tokenmill.errors import TokenmillError, counted, warn
from tokenmill.prepare.annotate.annotator import AnnotationJob, Annotations
from tokenmill.storage.local import make_folder

_MEMORY = "1GB"
_ROWS = 2**16


def join(
    run: AnnotationJob, tables: Iterable[pa.Table], schema: pa.Schema, keys: Sequence[str]
) -> Annotations:
    """The other columns of each document's row, or nulls. Whatever is unmatched is counted."""
    import duckdb

    if lacking := [key for key in keys if key not in schema.names]:
        raise TokenmillError(
            f"The new attributes have no column {lacking[0]!r} to join on, but "
            f"{', '.join(map(repr, schema.names)) or 'no rows'}. Check --on."
        )
    values = pa.schema([field for field in schema if field.name not in keys])
    run.check_names(values.names)
    splits = run.splits[:1] if "document" in keys else run.splits  # each split counts from 0
    make_folder(run.spill.path)
    config: dict[str, Any] = {"memory_limit": _MEMORY, "autoinstall_known_extensions": False}
    database = duckdb.connect(run.spill.path / f"{os.urandom(8).hex()}.duckdb", config=config)
    run.cleanup.callback(database.close)
    database.execute("SET enable_progress_bar = false")

    # The columns go by number, so that no name needs quoting.
    key_list = ", ".join(f"c{n}" for n in range(len(keys)))
    _load(database, "side", (table.select([*keys, *values.names]) for table in tables))
    _load(database, "documents", _keys_of(splits, schema, keys))
    present = " AND ".join(f"c{n} IS NOT NULL" for n in range(len(keys)))
    repeats = f"SELECT {key_list} FROM side WHERE {present} GROUP BY ALL HAVING count(*) > 1"
    if repeated := database.sql(f"{repeats} ORDER BY ALL LIMIT 1").fetchall():
        raise TokenmillError(
            f"The new attributes have several rows for {_shown(keys, repeated[0])}. Keep one of "
            "each, or name keys that tell them apart with --on."
        )

    def unmatched(table: str, other: str) -> tuple[int, str]:
        rows = f"{table} ANTI JOIN {other} USING ({key_list})"
        [(count, first)] = database.sql(
            f"SELECT count(*), min(row({key_list})) FROM {rows}"
        ).fetchall()
        return count, f", such as {_shown(keys, first)}" if count else ""

    total = sum(reader.num_documents for reader in splits)
    (bare, document), (unused, row) = unmatched("documents", "side"), unmatched("side", "documents")
    counts = (
        f"{bare:,} of {counted(total, 'document')} have no row{document}. "
        f"{counted(unused, 'row')} matched no document{row}."
    )
    if bare == total:
        raise TokenmillError(f"No key matches. {counts} Check --on.")
    if bare or unused:
        warn(f"{counts} A document without a row gets nulls.")

    def joined(number: int) -> Iterator[pa.Table]:
        columns = ", ".join(f"side.c{len(keys) + n}" for n in range(len(values)))
        query = (
            f"SELECT {columns} FROM documents LEFT JOIN side USING ({key_list}) "
            f"WHERE documents.c{len(keys)} = {number} ORDER BY documents.c{len(keys) + 1}"
        )
        for batch in database.sql(query).to_arrow_reader(_ROWS):
            arrays = [
                pa.nulls(len(batch)) if field.type == pa.null() else array.cast(field.type)
                for field, array in zip(values, batch.columns, strict=True)
            ]
            yield pa.table(arrays, schema=values)

    return {reader: joined(number) for number, reader in enumerate(splits)}


def _load(database: Any, name: str, tables: Iterable[pa.Table]) -> None:
    for number, table in enumerate(tables):
        rows = database.from_arrow(
            table.rename_columns([f"c{n}" for n in range(table.num_columns)])
        )
        (rows.insert_into if number else rows.create)(name)


def _keys_of(
    splits: Sequence[CacheReader], side: pa.Schema, keys: Sequence[str]
) -> Iterator[pa.Table]:
    """Each document's keys, the number of its split, and its own number."""
    for number, reader in enumerate(splits):
        attributes = reader.attributes
        names = [attributes.resolve(key) for key in keys]
        for key, name in zip(keys, names, strict=True):
            own, given = attributes.schema.field(name).type, side.field(key).type
            if wider_type(own, given) is None or pa.null() in (own, given):
                raise TokenmillError(
                    f"The key {key!r} is of type {type_name(own)} in the cache, and "
                    f"{type_name(given)} in the new attributes. Convert it, or check --on."
                )
        for block in attributes.blocks([*names, "document"]):
            columns = [
                *(block[name] for name in names),
                pa.repeat(number, len(block)),
                block["document"],
            ]
            yield pa.table(columns, names=list(map(str, range(len(columns)))))


def _shown(keys: Sequence[str], values: Sequence[Any]) -> str:
    return " and ".join(f"{key} {value!r:.100}" for key, value in zip(keys, values, strict=True))
