"""The `keep:` step, which filters records by a field."""

import math
import operator
import re
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.prepare.cleaning.steps import Dropped, number_or_nan
from tokenmill.prepare.sources.records import BadRecord, ReadOptions
from tokenmill.prepare.sources.values import reach

_CONDITION = re.compile(r"([^=!<>~]+)(==?|!=|!?~|[<>]=?)(.*)", re.DOTALL)
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
# What nobody means literally. `*`, `100%`, `[deleted]` and `?page=1` are ordinary values.
_SHELL_PATTERN = re.compile(r"\*.*\w|\w.*\*|^\S*\w(\?(?![\w-]+=)|\[\w+\])|\[\w-\w")
_OTHER_PATTERN = re.compile(
    r"""^%[^\W\d]|^%.+%$|[^\W\d]%$       # SQL's LIKE
    |^\^\w|[a-z)]\$$|\\\.|\\[dsw][*+{]   # a regular expression
    |^(["']).*\1$                        # quotes that a shell has left
    """,
    re.VERBOSE,
)


class FieldFilter:
    """Keeps the records whose field meets a condition, such as `lang=en|de` or `score>=0.5`."""

    def __init__(self, condition: str) -> None:
        match = _CONDITION.fullmatch(condition)
        if not match or not match[1].strip():
            raise TokenmillError(
                "keep takes FIELD=VALUE, FIELD!=VALUE, FIELD~PATTERN, FIELD!~PATTERN, or a "
                "comparison such as FIELD>=NUMBER."
            )
        self._where = ReadOptions(text_field=match[1].strip())
        self.field = self._where.field
        self._sign, wanted = match[2].replace("==", "="), match[3].strip()
        self._choices = {choice.strip() for choice in wanted.split("|")}
        self._numbers = {number_or_nan(choice) for choice in self._choices}
        self._bound = number_or_nan(wanted)
        if self._sign in _ORDERS and math.isnan(self._bound):
            raise TokenmillError(f"{self._sign} compares with a number, not with {wanted!r}.")
        for choice in sorted(self._choices):
            self._check_choice(choice)
        if self._sign == "!~" and not re.search(r"[*?\[,]", wanted):
            raise TokenmillError(
                f"A pattern must match the whole value, and {wanted!r} has no wildcard. Write "
                "!~*word* to drop the values that hold a word, or != to drop those that equal it."
            )
        # Parquet's float32 0.7 arrives as 0.699999988, and stands for the 0.7 that was asked for.
        with np.errstate(over="ignore"):
            self._rounded = {float(np.float32(n)): n for n in self._numbers if not n.is_integer()}
        self.identity = f"keep:{self._where.field}{self._sign}{'|'.join(sorted(self._choices))}"

    def _check_choice(self, choice: str) -> None:
        """Refuse a value that would match nothing, because it is written for another language."""
        literal = "~" not in self._sign
        if self._sign == "!=" and re.fullmatch(r"[\w-]+(,[^\W\d][\w-]*)+", choice):
            raise TokenmillError(
                f"Separate several values with |. If {choice!r} is one value, write "
                f"keep:{self._where.field}!~{choice}."
            )
        foreign = _OTHER_PATTERN.search(choice) or (not literal and re.search(r"^\.\*", choice))
        if foreign or (literal and _SHELL_PATTERN.search(choice)):
            sign = "!~" if "!" in self._sign else "~"
            raise TokenmillError(
                f"{choice!r} looks like a pattern or a quotation, but would be compared as it is. "
                f"For a shell's wildcards, write keep:{self._where.field}{sign}*word*. There, a "
                "character in brackets, such as [*] or [%], stands for itself."
            )

    def __call__(self, text: str, fields: dict[str, Any], _: ReadOptions) -> str | Dropped | None:
        value = reach(fields, self._where)
        # What JSON leaves out is null in Parquet and empty in CSV. All must give the same cache.
        if value is None or isinstance(value, BadRecord) or (isinstance(value, str) and not value):
            return Dropped(f"no field {self._where.field}")
        if self._sign in _ORDERS:
            number = number_or_nan(value)
            met = _ORDERS[self._sign](self._rounded.get(number, number), self._bound)
        else:
            met = self._is_choice(value) != self._sign.startswith("!")
        return text if met else None

    def _is_choice(self, value: Any) -> bool:
        if isinstance(value, np.ndarray):  # a list in a data frame
            value = value.tolist()
        if isinstance(value, list):
            return any(map(self._is_choice, value))
        if isinstance(value, bytes):  # a binary column
            value = value.decode(errors="replace")
        if "~" in self._sign:
            return any(fnmatchcase(str(value), pattern) for pattern in self._choices)
        if (word := str(value).lower()) in ("true", "false"):  # each writer has its own spelling
            return word in map(str.lower, self._choices)
        if isinstance(value, float):
            return self._rounded.get(value, value) in self._numbers
        return str(value) in self._choices
