"""Finding padding in ready-made ids, by an `attention_mask`, a pad id, or runs of one id."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints, bounds_of, ranges
from tokenmill.option_names import option

MASK = "attention_mask"
NO_PADDING = -1  # the pad id by which a user says that there is none
LEAST_PADDING = 50  # tokens, below which nothing is taken for padding
_LEAST_SHARE = 0.1


@dataclass(frozen=True)
class PaddedIds:
    """A record's ids without its padding, how many tokens that was, and which are scored."""

    ids: Ints
    padding: int
    scored: NDArray[np.bool_] | None = None  # None if all are
    starts: Ints | None = None  # of the documents after the first, in a packed row

    def __len__(self) -> int:
        return len(self.ids) + self.padding


def attended(mask: Any, tokens: int) -> NDArray[np.bool_] | None:
    """Which tokens are not padding. None unless the mask has a whole number from 0 for each."""
    try:
        values = np.atleast_1d(mask)
    except ValueError:  # lists of unequal lists
        return None
    if values.shape != (tokens,) or values.dtype.kind not in "biuf":
        return None
    # Some packers number the sequences of a row from 1. Additive masks mean the opposite.
    valid = values.min(initial=0) >= 0 and (values.dtype.kind != "f" or not (values % 1).any())
    return values.astype(bool) if valid else None


def padding_of(
    tokens: NDArray[Any], lengths: Ints, pad_id: int, eos_id: int | None
) -> NDArray[np.bool_]:
    """Which tokens are `pad_id` at the start or the end of their document.

    If that is the end token, one stays at the end, and a single one at the start.
    """
    bounds = bounds_of(lengths)
    heads, tails = _run_lengths(tokens, bounds, pad_id)
    if pad_id == eos_id:
        has_text = heads < lengths
        heads, tails = np.where(has_text & (heads == 1), 0, heads), np.maximum(tails - 1, 0)
    padding = np.zeros(len(tokens), bool)
    padding[ranges(bounds[:-1], heads)] = padding[ranges(bounds[1:] - tails, tails)] = True
    return padding


class EdgeRuns(NamedTuple):
    """The runs of one id at the start or end of documents, which are the sign of padding."""

    id: int
    documents: int
    tokens: int
    elsewhere: int  # how often the id is found within documents


def edge_runs(tokens: NDArray[Any], lengths: Ints, eos_id: int | None) -> list[EdgeRuns]:
    """The runs of the id that most often repeats at documents' edges. Empty if none does."""
    bounds = bounds_of(lengths[lengths > 0])
    sizes = np.diff(bounds)
    edges = np.concatenate([bounds[:-1][sizes >= 3], bounds[1:][sizes >= 3] - 3])
    repeated = (tokens[edges] == tokens[edges + 1]) & (tokens[edges] == tokens[edges + 2])
    ids, counts = np.unique(tokens[edges[repeated]], return_counts=True)
    if not len(ids):
        return []
    pad_id = int(ids[counts.argmax()])
    heads, tails = _run_lengths(tokens, bounds, pad_id)
    # A document of nothing but one id and an end token is no sign: made-up examples are such.
    has_end = (tokens[bounds[1:] - 1] == eos_id) & (pad_id != eos_id)
    padded = (sizes - heads - tails > has_end) & (np.maximum(heads, tails) >= 3)
    elsewhere = np.count_nonzero(tokens == pad_id) - np.minimum(heads + tails, sizes).sum()
    count = (heads + tails)[padded].sum()
    return [EdgeRuns(pad_id, int(padded.sum()), int(count), int(elsewhere))]


def unmarked_padding(runs: Iterable[EdgeRuns], tokens: int) -> str | None:
    """A message with advice if the runs look like padding among so many tokens, or else None.

    That is an id whose runs make up much of the tokens, and which is seldom found elsewhere.
    """
    for pad_id, own in groupby(sorted(runs), attrgetter("id")):
        _, documents, count, elsewhere = map(sum, zip(*own, strict=True))
        if documents > 1 and count >= max(LEAST_PADDING, _LEAST_SHARE * tokens, elsewhere):
            return (
                f"{count / tokens:.0%} of the tokens are runs of the id {pad_id} at the start or "
                f"end of documents, and would be trained on. {padding_advice(pad_id)}"
            )
    return None


def padding_advice(pad_id: int) -> str:
    return (
        f"If that is padding, drop it with {option('pad_id', pad_id)}. If not, set "
        f"{option('pad_id')} to {NO_PADDING}"
    )


def _run_lengths(tokens: NDArray[Any], bounds: Ints, pad_id: int) -> tuple[Ints, Ints]:
    """How many of each document's first tokens, and of its last, are `pad_id`."""
    others = np.concatenate([[-1], np.flatnonzero(tokens != pad_id), [len(tokens)]])
    places, lengths = others.searchsorted(bounds), np.diff(bounds)
    heads, tails = others[places[:-1]] - bounds[:-1], bounds[1:] - 1 - others[places[1:] - 1]
    return np.minimum(heads, lengths), np.minimum(tails, lengths)
