"""Ragged arrays, kept as one flat array and a length for each item, and copying their ranges."""

from functools import lru_cache
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int64]
Tokens: TypeAlias = NDArray[np.unsignedinteger[Any]]

_COUNTING = np.arange(2**17)  # enough for a step's rows, which then need one array less
_LONG = 384  # from this mean length up, a Python loop costs less than NumPy's second copy
_TOKENS_AT_ONCE = 2**17  # in that copy, so that it stays in the processor's cache


def starts_of(lengths: Ints) -> Ints:
    """Where each item starts in the flat array."""
    return np.cumsum(lengths) - lengths


def bounds_of(lengths: NDArray[np.integer[Any]]) -> Ints:
    """Where each item starts, followed by the total."""
    bounds = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=bounds[1:])
    return bounds


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """Every `range(start, start + length)`, one after another."""
    values = np.asarray(starts - starts_of(lengths), np.int64).repeat(lengths)
    values += _COUNTING[: len(values)] if len(values) <= len(_COUNTING) else np.arange(len(values))
    return values


def intervals_of(mask: NDArray[np.bool_]) -> Ints:
    """Where each run of true values starts, over where each ends."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).T


def ascends(values: Ints) -> bool:
    """Whether no value is less than the one before it."""
    return not (values[1:] < values[:-1]).any()


def distinct(values: Ints) -> Ints:
    """As `np.unique`, which is slower and first imports `numpy.ma`."""
    values = np.sort(values)
    return np.delete(values, np.flatnonzero(values[1:] == values[:-1]))


def runs(values: NDArray[Any]) -> tuple[list[int], list[int]]:
    """Each run of equal values: the values, and the bounds of the runs."""
    if not len(values):
        return [], [0]
    firsts = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist()]
    return values[firsts].tolist(), [*firsts, len(values)]


def copy_ranges(
    array: NDArray[Any], starts: Ints, lengths: Ints, out: NDArray[Any], places: Ints
) -> None:
    """Copy ranges of an array, none empty, to places in `out`."""
    if lengths.sum() >= _LONG * len(lengths):
        edges = np.array([starts, starts + lengths, places, places + lengths]) * out.itemsize
        read, written = array.data.cast("B"), out.data.cast("B")
        for start, stop, place, end in zip(*edges.tolist(), strict=True):
            written[place:end] = read[start:stop]
        return
    # NumPy moves ranges of one width in a single call, so cover each range with a few widths. The
    # longest, usually whole rows, are one tile each. Any other is two tiles, which may overlap, of
    # the largest power of two that fits.
    longest, widths = int(lengths.max()), lengths
    if lengths.min() < longest:
        powers = 2 ** (np.frexp(lengths)[1].astype(np.int64) - 1)
        widths = np.where(lengths < longest, powers, longest)
        twice = np.flatnonzero(widths < lengths)
        rest = (lengths - widths)[twice]
        widths = np.concatenate([widths, widths[twice]])
        order = np.argsort(widths, kind="stable")
        starts = np.concatenate([starts, starts[twice] + rest])[order]
        places = np.concatenate([places, places[twice] + rest])[order]
        widths = widths[order]
    distinct, bounds = runs(widths)
    for width, (low, high) in zip(distinct, pairwise(bounds), strict=True):
        source, target = _tiles(array, width), _tiles(out, width)
        for first in range(low, high, step := max(_TOKENS_AT_ONCE // width, 1)):
            some = slice(first, min(first + step, high))
            target[places[some]] = source[starts[some]]


def _tiles(array: NDArray[Any], width: int) -> NDArray[np.void]:
    """A view whose item i is `array[i : i + width]`."""
    size = array.itemsize
    return np.ndarray(len(array) - width + 1, _opaque(width * size), array, 0, (size,))


@lru_cache
def _opaque(size: int) -> np.dtype[np.void]:
    return np.dtype((np.void, size))
