"""SQL expressions over a document's attributes, which DuckDB evaluates.

An expression must give the same value on every machine and at any time, and for one document
whatever the others are. So DuckDB's own parser reads it first, and only plain expressions of
functions whose values are fixed are let through. Files and the network are off.
"""

import json
import re
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.cache.attributes.conversion import without_nan
from tokenmill.cache.attributes.reader import AttributeReader
from tokenmill.cache.views import sql
from tokenmill.cache.views.corrections import correct
from tokenmill.cache.views.sql import Node, nodes
from tokenmill.errors import TokenmillError, message_of

_PLAIN = {"BETWEEN", "CASE", "CAST", "COLLATE", "COLUMN_REF", "COMPARISON", "CONJUNCTION"}
_PLAIN |= {"CONSTANT", "FUNCTION", "LAMBDA", "OPERATOR", "TYPE"}
# The catalogue may call these consistent.
_UNSTABLE = re.compile(
    # They read the clock, the process or the machine.
    r"age|current_.*|getenv|getvariable|get_block_size|version|(session_)?user|path_join"
    r"|pg_(?!typeof|size_pretty).*|has_.*_privilege|inet_.*"
    # DuckDB's releases are free to change them.
    r"|hash|.*sort_key|index_key|.*collate_.*|__.*|.*_comparable|variant_comparator"
    r"|json_(de)?serialize_.*|can_cast_implicitly|to_aggregate_state|equi_width_bins"
    # They estimate, or sample.
    r"|.*approx_.*|reservoir_quantile"
)
_FIXED_COLLATIONS = {"binary", "c", "nfc", "noaccent", "nocase", "posix"}  # the others follow ICU
_TOO_DEEP = "is nested too deeply. Group its terms in parentheses, as in (a + b) + (c + d)"


class Expression:
    """A checked expression, and the attributes that it reads."""

    def __init__(self, text: str, attributes: AttributeReader, kind: str) -> None:
        """`kind` is what it must give: `BOOLEAN`, `DOUBLE` for any number, or else `VARCHAR`."""
        self._text, self._attributes = text, attributes
        try:
            with sql.deep_recursion():
                tree = self._parse(text)
                self.names = sorted({self._resolve(name) for name in self._columns(tree, set())})
                correct(tree)
                if tree != sql.parse(text):
                    text = sql.as_text(tree)
        except RecursionError:
            raise self._refusal(_TOO_DEEP) from None
        except duckdb.Error as error:
            raise self._refusal(f"cannot be evaluated: {_first_line(error)}") from None
        self._query = f"SELECT ({text}\n) FROM documents"
        given = self._run(attributes.schema.empty_table().select(["document", *self.names])).type
        value = self._converted(f"({text}\n)", given, kind)
        self._query = f"SELECT {value} FROM documents"

    def evaluate(self, start: int, held: NDArray[np.bool_]) -> pa.ChunkedArray:
        """The expression's value for each document from `start` on that the view still holds."""
        table = self._attributes.read(self.names or ["document"], start, start + len(held))
        return self._run(table if held.all() else table.filter(held))

    def values_of(self, documents: NDArray[np.int64]) -> pa.ChunkedArray:
        """Its value for some documents, by number."""
        return self._run(self._attributes.take(self.names or ["document"], documents))

    def _converted(self, value: str, given: pa.DataType, kind: str) -> str:
        """SQL that turns the expression's value, of a given type, into the kind that is wanted."""
        is_number = pa.types.is_integer(given) or pa.types.is_floating(given)
        is_number |= pa.types.is_decimal(given)
        self.gives_floats = pa.types.is_floating(given)
        self.gives = "DOUBLE" if is_number else "BOOLEAN" if given == pa.bool_() else "VARCHAR"
        if kind == "VARCHAR":
            if pa.types.is_nested(given):
                raise self._refusal(f"gives {given}, and must give one value, as tags[1] does")
            if pa.types.is_floating(given):
                value = f"({value} + 0)"  # -0.0 equals 0.0, and must be spelt like it
        elif not (pa.types.is_boolean(given) if kind == "BOOLEAN" else is_number):
            wanted = "true or false, as `score >= 3` does" if kind == "BOOLEAN" else "a number"
            raise self._refusal(f"gives {given}, and must give {wanted}")
        return f"{value}::{kind}"

    def _run(self, table: pa.Table) -> pa.ChunkedArray:
        names = list(dict.fromkeys(table.column_names))
        columns = [table.column(table.column_names.index(name)) for name in names]
        columns = [pa.chunked_array(map(without_nan, c.chunks), c.type) for c in columns]
        table = pa.table(columns, names)
        connection = sql.connection()
        try:
            connection.register("documents", table)
            return pa.table(connection.sql(self._query)).column(0)
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            raise self._refusal(f"cannot be evaluated: {_first_line(error)}") from None
        finally:
            connection.unregister("documents")

    def _resolve(self, name: str) -> str:
        try:
            self._attributes.require_values(stored := self._attributes.resolve(name))
        except TokenmillError as error:
            hint = " Text goes in 'single quotes'." if f'"{name}"' in self._text else ""
            if f"{name}." in self._text:
                hint = " A nested field's attribute is named by its last part."
            raise TokenmillError(f"In {self._text!r}: {message_of(error)}{hint}") from None
        return stored

    def _columns(self, tree: Node, macros: set[str]) -> set[str]:
        """The names that an expression reads. This refuses what it may not do."""
        names, parameters = set(), set()
        for node in nodes(tree):
            if node["class"] not in _PLAIN:
                raise self._refusal(
                    f"holds a {node['class'].lower()} part, and may only look at one document"
                )
            if node["class"] == "COLUMN_REF":
                names.add(node["column_names"][0])
            elif node["class"] == "LAMBDA":
                parameters |= {
                    n["column_names"][0] for n in nodes(node["lhs"]) if "column_names" in n
                }
            elif node["class"] == "FUNCTION":
                self._check_function(name := node["function_name"].lower(), macros)
                if name in sql.LIST_AGGREGATES:
                    self._check_aggregate(node)
            elif node["class"] == "COLLATE" and (
                {*node["collation"].lower().split(".")} - _FIXED_COLLATIONS
            ):
                raise self._refusal(
                    f"uses the collation {node['collation']}, which could differ between DuckDB's "
                    "releases. Use NOCASE or NOACCENT"
                )
        # The arrow of `meta -> 'key'` parses as a lambda too.
        known = set() if macros else {name.lower() for name in self._attributes.names}
        return {name for name in names if name not in parameters or name.lower() in known}

    def _check_function(self, name: str, macros: set[str]) -> None:
        if not (forms := sql.catalogue().get(name)):
            raise self._refusal(f"calls {name}(), which is none of DuckDB's built-in functions")
        if _UNSTABLE.fullmatch(name):
            raise self._unstable(name)
        kinds = {form.kind for form in forms}
        if "aggregate" in kinds and "scalar" not in kinds:
            raise self._refusal(f"calls {name}(), and may only look at one document")
        # Beside a consistent form, the others only depend on the time zone, which is set here.
        stable = "scalar" not in kinds or any(form.stability == "CONSISTENT" for form in forms)
        for form in forms:
            if form.kind == "macro" and name not in macros:
                # Any other name in a macro is a keyword, such as `current_timestamp`.
                read = self._columns(sql.parse(form.definition), macros | {name})
                stable &= read <= {*form.parameters}
        if not stable:
            raise self._unstable(name)

    def _check_aggregate(self, call: Node) -> None:
        for argument in call["arguments"][1:2]:
            if (literal := argument["expression"].get("literal")) is None:
                raise self._refusal("must name a list's aggregate in 'single quotes'")
            if _UNSTABLE.fullmatch(name := literal.get("text", "").lower()):
                raise self._unstable(name)

    def _unstable(self, function: str) -> TokenmillError:
        return self._refusal(
            f"calls {function}(), which could differ between ranks, runs or DuckDB's releases. "
            "For a random choice, use sample(), and for a fixed hash, md5_number_lower()"
        )

    def _parse(self, text: str) -> Any:
        ours, bare = json.loads(sql.serialized(text)), json.loads(sql.serialized("1"))
        if ours["error"]:
            raise self._refusal(f"is not an SQL expression: {ours['error_message']}")
        node, bare = ours["statements"][0]["node"], bare["statements"][0]["node"]
        selected, _ = node.pop("select_list", []), bare.pop("select_list")
        if len(ours["statements"]) != 1 or len(selected) != 1 or node != bare:
            raise self._refusal("must be one expression, such as `score >= 3 AND lang = 'en'`")
        return selected[0]

    def _refusal(self, problem: str) -> TokenmillError:
        if "max_expression_depth" in problem:  # DuckDB's advice is a setting that is locked
            problem = _TOO_DEEP
        shown = self._text if len(self._text) <= 500 else f"{self._text[:500]}..."
        return TokenmillError(f"{shown!r} {problem.rstrip('.')}.")


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
