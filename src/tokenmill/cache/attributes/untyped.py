"""Values from formats that lack types: CSV's cells, and the lists of a `tf.train.Example`.

Cells are numbers or booleans if all of a column's spell them. Lists stand for their only items if
none has more.
"""

import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.cache.attributes.types import wider_type

# With a leading zero, or too many digits for a float, it is a code and stays a string.
_SPELLINGS = [
    (pa.bool_(), "true|false"),
    (pa.int64(), r"-?(0|[1-9]\d*)"),
    (pa.float64(), r"-?((0|[1-9]\d{0,14})(\.\d*)?|\.\d+)(e[-+]?\d{1,3})?|nan|-?inf"),
]


def guessed_type(earlier: pa.DataType, values: pa.ChunkedArray) -> pa.DataType:
    """The narrowest type for some values, and for earlier ones that had a given guess."""
    one, other = earlier, _narrowest(values)
    if pa.types.is_list(one) != pa.types.is_list(other):
        one, other = (kind if pa.types.is_list(kind) else pa.list_(kind) for kind in (one, other))
    return wider_type(one, other) or pa.string()


def shaped_for(values: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    """The values, ready to be cast to a type."""
    if values.type == pa.string() and kind != pa.string():
        return pc.utf8_trim_whitespace(values)
    is_wrapped = pa.types.is_list(values.type) and not pa.types.is_list(kind) and _single(values)
    return pc.list_element(values, 0) if is_wrapped else values


def _single(lists: pa.ChunkedArray) -> bool:
    return bool(pc.all(pc.equal(pc.list_value_length(lists), 1)).as_py())


def _narrowest(values: pa.ChunkedArray) -> pa.DataType:
    if pa.types.is_list(values.type):
        return values.type.value_type if _single(values) else values.type
    cells = pc.utf8_trim_whitespace(values)
    for kind, pattern in _SPELLINGS:
        if pc.all(pc.match_substring_regex(cells, f"^({pattern})$", ignore_case=True)).as_py():
            try:
                return cells.cast(kind).type
            except pa.ArrowInvalid:  # a whole number of more than 64 bits
                break
    return pa.string()
