"""The numbers behind the report's figures. Memory does not grow with the corpus or the run."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.cache.dataset import Dataset
from tokenmill.load.inspection import piece_widths, rows_by_source, stored_rows
from tokenmill.load.packing.packer import Packer
from tokenmill.load.run.run import Run
from tokenmill.report.attributes import query
from tokenmill.report.target import InspectedRun

BUFFER_ROWS = 1024

_BLOCK_DOCUMENTS = 2**20
_EDGES = np.unique(np.ceil(2 ** (np.arange(4 * 40) / 4)).astype(np.int64))  # four to a doubling
_LENGTH_BINS = """
    SELECT edge, sum(copies)::BIGINT AS documents, sum(copies * length)::BIGINT AS tokens,
           max(length) AS longest
    FROM (SELECT length, count(*) AS copies FROM data GROUP BY length)
    ASOF JOIN (SELECT unnest($edges) AS edge) ON length >= edge
    GROUP BY edge
"""
_POINTS = 4000
_INTERVALS = 200
_INTERVAL_ROWS = 256


class LengthHistogram(NamedTuple):
    """Documents of a length from `edges[i]` up to `edges[i + 1]`, and the tokens in them."""

    edges: Ints
    documents: Ints
    tokens: Ints
    longest: int


class OrderSample(NamedTuple):
    """Some turns of an epoch, and the stored row that each gives."""

    turns: Ints
    rows: Ints

    @property
    def correlation(self) -> float:
        """1 for the stored order, and about 0 for a full shuffle."""
        varies = self.rows.min() < self.rows.max()
        return float(np.corrcoef(self.turns, self.rows)[0, 1]) if varies else 1.0


class MixtureHistory(NamedTuple):
    """By source: the share of tokens between each two steps, and the epochs done at each step."""

    steps: Ints
    shares: NDArray[np.float64]
    epochs: NDArray[np.float64]


class DropShare(NamedTuple):
    reason: str
    number: int
    whole: int  # of the same unit, before any was dropped
    unit: str


def drops(cache: Dataset) -> list[DropShare]:
    """What the build dropped, by reason, with the largest share first.

    Most reasons count records, but those of `dedup` also count tokens.
    """
    dropped, members = cache.parts.dropped, {m.location: m for m in cache.parts.members}.values()
    of_tokens = {why: n for why, n in dropped.items() if why.startswith("tokens ")}
    kept = sum(split.tokens for member in members for split in member.manifest.splits.values())
    tokens = kept + sum(of_tokens.values())
    records = sum(sum(member.sources.records.values()) for member in members)
    found = [
        DropShare(why, n, tokens, "tokens")
        if why in of_tokens
        else DropShare(why, n, records, "records")
        for why, n in dropped.items()
    ]
    return sorted(found, key=lambda drop: -drop.number / drop.whole)


def lengths(cache: Dataset) -> LengthHistogram:
    documents, tokens = np.zeros((2, len(_EDGES) - 1), np.int64)
    longest = 0
    for start in range(0, cache.num_documents, _BLOCK_DOCUMENTS):
        stop = min(start + _BLOCK_DOCUMENTS, cache.num_documents)
        block = pa.table({"length": np.diff(cache.store.bounds(start, stop))})
        for row in query(_LENGTH_BINS, block, edges=_EDGES.tolist()):
            place = _EDGES.searchsorted(row["edge"])
            documents[place] += row["documents"]
            tokens[place] += row["tokens"]
            longest = max(longest, row["longest"])
    return LengthHistogram(_EDGES, documents, tokens, longest)


def sample_rows(packer: Packer, count: int) -> list[list[int]]:
    """The widths of the pieces of some rows, drawn at random."""
    return piece_widths(packer, np.sort(_some(packer.num_rows, count)))


def own_mixing(run: Run, source: str | None) -> OrderSample:
    order = run.source(source)
    turns = _some(order.packer.num_rows, _POINTS)
    return OrderSample(turns, stored_rows(order, turns))


def buffer_mixing(size: int) -> OrderSample:
    """A shuffle buffer over rows in stored order, sampled without running it.

    Each turn empties a random slot and refills it. So the row that leaves came in when that slot
    was last chosen, a geometric number of turns ago, unless it has been there from the start.
    """
    turns, random = _some(size, _POINTS), np.random.default_rng(1)
    slots = min(BUFFER_ROWS, size)
    refilled = np.minimum(turns, size - slots) - random.geometric(1 / slots, len(turns))
    first_fill = random.integers(slots, size=len(turns))
    return OrderSample(turns, np.where(refilled < 0, first_fill, refilled + slots))


def history(inspected: InspectedRun) -> MixtureHistory:
    """The mixture over the run's steps. An endless run is followed well past its last change.

    The shares assume that all the rows of a source are equally full.
    """
    run, last = inspected.run, inspected.run.stages[-1]
    changes = [
        stage.first_step + step
        for stage, recipe in zip(run.stages, inspected.recipe.by_stage(), strict=True)
        for step in (0, *(recipe.schedule or ()))
        if stage.first_step + step and (stage is last or step < (stage.steps or 0))
    ]
    rows = sum(source.packer.num_rows for source in last.sources.values())
    one_pass = last.first_step + int(last.schedule.locate(np.array([rows]))[0][0]) + 1
    end = run.steps or max([one_pass, *(2 * step for step in changes)])
    intervals = max(min(run.position(end) // _INTERVAL_ROWS, _INTERVALS), 1)
    even = np.linspace(0, end, intervals + 1).astype(np.int64)
    for step in changes:  # no sliver beside a change, whose few rows would show as a spike
        even = even[abs(even - step) * 2 * intervals > end]
    steps = np.unique([0, *even, *(step for step in changes if step < end), end])
    labels = list(inspected.by_label)
    epochs, served = np.zeros((2, len(labels), len(steps)))
    for stage in run.stages:
        used = [rows_by_source(stage, run.rows_before(stage, step)) for step in steps.tolist()]
        for name, source in stage.sources.items():
            own = labels.index(inspected.label(name, source.reader))
            passes = np.array([source.epochs(rows[name]) for rows in used])
            epochs[own] += passes
            served[own] += passes * source.packer.num_tokens
    tokens = np.diff(served)
    return MixtureHistory(steps, tokens / tokens.sum(axis=0), epochs)


def _some(size: int, count: int) -> Ints:
    return np.random.default_rng(0).choice(size, min(size, count), replace=False)
