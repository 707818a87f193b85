"""Ordering a step's rows so that ranks get about equal attention work.

A row's work is the sum of its squared segment lengths, padding included. Ranks take consecutive
rows, and the order must not depend on how many ranks there are. So the heaviest row is paired with
the lightest, the second with the second, and so on; then the pairs are paired in the same way,
until one group is left. Every aligned run of 2, 4, 8... rows is then about as heavy as any other.
The order is frozen, as batches are.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from tokenmill.arrays import Ints, bounds_of
from tokenmill.load.batching.gather import StepGroup


def balanced_orders(group: StepGroup, seq_len: int, *, isolated: bool) -> list[Ints]:
    """For each of some whole steps, its rows in their new order."""
    bounds = bounds_of(np.array([len(each) for each in group.positions]))
    work = np.full(bounds[-1], seq_len**2)  # of a row of padding
    for _, packer, rows, slots in group.selections:
        pieces = packer.pieces(rows)
        widths, firsts = packer.widths(pieces), bounds_of(np.bincount(pieces.row))[:-1]
        widths = widths.astype(np.int64)
        filled = np.add.reduceat(widths, firsts)
        text = np.add.reduceat(widths**2, firsts) if isolated else filled**2
        work[slots] = text + (seq_len - filled) ** 2
    return [_balanced(work[first:stop]) for first, stop in pairwise(bounds)]


def picked(group: StepGroup, orders: list[Ints], pick: Callable[[int], Sequence[int]]) -> StepGroup:
    """Some rows of each whole step, counted in its new order."""
    kept = [order[np.asarray(pick(len(order)), np.int64)] for order in orders]
    firsts = bounds_of(np.array([len(order) for order in orders]))
    # Number the rows selection by selection, so that one sort groups the kept ones.
    edges = bounds_of(np.array([len(each.slots) for each in group.selections], np.int64))
    numbers = np.full(firsts[-1], -1)
    for selection, edge in zip(group.selections, edges, strict=False):
        numbers[selection.slots] = edge + np.arange(len(selection.slots))
    numbers = numbers[np.concatenate([a + b for a, b in zip(firsts, kept, strict=False)])]
    slots = np.argsort(numbers)
    parts = np.split(slots, numbers[slots].searchsorted(edges))[1:]  # padding comes first
    selections = [
        selection._replace(rows=selection.rows[numbers[part] - edge], slots=part)
        for selection, part, edge in zip(group.selections, parts, edges, strict=False)
        if len(part)
    ]
    return StepGroup([a[b] for a, b in zip(group.positions, kept, strict=True)], selections)


def _balanced(work: Ints) -> Ints:
    groups = np.arange(len(work))[:, None]
    for size in _prime_factors(len(work)):  # how many groups become one
        heaviest, *others = np.argsort(-work, kind="stable").reshape(size, -1)
        members, totals = groups[heaviest], work[heaviest]
        for added in others:
            lightest_first = np.argsort(totals, kind="stable")
            members = np.concatenate([members[lightest_first], groups[added]], axis=1)
            totals = totals[lightest_first] + work[added]
        groups, work = members, totals
    return groups.ravel()


def _prime_factors(number: int) -> Iterator[int]:
    factor = 2
    while number > 1:
        if number % factor:
            factor += 1
        else:
            yield factor
            number //= factor
