"""Best-fit decreasing, worked out on the histogram of lengths.

Bins that were filled alike stay together as a range, so the Python loop runs a few times for each
distinct length, whatever the number of items. Ties decide batches and are frozen: equal items go in
their given order, and of equally full bins, those filled last go first.
"""

from bisect import bisect_left, insort

import numpy as np

from tokenmill.arrays import Ints, ranges


def best_fit_decreasing(lengths: Ints, size: int, max_items: int) -> tuple[Ints, Ints, Ints]:
    """Put items of 1 to `size` into bins: the items, longest first, with their bins and seats.

    Bins are numbered as they are opened, and the seats of a bin count from 0.
    """
    gaps = (size - lengths).astype(np.min_scalar_type(size))  # narrow types sort by radix
    items = np.argsort(gaps, kind="stable")
    histogram = np.bincount(lengths)
    distinct = np.flatnonzero(histogram)[::-1]
    placements = _place(distinct.tolist(), histogram[distinct].tolist(), size, max_items)
    first, count, seated, each = np.array(placements, np.int64).reshape(-1, 4).T
    each = np.repeat(each, count)
    return items, np.repeat(ranges(first, count), each), ranges(np.repeat(seated, count), each)


def _place(
    lengths: list[int], counts: list[int], size: int, max_items: int
) -> list[tuple[int, int, int, int]]:
    """In turn: a first bin, a number of bins, the items already in each, and how many each gets."""
    placements = []
    open_bins: dict[int, list[tuple[int, int, int]]] = {}  # by free space
    spaces: list[int] = []  # the keys of `open_bins`, ascending
    opened = 0
    for length, left in zip(lengths, counts, strict=True):
        while left:
            tightest = bisect_left(spaces, length)
            if tightest < len(spaces):
                space = spaces[tightest]
                first, available, seated = open_bins[space].pop()
            else:
                space, first, available, seated = size, opened, left, 0
            # A bin that takes an item becomes the tightest, so it takes all that it can.
            each = min(space // length, max_items - seated, left)
            taken = min(available, left // each)
            placements.append((first, taken, seated, each))
            left -= taken * each
            if not seated:
                opened += taken
            elif taken < available:
                open_bins[space].append((first + taken, available - taken, seated))
            elif not open_bins[space]:
                del open_bins[space], spaces[tightest]
            space -= each * length
            if space and seated + each < max_items:
                if space not in open_bins:
                    insort(spaces, space)
                open_bins.setdefault(space, []).append((first, taken, seated + each))
    return placements
