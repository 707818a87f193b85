"""The one loop that every long command runs on.

A command plans its units, and gives a function from a unit to its output. The function ends by
committing a record. The loop runs it for the units that have no record yet, on any executor or on
one task of a job array, and returns all the records, from which the command finishes its output.
Functions are deterministic and write atomically, so doing a unit twice is harmless.
"""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cached_property
from typing import Self

from tokenmill.cache.cache_writer import CacheWriter
from tokenmill.cache.manifest import Manifest
from tokenmill.errors import TokenmillError, warn
from tokenmill.option_names import option
from tokenmill.prepare.jobs.executors.base import Executor, R, T
from tokenmill.prepare.jobs.executors.processes import ProcessExecutor
from tokenmill.prepare.jobs.executors.ray import RayExecutor
from tokenmill.prepare.jobs.options import JobOptions
from tokenmill.prepare.jobs.progress import Progress, ProgressEvent

_SECONDS_BETWEEN_CHECKS = 1
_RECORD_READERS = 16  # in a bucket, each record is a request


class LeftToOtherShares(Exception):
    """This task of a job array has done its units, and another will finish the output."""


class Job:
    """A running command. `LeftToOtherShares` ends its `with` block early, and is no error."""

    def __init__(self, options: JobOptions, *, most_workers: int = 1, preload: str = "") -> None:
        """Workers import the module `preload` as they start, while the caller goes on."""
        self.options = options
        self._processes = min(options.processes, most_workers)
        self._preload = preload
        self._writer: CacheWriter | None = None
        self._joined = False  # another process began the same cache

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> bool:
        if "executor" in vars(self):
            self.executor.close()
        return kind is LeftToOtherShares

    @cached_property
    def executor(self) -> Executor:
        """The executor, which starts on first use."""
        if self.options.executor == "ray":
            return RayExecutor(self.options.ray_address, self.options.workers)
        return (
            ProcessExecutor(self._processes, self._preload) if self._processes > 1 else Executor()
        )

    def map(
        self,
        label: str,
        function: Callable[[T], R],
        units: Sequence[T],
        size: Callable[[T], int],
        is_done: Callable[[T], bool] | None = None,
    ) -> Iterator[tuple[int, R]]:
        """Yield the number and result of each unit that is not done, in any order.

        `size` gives a unit's bytes. The function may `emit` a `ProgressEvent` or a warning's text.
        """
        done = _read_all(is_done, units) if is_done else [False] * len(units)
        waiting = [number for number in range(len(units)) if not done[number]]
        if waiting and self._joined:  # start away from the other process
            start = int.from_bytes(os.urandom(4)) % len(waiting)
            waiting = waiting[start:] + waiting[:start]
        checked = time.monotonic()

        def listen(place: int, event: ProgressEvent | str | None) -> None:
            nonlocal checked
            if isinstance(event, str):
                warn(event)
            else:
                progress.update(waiting[place], event)
            if self._writer and time.monotonic() - checked > _SECONDS_BETWEEN_CHECKS:
                self._writer.stop_if_overtaken()
                checked = time.monotonic()

        with Progress(label, list(map(size, units)), done, show=self.options.progress) as progress:
            results = self.executor.run(function, [units[number] for number in waiting], listen)
            with closing(results):
                for place, result in results:
                    listen(place, None)
                    yield waiting[place], result

    def run(
        self,
        label: str,
        function: Callable[[T], object],
        units: Sequence[T],
        size: Callable[[T], int],
        committed: Callable[[T], R | None],
        divide: Callable[[Sequence[T], int], Sequence[T]] = lambda units, _: units,
    ) -> list[R]:
        """Do this task's share of the units, and return the commit record of every unit.

        `committed` reads a unit's record, if it has one. `divide` may cut units into smaller ones,
        to keep a number of workers busy.
        """
        shares = self.options.shares or 1
        own = divide(divide(units, shares)[self.options.share :: shares], self.executor.workers)
        for _ in self.map(label, function, own, size, lambda unit: committed(unit) is not None):
            pass
        records = [record for record in _read_all(committed, units) if record is not None]
        if len(records) == len(units):
            return records
        if self._writer:
            self._writer.stop_if_overtaken()
        if self.options.in_array:
            raise LeftToOtherShares
        raise TokenmillError(
            "Work that was committed is not there. Every worker must reach the same "
            f"{option('out')} and any {option('spill_dir')}, on a shared file system or in a "
            "bucket, and no other command may write there. Check that, and run the command again."
        )

    def write_cache(
        self,
        writer: CacheWriter,
        work: Callable[[], Manifest],
        changes: Callable[[Manifest], list[str]] = lambda _: [],
    ) -> Manifest:
        """Reuse the writer's cache or call `work`, which stops if another process overtakes it."""

        def watched(first: bool) -> Manifest:
            self._writer, self._joined = writer, not first
            try:
                return work()
            finally:
                self._writer = None

        return writer.make(watched, overwrite=self.options.overwrite, changes=changes)


def _read_all(read: Callable[[T], R], units: Sequence[T]) -> list[R]:
    pool = ThreadPoolExecutor(_RECORD_READERS)
    try:
        return list(pool.map(read, units))
    finally:
        pool.shutdown(cancel_futures=True)
