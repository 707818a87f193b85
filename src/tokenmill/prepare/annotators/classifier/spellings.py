"""What tokens that are spelt alike share in training, so that " Fail" learns from " failed".

Each id also gets a bucket for its text in lower case, and one for each short run of its bytes. The
rows of these are added to the id's own in the end, so they cost nothing in scoring.
"""

from itertools import chain
from typing import NamedTuple

import numpy as np
import xxhash

from tokenmill.arrays import Ints, bounds_of
from tokenmill.cache.dataset import Dataset
from tokenmill.prepare.annotators.classifier.ngrams import Hashing, RowNumbers

MOST_PARTS = 24  # of one token
_RUNS = (3, 4)  # their lengths


class Spellings(NamedTuple):
    """The rows of the weights that id n shares are `rows[bounds[n] : bounds[n + 1]]`."""

    rows: RowNumbers
    bounds: Ints


def spellings_of(view: Dataset, hashing: Hashing) -> Spellings:
    """In a cache without a tokenizer, the ids share nothing."""
    pieces = view.tokenizer.backend.pieces() if view.tokenizer_files else {}
    parts = [_parts(pieces.get(token, b"")) for token in range(hashing.ids)]
    hashes = np.fromiter(map(xxhash.xxh32_intdigest, chain.from_iterable(parts)), np.uint32)
    rows = (hashing.ids + (hashes >> (32 - hashing.bits))).astype(np.uint32)
    return Spellings(rows, bounds_of(np.fromiter(map(len, parts), np.int64)))


def _parts(piece: bytes) -> list[bytes]:
    text = piece.decode(errors="surrogateescape").lower().encode(errors="surrogateescape")
    if not text.strip():
        return []
    runs = (text[start : start + size] for size in _RUNS for start in range(len(text) - size + 1))
    return list(dict.fromkeys([b"<%b>" % text.strip(), *runs]))[:MOST_PARTS]
