"""OLMo's filter of repetitive rows, which it found in the batches of its loss spikes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import whole_number
from tokenmill.load.batching.rows import Rows


@dataclass(frozen=True, kw_only=True)
class SkipRepetitive:
    """Score nothing in a row in which a few tokens come again and again, back to back.

    Args:
        repeats: How many times in a row they must come.
        max_period: The most tokens that may make up one repeat.
    """

    repeats: int = 32
    max_period: int = 13

    def __post_init__(self) -> None:
        whole_number("repeats", self.repeats, least=2)
        whole_number("max_period", self.max_period, least=1)

    def __call__(self, rows: Rows) -> None:
        width = rows._context.seq_len  # without the last target, so that all layouts agree
        tokens = rows.tokens[:, :width].astype(np.int32)
        if rows._filled.min() < width:  # padding must not look like a repeat
            np.copyto(tokens, ~np.arange(width), where=~rows._left_of(rows._filled)[:, :width])
        for period in range(1, min(self.max_period, width // self.repeats) + 1):
            same = tokens[:, period:] == tokens[:, :-period]
            if (found := _run_starts(same, (self.repeats - 1) * period)).any():
                rows.scored[found.any(axis=1)] = False


def _run_starts(true: NDArray[np.bool_], length: int) -> NDArray[np.bool_]:
    """Where `length` neighbours in a row are all true. Each pass doubles the length checked."""
    checked = 1
    while checked < length and true.any():
        step = min(checked, length - checked)
        true, checked = true[:, step:] & true[:, :-step], checked + step
    return true
