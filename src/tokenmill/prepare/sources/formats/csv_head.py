"""The first rows of a CSV file, which show its separator, and whether it has a header."""

import csv
import re
from collections import Counter
from io import StringIO
from itertools import dropwhile, islice, takewhile
from typing import Any

HEAD_ROWS = 20  # a title and empty rows may come before a header
_NAME = re.compile(r"[^\s,;|?]+( [^\s,;|?]+){0,4}")  # of a column, and not a sentence


def dialects(format: str, line: str) -> list[dict[str, Any]]:
    """The ways to divide a line into cells, with the format's own separator first."""
    return [
        {
            "delimiter": separator,
            "quoting": csv.QUOTE_NONE if format == "tsv-unquoted" else csv.QUOTE_MINIMAL,
            "skipinitialspace": 0 < line.count(separator) == line.count(separator + " "),
        }
        for separator in (",;\t|" if format == "csv" else "\t,;|")
    ]


class TableHead:
    """The first rows that are not empty, as one dialect divides them."""

    def __init__(self, head: str, dialect: dict[str, Any]) -> None:
        self.dialect = dialect
        rows = csv.reader(StringIO(head, newline=""), **dialect)
        stripped = ([cell.strip() for cell in row] for row in rows)
        self.rows = list(islice(filter(any, stripped), HEAD_ROWS))
        widths = Counter(len(row) for row in self.rows if not _names_separator(row))
        self._width = max(widths, key=lambda width: (widths[width], width), default=0)
        # The right separator gives the most rows of one width.
        self.evenness = (widths[self._width], self._width) if self._width > 1 else (0, 0)

    def first_name(self) -> str | None:
        """The name of a column, if the first row after any title is a header."""
        rows = list(dropwhile(self._may_be_title, self.rows))
        names = [cell for cell in rows[0] if cell] if rows else []
        if names == [str(number) for number in range(len(names))]:  # as pandas numbers columns
            return names[0] if names else None
        if not all(_NAME.fullmatch(name) and not name.isdecimal() for name in names):
            return None
        # An answer such as "B" looks like a name, but it comes again in its column.
        pairs = (zip(rows[0], row, strict=False) for row in rows if row != rows[0])
        return None if any(a and a == b for pair in pairs for a, b in pair) else names[0]

    def titles(self) -> int:
        """How many of the rows come before the data, if there is no header."""

        def is_title(row: list[str]) -> bool:
            return _names_separator(row) or (_filled(row) == 1 and self._width > 2)

        return len(list(takewhile(is_title, self.rows)))

    def _may_be_title(self, row: list[str]) -> bool:
        return _names_separator(row) or len(row) < self._width or _filled(row) == 1 < self._width


def _filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _names_separator(row: list[str]) -> bool:
    """Excel's line `sep=;`."""
    return row[0].startswith("sep=")
