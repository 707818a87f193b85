"""The Arrow types that attributes have, and how two of them widen into one."""

from typing import Any

import pyarrow as pa
from pyarrow import types as is_

UNTYPED = {b"untyped": b""}  # the metadata of a staged field whose format has no types
_UTC = ", tz=UTC]"


def type_name(kind: pa.DataType) -> str:
    return f"list<{type_name(kind.value_type)}>" if is_.is_list(kind) else str(kind)


def parse_type(name: str) -> pa.DataType:
    if name.startswith("list<"):
        return pa.list_(parse_type(name[5:-1]))
    if name.endswith(_UTC):
        return pa.timestamp(name.removeprefix("timestamp[").removesuffix(_UTC), "UTC")
    return pa.type_for_alias(name)


def stored_type(kind: pa.DataType) -> pa.DataType | None:
    """The type that values of this one are stored as, or None if they cannot be attributes."""
    if is_.is_dictionary(kind):
        return stored_type(kind.value_type)
    if hasattr(kind, "value_type"):
        inner = stored_type(kind.value_type)
        return None if inner is None else pa.list_(inner)
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        return pa.string()
    if is_.is_timestamp(kind):
        return pa.timestamp("ns" if kind.unit == "ns" else "us", kind.tz and "UTC")
    if is_.is_date(kind):
        return pa.date32()
    if is_.is_float16(kind) or is_.is_decimal(kind):
        return pa.float32() if is_.is_float16(kind) else pa.float64()
    return kind if _is_number(kind) or kind in (pa.bool_(), pa.null()) else None


def wider_type(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    """The type for values of both, if there is one. Casting to it shows whether they all fit."""
    if one == other or is_.is_null(one) or is_.is_null(other):
        return other if is_.is_null(one) else one
    if is_.is_list(one) and is_.is_list(other):
        inner = wider_type(one.value_type, other.value_type)
        return None if inner is None else pa.list_(inner)
    if is_.is_integer(one) and is_.is_integer(other):
        return pa.uint64() if pa.uint64() in (one, other) else pa.int64()
    if _is_number(one) and _is_number(other):
        return pa.float64()
    if is_.is_date(one) or is_.is_date(other):
        return next(filter(is_.is_timestamp, (one, other)), None)
    if is_.is_timestamp(one) and is_.is_timestamp(other) and one.tz == other.tz:
        return pa.timestamp("ns", one.tz)
    return None


def _is_number(kind: Any) -> bool:
    return bool(is_.is_integer(kind) or is_.is_floating(kind))
