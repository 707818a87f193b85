"""TFRecord and ArrayRecord files of `tf.train.Example` messages, read without TensorFlow."""

import io
import shutil
import struct
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from io import BufferedReader
from typing import Any

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory, text_format

from tokenmill.errors import require
from tokenmill.option_names import option
from tokenmill.prepare.sources.content import READ_BYTES, Content, read_exactly
from tokenmill.prepare.sources.records import BadFile, BadRecord, Block, Features, ReadOptions
from tokenmill.prepare.sources.values import decoded, gather, id_fields, matching, too_large

_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
message_type {
  name: "Features" field { name: "entries" number: 1 type_name: "Entry" label: LABEL_REPEATED }
}
message_type {
  name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "feature" number: 2 type_name: "Feature" }
}
message_type {
  name: "Feature"
  field { name: "strings" number: 1 type_name: "Strings" }
  field { name: "floats" number: 2 type_name: "Floats" }
  field { name: "ints" number: 3 type_name: "Ints" }
}
message_type {
  name: "Strings" field { name: "value" number: 1 type: TYPE_BYTES label: LABEL_REPEATED }
}
message_type {
  name: "Floats" field { name: "value" number: 1 type: TYPE_FLOAT label: LABEL_REPEATED }
}
message_type {
  name: "Ints" field { name: "value" number: 1 type: TYPE_INT64 label: LABEL_REPEATED }
}
""".replace('type_name: "', 'type: TYPE_MESSAGE type_name: ".')

_pool = descriptor_pool.DescriptorPool()  # our own, so that TensorFlow can be loaded beside it
_pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
_Example = message_factory.GetMessageClass(_pool.FindMessageTypeByName("Example"))


def read(content: Content, options: ReadOptions) -> Iterator[Block]:
    container = _tfrecord if content.format == "tfrecord" else _array_record
    messages = container(content.stream, options.max_document_bytes)
    return gather((_parse(data, options) for data in messages), options)


def _tfrecord(stream: BufferedReader, limit: int) -> Iterator[bytes | None]:
    """Each message of a TFRecord file, with its checksums verified. None for an oversized one."""
    number = 0
    while stream.peek(1):
        number += 1
        header = read_exactly(stream, 8)
        _check(stream, google_crc32c.value(header), number)
        (length,) = struct.unpack("<Q", header)
        if length > limit:
            yield None
        pieces, checksum = [], 0
        for start in range(0, length, READ_BYTES):
            piece = read_exactly(stream, min(READ_BYTES, length - start))
            checksum = google_crc32c.extend(checksum, piece)
            if length <= limit:
                pieces.append(piece)
        _check(stream, checksum, number)
        if length <= limit:
            yield b"".join(pieces)


def _check(stream: BufferedReader, checksum: int, number: int) -> None:
    masked = ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF
    if read_exactly(stream, 4) != struct.pack("<I", masked):
        raise BadFile(
            f"record {number} fails its checksum, so the file is damaged or not TFRecord. Fetch "
            f"it again, or name its format with {option('format')}"
        )


def _array_record(stream: BufferedReader, limit: int) -> Iterator[bytes | None]:
    module = "array_record.python.array_record_module"
    library = require(module, extra="array-record", purpose="Reading ArrayRecord")
    with ExitStack() as stack:
        file: Any = stream.raw
        if not isinstance(file, io.FileIO):  # the library opens only paths
            file = stack.enter_context(tempfile.NamedTemporaryFile())
            shutil.copyfileobj(stream, file, READ_BYTES)
            file.flush()
        reader = library.ArrayRecordReader(str(file.name), "readahead_buffer_size:0")
        for _ in range(reader.num_records() if reader.ok() else 0):
            yield data if len(data := reader.read()) <= limit else None
        reader.close()  # raises what went wrong


def _parse(data: bytes | None, options: ReadOptions) -> dict[str, Any] | BadRecord:
    if data is None:
        return too_large(options)
    try:
        entries = _Example.FromString(data).features.entries
    except message.DecodeError:
        return BadRecord("it is not a tf.train.Example")
    # TFDS joins the names of nested features with a slash.
    features = {entry.key.replace("/", "."): entry.feature for entry in entries}
    wanted = matching(options.field.replace("/", "."), features)
    around = matching(options.field.partition(".")[0], features)  # it may hold JSON text
    record = {
        name: _metadata(feature) if options.reads(name) or name == around else None
        for name, feature in features.items()
        if name != wanted
    }
    if wanted is not None:
        feature = features[wanted]
        ints = feature.ints.value
        value: Any = np.array(ints, np.int64) if ints else _single(_items(feature))
        if isinstance(value, bytes):
            value = decoded(value, options, options.encoding)
        record[options.field] = value
    if options.ids:
        spelled = {name.replace(".", "/"): name for name in features}
        names = spelled if "/" in options.field else {name: name for name in features}
        for name in id_fields(options.field, names, options).values():
            record[name] = _metadata(features[names[name]])
    return Features(record)


def _items(feature: Any) -> list[Any]:
    return list(feature.strings.value or feature.floats.value or feature.ints.value)


def _single(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else items or None


def _metadata(feature: Any) -> Any:
    items = _items(feature)
    return _single([x.decode(errors="replace") if isinstance(x, bytes) else x for x in items])
