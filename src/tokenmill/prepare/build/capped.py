"""Putting every core on a capped build, whose end only a pass in order can find."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, takewhile

from tokenmill.errors import TokenmillError
from tokenmill.prepare.build.chunks import UnitLane
from tokenmill.prepare.build.tokenizing import UnitTokenizer
from tokenmill.prepare.jobs.executors.base import emit
from tokenmill.prepare.jobs.job import Job
from tokenmill.prepare.jobs.options import JobOptions
from tokenmill.prepare.jobs.progress import ProgressEvent
from tokenmill.prepare.sources.units import Unit

_LEAST_SECONDS = 2  # of work for one process; for less, workers are not worth starting


class WorkersAhead:
    """Commits the units that are likely to fit under the cap. The pass in order finds them done."""

    def __init__(self, tokenize: UnitTokenizer, options: JobOptions) -> None:
        self._tokenize = replace(tokenize, converter=replace(tokenize.converter, parallel=False))
        self._options, self._began = replace(options, progress=False), time.monotonic()

    def __call__(self, units: Sequence[Unit], read: int, room: float) -> int:
        """How many of the units it took on, given the bytes that were read and that may follow."""
        ends = list(takewhile(lambda end: end <= room, accumulate(unit.size for unit in units)))
        pace = (time.monotonic() - self._began) / read
        if self._options.processes < 2 or len(ends) < 2 or ends[-1] * pace < _LEAST_SECONDS:
            return 0
        tasks, tokenize = [UnitLane(unit) for unit in units[: len(ends)]], self._tokenize
        # The pass in order meets an error again, unless it lies past the cap.
        with Job(self._options, most_workers=len(tasks)) as job, suppress(TokenmillError):
            for number, _ in job.map("", tokenize, tasks, lambda task: task.size):
                tokens = sum(commit.tokens for commit in tokenize.committed(tasks[number]) or ())
                emit(ProgressEvent(tasks[number].size, tokens))
        return len(tasks)
