"""`tf.train.Example` messages, which TFRecord and ArrayRecord files hold, without TensorFlow."""

from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory, text_format

from tokenmill.prepare.sources.records import Bad, ReadOptions
from tokenmill.prepare.sources.values import decoded, matching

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


def parse_example(data: bytes, options: ReadOptions) -> dict[str, Any] | Bad:
    try:
        entries = _Example.FromString(data).features.entries
    except message.DecodeError:
        return Bad("it is not a tf.train.Example")
    # TFDS joins the names of nested features with a slash.
    features = {entry.key.replace("/", "."): entry.feature for entry in entries}
    wanted = matching(options.field.replace("/", "."), features)
    record = {
        name: _metadata(feature) if options.whole_records else None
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
    return record


def _items(feature: Any) -> list[Any]:
    return list(feature.strings.value or feature.floats.value or feature.ints.value)


def _single(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else items or None


def _metadata(feature: Any) -> Any:
    items = _items(feature)
    return _single([x.decode(errors="replace") if isinstance(x, bytes) else x for x in items])
