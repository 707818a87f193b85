"""From Python's values and other libraries' arrays to Arrow arrays that can be attributes."""

import datetime
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.cache.attributes.types import stored_type, type_name, wider_type
from tokenmill.errors import TokenmillError

_FAILURES = (pa.ArrowException, OverflowError, UnicodeError, TypeError, ValueError)
_PLAIN = {bool, int, float, str}
_MOST_TEXT = 2**31  # bytes in one of Arrow's arrays
_ALLOWED = "An attribute holds numbers, booleans, strings, dates, timestamps, or lists of them"


class UnfitValue(Exception):
    """A value that its attribute cannot hold. Whoever knows where its row came from reports it."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(row, problem)
        self.row, self.problem = row, problem

    def at(self, place: str) -> TokenmillError:
        return TokenmillError(f"{place}: {self.problem}. Repair it, or leave that attribute out.")


class _TooMuchText(UnfitValue):
    def __init__(self, name: str) -> None:
        super().__init__(0, f"its {name!r} and those of the next records hold over 2 GB of text")


def as_attribute(name: str, values: Any) -> pa.Array | pa.ChunkedArray:
    """A list, or an array of NumPy, Arrow, pandas, Polars or PyTorch, in its stored type."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = (values.float() if "bfloat" in str(values.dtype) else values).numpy()
    if hasattr(values, "iloc") and values.dtype == object:
        values = values.where(values.notna(), None).tolist()
    elif hasattr(values, "iloc"):
        values = pa.array(values)
    elif hasattr(values, "__arrow_c_stream__"):
        values = pa.chunked_array(values)
    elif hasattr(values, "__array__") and not isinstance(values, pa.Array):
        values = _from_numpy(np.asanyarray(values))
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        values = _from_python(name, values if isinstance(values, list) else list(values))
    if (kind := stored_type(values.type)) is None:
        raise UnfitValue(0, f"its {name!r} is of type {values.type}. {_ALLOWED}")
    return cast(name, values, kind)


def cast(name: str, values: Any, kind: pa.DataType) -> Any:
    """The same values in another type, unless one of them would change."""
    if values.type == kind:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    try:
        return values.cast(kind)
    except _FAILURES:
        row = _first_unfit(values, kind)
    raise UnfitValue(
        row,
        f"its {name!r} is {values[row].as_py()!r:.60}, which does not fit {type_name(kind)}, the "
        "type that the other values need",
    )


def widened(name: str, kind: pa.DataType, values: Any) -> pa.DataType:
    """The type for some values and for earlier ones of a given type."""
    if values.null_count == len(values):
        return kind
    if (wider := wider_type(kind, values.type)) is None:
        row = int(np.argmax(values.is_valid()))
        raise UnfitValue(
            row,
            f"its {name!r} is {values[row].as_py()!r:.60}, of type {type_name(values.type)}, and "
            f"earlier ones are of type {type_name(kind)}",
        )
    return wider


def plain_array(values: Any, kind: Any) -> pa.Array:
    """Values of one of Python's plain types, or None. `pa.array` would first import pandas."""
    valid = None
    if isinstance(values, list) and None in values:
        valid = pa.py_buffer(np.packbits([v is not None for v in values], bitorder="little"))
        values = [kind() if value is None else value for value in values]
    if kind is str:
        encoded = [value.encode() for value in values]
        ends = np.fromiter(map(len, [b"", *encoded]), np.int64).cumsum()
        stored, buffers = pa.string(), [ends.astype(np.int32), b"".join(encoded)]
    elif kind is bool:
        stored, buffers = pa.bool_(), [np.packbits(values, bitorder="little")]
    else:
        numbers = np.asarray(values, np.int64 if kind is int else np.float64)
        stored, buffers = pa.from_numpy_dtype(numbers.dtype), [numbers]
    return pa.Array.from_buffers(stored, len(values), [valid, *map(pa.py_buffer, buffers)])


def without_nan(values: pa.Array) -> pa.Array:
    """The values with null for NaN, also in lists. In SQL, NaN would pass every `score >= x`."""
    if pa.types.is_list(values.type) and len(values):
        first, last = values.offsets[0].as_py(), values.offsets[-1].as_py()
        items = values.values[first:last]
        if (cleared := without_nan(items)) is items:
            return values
        bounds = np.asarray(values.offsets) - first
        return pa.ListArray.from_arrays(bounds, cleared, values.type, mask=values.is_null())
    if not pa.types.is_floating(values.type) or not len(values):
        return values
    width = values.type.byte_width
    numbers = np.frombuffer(values.buffers()[1], f"f{width}", len(values), values.offset * width)
    if not (nan := np.isnan(numbers)).any():
        return values
    return pa.array(numbers, mask=nan | np.asarray(values.is_null()))


def _from_numpy(values: Any) -> Any:
    if values.ndim == 2 and values.shape[1] == 1:  # a model's output
        values = values[:, 0]
    if values.ndim != 1 or values.dtype.kind not in "biufM":
        return values.tolist()
    return pa.array(values.astype(values.dtype.newbyteorder("="), copy=False))


def _from_python(name: str, values: list[Any]) -> Any:
    """An array of Python's values.

    Arrow's own inference would silently make True a number and drop a time of day, so it gets only
    values of one type. Mixed ones are converted one at a time.
    """
    kinds = set(map(type, values)) - {type(None)}
    if kinds & {str, bytes} and _too_much_text(values):
        raise _TooMuchText(name)
    if kinds == {int, float} and all(abs(v) <= 2**53 for v in values if type(v) is int):
        kinds = {float}
    try:
        if not kinds:
            return pa.nulls(len(values))
        if len(kinds) == 1 and kinds <= _PLAIN:
            return plain_array(values, *kinds)
        if kinds == {datetime.date} or (
            kinds == {datetime.datetime} and len({v.tzinfo is None for v in values if v}) == 1
        ):
            return as_attribute(name, pa.array(values))
        if kinds == {list}:
            return _lists(name, values)
    except _TooMuchText:
        raise
    except (UnfitValue, *_FAILURES):
        pass  # the slow way finds the row that is at fault
    return _one_at_a_time(name, values)


def _one_at_a_time(name: str, values: list[Any]) -> pa.Array:
    kind, arrays = pa.null(), []
    for row, value in enumerate(values):
        try:
            arrays.append(_one_value(name, value))
            kind = widened(name, kind, arrays[-1])
        except UnfitValue as unfit:
            raise UnfitValue(row, unfit.problem) from None
    for row, array in enumerate(arrays):
        try:
            arrays[row] = cast(name, array, kind)
        except UnfitValue as unfit:
            raise UnfitValue(row, unfit.problem) from None
    if sum(array.nbytes for array in arrays) >= _MOST_TEXT:
        raise _TooMuchText(name)
    return pa.concat_arrays(arrays)


def _too_much_text(values: list[Any]) -> bool:
    """Whether the strings overflow an array. It copies none, since many may be one large object."""
    texts = [value for value in values if isinstance(value, str | bytes)]
    if 4 * sum(map(len, texts)) < _MOST_TEXT:
        return False
    sizes = (
        count * len(text.encode(errors="replace") if isinstance(text, str) else text)
        for text, count in Counter(texts).items()
    )
    return sum(sizes) >= _MOST_TEXT


def _lists(name: str, values: list[Any]) -> pa.Array:
    bounds = np.cumsum([0, *(len(value or ()) for value in values)], dtype=np.int32)
    items = _from_python(name, [item for value in values if value for item in value])
    return pa.ListArray.from_arrays(bounds, items, mask=pa.array([v is None for v in values]))


def _one_value(name: str, value: Any) -> pa.Array:
    if hasattr(value, "tolist") and not isinstance(value, np.datetime64):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return _lists(name, [value])
    if isinstance(value, dict):
        keys = ", ".join(map(repr, list(value)[:10]))
        raise UnfitValue(0, f"its {name!r} is an object. Name one of its fields with a dot: {keys}")
    try:
        if isinstance(value, str):  # as in a text, a lone surrogate becomes U+FFFD
            value = value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        elif isinstance(value, bytes):
            value = value.decode()
        elif isinstance(value, datetime.datetime) and getattr(value, "nanosecond", False):
            return pa.array([value], pa.timestamp("ns", value.tzinfo and "UTC"))
        array = pa.array([value], pa.uint64() if type(value) is int and value >= 2**63 else None)
        if (kind := stored_type(array.type)) is not None:
            return array.cast(kind)
    except _FAILURES:
        pass
    raise UnfitValue(0, f"its {name!r} is {value!r:.60}. {_ALLOWED}")


def _first_unfit(values: Any, kind: pa.DataType) -> int:
    """The first row that cannot be cast, found by bisection."""
    low, high = 0, len(values)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            values.take(np.arange(low, middle)).cast(kind)
            low = middle
        except _FAILURES:
            high = middle
    return low
