"""The steps `remove-spans` and `replace-spans`, which edit the places that a field marks.

A span is `[start, end, score]` over characters, with `end` not included, as Dolma writes it.
"""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.prepare.cleaning.steps import CHANGED, REMOVED, WITH_FIELD, Edited, number_or_nan
from tokenmill.prepare.sources.records import BadRecord, ReadOptions
from tokenmill.prepare.sources.values import reach

REMOVE_SPANS, REPLACE_SPANS = "remove-spans", "replace-spans"
_ARGUMENT = re.compile(r"([^:<>=]+)(?:>=([^:]+))?(?::(.*))?", re.DOTALL)
_SPANS = list[tuple[float, float, float | None]]


class UnfitSpans(Exception):
    """A value that is not spans of its text. The message says why, and quotes no text."""


def spans_of(value: Any, text: str) -> list[tuple[int, int, float | None]]:
    """A text's spans, from a field in any format."""
    if isinstance(value, np.ndarray):  # from a data frame
        value = [np.asarray(span).tolist() for span in value]
    try:
        if isinstance(value, str | bytes):  # JSON text, as in a CSV file
            spans = msgspec.json.decode(
                str(value) if isinstance(value, str) else value, type=_SPANS
            )
        else:
            spans = msgspec.convert(value, _SPANS)
    except msgspec.DecodeError:
        raise UnfitSpans("is not a list of spans, each with a start, an end and a score") from None
    for start, end, _ in spans:
        if not (0 <= start <= end and start.is_integer() and end.is_integer()):
            raise UnfitSpans(
                f"has a span from {start:g} to {end:g}, which is no range of characters"
            )
        if end > len(text) and not _is_dolmas_last_line(text, int(start), end):
            raise UnfitSpans(
                f"has a span that ends at character {end:,.0f} of a text of {len(text):,}, so it "
                "was made on another text or counts bytes"
            )
    return [(int(start), min(int(end), len(text)), score) for start, end, score in spans]


def _is_dolmas_last_line(text: str, start: int, end: float) -> bool:
    """Dolma's deduper gives the last line a line feed if the text has two bytes to spare."""
    is_last_line = start == text.rfind("\n") + 1 and end == len(text) + 1
    return is_last_line and len(text.encode()) > end


@dataclass(frozen=True)
class SpanEdit:
    """What one step does with the spans of one field."""

    identity: str
    field: str
    least: float | None  # the score that a span needs
    replacement: str

    @classmethod
    def of(cls, name: str, argument: str) -> "SpanEdit":
        """Parse `FIELD` or `FIELD>=SCORE`, which `:TEXT` follows for `replace-spans`."""
        match, replaces = _ARGUMENT.fullmatch(argument), name == REPLACE_SPANS
        tail = ":TEXT" if replaces else ""
        if not match or not match[1].strip() or (match[3] is not None) != replaces:
            raise TokenmillError(
                f"Write {name}:FIELD{tail}, or {name}:FIELD>=SCORE{tail} for the spans with at "
                "least that score."
            )
        field, least = match[1].strip(), None if match[2] is None else number_or_nan(match[2])
        if least is not None and not math.isfinite(least):
            raise TokenmillError(f"A score is a number, not {match[2]!r}.")
        if (
            replaces
            and not math.isnan(number_or_nan(match[3].partition(":")[0]))
            and ":" in match[3]
        ):
            raise TokenmillError(f"Write a least score as {name}:{field}>=SCORE:TEXT.")
        condition = "" if least is None else f">={least}"
        identity = f"{name}:{field}{condition}" + (f":{match[3]}" if replaces else "")
        return cls(identity, field, least, match[3] or "")

    def ranges(self, fields: dict[str, Any], text: str) -> list[tuple[int, int]] | None:
        """The characters to edit in a record's text, or None if the field has no value."""
        value = reach(fields, self._where)
        if has_no_value(value):
            return None
        spans = spans_of(value, text)
        return [(start, end) for start, end, score in spans if start < end and self._meets(score)]

    def _meets(self, score: float | None) -> bool:
        if self.least is None:
            return True
        return score is not None and (score >= self.least or score == self._least_as_float32)

    @cached_property
    def _where(self) -> ReadOptions:
        return ReadOptions(text_field=self.field)

    @cached_property
    def _least_as_float32(self) -> float:
        """Parquet's float32 0.7 arrives as 0.699999988, and stands for 0.7."""
        with np.errstate(over="ignore"):
            return float(np.float32(self.least))


def has_no_value(value: Any) -> bool:
    """What JSON leaves out is null in Parquet, empty in CSV and NaN in pandas."""
    if isinstance(value, str | bytes):
        return not value.strip()
    return (
        value is None
        or isinstance(value, BadRecord)
        or (type(value) is float and math.isnan(value))
    )


@dataclass(frozen=True)
class SpanEditor:
    """Applies some steps at once, so that the spans of all count in the same text.

    Spans that overlap merge, and the earliest of their steps decides what takes their place.
    """

    edits: tuple[SpanEdit, ...]

    def __call__(self, text: str, fields: dict[str, Any], _: ReadOptions) -> Edited | BadRecord:
        found, counts = [], []
        for step, edit in enumerate(self.edits):
            try:
                ranges = edit.ranges(fields, text)
            except UnfitSpans as problem:
                return BadRecord(f"its {edit.field!r} {problem}")
            if ranges is not None:
                counts.append((edit.identity, WITH_FIELD, 1))
                found += [(start, end, step) for start, end in ranges]

        pieces, kept_from, removed = list[str](), 0, dict[int, int]()
        for start, end, step in merged(found):
            pieces += text[kept_from:start], self.edits[step].replacement
            removed[step] = removed.get(step, 0) + end - start
            kept_from = end
        for step, characters in removed.items():
            identity = self.edits[step].identity
            counts += (identity, CHANGED, 1), (identity, REMOVED, characters)
        return Edited("".join([*pieces, text[kept_from:]]), counts)


def merged(ranges: list[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    """Ranges of (start, end, step) in order, with one for those that share a character."""
    result: list[tuple[int, int, int]] = []
    for start, end, step in sorted(ranges):
        if result and start < result[-1][1]:
            earlier_start, earlier_end, earlier_step = result[-1]
            result[-1] = earlier_start, max(end, earlier_end), min(step, earlier_step)
        else:
            result.append((start, end, step))
    return result
