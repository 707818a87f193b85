"""Parquet, by row group, reading only the field's column."""

import re
from collections.abc import Iterator
from io import BufferedReader
from typing import Any

import pyarrow.parquet as pq

from tokenmill.prepare.frozen import ID_BYTES
from tokenmill.prepare.sources.content import READ_BYTES, Content
from tokenmill.prepare.sources.files import expect_end
from tokenmill.prepare.sources.formats.arrow import needed_paths, records_of, rows_at_once
from tokenmill.prepare.sources.id_rows import IdRows
from tokenmill.prepare.sources.records import BadFile, Block, ReadOptions
from tokenmill.prepare.sources.values import gather_runs, too_large, with_unread

# A page header in Thrift's compact form: the type of a dictionary page, and then its size.
_DICTIONARY_PAGE = re.compile(rb"\x15\x04\x15([\x80-\xff]{0,4}[\x00-\x7f])")
_SMALL_CHUNK = 2**19  # too small for its longest value to be worth a look
_GAP_DIVISOR = 8  # other columns this much smaller than the field are not worth a new request


class _ParquetColumn:
    """The field's column in a Parquet file, and what its footer tells of the sizes."""

    def __init__(self, stream: BufferedReader, options: ReadOptions) -> None:
        # With a buffer, a row group is read page by page and not whole.
        self.reader = pq.ParquetFile(
            stream, buffer_size=READ_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        self.metadata, self._stream = self.reader.metadata, stream
        self._ids = options.ids and not options.with_fields
        self.columns = [".".join(path) for path in needed_paths(self.reader.schema_arrow, options)]
        paths = [self.metadata.schema.column(n).path for n in range(self.metadata.num_columns)]
        self._leaves = [
            n for n, path in enumerate(paths) if f"{path}.".startswith(f"{self.columns[0]}.")
        ]
        others = [name for name in self.reader.schema_arrow.names if options.reads(name)]
        self.columns += [name for name in others if name not in self.columns]
        starts = tuple(f"{name}." for name in (self.columns[0], *others))
        self._decoded = [n for n, path in enumerate(paths) if f"{path}.".startswith(starts)]

    def expanded(self, group: int) -> int:
        """The field's bytes in a row group. A dictionary stores an id in less than its 4 bytes."""
        chunks = map(self.metadata.row_group(group).column, self._leaves)
        return sum(
            max(chunk.total_uncompressed_size, ID_BYTES * chunk.num_values) for chunk in chunks
        )

    def batch_rows(self, group: int) -> int:
        row_group = self.metadata.row_group(group)
        chunks = [row_group.column(n) for n in self._decoded]
        size = sum(max(c.total_uncompressed_size, ID_BYTES * c.num_values) for c in chunks)
        rows = max(row_group.num_rows, 1)
        longest = sum(self._longest_shared(c) * max(c.num_values // rows, 1) for c in chunks)
        return rows_at_once(size // rows, longest, ids=self._ids)

    def _longest_shared(self, chunk: pq.ColumnChunkMetaData) -> int:
        """A bound on the bytes of a value that is stored once for several rows."""
        size: int = chunk.total_uncompressed_size
        if not chunk.physical_type.endswith("BYTE_ARRAY"):
            return 0
        if size <= _SMALL_CHUNK or "DELTA_BYTE_ARRAY" in chunk.encodings:  # it shares prefixes
            return size
        self._stream.seek(_offset_of(chunk))
        if not (header := _DICTIONARY_PAGE.match(self._stream.read(8))):
            return 0
        return sum((byte & 127) << 7 * n for n, byte in enumerate(header[1])) >> 1

    def run_ends(self, groups: range) -> dict[int, int]:
        """For each row group, the offset up to which the file holds little but the field."""
        ends: dict[int, int] = {}
        next_start = end = -1
        for group in reversed(groups):
            chunks = map(self.metadata.row_group(group).column, self._decoded)
            sizes = {_offset_of(chunk): chunk.total_compressed_size for chunk in chunks} or {0: 0}
            start, stop = min(sizes), max(sizes) + sizes[max(sizes)]
            if not 0 <= next_start - stop <= (stop - start) // _GAP_DIVISOR:
                end = stop
            ends[group], next_start = end, start
        return ends


def _offset_of(chunk: pq.ColumnChunkMetaData) -> int:
    return int(chunk.dictionary_page_offset or chunk.data_page_offset)


def group_sizes(content: Content, options: ReadOptions) -> list[int]:
    column = _ParquetColumn(content.stream, options)
    return [column.expanded(group) for group in range(column.metadata.num_row_groups)]


def whole_rows(content: Content) -> Iterator[Any]:
    """Arrow batches of every column, each small even if its rows repeat a large value."""
    file = _ParquetColumn(content.stream, ReadOptions(whole_records=True, any_field=True))
    for group in range(file.metadata.num_row_groups):
        rows = file.batch_rows(group)
        yield from file.reader.iter_batches(rows, row_groups=[group], use_threads=False)


def read(content: Content, options: ReadOptions) -> Iterator[Block]:
    file = _ParquetColumn(content.stream, options)
    blocks = gather_runs(_records(file, content, options), options, "row")
    yield from with_unread(blocks, file.reader.schema_arrow.names, options)


def _records(file: _ParquetColumn, content: Content, options: ReadOptions) -> Iterator[Any]:
    groups = range(file.metadata.num_row_groups)[content.start : content.stop]
    ends = file.run_ends(groups)
    for group in groups:
        expect_end(content.stream, ends[group])
        rows = file.metadata.row_group(group).num_rows
        average = file.expanded(group) // max(rows, 1)
        # Refused before any page is expanded. Page headers hold samples of up to a few kilobytes.
        if average > 2 * options.max_document_bytes + 2**14:
            raise BadFile(f"of a document in row group {group}, {too_large(options).problem}")
        batches = file.reader.iter_batches(
            file.batch_rows(group),
            row_groups=[group],
            columns=None if options.whole_records else file.columns,
            use_threads=False,
        )
        for record in records_of(batches, options):
            rows -= len(record) if type(record) is IdRows else 1
            yield record
        if rows:
            raise BadFile(f"row group {group} does not hold the rows it lists. Fetch it again")
