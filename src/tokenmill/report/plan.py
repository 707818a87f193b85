"""The exact figures of a run, before it starts. Working them out builds its indexes."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import astuple, dataclass, fields
from functools import partial

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.cache.format import MASK
from tokenmill.errors import TokenmillError
from tokenmill.load.choices import CHOICES, PLAIN_PACKINGS, describe
from tokenmill.load.ordering.orders import order_key
from tokenmill.load.packing.packer import Counts, Packer, RowTotals
from tokenmill.load.run import Run
from tokenmill.load.source_order import corpus_of
from tokenmill.report.scoring import scored_tokens
from tokenmill.report.target import InspectedRun

_PIECES_AT_ONCE = 2**19


@dataclass(frozen=True, kw_only=True)
class RunTotals:
    """Over the whole run."""

    rows: int
    tokens: int
    padding: int
    cut_documents: int
    discarded_tokens: int


@dataclass(frozen=True, kw_only=True)
class SourcePlan:
    documents: int
    stored_tokens: int
    epoch: Counts
    epochs: float | None  # this and `run` are None if the run is endless
    run: RunTotals | None
    scored_tokens: int | None  # in the run, or an endless one's epoch; None with no loss mask


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    seq_len: int
    global_batch_size: dict[int, int]  # from each step on
    packing: str
    steps: int | None
    run: RunTotals | None  # includes the empty rows of a padded last batch
    left_out_rows: int  # by drop_last
    left_out_tokens: int
    sources: dict[str, SourcePlan]
    packings: dict[str, Counts]  # one epoch of every source


def make_plan(inspected: InspectedRun, *, compare: bool = True) -> RunPlan:
    run, steps = inspected.run, inspected.run.steps
    if len(run.stages) > 1:
        raise TokenmillError("plan and report take a run of one stage.")
    sources = {inspected.label(source): _plan_source(run, source) for source in inspected.caches}
    totals, left_out_rows, left_out_tokens = None, 0, 0
    if steps is not None:
        parts = [astuple(source.run) for source in sources.values() if source.run]
        _, tokens, _, cut, discarded = map(sum, zip(*parts, strict=True))
        totals = _totals(run.schedule.position(steps), RowTotals(tokens, cut, discarded), run)
        if run.stages[0].sampler.total_rows is not None and run.configs[0].epochs is not None:
            left_out_rows = run.stages[0].sampler.total_rows - run.position(steps)
            left_out_tokens = (
                sum(each.epoch.tokens for each in sources.values()) * run.configs[0].epochs - tokens
            )
    packings = {
        name: _sum([packer.counts() for packer in packers.values()])
        for name, packers in (rival_packers(inspected) if compare else ())
    }
    return RunPlan(
        seq_len=run.configs[0].seq_len,
        global_batch_size=run.configs[0].batch_sizes,
        packing=describe(run.configs[0].packing),
        steps=steps,
        run=totals,
        left_out_rows=left_out_rows,
        left_out_tokens=left_out_tokens,
        sources=sources,
        packings=packings,
    )


def rival_packers(inspected: InspectedRun) -> Iterator[tuple[str, dict[str | None, Packer]]]:
    """The plain packings and the run's own, at the run's length, each with a packer by source."""
    run, caches = inspected.run, inspected.caches
    own = describe(run.configs[0].packing)
    for name in dict.fromkeys([*PLAIN_PACKINGS, own]):
        if name == own:
            yield name, {source: run.source(source).packer for source in caches}
            continue
        with suppress(TokenmillError):  # a row may be too short for one that the run does not use
            packing = CHOICES["packing"][name]()
            yield (
                name,
                {
                    source: packing._pack(
                        corpus_of(run.source(source).reader, run.configs[0]), run.configs[0].seq_len
                    )
                    for source in caches
                },
            )


def rows_at(run: Run, source: str | None, turns: Ints) -> Ints:
    """The row that a source gives at each of its turns."""
    size = np.array([run.source(source).packer.num_rows])
    return run.configs[0].order.rows_at(turns, size, order_key(run.configs[0].seed, source))


def _plan_source(run: Run, source: str | None) -> SourcePlan:
    packer, epochs, totals, scored = run.source(source).packer, None, None, None
    rows = packer.num_rows
    if run.steps is not None:
        rows, epochs = run.usage()[source]
        totals = _totals(rows, _first_turns(run, source, rows), run)
    if packer.store.has(MASK):
        scored = scored_tokens(packer, rows, partial(rows_at, run, source))
    documents, tokens = packer.store.num_documents, packer.store.num_tokens
    return SourcePlan(
        documents=documents,
        stored_tokens=tokens,
        epoch=packer.counts(),
        epochs=epochs,
        run=totals,
        scored_tokens=scored,
    )


def _first_turns(run: Run, source: str | None, turns: int) -> RowTotals:
    """Whole epochs are known. Of the last, the smaller part is counted: the used, or the rest."""
    packer = run.source(source).packer
    epoch = np.array([packer.num_tokens, packer.cut_documents, packer.discarded_tokens])
    epochs = (turns + packer.num_rows // 2) // packer.num_rows
    edge = epochs * packer.num_rows
    low, high = sorted((turns, edge))
    at_once = max(_PIECES_AT_ONCE // (2 + packer.store.num_documents // packer.num_rows), 1)
    part = np.zeros(3, np.int64)
    for start in range(low, high, at_once):
        rows = rows_at(run, source, np.arange(start, min(start + at_once, high)))
        part += packer.totals(np.sort(rows))
    return RowTotals(*(epochs * epoch + (part if turns > edge else -part)).tolist())


def _totals(rows: int, counted: RowTotals, run: Run) -> RunTotals:
    return RunTotals(
        rows=rows, padding=rows * run.configs[0].seq_len - counted.tokens, **counted._asdict()
    )


def _sum(counts: list[Counts]) -> Counts:
    return Counts(**{f.name: sum(getattr(c, f.name) for c in counts) for f in fields(Counts)})
