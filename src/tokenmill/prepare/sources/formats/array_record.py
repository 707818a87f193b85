"""ArrayRecord files of `tf.train.Example` messages, as TFDS and MaxText write them."""

import io
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

from tokenmill.errors import require
from tokenmill.prepare.sources.content import Stream
from tokenmill.prepare.sources.formats.examples import parse_example
from tokenmill.prepare.sources.records import BLOCK_BYTES, Block, Place, ReadOptions, too_large
from tokenmill.prepare.sources.values import gather

_library = require(
    "array_record.python.array_record_module", extra="array-record", purpose="Reading ArrayRecord"
)


def read(stream: Stream, place: Place, options: ReadOptions) -> Iterator[Block]:
    if isinstance(stream.raw, io.FileIO):
        yield from gather(_records(str(stream.raw.name), options), options)
        return
    with tempfile.NamedTemporaryFile() as copy:  # the library opens only paths
        shutil.copyfileobj(stream, copy, BLOCK_BYTES)
        copy.flush()
        yield from gather(_records(copy.name, options), options)


def _records(path: str, options: ReadOptions) -> Iterator[Any]:
    reader = _library.ArrayRecordReader(path, "readahead_buffer_size:0")
    if reader.ok():
        for _ in range(reader.num_records()):
            data = reader.read()
            fits = len(data) <= options.max_document_bytes
            yield parse_example(data, options) if fits else too_large(options)
    reader.close()  # raises what went wrong
