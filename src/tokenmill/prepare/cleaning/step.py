"""The cleaning step that edits or drops one record at a time, and the built-in filters."""

import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeGuard

from tokenmill.errors import TokenmillError
from tokenmill.prepare.sources.records import BadRecord, Block, ReadOptions, Records, Row, Value
from tokenmill.prepare.sources.values import reach

_CONDITION = re.compile(r"([^=!<>]+)(==?|!=|[<>]=?)(.*)", re.DOTALL)
_PATTERN = re.compile(r"[*\\]|^[\^%]|[$%]$|\[.+\]|\?(?!\w+=)")  # of a shell, a regex or SQL
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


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


class FieldFilter:
    """Keeps the records whose field meets a condition, such as `lang=en|de` or `score>=0.5`."""

    def __init__(self, condition: str) -> None:
        match = _CONDITION.fullmatch(condition)
        if not match or not match[1].strip():
            raise TokenmillError(
                "keep takes FIELD=VALUE, FIELD!=VALUE, or a comparison such as FIELD>=NUMBER."
            )
        self._where = ReadOptions(text_field=match[1].strip())
        self._sign, wanted = match[2].replace("==", "="), match[3].strip()
        self._choices = {choice.strip() for choice in wanted.split("|")}
        self._bound = number_or_nan(wanted)
        if self._sign in _ORDERS and math.isnan(self._bound):
            raise TokenmillError(f"{self._sign} compares with a number, not with {wanted!r}.")
        self.identity = f"keep:{self._where.field}{self._sign}{'|'.join(sorted(self._choices))}"

    def __call__(self, text: str, fields: dict[str, Any], _: ReadOptions) -> str | Dropped | None:
        value = reach(fields, self._where)
        # What JSON leaves out is null in Parquet and empty in CSV. All must give the same cache.
        if value is None or isinstance(value, BadRecord) or (isinstance(value, str) and not value):
            return Dropped(f"no field {self._where.field}")
        if self._sign in _ORDERS:
            met = _ORDERS[self._sign](number_or_nan(value), self._bound)
        else:
            met = self._is_choice(value) == (self._sign == "=")
        return text if met else None

    def unmatched_pattern(self, dropped: Mapping[str, int], kept: bool) -> str | None:
        """A warning, unless the drops show that each value that looks like a pattern matched."""
        patterns = sorted(filter(_PATTERN.search, self._choices))
        matched = kept if self._sign == "=" else bool(dropped.get(self.identity))
        if not patterns or (matched and len(self._choices) == 1):
            return None
        return (
            f"In {self.identity!r}, {patterns[0]!r} looks like a pattern, but values are compared "
            f"literally{'' if matched else ', and it has matched no record'}. To filter by a "
            "pattern, write a cleaning function."
        )

    def _is_choice(self, value: Any) -> bool:
        if isinstance(value, list):
            return any(map(self._is_choice, value))
        if (word := str(value).lower()) in ("true", "false"):  # each writer has its own spelling
            return word in map(str.lower, self._choices)
        if isinstance(value, float):
            return value in map(number_or_nan, self._choices)
        return str(value) in self._choices


def number_or_nan(value: Any) -> float:
    """A value as a float, or else NaN, which meets no comparison."""
    with suppress(TypeError, ValueError, OverflowError):
        return float(value)
    return math.nan
