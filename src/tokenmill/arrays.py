"""Ragged arrays, kept as one flat array and a length for each item."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int64]
Tokens: TypeAlias = NDArray[np.unsignedinteger[Any]]

_COUNTING = np.arange(2**17)  # enough for a step's rows, which then need one array less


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
