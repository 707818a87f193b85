"""Getting every unit done, and finishing the cache from the receipts."""

import os
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tokenmill.cache.manifest import Manifest
from tokenmill.cache.origins import SourceTable
from tokenmill.cache.receipts import Receipt
from tokenmill.cache.summary import headline
from tokenmill.errors import TokenmillError, warn
from tokenmill.prepare.build.chunks import Task, spread
from tokenmill.prepare.build.job import Job
from tokenmill.prepare.build.reuse import Reuse
from tokenmill.prepare.build.workload import VALIDATION, Room, Workload
from tokenmill.prepare.jobs.executors.base import Executor
from tokenmill.prepare.jobs.progress import Advance, Progress

_LABEL = "Tokenizing"
_SECONDS_BETWEEN_LOOKS = 1  # for another builder's manifest


@dataclass(frozen=True, kw_only=True)
class Schedule:
    job: Job
    workload: Workload
    executor: Executor
    share: int
    shares: int
    overwrite: bool
    show: bool

    def run(self) -> Manifest | None:
        """The finished cache's manifest, or None while other shares are missing."""
        manifest = self.job.draft.make(self._work, overwrite=self.overwrite, changes=self._changes)
        if manifest and self.show:
            print(headline(manifest), file=sys.stderr)
        return manifest

    def _changes(self, manifest: Manifest) -> list[str]:
        if self.workload.in_memory and self.overwrite:  # comparing would use up a generator
            return ["the iterable may have changed"]
        return Reuse(self.job, self.workload).changes(manifest, self.executor, show=self.show)

    def _work(self, first: bool) -> Manifest | None:
        receipts = self._run_in_order() if self.workload.in_order else self._run_share(first)
        if receipts is None:
            return None
        self._check_yield(receipts)
        tokenizer = self.job.converter.tokenizer
        manifest = self.job.draft.finish(receipts, tokenizer.files if tokenizer else {})
        Reuse(self.job, self.workload).remember(manifest)
        return manifest

    def _run_share(self, first: bool) -> list[Receipt] | None:
        tasks = [Task(index, unit) for index, unit in enumerate(self.workload.units)]
        tasks = spread(tasks, self.shares, self.job.shard_bytes)[self.share :: self.shares]
        tasks = spread(tasks, self.executor.workers, self.job.shard_bytes)
        if tasks and not first:  # start away from any other builder of this plan
            start = int.from_bytes(os.urandom(4)) % len(tasks)
            tasks = tasks[start:] + tasks[:start]
        looked = time.monotonic()
        with Progress(_LABEL, sum(task.size for task in tasks), show=self.show) as progress:
            for event in self.executor.run(self.job, tasks):
                if isinstance(event, str):
                    warn(event)
                else:
                    progress.update(event)
                if time.monotonic() - looked > _SECONDS_BETWEEN_LOOKS:
                    self.job.draft.stop_if_finished()
                    looked = time.monotonic()
        return self._collect()

    def _collect(self) -> list[Receipt] | None:
        receipts = []
        pool = ThreadPoolExecutor(16)
        try:
            for found in pool.map(self.job.receipts, self.workload.units):
                if found is None:
                    self.job.draft.stop_if_finished()
                    if self.shares > 1:
                        return None
                    raise TokenmillError(
                        f"Work that was committed to {self.job.draft.folder.location} is not "
                        "there. Every worker must reach that one folder, on a shared file system "
                        "or in a bucket. Check that, and run the command again."
                    )
                receipts += found
        finally:
            pool.shutdown(cancel_futures=True)
        return receipts

    def _run_in_order(self) -> list[Receipt]:
        units, receipts = self.workload.units, list[Receipt]()
        rooms = {unit.split: self.workload.room for unit in units}
        total = sum(unit.size for unit in units) if self.workload.room == Room() else 0
        with Progress(_LABEL, total, show=self.show) as progress:
            for unit in (unit for unit in units if unit.split in rooms):
                before: Counter[str] = Counter()
                for chunk in self.job.chunks(unit):
                    room = rooms.pop(unit.split)
                    receipt, fresh, warning = self.job.process(unit, chunk, before, room)
                    if warning:
                        warn(warning)
                    receipts.append(receipt)
                    size = chunk.consumed if unit.size else sum(b.size for b in chunk.blocks)
                    tokens, reused = (receipt.tokens, 0) if fresh else (0, size)
                    progress.update(Advance(len(receipts), size, tokens, reused))
                    if receipt.capped:
                        break
                    before.update(dict(receipt.records))
                    rooms[unit.split] = room.less(receipt.documents, receipt.tokens)
        return receipts

    def _check_yield(self, receipts: list[Receipt]) -> None:
        """Every split of the source must have given a document."""
        filled = {split for receipt in receipts for split in receipt.shards}
        for split in sorted({unit.split for unit in self.workload.units} - filled):
            files = {file.name: file for file in self.workload.files if file.split == split}
            own = [receipt for receipt in receipts if receipt.records[0][0] in files]
            where = files[min(files)].location + " and the other sources" * (len(files) > 1)
            raise TokenmillError(
                f"{where} gave no document for the split {split!r}. {_why_nothing(own)}"
            )
        if self.job.held_out_from and VALIDATION not in filled:
            warn("No document fell into the validation split. Raise --validation-fraction.")


def _why_nothing(receipts: list[Receipt]) -> str:
    if any(receipt.shards for receipt in receipts):
        return "All were held out: lower --validation-fraction."
    if any(receipt.capped for receipt in receipts):
        return "The first is longer than --max-tokens: raise that."
    dropped = sum((Counter(receipt.dropped) for receipt in receipts), Counter[str]())
    counts = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())
    for receipt in (receipt for receipt in receipts if receipt.bad):
        record, problem = receipt.bad[0]
        file = SourceTable(receipt.records).origin(record).file
        return f"Dropped: {counts}. The first bad record, in {file}: {problem}."
    found = f"Dropped: {counts}." if counts else "There are no records."
    return f"{found} Check the path, --text-field and any filters."
