"""SQL expressions over a document's attributes, which DuckDB evaluates.

An expression must give the same value on every machine and at any time, and for one document
whatever the others are. So DuckDB's own parser reads it first, and only plain expressions of
functions that its catalogue calls consistent are let through. Files and the network are off.
"""

import json
import os
import threading
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.cache.attributes.reader import AttributeReader
from tokenmill.errors import TokenmillError

_SETTINGS: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "threads": 1,
}
_PLAIN = {"BETWEEN", "CASE", "CAST", "COLLATE", "COLUMN_REF", "COMPARISON", "CONJUNCTION"}
_PLAIN |= {"CONSTANT", "FUNCTION", "LAMBDA", "OPERATOR", "TYPE"}
# The catalogue may call these consistent, but they read the clock or the process.
_UNSTABLE = {"age", "current_setting", "getenv", "getvariable", "version"}


class Expression:
    """A checked expression, and the attributes that it reads."""

    def __init__(self, text: str, attributes: AttributeReader, kind: str) -> None:
        """`kind` is what it must give: `BOOLEAN`, or `DOUBLE` for any number."""
        self._text, self._attributes = text, attributes
        self.names = sorted({self._resolve(name) for name in self._columns(text, set())})
        self._query = f"SELECT ({text}\n) FROM documents"
        given = self._run(attributes.schema.empty_table().select(["document", *self.names])).type
        is_number = pa.types.is_integer(given) or pa.types.is_floating(given)
        is_number |= pa.types.is_decimal(given)
        if not (pa.types.is_boolean(given) if kind == "BOOLEAN" else is_number):
            wanted = "true or false, as `score >= 3` does" if kind == "BOOLEAN" else "a number"
            raise self._refusal(f"gives {given}, and must give {wanted}")
        self._query = f"SELECT ({text}\n)::{kind} FROM documents"

    def evaluate(self, start: int, held: NDArray[np.bool_]) -> pa.ChunkedArray:
        """Its value for those of the documents from `start` on that are held."""
        table = self._attributes.read(self.names or ["document"], start, start + len(held))
        return self._run(table if held.all() else table.filter(held))

    def _run(self, table: pa.Table) -> pa.ChunkedArray:
        names = list(dict.fromkeys(table.column_names))
        table = pa.table([table.column(table.column_names.index(n)) for n in names], names)
        connection = _connection()
        try:
            connection.register("documents", table)
            return pa.table(connection.sql(self._query)).column(0)
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            raise self._refusal(f"cannot be evaluated: {_first_line(error)}") from None
        finally:
            connection.unregister("documents")

    def _resolve(self, name: str) -> str:
        try:
            return self._attributes.resolve(name)
        except TokenmillError as error:
            hint = " Text goes in 'single quotes'." * (f'"{name}"' in self._text)
            if f"{name}." in self._text:
                hint = " A nested field's attribute is named by its last part."
            raise TokenmillError(f"In {self._text!r}: {error}{hint}") from None

    def _columns(self, text: str, macros: set[str]) -> set[str]:
        """The names that an expression reads. This refuses what it may not do."""
        names, parameters = set(), set()
        for node in _nodes(self._parse(text)):
            if node["class"] not in _PLAIN:
                raise self._refusal(
                    f"holds a {node['class'].lower()} part, and may only look at one document"
                )
            if node["class"] == "COLUMN_REF":
                names.add(node["column_names"][0])
            elif node["class"] == "LAMBDA":
                parameters |= {
                    n["column_names"][0] for n in _nodes(node["lhs"]) if "column_names" in n
                }
            elif node["class"] == "FUNCTION":
                self._check_function(node["function_name"].lower(), macros)
        # The arrow of `meta -> 'key'` parses as a lambda too.
        known = set() if macros else {name.lower() for name in self._attributes.names}
        return {name for name in names if name not in parameters or name.lower() in known}

    def _check_function(self, name: str, macros: set[str]) -> None:
        if not (forms := _catalogue().get(name)):
            raise self._refusal(f"calls {name}(), which is none of DuckDB's built-in functions")
        kinds = {form.kind for form in forms}
        if "aggregate" in kinds and "scalar" not in kinds:
            raise self._refusal(f"calls {name}(), and may only look at one document")
        # Beside a consistent form, the others only depend on the time zone, which is set here.
        stable = "scalar" not in kinds or any(form.stability == "CONSISTENT" for form in forms)
        for form in forms:
            if form.kind == "macro" and name not in macros:
                # Any other name in a macro is a keyword, such as `current_timestamp`.
                stable &= self._columns(form.definition, macros | {name}) <= {*form.parameters}
        if name in _UNSTABLE or not stable:
            raise self._refusal(
                f"calls {name}(), which could differ between ranks or runs. For a random choice, "
                "use sample()"
            )

    def _parse(self, text: str) -> Any:
        query = "SELECT json_serialize_sql(?::VARCHAR)"
        ours, bare = (
            json.loads(_connection().execute(query, [f"SELECT {each}"]).fetchall()[0][0])
            for each in (text, "1")
        )
        if ours["error"]:
            raise self._refusal(f"is not an SQL expression: {ours['error_message']}")
        node, bare = ours["statements"][0]["node"], bare["statements"][0]["node"]
        selected, _ = node.pop("select_list", []), bare.pop("select_list")
        if len(ours["statements"]) != 1 or len(selected) != 1 or node != bare:
            raise self._refusal("must be one expression, such as `score >= 3 AND lang = 'en'`")
        return selected[0]

    def _refusal(self, problem: str) -> TokenmillError:
        return TokenmillError(f"{self._text!r} {problem.rstrip('.')}.")


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        if "class" in tree:
            yield tree
        tree = list(tree.values())
    for child in tree if isinstance(tree, list) else ():
        yield from _nodes(child)


def _connection() -> duckdb.DuckDBPyConnection:
    return _connect(os.getpid(), threading.get_ident())


@lru_cache(maxsize=8)
def _connect(process: int, thread: int) -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(config=_SETTINGS)
    connection.execute("SET TimeZone = 'UTC'; SET Calendar = 'gregorian'")
    return connection.execute("SET lock_configuration = true")


class _Overload(NamedTuple):
    kind: str
    stability: str
    definition: str  # of a macro
    parameters: list[str]


@cache
def _catalogue() -> dict[str, list[_Overload]]:
    query = (
        "SELECT DISTINCT function_name, function_type, stability, macro_definition, parameters "
        "FROM duckdb_functions() WHERE function_type IN ('scalar', 'macro', 'aggregate')"
    )
    forms: dict[str, list[_Overload]] = {}
    for name, *form in _connection().execute(query).fetchall():
        forms.setdefault(name, []).append(_Overload(*form))
    return forms


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
