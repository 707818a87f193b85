"""Whether the sources still hold what a finished cache was built from."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from pathlib import Path

from tokenmill.cache.draft import read_receipts
from tokenmill.cache.manifest import Manifest, checksum, to_json
from tokenmill.cache.receipts import Receipt
from tokenmill.prepare.build.chunks import Task
from tokenmill.prepare.build.job import Job
from tokenmill.prepare.build.workload import VALIDATION, Workload
from tokenmill.prepare.jobs.executors.base import Executor
from tokenmill.prepare.jobs.progress import Advance, Progress
from tokenmill.storage.home import home

_Run = tuple[str, int, str]  # as in `Chunk.runs`


@dataclass(frozen=True)
class Reuse:
    job: Job
    workload: Workload

    def changes(self, manifest: Manifest, executor: Executor, *, show: bool) -> list[str]:
        """What differs. The sources are read again unless they are known to be untouched."""
        receipts = read_receipts(self.job.draft.folder, manifest)
        if skipping := next((r for r in receipts if not self.job.accepts(r)), None):
            return [
                f"it left out bad records by --on-error skip (limits: {skipping.skipped_under})"
            ]
        if moved := self._moved(receipts):
            return [f"the source {moved} is now in another split"]
        if (memo := self._memo(manifest)) and memo.is_file():
            return []
        stored = [
            (file, count, digest)
            for receipt in receipts
            for (file, count), digest in zip(receipt.records, receipt.digests, strict=True)
        ]
        if any(receipt.capped for receipt in receipts):
            current = self._prefix(receipts)
        elif renamed := self._renamed({run[0] for run in stored}):
            return renamed
        else:
            current = self._survey(executor, show)
        for old, new in zip_longest(stored, current):
            if old != new:
                return [f"the source {min(run[0] for run in (old, new) if run)} has changed"]
        self.remember(manifest)
        return []

    def remember(self, manifest: Manifest) -> None:
        if memo := self._memo(manifest):
            with suppress(OSError):  # it only saves time
                memo.parent.mkdir(parents=True, exist_ok=True)
                memo.touch()

    def _memo(self, manifest: Manifest) -> Path | None:
        if any(file.stamp is None for file in self.workload.files):
            return None
        stamps = [(file.name, file.location, file.stamp) for file in self.workload.files]
        return home() / "unchanged" / checksum(to_json([manifest.checksum, stamps]))

    def _moved(self, receipts: list[Receipt]) -> str | None:
        """A dataset's card can give a file to another split without touching it."""
        splits = {file.name: file.split for file in self.workload.files}
        for receipt in receipts:
            stored = receipt.shards.keys() - ({VALIDATION} if self.job.held_out_from else set())
            for name, _ in receipt.records:
                if name in splits and stored - {splits[name]}:
                    return name
        return None

    def _renamed(self, old: set[str]) -> list[str]:
        new = {file.name for file in self.workload.files}
        return [
            f"the source {min(names)}{f' and {len(names) - 1:,} more' * (len(names) > 1)} {what}"
            for names, what in ((new - old, "is new"), (old - new, "is gone"))
            if names
        ]

    def _prefix(self, receipts: list[Receipt]) -> Iterator[_Run]:
        """Read as far as the capped build did: what follows has no bearing on it."""
        capped, full = (receipt.capped for receipt in receipts), set[str]()
        for unit in (unit for unit in self.workload.units if unit.split not in full):
            for chunk in self.job.chunks(unit):
                yield from chunk.runs
                if next(capped, True):
                    full.add(unit.split)
                    break

    def _survey(self, executor: Executor, show: bool) -> Iterator[_Run]:
        found: dict[int, list[_Run]] = {}
        tasks = [Task(index, unit) for index, unit in enumerate(self.workload.units)]
        with Progress("Comparing", sum(task.size for task in tasks), show=show) as progress:
            for index, runs in executor.run(partial(_hash_unit, self.job), tasks):
                found[index] = runs
                progress.update(Advance(index, tasks[index].size))
        return (run for index in sorted(found) for run in found[index])


def _hash_unit(job: Job, task: Task) -> Iterator[tuple[int, list[_Run]]]:
    yield task.index, [run for chunk in job.chunks(task.unit) for run in chunk.runs]
