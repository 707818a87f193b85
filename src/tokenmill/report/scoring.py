"""Counting the tokens that a source's loss mask scores. It reads the rows, as training would."""

from collections.abc import Callable

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.load.batching.gather import RowSelection, StepGroup, TokenGrid
from tokenmill.load.packing.packer import Packer

_TOKENS_AT_ONCE = 2**22


def scored_tokens(packer: Packer, turns: int, rows_at: Callable[[Ints], Ints]) -> int:
    """In a source's first turns, given the row of each. At most two epochs are read."""
    epochs, rest = divmod(turns, packer.num_rows)
    at_once = max(_TOKENS_AT_ONCE // packer.seq_len, 1)

    def total(start: int, stop: int, rows_of: Callable[[Ints], Ints]) -> int:
        blocks = (np.arange(at, min(at + at_once, stop)) for at in range(start, stop, at_once))
        return sum(_scored_in(packer, np.sort(rows_of(block))) for block in blocks)

    whole = epochs and epochs * total(0, packer.num_rows, np.asarray)
    return whole + total(turns - rest, turns, rows_at)


def _scored_in(packer: Packer, rows: Ints) -> int:
    slots = np.arange(len(rows))
    group = StepGroup([slots], [RowSelection(None, packer, rows, slots)])
    grid = TokenGrid(
        group, seq_len=packer.seq_len, dtype=packer.store.dtype, isolated=False, next_token=False
    )
    mask = np.ones(grid.tokens.shape, bool) if grid.loss_mask is None else grid.loss_mask
    mask.ravel()[next(grid.steps(pad_id=0)).unscored] = False
    return int(np.count_nonzero(mask))
