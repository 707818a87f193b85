"""Arrow files (Feather) and streams, as `save_to_disk` writes them."""

from collections.abc import Iterator

import pyarrow as pa

from tokenmill.prepare.sources.content import Stream, head_of
from tokenmill.prepare.sources.formats.columns import column_path, records_of
from tokenmill.prepare.sources.records import Block, Place, ReadOptions
from tokenmill.prepare.sources.values import gather

_FILE_MARK = b"ARROW1\0\0"
_MESSAGE_MARK = b"\xff\xff\xff\xff"
_READ_BYTES = 2**24


class _Watched:
    """Notices when the bytes run out, and allocates no more than the file really holds."""

    closed = False

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def read(self, size: int) -> bytes:
        pieces = []
        while size > 0:
            # pyarrow would take a stream that is cut between two batches for a whole one.
            if not (piece := self._stream.read(min(size, _READ_BYTES))):
                raise EOFError
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)


def read(stream: Stream, place: Place, options: ReadOptions) -> Iterator[Block]:
    return gather(records_of(_batches(stream, options), options), options, "row")


def _batches(stream: Stream, options: ReadOptions) -> Iterator[pa.RecordBatch]:
    if head_of(stream).startswith(_FILE_MARK) and stream.seekable():
        file = pa.ipc.open_file(stream, options=pa.ipc.IpcReadOptions(use_threads=False))
        batches = map(file.get_batch, range(file.num_record_batches))
    else:
        if head_of(stream).startswith(_FILE_MARK):  # a file is a stream between a mark and a footer
            stream.read(len(_FILE_MARK))
        source = pa.PythonFile(_Watched(stream), mode="r")
        file = batches = pa.ipc.open_stream(
            source, options=pa.ipc.IpcReadOptions(use_threads=False)
        )
    name = column_path(file.schema, options)[0]
    for batch in batches:
        needed = batch if options.whole_records else batch.select([name])
        _validate(needed)
        yield needed
    if file is batches and head_of(stream).startswith(_MESSAGE_MARK):  # streams joined by `cat`
        yield from _batches(stream, options)


def _validate(batch: pa.RecordBatch) -> None:
    """pyarrow trusts a file's offsets, and would read outside its buffers."""
    for column in batch.columns:
        try:
            column.validate(full=True)
        except pa.ArrowInvalid as error:
            if "Invalid UTF8" not in str(error):  # checked last, and only one record's fault
                raise
