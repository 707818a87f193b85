"""The cleaning step that edits or drops one record at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeGuard

from tokenmill.prepare.sources.records import BadRecord, Block, ReadOptions, Records, Row, Value


class Dropped(NamedTuple):
    """A record is dropped for another reason than the step's name."""

    reason: str


def has_text(value: Value) -> TypeGuard[str]:
    return isinstance(value, str) and bool(value) and not value.isspace()


@dataclass(frozen=True)
class RecordStep:
    """Applies a function to each text, once a block's records are asked for. None drops it."""

    identity: str  # stored among the cache's settings, and given as the reason for a drop
    function: Callable[..., str | Dropped | BadRecord | None]
    reads_fields: bool = False  # the function also takes the record's fields and the options
    code: str | None = None  # a hash of the user's own function

    def blocks(self, blocks: Iterable[Block], options: ReadOptions) -> Iterator[Block]:
        return (replace(b, content=partial(self._records, b, options)) for b in blocks)

    def _records(self, block: Block, options: ReadOptions) -> Records:
        records = block.records()
        kept: list[Row] = []
        dropped = []
        for number, value, fields in records.rows():
            if not has_text(value):  # empty and bad records pass, to be counted as what they are
                kept.append((number, value, fields))
                continue
            extra = (fields or {}, options) if self.reads_fields else ()
            result = self.function(value, *extra)
            if result is None or isinstance(result, Dropped):
                dropped.append((number, result.reason if result else self.identity))
            elif isinstance(result, str) and not has_text(result):
                dropped.append((number, f"empty after {self.identity}"))
            else:
                kept.append((number, result, fields))
        return records.with_rows(kept, dropped)


def within_length(least: int, most: float, text: str) -> str | None:
    return text if least <= len(text) <= most else None


def number_or_nan(value: Any) -> float:
    """A value as a float, or else NaN, which meets no comparison."""
    with suppress(TypeError, ValueError, OverflowError):
        return float(value)
    return math.nan
