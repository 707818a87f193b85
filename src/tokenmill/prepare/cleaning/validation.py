"""Choosing the validation documents by a hash. What is hashed, and how, is frozen."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import xxhash

from tokenmill.option_names import option
from tokenmill.prepare.cleaning.drops import is_usable
from tokenmill.prepare.sources.records import BadRecord, Block, ReadOptions, Records
from tokenmill.prepare.sources.values import reach


def is_held_out(content: bytes, fraction: float) -> bool:
    return xxhash.xxh3_64_intdigest(content) < int(fraction * 2**64)


@dataclass(frozen=True)
class ValidationKey:
    """Marks the records that are held out, by a field's value before any cleaning step runs."""

    field: str
    fraction: float

    def blocks(self, blocks: Iterable[Block]) -> Iterator[Block]:
        return (replace(block, content=partial(self._records, block)) for block in blocks)

    def _records(self, block: Block) -> Records:
        records, where = block.records(), ReadOptions(text_field=self.field)
        values, held_out = list(records.values), set()
        for index, (number, value, fields) in enumerate(records.rows()):
            if not is_usable(value):  # it is counted as what it is
                continue
            if not (key := _key_bytes(reach(fields or {}, where))):
                values[index] = BadRecord(
                    f"it has no value of {self.field!r} to choose its split by; name a field that "
                    f"every record has with {option('validation_key')}"
                )
            elif is_held_out(key, float(self.fraction)):
                held_out.add(number)
        return replace(records, values=values, held_out=held_out)


def _key_bytes(value: Any) -> bytes:
    """A key as the text that a CSV file would hold, so that every format gives the same split.

    It is empty if there is no key: what JSON leaves out is null in Parquet and NaN in pandas.
    """
    if hasattr(value, "__array__"):
        value = np.asarray(value).tolist()
    if (
        value is None
        or isinstance(value, BadRecord)
        or (isinstance(value, float) and math.isnan(value))
    ):
        return b""
    if isinstance(value, bytes):
        return value
    if isinstance(value, list | tuple):
        return b"\0".join(map(_key_bytes, value))
    if isinstance(value, Mapping):  # Parquet gives a null for each field that JSON leaves out
        pairs = ((_key_bytes(name), _key_bytes(item)) for name, item in value.items())
        return _key_bytes(sorted(pair for pair in pairs if pair[1]))
    if isinstance(value, float) and value.is_integer():  # pandas' integers, beside a missing one
        value = int(value)
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return text.encode(errors="surrogatepass")
