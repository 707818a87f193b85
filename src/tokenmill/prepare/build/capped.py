"""Building from units in order: for a cap on the cache's size, or a source that is read once.

Only a pass in order can find where a cap is reached. To use every core all the same, workers first
commit the units that are likely to fit, and the pass then finds them done.
"""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, takewhile

from tokenmill.cache.stored.commits import CommitRecord
from tokenmill.errors import TokenmillError
from tokenmill.prepare.build.inputs import BuildInput, UnitLane
from tokenmill.prepare.build.tokenizing import UnitTokenizer
from tokenmill.prepare.jobs.executors.base import emit
from tokenmill.prepare.jobs.job import Job
from tokenmill.prepare.jobs.options import JobOptions
from tokenmill.prepare.jobs.progress import ProgressEvent
from tokenmill.prepare.sources.units import Unit

_LEAST_SECONDS = 2  # of work for one process; for less, workers are not worth starting


def commit_in_order(
    tokenize: UnitTokenizer, options: JobOptions, inputs: BuildInput
) -> list[CommitRecord]:
    """Commit all the units one after another, until each split reaches its cap."""
    workers = WorkersAhead(tokenize, options)
    commits: list[CommitRecord] = []
    caps = {unit.split: inputs.cap for unit in inputs.units}  # of the splits that are not full
    read, prepared = Counter[str](), Counter[str]()  # by split: bytes, and units done by workers
    for number, unit in enumerate(inputs.units):
        if (split := unit.split) not in caps:
            continue
        if inputs.is_stable and read[split] and not prepared[split]:
            room = read[split] * caps[split].left_per_used(inputs.cap)
            coming = [each for each in inputs.units[number:] if each.split == split]
            prepared[split] = workers(coming, read[split], room)
        read[split] += unit.size
        if prepared[split]:
            prepared[split] -= 1
            if done := tokenize.committed(UnitLane(unit)):
                left = caps[split].less(sum(c.documents for c in done), sum(c.tokens for c in done))
                if min(left) > 0:
                    commits += done
                    caps[split] = left
                    continue
        before: Counter[str] = Counter()
        for chunk in tokenize.chunks(unit):
            cap = caps.pop(split)
            commits.append(last := tokenize.commit(unit, chunk, before, cap))
            if last.capped:
                break
            before.update(dict(last.records))
            caps[split] = cap.less(last.documents, last.tokens)
    return commits


class WorkersAhead:
    """Commits the units that are likely to fit under the cap, in worker processes."""

    def __init__(self, tokenize: UnitTokenizer, options: JobOptions) -> None:
        self._tokenize = replace(tokenize, converter=replace(tokenize.converter, parallel=False))
        self._options, self._began = replace(options, progress=False), time.monotonic()

    def __call__(self, units: Sequence[Unit], read: int, room: float) -> int:
        """Commit the first units that fit in `room` bytes, and return how many that was."""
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
