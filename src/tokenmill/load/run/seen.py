"""The documents that a run has served, worked out from its orders without reading a token.

It goes through each source's documents a block at a time. For the rows that hold those, the
inverse of the order says how often each was served and when first. So the work grows with the
corpus and not with the epochs, and the memory with neither.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.cache.parts.union import Parts
from tokenmill.errors import TokenmillError
from tokenmill.load.frozen import BLOCK_DOCUMENTS
from tokenmill.load.ordering.orders import Order
from tokenmill.load.run.run import Run
from tokenmill.load.run.stage_run import StageRun
from tokenmill.load.sampling.source_order import OrderPart, SourceOrder
from tokenmill.load.stages.remainder import rows_near
from tokenmill.randomness import hashes

_NEVER = 2**62
_PIECES_AT_ONCE = 2**18


class SeenDocuments(NamedTuple):
    """Some documents of one source, in ascending order, and what the run has served of each."""

    source: str | None
    parts: Parts  # in which they are numbered
    documents: Ints
    tokens: Ints
    first_steps: Ints  # -1 where no token was served
    excluded_tokens: Ints  # those that padding replaced, by an `Exclude` or an erasure


class _Period(NamedTuple):
    """Some turns of one source in one stage, during which its exclusions do not change."""

    stage: StageRun
    order: SourceOrder
    step: int  # the first
    turns: range


def seen_documents(
    run: Run, before: int | None, sources: Sequence[str | None] | None = None
) -> Iterator[SeenDocuments]:
    """The documents that the rows before a step hold, source by source, in blocks.

    One that was excluded from all those rows is listed too, with no `tokens`.
    """
    run.require_random_access()
    periods = [each for stage in run.stages for each in _periods(run, stage, before)]
    for source in run.source_names if sources is None else sources:
        own = [each for each in periods if each.order.name == source]
        for parts, reading in _by_numbering(own).items():
            for first in range(0, parts.num_documents, BLOCK_DOCUMENTS):
                block = range(first, min(first + BLOCK_DOCUMENTS, parts.num_documents))
                tokens, steps, excluded = _count(run, reading, block)
                if len(held := np.flatnonzero(tokens + excluded)):
                    counts = tokens[held], steps[held], excluded[held]
                    yield SeenDocuments(source, parts, first + held, *counts)


def _periods(run: Run, stage: StageRun, before: int | None) -> Iterator[_Period]:
    total = stage.sampler.rows_used(stop := run.rows_before(stage, before))
    for name, turns in total.items():
        if turns and name not in stage.sources:
            raise TokenmillError(
                f"The source {name!r} was removed from the run, so what it gave is unknown. Put "
                "it back, with a weight of 0."
            )
    for name, order in stage.sources.items():
        own = (each.saved.followed for each in stage.exclusions if each.saved.source == name)
        changes = {step for steps in own for pair in steps for step in pair if step is not None}
        steps = [stage.first_step, *sorted(step for step in changes if step > stage.first_step)]
        rows = (min(run.rows_before(stage, step), stop) for step in steps[1:])
        bounds = [0, *(stage.sampler.rows_used(each)[name] for each in rows), total[name]]
        for step, (low, high) in zip(steps, pairwise(bounds), strict=True):
            if low < high:
                yield _Period(stage, order, step, range(low, high))


def _by_numbering(periods: Sequence[_Period]) -> dict[Parts, list[_Period]]:
    """One source's periods, by the parts in whose numbers they agree. A union may grow."""
    read = dict.fromkeys(each.order.reader.parts for each in periods)
    largest_first = sorted(read, key=lambda parts: -parts.num_documents)
    covering = {own: next(p for p in largest_first if p.begins_with(own)) for own in read}
    found: dict[Parts, list[_Period]] = {}
    for each in periods:
        found.setdefault(covering[each.order.reader.parts], []).append(each)
    return found


def _count(run: Run, periods: Sequence[_Period], block: range) -> tuple[Ints, Ints, Ints]:
    """Each document's tokens served, first step, and tokens excluded. The periods ascend."""
    tokens, excluded = np.zeros((2, len(block)), np.int64)
    steps = np.full(len(block), -1)
    for stage, order, step, turns in periods:
        own = range(block.start, min(block.stop, order.reader.parts.num_documents))
        if not own:
            continue
        counts, first_turns = _served(order, turns, own)
        held = np.flatnonzero(counts)
        gone = stage.excluded(step, order.name, block.start + held)
        excluded[held[gone]] += counts[held[gone]]
        held = held[~gone]
        tokens[held] += counts[held]
        new = held[steps[held] < 0]
        new = new[first_turns[new].argsort()]
        positions = stage.sampler.positions_of(order.name, first_turns[new])
        steps[new] = run.schedule.locate(stage.first_position + positions)[0]
    return tokens, steps, excluded


def _served(order: SourceOrder, turns: range, block: range) -> tuple[Ints, Ints]:
    """The tokens of each document in some turns, and the first turn that has any."""
    tokens, first_turns = np.zeros(len(block), np.int64), np.full(len(block), _NEVER)
    earlier = order.taken(turns.start)
    for (part, skipped), (_, taken) in zip(earlier, order.taken(turns.stop), strict=True):
        if not (taken := range(skipped.stop, taken.stop)):
            continue
        packer = part.packer
        shift = (order.rest if part is order.parts[-1] else 0) - order.first_turn
        near = rows_near(packer, block.start, block.stop)
        at_once = max(_PIECES_AT_ONCE // (1 + packer.store.num_documents // packer.num_rows), 1)
        for start in near[::at_once]:
            rows = np.arange(start, min(start + at_once, near.stop))
            times, firsts = _uses(order.order, part, rows, taken)
            if not len(used := np.flatnonzero(times)):
                continue
            pieces = packer.pieces(rows[used])
            places = packer.store.numbers(pieces.document) - block.start
            inside = (places >= 0) & (places < len(block)) & (pieces.length > 0)
            places, row = places[inside], used[pieces.row[inside]]
            np.add.at(tokens, places, pieces.length[inside] * times[row])
            np.minimum.at(first_turns, places, firsts[row] + shift)
    return tokens, first_turns


def _uses(order: Order, part: OrderPart, rows: Ints, turns: range) -> tuple[Ints, Ints]:
    """How often each row comes in some turns of an order, and the first turn from those on."""
    size = part.packer.num_rows
    first, last = turns.start // size, (turns.stop - 1) // size
    in_epoch = {
        epoch: epoch * size
        + order.indices(rows, np.array([size]), hashes(part.key, np.array([epoch])))
        for epoch in {first, min(first + 1, last), last}
    }
    too_early, too_late = in_epoch[first] < turns.start, in_epoch[last] >= turns.stop
    times = last - first + 1 - too_early.astype(np.int64) - too_late
    return times, np.where(too_early, in_epoch[min(first + 1, last)], in_epoch[first])
