"""Reading a split from front to back, as its documents or as rows."""

import copy
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tokenmill.arrays import Ints, Tokens
from tokenmill.cache.documents import Documents
from tokenmill.cache.reader import Cache, reader_of
from tokenmill.prepare.rewrite.intervals import Mask
from tokenmill.tokenization.vocabulary import Vocabulary

BATCH_TOKENS = 2**20


class Batch(NamedTuple):
    documents: Documents
    first: int  # the number of the first document
    offset: int  # where it starts in the split


class Reader:
    """Make one for each task: the pages that it has mapped leave memory with it."""

    def __init__(self, cache: Cache, seq_len: int | None = None) -> None:
        """With `seq_len`, the documents are the rows of that length that the split is cut into."""
        self.store = reader_of(copy.copy(cache)).store
        self._columns = reader_of(cache).manifest.columns
        self._seq_len = seq_len

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        """The documents that begin in a stretch of the stream, a few at a time."""
        for low in range(start, min(stop, self.store.num_tokens), BATCH_TOKENS):
            if batch := self.batch(low, min(low + BATCH_TOKENS, stop)):
                yield batch

    def batch(self, start: int, stop: int) -> Batch | None:
        """The documents that begin in a stretch of the stream, if any do."""
        first, last = self._begun_before(start), self._begun_before(stop)
        if first == last:
            return None
        if self._seq_len:
            return self._rows(first, last, self._seq_len)
        documents = self.store.documents(first, last, self._columns)
        return Batch(documents, first, int(self.store.bounds(first, first)[0]))

    def _begun_before(self, offset: int) -> int:
        offset = min(offset, self.store.num_tokens)
        if self._seq_len:
            return -(-offset // self._seq_len)
        return int(self.store.documents_at(np.array([offset - 1]))[0]) + 1 if offset else 0

    def _rows(self, first: int, last: int, seq_len: int) -> Batch:
        bounds = np.minimum(np.arange(first, last + 1) * seq_len, self.store.num_tokens)
        rows = self.store.between(bounds, self._columns).with_marks(bounds[1:] - bounds[0])
        return Batch(rows, first, int(bounds[0]))


def text_in(tokens: Tokens, bounds: Ints, vocabulary: Vocabulary) -> Mask:
    """Which tokens are text, and not what stands around or between documents.

    `bounds` has the documents' starts and the last one's end, which may lie outside `tokens`.
    """
    text = np.ones(len(tokens), bool)
    ids = vocabulary
    for separator in {ids.bos_id, ids.eos_id, ids.cls_id, ids.sep_id, ids.pad_id} - {None}:
        text &= tokens != separator
    for step in range(-len(ids.after), len(ids.before)):
        places = (bounds[1:] if step < 0 else bounds[:-1]) + step
        text[places[(places >= 0) & (places < len(tokens))]] = False
    return text
