"""DuckDB as a library of expressions: a sealed connection, its parser, and its functions."""

import json
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeAlias

import duckdb

Node: TypeAlias = dict[str, Any]  # of a parsed expression

# These apply the aggregate that their second argument names.
LIST_AGGREGATES = {"aggregate", "array_aggr", "array_aggregate", "list_aggr", "list_aggregate"}
_SETTINGS: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "threads": 1,
}
_PIECE_HEIGHT = 32
_DEEPEST_JSON = 5000  # DuckDB nests up to 1,000 expressions, each three levels of JSON
_RECURSION_LIMIT = threading.RLock()


@contextmanager
def deep_recursion() -> Iterator[None]:
    """Room for the tree of a long sum, which Python's JSON reader and writer go down by calls."""
    with _RECURSION_LIMIT:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(limit + _DEEPEST_JSON)
        try:
            yield
        finally:
            sys.setrecursionlimit(limit)


@lru_cache(maxsize=64)
def serialized(expression: str) -> str:
    """DuckDB's parse of a query of just this expression, as JSON."""
    query = "SELECT json_serialize_sql(?::VARCHAR)"
    return str(connection().execute(query, [f"SELECT {expression}"]).fetchall()[0][0])


def parse(expression: str) -> Node:
    """The tree of an expression that is known to be valid."""
    tree: Node = json.loads(serialized(expression))["statements"][0]["node"]["select_list"][0]
    return tree


def as_text(tree: Node) -> str:
    """A tree as SQL. DuckDB prints only shallow ones, so this takes a deep one apart."""
    pieces: dict[str, str] = {}
    heights: dict[int, int] = {}
    for node in reversed(nodes(tree)):
        height = 1 + max((heights[id(child)] for child in children(node)), default=0)
        if height > _PIECE_HEIGHT and node["class"] not in ("LAMBDA", "TYPE"):
            name, height = f"piece_{os.urandom(16).hex()}", 1
            pieces[name] = _printed(node | {"alias": ""})
            replace(node, parse(name))
        heights[id(node)] = height
    text = _printed(tree)
    for name in reversed(pieces):
        text = text.replace(name, f"({pieces[name]})")
    return text


def _printed(tree: Node) -> str:
    parsed = json.loads(serialized("1"))
    parsed["statements"][0]["node"]["select_list"] = [tree]
    found = connection().execute("SELECT json_deserialize_sql(?::JSON)", [json.dumps(parsed)])
    return str(found.fetchall()[0][0]).removeprefix("SELECT ")


def children(node: Node) -> Iterator[Node]:
    """The expressions directly inside one."""
    waiting = list(node.values())
    while waiting:
        part = waiting.pop()
        if isinstance(part, dict) and "class" in part:
            yield part
        elif isinstance(part, dict | list):
            waiting += part.values() if isinstance(part, dict) else part


def nodes(tree: Node) -> list[Node]:
    """All of an expression's parts, each before those inside it."""
    found = [tree]
    for node in found:
        found += children(node)
    return found


def replace(node: Node, other: Node) -> None:
    """Make a node into another, in its place and under its name."""
    alias = node["alias"]
    node.clear()
    node.update(other, alias=alias)


def connection() -> duckdb.DuckDBPyConnection:
    return _connect(os.getpid(), threading.get_ident())


@lru_cache(maxsize=8)
def _connect(process: int, thread: int) -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(config=_SETTINGS)
    connection.execute("SET TimeZone = 'UTC'; SET Calendar = 'gregorian'")
    return connection.execute("SET lock_configuration = true")


class Overload(NamedTuple):
    kind: str
    stability: str
    definition: str  # of a macro
    parameters: list[str]
    returns: str | None


@cache
def catalogue() -> dict[str, list[Overload]]:
    query = (
        "SELECT DISTINCT function_name, function_type, stability, macro_definition, parameters, "
        "return_type FROM duckdb_functions() "
        "WHERE function_type IN ('scalar', 'macro', 'aggregate')"
    )
    forms: dict[str, list[Overload]] = {}
    for name, *form in connection().execute(query).fetchall():
        forms.setdefault(name, []).append(Overload(*form))
    return forms
