"""CSV and TSV. The header is the first row that names the field. A title may come before it.

An evaluation set needs no header: its columns are then named by their numbers, from 1.
"""

import csv
import importlib.util
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from io import BufferedReader, StringIO
from itertools import dropwhile, islice, takewhile
from typing import Any

from tokenmill.option_names import option
from tokenmill.prepare import frozen
from tokenmill.prepare.sources.content import READ_BYTES, Content, head_of
from tokenmill.prepare.sources.lines import count_line_ends
from tokenmill.prepare.sources.records import BadFile, BadRecord, Block, Cell, ReadOptions
from tokenmill.prepare.sources.values import (
    gather,
    matching,
    missing,
    spelled_ids,
    too_large,
    undecodable,
)

_SEPARATORS = "\t;|,"  # a comma is the likeliest to be ordinary text, so it loses a tie
_HEAD_ROWS = 20  # a title and empty rows may come before a header
_QUOTED = re.compile(r'"[^"]*"?|\'')
_NAME = re.compile(r"[^\s,;|?]+( [^\s,;|?]+){0,4}")  # of a column, and not a sentence
_LONGEST_HEADER = 2**20
_MOST_COLUMNS = 2**16
_LINE = re.compile(rb"[^\r\n]*+(?:\r\n?|\n)")
_REST_OF_CELL = re.compile(rb'(?:[^"]++|"")*+"' + _LINE.pattern)
_BLANK_LINES = re.compile(rb"[\r\n]*(?:\n|\r(?=[^\n]))")  # never half of a CRLF


def _own_csv_module() -> Any:
    """A second instance of `csv`'s C module, whose limit on a cell is not the whole process's."""
    spec: Any = importlib.util.find_spec("_csv")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(2**31 - 1)  # ours is checked as lines are fed in
    return module


_parser = _own_csv_module()


class _RowTooLarge(Exception):
    pass


class _LineFeeder:
    """Feeds the parser within the size limit, and can take back most of a row that failed."""

    def __init__(self, stream: BufferedReader, limit: int) -> None:
        self._stream, self._limit = stream, limit
        self._data = bytearray()
        self._row = self._end = 0  # in `_data`: where the row starts, and how far it has been fed
        self._pieces = 0
        self._retried = 0
        self.number = 1  # of the line that the row starts on

    def __iter__(self) -> "_LineFeeder":
        return self

    def __next__(self) -> str:
        # The parser asks twice for one row only in a quoted cell, which it then gets whole.
        pattern = _REST_OF_CELL if self._pieces else _LINE
        self._pieces += 1
        while (end := self._match(pattern, self._end)) == len(self._data):
            held = len(self._data) - self._row
            if held > self._limit + 2:
                raise _RowTooLarge
            if not self._read(max(min(held, self._limit - held), READ_BYTES)):
                end = len(self._data)
                break
        if self._pieces > _MOST_COLUMNS:
            raise _RowTooLarge
        if end == self._end:
            raise StopIteration
        start, self._end = self._end, end
        return self._data[start:end].decode(errors="surrogateescape")

    def _match(self, pattern: re.Pattern[bytes], start: int) -> int:
        found = pattern.match(self._data, start)
        return found.end() if found else len(self._data)

    def _read(self, size: int) -> bool:
        del self._data[: self._row]
        self._row, self._end = 0, self._end - self._row
        self._data += (more := self._stream.read(size))
        return bool(more)

    def _lines(self) -> int:
        count = self._data.count
        return count(b"\n", self._row, self._end) or count(b"\r", self._row, self._end)

    def start_row(self) -> None:
        self.number += self._lines()
        self._row, self._pieces = self._end, 0

    def skip_blank_lines(self) -> None:
        if blank := _BLANK_LINES.match(self._data, self._end):
            self.number += count_line_ends(blank[0])
            self._row = self._end = blank.end()

    def take_back(self) -> None:
        """Go back to the second line of a row with an open quote. No line is read three times."""
        if self.number >= self._retried:
            self._retried = self.number + self._lines() - 1
            self._end = self._match(_LINE, self._row)


def read(content: Content, options: ReadOptions) -> Iterator[Block]:
    rows = _rows_of_any_table if options.any_field else _rows
    return gather(rows(content, options), options, "row")


def _dialect(sample: str, format: str) -> dict[str, Any]:
    """The `csv.reader` options for some lines of a table."""
    sample = _without_quoted_text(sample[:_LONGEST_HEADER])
    sniffer = csv.Sniffer()
    sniffer.preferred = sorted(_SEPARATORS, key=sample.count, reverse=True)
    try:
        found = sniffer.sniff(sample, _SEPARATORS)
    except csv.Error:  # as for a table of one column
        found = csv.excel if format == "csv" else csv.excel_tab
    return {
        "delimiter": found.delimiter,
        "skipinitialspace": found.skipinitialspace,
        "quoting": csv.QUOTE_NONE if format == "tsv-unquoted" else csv.QUOTE_MINIMAL,
    }


def _without_quoted_text(text: str) -> str:
    """Blank out quoted cells and apostrophes, since prose misleads the sniffer."""
    return _QUOTED.sub("x", text)


def _cells(line: str, dialect: dict[str, Any]) -> list[str]:
    return [cell.strip() for cell in next(_parser.reader([line[:_LONGEST_HEADER]], **dialect))]


class _TableHead:
    """The first rows that are not empty, of a table that may have a title and may lack a header."""

    def __init__(self, head: str, format: str) -> None:
        lines = list(filter(None, re.split(r"[\r\n]", _without_quoted_text(head))))
        if len(head.encode(errors="surrogateescape")) == frozen.HEAD_BYTES and len(lines) > 1:
            lines.pop()  # it is cut short
        below_title = lines[-max(len(lines) // 2, 2) :]
        self.dialect = _dialect("\n".join(below_title), format)
        rows = csv.reader(StringIO(head, newline=""), **self.dialect)
        stripped = ([cell.strip() for cell in row] for row in rows)
        self.rows = list(islice(filter(any, stripped), _HEAD_ROWS))
        widths = Counter(len(row) for row in self.rows if not _names_separator(row))
        self._width = max(widths, key=lambda width: (widths[width], width), default=0)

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
    """Whether a row is Excel's line `sep=;`."""
    return row[0].startswith("sep=")


def _rows_of_any_table(
    content: Content, options: ReadOptions
) -> Iterator[dict[str, Any] | BadRecord]:
    """The rows of a table in which no column is required.

    Its header is a row with a wanted field, or else a first row of names, if there is one.
    """
    head = head_of(content.stream).decode(errors="surrogateescape")
    lines = islice(StringIO(head, newline=""), _HEAD_ROWS)
    cells = {cell for line in lines for cell in _cells(line, _dialect(line, content.format))}
    for name in options.also_read:
        wanted = replace(options, text_field=name)
        if not name.isdecimal() and _column_name(cells, wanted):
            return _rows(content, wanted)
    table = _TableHead(head, content.format)
    if not table.rows or "\0" in head[:2]:  # it is empty, or in another encoding
        return _rows(content, options)
    by_number = any(name.isdecimal() and name not in table.rows[0] for name in options.also_read)
    if not by_number and (first_name := table.first_name()):
        return _rows(content, replace(options, text_field=first_name))
    return _rows(content, replace(options, text_field="1"), headless=table)


def _column_name(names: Collection[str], options: ReadOptions) -> str | None:
    """The name of the field's column, or of one that may hold the field in JSON text."""
    return matching(options.field, names) or matching(options.field.partition(".")[0], names)


def _header(
    lines: _LineFeeder, format: str, options: ReadOptions
) -> tuple[list[str], dict[str, Any]]:
    """The cells of the first row that names the field, and the dialect that it is written in."""
    above: list[str] = []
    for line in islice(lines, _HEAD_ROWS):
        lines.start_row()
        dialect = _dialect(line, format)
        cells = _cells(line, dialect)
        name = _column_name(dict.fromkeys(cells), options)
        # A title is narrower than the header. Under a row as wide, this one is data.
        if name and all(_filled(_cells(each, dialect)) < _filled(cells) for each in above):
            if cells.count(name) > 1:
                raise BadFile(f"it has more than one column {name!r}. Rename one")
            return cells, dialect
        if any(cells) and not _names_separator(cells):
            above.append(line)
    if not above:
        return [], {}
    first = list(filter(None, _cells(above[0], _dialect(above[0], format))))
    if "\0" in "".join(first):
        raise BadFile(f"in record 1, {undecodable(options).problem}")
    raise BadFile(f"{missing(first, options).problem}. A table needs its header as the first row")


def _rows(
    content: Content, options: ReadOptions, headless: _TableHead | None = None
) -> Iterator[dict[str, Any] | BadRecord]:
    lines = _LineFeeder(content.stream, options.max_document_bytes)
    try:
        header, dialect = (
            (["1"], headless.dialect) if headless else _header(lines, content.format, options)
        )
    except _RowTooLarge:
        raise BadFile(f"in its header, {too_large(options).problem}") from None
    name = _column_name(header, options)
    if name is None:
        return
    column = header.index(name)
    ids = options.ids and bool(matching(options.field, header))
    # Without a header, the first row of data sets the width.
    width = 0 if headless else max(index for index, cell in enumerate(header) if cell) + 1
    titles, first_row = (headless.titles(), "first row") if headless else (0, "header")
    cell_type = Cell if options.also_read or options.any_field else str
    reader = _parser.reader(lines, strict=True, **dialect)
    while True:
        lines.start_row()
        try:
            row = next(reader)
        except StopIteration:
            return
        except _RowTooLarge:
            yield too_large(options)
            raise BadFile(
                f"there is no telling where the oversized row on line {lines.number} ends. Raise "
                f"{option('max_document_bytes')}"
            ) from None
        except _parser.Error:
            lines.take_back()
            yield _open_quote(lines.number, dialect["delimiter"])
            continue
        if not row:
            lines.start_row()
            lines.skip_blank_lines()
        if not width:
            if not any(map(str.strip, row)) or (titles := titles - 1) >= 0:
                continue
            header, width = [str(number + 1) for number in range(len(row))], len(row)
        # Joined files repeat the header.
        if not row or (row == header and width > 1 and not headless):
            continue
        if not any(cell.strip() for cell in row):
            yield {options.field: None}
        elif len(row) < width or any(row[len(header) :]):
            yield BadRecord(
                f"the row on line {lines.number} has {len(row)} cells, but the {first_row} has "
                f"{len(header)}; a cell with {dialect['delimiter']!r} or a line break needs quotes",
                frozen.TAG_CELL_COUNT.format(
                    lines.number, len(row), first_row, len(header), dialect["delimiter"]
                ),
            )
        else:
            record: dict[str, Any] = dict(zip(header, map(cell_type, row), strict=False))
            record[name] = value = _cell(row[column], ids, options)
            yield value if isinstance(value, BadRecord) else record


def _open_quote(line: int, delimiter: str) -> BadRecord:
    problem = f"a quote in the row on line {line} is not closed, or not doubled"
    tag = frozen.TAG_OPEN_QUOTE.format(line)
    if delimiter == "\t":
        problem += f"; if quotes are ordinary text here, pass {option('format', 'tsv-unquoted')}"
        tag += frozen.TAG_IN_TSV
    return BadRecord(problem, tag)


def _cell(text: str, ids: bool, options: ReadOptions) -> str | list[int] | BadRecord | None:
    if ids:
        spelled = spelled_ids(text)
        return text.strip() if spelled is None else spelled or None
    try:
        text.encode()
    except UnicodeEncodeError:
        return undecodable(options)
    return text
