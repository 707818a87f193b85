"""The Arrow types that attributes have, and how two of them widen into one."""

import pyarrow as pa
from pyarrow import types as is_

UNTYPED = {b"untyped": b""}  # the metadata of a staged field whose format has no types
_UTC = ", tz=UTC]"


def type_name(kind: pa.DataType) -> str:
    """The type's name, as a cache stores it."""
    return f"list<{type_name(kind.value_type)}>" if is_.is_list(kind) else str(kind)


def parse_type(name: str) -> pa.DataType:
    if name.startswith("list<"):
        return pa.list_(parse_type(name[5:-1]))
    if name.endswith(_UTC):
        return pa.timestamp(name.removeprefix("timestamp[").removesuffix(_UTC), "UTC")
    return pa.type_for_alias(name)


def is_spans(kind: pa.DataType) -> bool:
    """Whether values of this type can be spans: lists of `[start, end, score]`."""
    if not is_.is_list(kind) or not is_.is_list(kind.value_type):
        return False
    number = kind.value_type.value_type
    return bool(is_.is_integer(number) or is_.is_floating(number))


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
    if is_.is_float16(kind):
        return pa.float32()
    if is_.is_decimal(kind):
        return pa.float64()
    if is_.is_integer(kind) or is_.is_floating(kind) or kind in (pa.bool_(), pa.null()):
        return kind
    return None


def wider_type(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    """The type for values of both, if there is one. Casting to it shows whether they all fit."""
    if one == other or is_.is_null(other):
        return one
    if is_.is_null(one):
        return other
    if is_.is_list(one) and is_.is_list(other):
        inner = wider_type(one.value_type, other.value_type)
        return None if inner is None else pa.list_(inner)
    # Arrow would make 64-bit hashes signed, and finds no type for dates beside timestamps.
    for wide, narrow in (one, other), (other, one):
        if wide == pa.uint64() and is_.is_integer(narrow):
            return wide
        if is_.is_timestamp(wide) and is_.is_date(narrow):
            return wide
    schemas = [pa.schema({"value": _in_64_bits(kind)}) for kind in (one, other)]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return None


def _in_64_bits(kind: pa.DataType) -> pa.DataType:
    if is_.is_integer(kind):
        return pa.int64()
    return pa.float64() if is_.is_floating(kind) else kind
