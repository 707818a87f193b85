"""A data frame or a series as one JSON object, in the forms that pandas' `to_json` writes."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from tokenmill.prepare.sources.records import BadRecord, ReadOptions
from tokenmill.prepare.sources.values import unnested, value_of

# How each form starts, so that other files need not be parsed twice.
START = re.compile(rb'\s*\{\s*"(columns"|name"|[^"]*\d[^"]*"|([^"\\]|\\.)*"\s*:\s*\{)')


def rows_of(frame: Any, options: ReadOptions) -> Iterator[Any] | None:
    """The rows of a file's only object, or None if it is no data frame, or reads as one record."""
    if not isinstance(frame, dict) or not frame:
        return None
    if not options.any_field and _is_readable(frame, options):
        return None
    return _split(frame) or _table(frame) or _by_column(frame, options) or _by_row(frame, options)


def _is_readable(record: dict[str, Any], options: ReadOptions) -> bool:
    return not isinstance(value_of(unnested(record, options)[0], options), BadRecord)


def _split(frame: dict[str, Any]) -> Iterator[Any] | None:
    """The rows of `orient="split"`. A series has a name in place of columns."""
    keys, data = frame.keys() - {"index"}, frame.get("data")
    if keys == {"name", "data"} and "index" in frame and isinstance(data, list):
        return iter(data)
    names = frame.get("columns")
    if keys != {"columns", "data"} or not isinstance(names, list) or not isinstance(data, list):
        return None
    names = list(map(str, names))
    if len(set(names)) < len(names):
        return iter([BadRecord("two of its columns have the same name")])
    misfit = BadRecord(f"it does not have a value for each of the {len(names)} columns")
    return (
        dict(zip(names, row, strict=True))
        if isinstance(row, list) and len(row) == len(names)
        else misfit
        for row in data
    )


def _table(frame: dict[str, Any]) -> Iterator[Any] | None:
    """The rows of `orient="table"`."""
    is_table = frame.keys() == {"schema", "data"} and isinstance(frame["data"], list)
    return iter(frame["data"]) if is_table else None


def _by_column(frame: dict[str, Any], options: ReadOptions) -> Iterator[Any] | None:
    """The rows of `orient="columns"`, the default: `{"text": {"0": "a", "1": "b"}}`."""
    labels = next(iter(frame.values()))
    if not all(isinstance(c, dict) and c and c.keys() == labels.keys() for c in frame.values()):
        return None
    rows = ({name: column[label] for name, column in frame.items()} for label in labels)
    first = next(rows)
    has_field = not options.any_field and _is_readable(first, options)
    if _are_labels(labels, options):
        fits = has_field or not _are_labels(frame, options)  # or it is `orient="index"`
    else:  # one such column may be a nested field, as in `{"text": {"body": "a"}}`
        fits = has_field and len(frame) > 1 and len(labels) > 1
    return chain([first], rows) if fits else None


def _by_row(frame: dict[str, Any], options: ReadOptions) -> Iterator[Any] | None:
    """The rows of `orient="index"`, `{"0": {"text": "a"}}`, or of a series, `{"0": "a"}`."""
    if all(isinstance(row, dict) for row in frame.values()):
        return iter(frame.values()) if _are_labels(frame, options) else None
    return iter(frame.values()) if all(map(str.isdigit, frame)) and not options.any_field else None


def _are_labels(keys: Iterable[str], options: ReadOptions) -> bool:
    """Whether keys look like the numbers, ids or dates of rows, and not like names of fields."""
    # Where no field is asked for, only the keys tell a frame from a record.
    label = r"^\d+$" if options.any_field else r"\d"
    return all(re.search(label, key) for key in keys)
