"""The SQL in `by` and `join`: a list as after ORDER BY, and the bytes that sort each expression."""

import json
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.cache.attributes.reader import AttributeReader
from tokenmill.cache.views import sql
from tokenmill.cache.views.conditions import Expression
from tokenmill.errors import TokenmillError, message_of
from tokenmill.option_names import option_name
from tokenmill.prepare.reorder.keys import Term, quoted
from tokenmill.prepare.reorder.scores import KEYS


def parse_terms(
    keyword: str, text: str, attributes: AttributeReader, *, descending: bool
) -> list[Term]:
    """The terms of a list. `descending` holds for those that name no direction."""
    names = {name.lower(): name for name in attributes.names}
    terms = []
    with sql.deep_recursion():
        for order in _orders(keyword, text):
            tree = order["expression"]
            if any(node["class"] == "COLLATE" for node in sql.nodes(tree)):
                raise TokenmillError(
                    f"{option_name(keyword)} compares text by its bytes, and takes no COLLATE. "
                    "Use lower() or strip_accents()."
                )
            column = ".".join(tree.get("column_names", ())).lower()
            is_score = keyword == "by" and column in KEYS and column not in names
            if keyword == "by" and column.isidentifier() and not is_score:
                _require_attribute(column, attributes)
            if column in names:
                spelling = quoted(names[column])
            else:
                spelling = column if is_score else sql.as_text(tree)
            down = {"ASCENDING": False, "DESCENDING": True}.get(order["type"], descending)
            terms.append(Term(spelling, down, order["null_order"] == "NULLS FIRST", is_score))
    return terms


class KeyExpression(Expression):
    """A term's expression, which may give any type. DuckDB turns its values into bytes."""

    def __init__(self, term: Term, attributes: AttributeReader) -> None:
        direction = "DESC" if term.descending else "ASC"
        self._order = f"{direction} NULLS {'FIRST' if term.nulls_first else 'LAST'}"
        super().__init__(term.text, attributes, "BLOB")
        if not self.names:
            raise self._refusal("reads no attribute, so it is the same for every document")

    def keys(self, documents: Ints) -> tuple[pa.Array, NDArray[np.bool_]]:
        """For some ascending documents, the bytes of each one's value, and whether it is null."""
        first = int(documents[0])
        held = np.bincount(documents - first) > 0
        found = self.evaluate(first, held).take(held.cumsum()[documents - first] - 1)
        keys, is_null = found.flatten()
        return keys.cast(pa.large_binary()).combine_chunks(), is_null.to_numpy()

    def _converted(self, value: str, given: pa.DataType, kind: str) -> str:
        # Without the empty text, DuckDB would give a short key as a number.
        key = f"create_sort_key({value}, '{self._order}', '', 'ASC NULLS LAST')"
        return f"struct_pack(key := {key}, is_null := {value} IS NULL)"


def _orders(keyword: str, text: str) -> list[Any]:
    """DuckDB's parse of each term, once it is known that the text holds nothing else."""
    ours, bare = json.loads(sql.serialized(f"1 ORDER BY {text}")), json.loads(sql.serialized("1"))
    problem = ours.get("error_message", "it holds more than that")
    if not ours["error"] and len(ours["statements"]) == 1:
        node = ours["statements"][0]["node"]
        if (
            len(node["modifiers"]) == 1
            and node | {"modifiers": []} == bare["statements"][0]["node"]
        ):
            return list(node["modifiers"][0]["orders"])
    raise TokenmillError(
        f"{option_name(keyword)} takes a list as after SQL's ORDER BY, such as \"repo, score "
        f'DESC", and {text!r:.200} is none: {problem}.'
    )


def _require_attribute(name: str, attributes: AttributeReader) -> None:
    try:
        attributes.resolve(name)
    except TokenmillError as error:
        raise TokenmillError(
            f"{option_name('by')} must be one of {', '.join(KEYS)}, an attribute or an SQL "
            f"expression. {message_of(error)}"
        ) from None
