"""Steps that keep or drop a whole record."""

import math
import operator
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.prepare.cleaning.step import Dropped, RecordStep
from tokenmill.prepare.sources.records import Bad, Fields, ReadOptions
from tokenmill.prepare.sources.values import field_of

_CONDITION = re.compile(r"([^=!<>]+)(==?|!=|[<>]=?)(.*)", re.DOTALL)
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass
class Length(RecordStep):
    identity: str
    least: int = 0
    most: float = math.inf

    def apply(self, text: str, fields: Fields, options: ReadOptions) -> str | Dropped:
        return text if self.least <= len(text) <= self.most else Dropped(self.identity)


class Keep(RecordStep):
    """Keeps the records whose field meets a condition, such as `lang=en|de` or `score>=0.5`."""

    reads_fields = True

    def __init__(self, condition: str) -> None:
        match = _CONDITION.fullmatch(condition)
        if not match or not match[1].strip():
            raise TokenmillError(
                "keep takes FIELD=VALUE, FIELD!=VALUE, or a comparison such as FIELD>=NUMBER."
            )
        self._where = ReadOptions(text_field=match[1].strip())
        self._sign, wanted = match[2].replace("==", "="), match[3].strip()
        self._choices = {choice.strip() for choice in wanted.split("|")}
        self._bound = _number(wanted)
        if self._sign in _ORDERS and math.isnan(self._bound):
            raise TokenmillError(f"{self._sign} compares with a number, not with {wanted!r}.")
        self.identity = f"keep:{self._where.field}{self._sign}{'|'.join(sorted(self._choices))}"

    def apply(self, text: str, fields: Fields, options: ReadOptions) -> str | Dropped:
        value = field_of(fields or {}, self._where)
        # What JSON leaves out is null in Parquet and empty in CSV. All must give the same cache.
        if value is None or isinstance(value, Bad) or (isinstance(value, str) and not value):
            return Dropped(f"no field {self._where.field}")
        if self._sign in _ORDERS:
            met = _ORDERS[self._sign](_number(value), self._bound)
        else:
            met = self._is_choice(value) == (self._sign == "=")
        return text if met else Dropped(self.identity)

    def _is_choice(self, value: Any) -> bool:
        if isinstance(value, list):
            return any(map(self._is_choice, value))
        if (word := str(value).lower()) in ("true", "false"):  # each writer has its own spelling
            return word in map(str.lower, self._choices)
        if isinstance(value, float):
            return value in map(_number, self._choices)
        return str(value) in self._choices


def _number(value: Any) -> float:
    """NaN, which meets no comparison, stands for what is not a number."""
    with suppress(TypeError, ValueError, OverflowError):
        return float(value)
    return math.nan
