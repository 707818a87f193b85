"""Parquet, by row group, reading only the field's column."""

from collections.abc import Iterator
from io import BufferedReader
from typing import Any

import pyarrow.parquet as pq

from tokenmill.prepare.frozen import ID_BYTES
from tokenmill.prepare.sources.content import READ_BYTES, Content
from tokenmill.prepare.sources.formats.arrow import MOST_ROWS, needed_paths, records_of
from tokenmill.prepare.sources.records import BadFile, Block, ReadOptions
from tokenmill.prepare.sources.values import gather, too_large


class _ParquetColumn:
    def __init__(self, stream: BufferedReader, options: ReadOptions) -> None:
        # With a buffer, a row group is read page by page and not whole.
        self.reader = pq.ParquetFile(
            stream, buffer_size=READ_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        self.metadata = self.reader.metadata
        self.columns = [".".join(path) for path in needed_paths(self.reader.schema_arrow, options)]
        paths = [self.metadata.schema.column(n).path for n in range(self.metadata.num_columns)]
        self._leaves = [
            n for n, path in enumerate(paths) if f"{path}.".startswith(f"{self.columns[0]}.")
        ]

    def expanded(self, group: int) -> int:
        """The field's bytes in a row group. A dictionary stores an id in less than its 4 bytes."""
        chunks = map(self.metadata.row_group(group).column, self._leaves)
        return sum(
            max(chunk.total_uncompressed_size, ID_BYTES * chunk.num_values) for chunk in chunks
        )


def group_sizes(content: Content, options: ReadOptions) -> list[int]:
    column = _ParquetColumn(content.stream, options)
    return [column.expanded(group) for group in range(column.metadata.num_row_groups)]


def read(content: Content, options: ReadOptions) -> Iterator[Block]:
    return gather(_records(content, options), options, "row")


def _records(content: Content, options: ReadOptions) -> Iterator[Any]:
    file = _ParquetColumn(content.stream, options)
    for group in range(file.metadata.num_row_groups)[content.start : content.stop]:
        rows = file.metadata.row_group(group).num_rows
        average = file.expanded(group) // max(rows, 1)
        # Refused before any page is expanded. Page headers hold samples of up to a few kilobytes.
        if average > 2 * options.max_document_bytes + 2**14:
            raise BadFile(f"of a document in row group {group}, {too_large(options).problem}")
        batches = file.reader.iter_batches(
            max(1, min(MOST_ROWS, READ_BYTES // max(average, 1))),
            row_groups=[group],
            columns=None if options.whole_records else file.columns,
            use_threads=False,
        )
        for record in records_of(batches, options):
            rows -= 1
            yield record
        if rows:
            raise BadFile(f"row group {group} does not hold the rows it lists. Fetch it again")
