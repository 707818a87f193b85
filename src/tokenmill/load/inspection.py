"""Questions about a run that need its samplers, packers or batcher.

Reports and adapters ask them here, and otherwise use only `Run`, `RunCursor` and a stage's
`config`, `context`, `isolated` and `sources`. No answer takes memory that grows with the run.

A source's "turn" is the index of a row among those that the source serves.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.load.batching.gather import RowSelection, StepGroup, TokenGrid
from tokenmill.load.batching.objective import Batch
from tokenmill.load.batching.rows import IGNORED
from tokenmill.load.packing.packer import BasePacking, Packer, RowTotals
from tokenmill.load.run.run import Run
from tokenmill.load.run.stage_run import StageRun
from tokenmill.load.sampling.source_order import OrderPart, SourceOrder, corpus_of

_PIECES_AT_ONCE = 2**19
_TOKENS_AT_ONCE = 2**22
_SAMPLED_ROWS = 2**16
_SAMPLED_TOKENS = 2**27


class LabelledRows(NamedTuple):
    """Some rows of a step, before and after the objective."""

    tokens: Ints  # as the transforms left them
    inputs: Ints  # what the model gets at each token's place
    targets: NDArray[np.bool_]  # which tokens are predicted
    moved_targets: Ints | None  # the targets' places, if the objective took them out of the rows
    arrays: Batch  # what the objective returned
    aligned: bool  # whether its inputs and labels stand at their tokens' places


class RowPiece(NamedTuple):
    """A piece of a document in a row."""

    source: str | None
    document: int
    start: int
    length: int
    width: int  # with the ids that the packing puts around it
    excluded: bool
    erased: bool


def labelled_rows(run: Run, step: int, rows: Sequence[int]) -> LabelledRows:
    """Read, transform and label some rows of a step's global batch."""
    stage = run.stage_at(step)
    gathered = next(stage.rows([step - stage.first_step], lambda _: rows))
    tokens, scored = gathered.tokens.copy(), gathered.scored.copy()
    arrays, aligned = stage.batcher.label(gathered)
    moved_targets = None
    if (origins := gathered.label_origins) is not None:
        is_text = arrays["labels"] != IGNORED
        is_text.ravel()[origins.added] = False
        moved_targets = origins.places[is_text]
    return LabelledRows(
        tokens=tokens,
        inputs=arrays["input_ids"] if aligned else tokens,
        targets=arrays["labels"] != IGNORED if aligned else scored,
        moved_targets=moved_targets,
        arrays=arrays,
        aligned=aligned,
    )


def row_pieces(run: Run, step: int, rows: Sequence[int]) -> list[list[RowPiece]]:
    """The pieces in some rows of a step's global batch, from left to right."""
    stage = run.stage_at(step)
    found: list[list[RowPiece]] = [[] for _ in rows]
    for source, packer, own_rows, slots in stage.select(step - stage.first_step, lambda _: rows):
        pieces = packer.cache_pieces(own_rows)
        excluded = stage.excluded(step, source, pieces.document)
        gone = excluded, stage.erased(source, pieces.document)
        columns = pieces.document, pieces.start, pieces.length, packer.widths(pieces), *gone
        for slot, *values in zip(slots[pieces.row], *(c.tolist() for c in columns), strict=True):
            found[slot].append(RowPiece(source, *values))
    return found


def rows_by_source(stage: StageRun, rows: int) -> dict[str | None, int]:
    """How many of a stage's first rows come from each source."""
    return stage.sampler.rows_used(rows)


def dropped_rows(stage: StageRun) -> int:
    """How many rows of a stage's epochs `drop_last` leaves out."""
    total = stage.sampler.total_rows
    if total is None or stage.config.epochs is None or stage.steps is None:
        return 0
    return total - stage.position(stage.steps)


def repacked(stage: StageRun, packing: BasePacking) -> dict[str | None, Packer]:
    """Each of a stage's sources under another packing, at the stage's row length."""
    config = stage.config
    return {
        name: packing.make_packer(corpus_of(source.reader, config), config.seq_len)
        for name, source in stage.sources.items()
    }


def piece_widths(packer: Packer, rows: Ints) -> list[list[int]]:
    """The widths of the pieces in each of some ascending rows."""
    pieces = packer.pieces(rows)
    ends = np.cumsum(np.bincount(pieces.row))[:-1]
    return [row.tolist() for row in np.split(packer.widths(pieces), ends)]


def stored_rows(source: SourceOrder, turns: Ints) -> Ints:
    """The stored row that a source serves at each of these turns of a whole epoch."""
    return _rows_at(source, source.parts[-1], turns)


def useful_workers(run: Run, workers: int) -> int:
    """How many of these worker processes can help.

    A stream is read by one process, and each block of a `BlockShuffle` should be read once.
    """
    samplers = [stage.sampler for stage in run.stages]
    if samplers[0].sequential:
        return 0
    if any(sampler.window(0) is not None for sampler in samplers):
        return min(workers, 1)
    return workers


def row_totals(source: SourceOrder, turns: int) -> RowTotals:
    """Count the tokens, cuts and discards in a source's first rows of a stage."""
    totals = np.zeros(3, np.int64)
    for part, taken in source.taken(turns):
        packer = part.packer
        epoch = np.array([packer.num_tokens, packer.cut_documents, packer.discarded_tokens])
        at_once = max(_PIECES_AT_ONCE // (2 + packer.store.num_documents // packer.num_rows), 1)
        count = partial(_sum_over, source, part, packer.totals, at_once)
        totals += _by_epochs(taken, packer.num_rows, count, epoch)
    return RowTotals(*totals.tolist())


def scored_tokens(source: SourceOrder, turns: int) -> int:
    """Count the scored tokens in a source's first rows of a stage, by reading them."""
    total = 0
    for part, taken in source.taken(turns):
        size, at_once = part.packer.num_rows, max(_TOKENS_AT_ONCE // part.packer.seq_len, 1)
        count = partial(_sum_over, source, part, partial(_scored_in, part.packer), at_once)
        if len(taken) < 2 * size:
            total += count(taken)
        else:
            total += _by_epochs(taken, size, count, count(range(size)))
    return int(total)


def long_piece_shares(stage: StageRun, lengths: Sequence[int]) -> dict[int, float]:
    """Estimate the share of a stage's tokens that lie in pieces longer than each length."""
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
    """Return `count(turns)`, given that one whole epoch of `size` rows counts as `epoch`.

    Each end is rounded to the nearest edge of an epoch, so only the rows between an end and its
    edge need counting.
    """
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
    return sum(np.array(measure(np.sort(_rows_at(source, part, block)))) for block in blocks)


def _scored_in(packer: Packer, rows: Ints) -> int:
    slots = np.arange(len(rows))
    group = StepGroup([slots], [RowSelection(None, packer, rows, slots)])
    grid = TokenGrid(
        group, seq_len=packer.seq_len, dtype=packer.store.dtype, isolated=False, next_token=False
    )
    mask = np.ones(grid.tokens.shape, bool) if grid.loss_mask is None else grid.loss_mask
    mask.ravel()[next(grid.steps(pad_id=0)).unscored] = False
    return int(np.count_nonzero(mask))


def _rows_at(source: SourceOrder, part: OrderPart, turns: Ints) -> Ints:
    return source.order.rows_at(turns, np.array([part.packer.num_rows]), part.key)
