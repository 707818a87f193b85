"""Sets of positions, as an array of starts over an array of ends."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints, Tokens
from tokenmill.tokenization.vocabulary import Vocabulary

Mask: TypeAlias = NDArray[np.bool_]


def merged(starts: NDArray[np.integer[Any]], ends: NDArray[np.integer[Any]]) -> Ints:
    """The union of intervals that come in any order."""
    starts, ends = np.sort(starts), np.sort(ends)
    gaps = np.flatnonzero(starts[1:] > ends[:-1])
    return np.array(
        [np.append(starts[:1], starts[gaps + 1]), np.append(ends[gaps], ends[-1:])], np.int64
    )


def covered(starts: Ints, ends: Ints, *, size: int) -> Mask:
    """Which of the positions below `size` lie in any of the intervals."""
    edges = merged(starts, ends).T.ravel().clip(0, size)
    lengths = np.diff(edges, prepend=0, append=size)
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)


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
