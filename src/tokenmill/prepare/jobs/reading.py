"""Reading a split from front to back, as its documents or as rows."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokenmill.cache.dataset import Dataset
from tokenmill.cache.documents import ATTRIBUTES, AttributeValues, Documents

BATCH_TOKENS = 2**20


class NumberedDocuments(NamedTuple):
    """Consecutive documents of a split, and where they lie in it."""

    documents: Documents
    first: int  # the number of the first one
    offset: int  # of its first token


def read_with_attributes(
    reader: Dataset, span: range, seq_len: int | None = None, block: int | None = None
) -> Iterator[NumberedDocuments]:
    """Like `read_in_blocks`, for a copy. A row has the attributes of its first token's document."""
    attributes = reader.attributes
    for documents, first, offset in read_in_blocks(reader, span, seq_len, block):
        if names := attributes.stored_names:
            owners = first + np.arange(len(documents))
            if seq_len:
                owners = reader.store.documents_at(owners * seq_len)
            values = AttributeValues(attributes.take(names, owners))
            documents = documents.with_column(ATTRIBUTES, values)
        yield NumberedDocuments(documents, first, offset)


def read_in_blocks(
    reader: Dataset, span: range, seq_len: int | None = None, block: int | None = None
) -> Iterator[NumberedDocuments]:
    """The documents that begin in a span of tokens, about `block` tokens at a time.

    With `seq_len`, the documents are the rows of that length that the split is cut into.
    """
    store = reader.open_store()

    def begun_before(offset: int) -> int:
        if seq_len:
            return -(-offset // seq_len)
        return int(store.documents_at(np.array([offset - 1]))[0]) + 1 if offset else 0

    for first, last in pairwise(map(begun_before, [*span[:: block or BATCH_TOKENS], span.stop])):
        if first < last and seq_len:
            bounds = np.minimum(np.arange(first, last + 1) * seq_len, store.num_tokens)
            rows = store.between(bounds, reader.columns).with_marks(bounds[1:] - bounds[0])
            yield NumberedDocuments(rows, first, int(bounds[0]))
        elif first < last:
            offset = int(store.bounds(first, first)[0])
            yield NumberedDocuments(store.documents(first, last, reader.columns), first, offset)
