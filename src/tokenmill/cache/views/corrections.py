"""Edits to a parsed SQL expression, where DuckDB's answer is not the one that its writer means.

- NaN is greater than every number in SQL, so 0/0 would pass any threshold. It becomes null.
- The float32 0.7 is 0.699999988 once anything has widened it. It is compared as 0.7.
- The order of a list's distinct items is left to DuckDB's hash table. They are sorted.
"""

from functools import cache

import numpy as np

from tokenmill.cache.views import sql
from tokenmill.cache.views.sql import Node, children, nodes

_OPERAND = "operand"  # the name that stands for a node in the templates
_NULL_FOR_NAN = (
    f"list_transform([{_OPERAND}], lambda _number: CASE WHEN typeof(_number) IN ('FLOAT', 'DOUBLE')"
    " AND isnan(TRY_CAST(_number AS DOUBLE)) THEN NULL ELSE _number END)[1]"
)
_FLOAT_TYPES = {"double", "float", "float4", "float8", "real"}
# These pass NaN on to whatever reads them, or ask about it.
_TAKE_NAN = {"+", "-", "*", "/", "isnan", "isinf", "isfinite"}
_LIST_SEARCHES = {"list_contains", "list_has", "list_position", "array_contains", "array_has"}
_UNORDERED = {"list_distinct", "array_distinct", "list_intersect", "array_intersect"}


def correct(tree: Node) -> None:
    """Edit the tree in place, from the inside out."""
    for node in reversed(nodes(tree)):
        function = node.get("function_name", "").lower()
        if function not in _TAKE_NAN:
            for child in list(children(node)):
                _null_for_nan(child)
        if function in _UNORDERED:
            _wrap(node, f"list_sort({_OPERAND})")
        elif node["class"] in ("COMPARISON", "BETWEEN") or node["type"].endswith("_IN"):
            _match_float32(list(children(node)))
        elif function in _LIST_SEARCHES:
            _match_float32(list(children(node)), in_lists=True)
    _null_for_nan(tree)


def _null_for_nan(node: Node) -> None:
    cast_to = node["type_expr"].get("type_name", "") if node["class"] == "CAST" else ""
    function = node.get("function_name", "").lower()
    if function in _float_functions() or cast_to.lower() in _FLOAT_TYPES:
        _wrap(node, _NULL_FOR_NAN)


def _match_float32(compared: list[Node], in_lists: bool = False) -> None:
    """Read exactly the float32 that prints as one of the constants as that constant."""
    literals = [node["literal"] for node in compared if node["class"] == "CONSTANT"]
    cases = ""
    for constant in (float(each["text"]) for each in literals if each["kind"] == "NUMERIC"):
        if not constant.is_integer() and np.isfinite(constant):
            single = np.float32(constant)
            if float(str(single)) == constant != float(single):
                cases += f" WHEN '{float(single)}'::DOUBLE THEN '{constant}'::DOUBLE"
    template = f"CASE {_OPERAND}{cases} ELSE {_OPERAND} END"
    if in_lists:
        template = f"list_transform({_OPERAND}, lambda _item: CASE _item{cases} ELSE _item END)"
    for node in compared:
        if cases and node["class"] != "CONSTANT":
            _wrap(node, template)


def _wrap(node: Node, template: str) -> None:
    """Put a node inside a template, which takes its place."""
    wrapper = sql.parse(template)
    for place in [each for each in nodes(wrapper) if each.get("column_names") == [_OPERAND]]:
        sql.replace(place, node)
    sql.replace(node, wrapper)


@cache
def _float_functions() -> set[str]:
    """The functions that may compute a float. A macro's type is not known."""
    return {"list_reduce", "array_reduce", "reduce", *sql.LIST_AGGREGATES} | {
        name
        for name, forms in sql.catalogue().items()
        if any(form.kind == "macro" or form.returns in ("FLOAT", "DOUBLE") for form in forms)
    }
