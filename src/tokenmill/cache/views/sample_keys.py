"""The attributes that a sample chooses by. What is hashed, and how, is frozen."""

from typing import Any

import numpy as np
import xxhash

from tokenmill.arrays import Ints
from tokenmill.cache.attributes.reader import AttributeReader
from tokenmill.errors import TokenmillError
from tokenmill.randomness import Hashes, hashes


class SampleKey:
    """Attributes whose values name a document, or a group of them, in any cache.

    A value is hashed as its text, so the id 7 is the same in a cache that holds it as "7".
    """

    def __init__(self, given: Any, attributes: AttributeReader) -> None:
        listed = given.split(",") if isinstance(given, str) else given
        if not isinstance(listed, list | tuple) or not listed:
            raise TokenmillError(f"key must name one attribute or several, not {given!r:.80}.")
        trimmed = (name.strip() if isinstance(name, str) else name for name in listed)
        self.names, self._attributes = tuple(map(attributes.resolve, trimmed)), attributes
        for name in self.names:
            _check(name, attributes)
        self.digests = {name: attributes.digest(name) for name in self.names}
        self.is_stored = any(name in attributes.stored_names for name in self.names)

    def hashes(self, key: Hashes, documents: Ints) -> Hashes:
        """A hash of each document's values."""
        import pyarrow as pa

        table = self._attributes.take(self.names, documents)
        for name in self.names:
            if (values := table[name]).null_count:
                document = documents[values.is_null().to_numpy().argmax()]
                raise TokenmillError(
                    f"A sample chooses by {name!r}, which is null for document {document:,}. "
                    f"Choose where('\"{name}\" IS NOT NULL') first, or name another key."
                )
            texts = values.cast(pa.large_string()).cast(pa.large_binary()).to_pylist()
            key = hashes(key, np.fromiter(map(xxhash.xxh3_64_intdigest, texts), np.uint64))
        return key


def _check(name: str, attributes: AttributeReader) -> None:
    import pyarrow as pa

    if name in ("document", "tokens"):
        raise TokenmillError(
            f"{name!r} differs from one cache to another, so it is no key for a sample. Name an "
            "attribute such as an id or a URL, or 'file, record'."
        )
    attributes.require_values(name)
    kind = attributes.schema.field(name).type
    if not (pa.types.is_integer(kind) or pa.types.is_string(kind)):
        raise TokenmillError(
            f"The key of a sample must be text or whole numbers, and {name!r} holds {kind}."
        )
