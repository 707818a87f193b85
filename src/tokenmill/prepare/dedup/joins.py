"""The windows that may repeat once the repeats have been cut out and the rest joined.

A stretch is a range of tokens that no repeat touched, so that it came through the cutting whole. A
window inside a stretch is the first copy of its text in the input. Two such windows therefore
differ, and none is held-out text. So every repeat that is left involves a new window, which is one
that lies in no stretch. Only those, and the first copies that they equal, are searched again.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tokenmill.arrays import Ints, bounds_of, intervals_of, ranges
from tokenmill.prepare.dedup.intervals import Mask, covered
from tokenmill.prepare.dedup.repeats import FirstCopies


class Stretches(NamedTuple):
    """Where some stretches lie, in ascending order."""

    input_starts: Ints
    joined_starts: Ints
    lengths: Ints


def find_stretches(marked: Mask, gone: Mask, least_length: int) -> Stretches:
    """The stretches among tokens, of which some were marked as repeats and some are gone."""
    starts, ends = intervals_of(~(marked | gone))
    long = ends - starts >= least_length
    starts, ends = starts[long], ends[long]
    gone_starts, gone_ends = intervals_of(gone)
    gone_before = bounds_of(gone_ends - gone_starts)[gone_starts.searchsorted(starts)]
    return Stretches(starts, starts - gone_before, ends - starts)


@dataclass(frozen=True)
class NewWindows:
    """The new windows of the joined cache, and with `first_copies` the old ones that they equal."""

    stretches_in: Callable[[int], Stretches]  # of a shard, with joined starts counted from its own
    shard_bounds: Ints  # where each shard starts in the joined cache, and where the last ends
    width: int
    most: int
    first_copies: FirstCopies | None = None

    def within(self, start: int, stop: int) -> Mask:
        wanted = np.ones(stop - start, bool)
        for input_starts, starts, counts in self._old_windows(start, stop):
            wanted &= ~covered(starts - start, starts + counts - start, size=stop - start)
            if self.first_copies is None:
                continue
            length = self.first_copies.run_length
            first_runs, last_runs = input_starts // length, (input_starts + counts - 1) // length
            for run in np.unique(ranges(first_runs, last_runs - first_runs + 1)).tolist():
                positions = self.first_copies.in_run(run)
                owners = np.maximum(input_starts.searchsorted(positions, side="right") - 1, 0)
                offsets = positions - input_starts[owners]
                inside = (offsets >= 0) & (offsets < counts[owners])
                wanted[(starts[owners] + offsets)[inside] - start] = True
        return wanted

    def _old_windows(self, start: int, stop: int) -> Iterator[tuple[Ints, Ints, Ints]]:
        """For each shard, the ranges of windows inside stretches that start in a joined range.

        Each range has its start in the input, its start in the joined cache, and its count.
        """
        first, last = self.shard_bounds.searchsorted([start, stop - 1], side="right") - 1
        for shard in range(first, last + 1):
            stretches = self.stretches_in(shard)
            starts = stretches.joined_starts + self.shard_bounds[shard]
            low = np.maximum(starts, start)
            high = np.minimum(starts + stretches.lengths - self.width + 1, stop)
            some = low < high
            if some.any():
                yield (stretches.input_starts + low - starts)[some], low[some], (high - low)[some]
