"""What a source's rows hold over some of its turns. Memory does not grow with their number."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.load.batching.gather import RowSelection, StepGroup, TokenGrid
from tokenmill.load.packing.packer import Packer, RowTotals
from tokenmill.load.run.stage_run import StageRun
from tokenmill.load.sampling.source_order import OrderPart, SourceOrder

_PIECES_AT_ONCE = 2**19
_TOKENS_AT_ONCE = 2**22
_SAMPLED_ROWS = 2**16
_SAMPLED_TOKENS = 2**27


def rows_at(source: SourceOrder, part: OrderPart, turns: Ints) -> Ints:
    """The row that a part of a source's order gives at each of its turns."""
    return source.order.rows_at(turns, np.array([part.packer.num_rows]), part.key)


def row_totals(source: SourceOrder, turns: int) -> RowTotals:
    """Of a stage's first turns. The index knows whole epochs."""
    totals = np.zeros(3, np.int64)
    for part, taken in source.taken(turns):
        packer = part.packer
        epoch = np.array([packer.num_tokens, packer.cut_documents, packer.discarded_tokens])
        at_once = max(_PIECES_AT_ONCE // (2 + packer.store.num_documents // packer.num_rows), 1)
        count = partial(_sum_over, source, part, packer.totals, at_once)
        totals += _by_epochs(taken, packer.num_rows, count, epoch)
    return RowTotals(*totals.tolist())


def scored_tokens(source: SourceOrder, turns: int) -> int:
    """What the loss mask scores in a stage's first turns. It reads the rows, as training would."""
    total = 0
    for part, taken in source.taken(turns):
        size, at_once = part.packer.num_rows, max(_TOKENS_AT_ONCE // part.packer.seq_len, 1)
        count = partial(_sum_over, source, part, partial(_scored_in, part.packer), at_once)
        is_short = len(taken) < 2 * size
        total += count(taken) if is_short else _by_epochs(taken, size, count, count(range(size)))
    return int(total)


def long_piece_shares(stage: StageRun, lengths: Sequence[int]) -> dict[int, float]:
    """The share of a stage's tokens that lie in pieces of over each length, from some rows."""
    seq_len, tokens = stage.config.seq_len, np.zeros(len(lengths) + 1, np.int64)
    count = min(_SAMPLED_ROWS, max(_SAMPLED_TOKENS // seq_len, 2**10))
    rows = count if stage.steps is None else stage.position(stage.steps)
    positions = np.sort(np.random.default_rng(0).choice(rows, min(count, rows), replace=False))
    at_once = max(_TOKENS_AT_ONCE // seq_len, 1)
    for start in range(0, len(positions), at_once):
        for selection in stage.sampler.select(positions[start : start + at_once]):
            widths = selection.packer.widths(selection.packer.pieces(selection.rows))
            tokens += [widths[widths > length].sum() for length in (0, *lengths)]
    return dict(zip(lengths, (tokens[1:] / tokens[0]).tolist(), strict=True))


def _by_epochs(turns: range, size: int, count: Callable[[range], Any], epoch: Any) -> Any:
    """Count the turns, or whole epochs and what lies between those and the turns' two ends."""
    ends = turns.start, turns.stop
    low, high = edges = [(end + size // 2) // size * size for end in ends]
    if len(turns) <= abs(turns.start - low) + abs(turns.stop - high):
        return count(turns)
    before, after = (
        count(range(edge, end)) - count(range(end, edge))
        for edge, end in zip(edges, ends, strict=True)
    )
    return (high - low) // size * epoch + after - before


def _sum_over(
    source: SourceOrder, part: OrderPart, measure: Callable[[Ints], Any], at_once: int, turns: range
) -> Any:
    blocks = (np.arange(at, min(at + at_once, turns.stop)) for at in turns[::at_once])
    return sum(np.array(measure(np.sort(rows_at(source, part, block)))) for block in blocks)


def _scored_in(packer: Packer, rows: Ints) -> int:
    slots = np.arange(len(rows))
    group = StepGroup([slots], [RowSelection(None, packer, rows, slots)])
    grid = TokenGrid(
        group, seq_len=packer.seq_len, dtype=packer.store.dtype, isolated=False, next_token=False
    )
    mask = np.ones(grid.tokens.shape, bool) if grid.loss_mask is None else grid.loss_mask
    mask.ravel()[next(grid.steps(pad_id=0)).unscored] = False
    return int(np.count_nonzero(mask))
