"""Reading the file of document numbers that a recipe's `select` names."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.errors import TokenmillError, naming

_COLUMN = "document"
_FORMS = f"Save one number on each line, or a CSV or Parquet table with a column {_COLUMN!r}."


def read_document_list(path: str) -> Ints:
    """The numbers in a text, CSV, JSON, NumPy or Parquet file."""
    with naming(path):
        try:
            data = Path(path).read_bytes()
            numbers = _numbers(data)
        except OSError as error:
            raise TokenmillError(f"The list cannot be read: {error.strerror}.") from None
        except (ValueError, KeyError, OverflowError, csv.Error) as error:
            raise TokenmillError(f"It is not a list of documents: {error}. {_FORMS}") from None
        if not numbers.size or numbers.ndim != 1 or numbers.dtype.kind not in "iu":
            raise TokenmillError(f"It holds no list of whole numbers. {_FORMS}")
        return numbers.astype(np.int64)


def _numbers(data: bytes) -> NDArray[Any]:
    if data.startswith(b"PAR1"):
        import pyarrow.parquet as pq

        table = pq.read_table(io.BytesIO(data))
        if "source" in table.schema.names:
            _refuse_several_sources(set(table["source"].unique().to_pylist()))
        return np.asarray(table[_COLUMN])
    if data.startswith(b"\x93NUMPY"):
        return np.asarray(np.load(io.BytesIO(data), allow_pickle=False))
    text = data.decode(json.detect_encoding(data))
    if text.lstrip().startswith("["):
        return np.array(json.loads(text))
    return np.array(_column(text), np.int64)


def _column(text: str) -> list[int]:
    """The cells under the heading `document`, or without one, the only cell of each line."""
    heading = re.search(rf"""(?im)^(?:.*?([,;\t|]))? *"?{_COLUMN}"? *(?:([,;\t|]).*)?\r?$""", text)
    separator = (heading and (heading[1] or heading[2])) or ";"
    first = text.count("\n", 0, heading.start()) if heading else 0
    reader = csv.reader(
        io.StringIO(text[heading.start() if heading else 0 :], None), delimiter=separator
    )
    names = [name.strip().lower() for name in next(reader)] if heading else []
    numbers, sources = [], set()
    for row in reader:
        if not (filled := [cell.strip() for cell in row if cell.strip(", \t")]):
            continue
        cells = dict(zip(names, row, strict=False))
        cell = cells.get(_COLUMN, "") if heading else ";".join(filled)
        if not (found := re.fullmatch(r"\s*(\d+)(?:\.0)?[,\s]*", cell)):
            raise ValueError(f"line {first + reader.line_num} has {cell!r:.40} for a number")
        numbers.append(int(found[1]))
        sources.add(cells.get("source"))
    _refuse_several_sources(sources)
    return numbers


def _refuse_several_sources(sources: set[str | None]) -> None:
    if len(sources) > 1:
        raise TokenmillError(
            "It lists documents of several sources, and each numbers its own. Keep the rows of one."
        )
