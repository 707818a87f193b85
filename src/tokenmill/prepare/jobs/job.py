"""The one way in which every long command keys, commits and publishes its work.

A command has an `Output`, and makes it in one or more `Pass`es over units of work. `Job.publish`
claims the output, unless it is there already. `Job.run` does the units that have no commit record
yet, on any executor or on one task of a job array, and returns all the records, from which the
command finishes its output. Units are deterministic and write atomically, so doing one twice is
harmless.
"""

import os
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Generic, Self

from tokenmill.cache.stored.commits import CommitLog, key_of
from tokenmill.cache.stored.manifest import Manifest
from tokenmill.cache.writing.cache_writer import CacheWriter, Changes
from tokenmill.errors import TokenmillError, warn
from tokenmill.option_names import option
from tokenmill.prepare.jobs.executors.base import Executor, R, T, usable_gpus
from tokenmill.prepare.jobs.executors.processes import ProcessExecutor
from tokenmill.prepare.jobs.executors.ray import RayExecutor
from tokenmill.prepare.jobs.options import JobOptions
from tokenmill.prepare.jobs.progress import Progress, ProgressEvent

_SECONDS_BETWEEN_CHECKS = 1
_RECORD_READERS = 16  # in a bucket, each record is a request
_RECORDS_AT_ONCE = 2**12  # each pending read takes 2 kB, and a pass may have millions of units


class LeftToOtherShares(Exception):
    """This task of a job array has done its units, and another will finish the output."""


class Pass(ABC, Generic[T, R]):
    """A resumable pass over units of type `T`, each of which commits a record.

    Workers get a pickled copy, and call it with each of their units.
    """

    @property
    @abstractmethod
    def log(self) -> CommitLog:
        """Where the records are kept."""

    @abstractmethod
    def identity(self, unit: T) -> object:
        """A JSON value of everything that decides the unit's output."""

    @abstractmethod
    def size(self, unit: T) -> int:
        """The unit's bytes, for the progress bar."""

    @abstractmethod
    def write(self, unit: T) -> object:
        """Write the unit's output, and return the record to commit."""

    @abstractmethod
    def read(self, key: str) -> R | None:
        """What was committed under a key, or None if that is missing or no longer holds."""

    def divide(self, units: Sequence[T], workers: int) -> Sequence[T]:
        """The units, perhaps cut into smaller ones to keep so many workers busy."""
        return units

    def key(self, unit: T) -> str:
        return key_of(self.identity(unit))

    def committed(self, unit: T) -> R | None:
        return self.read(self.key(unit))

    def __call__(self, unit: T) -> None:
        self.log.write(self.key(unit), self.write(unit))


class Output(Generic[R]):
    """What a job makes: a cache, attributes, or exported files. It appears whole or not at all."""

    joined = False  # another process has begun the same output

    def claim(self) -> R | None:
        """Return the finished output if it is the one wanted. Refuse another that is in the way."""
        raise NotImplementedError

    def stop_if_overtaken(self) -> None:
        """Raise if another process has finished the output or taken it over."""

    def recover(self, error: Exception) -> R | None:
        """After the work has failed: the output that another process has finished, if any."""
        raise NotImplementedError


@dataclass
class _CacheOutput(Output[Manifest]):
    writer: CacheWriter
    changes: Changes
    overwrite: bool

    def claim(self) -> Manifest | None:
        finished, self.joined = self.writer.claim(self.changes, overwrite=self.overwrite)
        return finished

    def stop_if_overtaken(self) -> None:
        self.writer.stop_if_overtaken()

    def recover(self, error: Exception) -> Manifest | None:
        return self.writer.recover(error, self.changes)


class Job:
    """A running command. `LeftToOtherShares` ends its `with` block early, and is no error."""

    def __init__(
        self,
        options: JobOptions,
        *,
        most_workers: int = 1,
        preload: str = "",
        several_passes: bool = False,
        uses_gpus: bool = False,
    ) -> None:
        """Workers import the module `preload` as they start, while the caller goes on.

        With `several_passes`, each pass needs all of the one before. A task of a job array then
        does its share of a pass, and after that whatever is still undone. So none waits or leaves.

        With `uses_gpus`, each worker sees one GPU, if there are any, and by default each has one.
        """
        self.options = options
        self._helps_other_tasks = several_passes and options.in_array
        self._most_workers, self._preload, self._uses_gpus = most_workers, preload, uses_gpus
        self._output: Output[Any] = Output()  # the one that is being written, if any

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> bool:
        if "executor" in vars(self):
            self.executor.close()
        return kind is LeftToOtherShares

    @cached_property
    def executor(self) -> Executor:
        """The executor, which starts on first use."""
        options = self.options
        if options.executor == "ray":
            return RayExecutor(options.ray_address, options.workers, uses_gpus=self._uses_gpus)
        gpus = usable_gpus() if self._uses_gpus else []
        workers = min(options.workers or len(gpus) or options.processes, self._most_workers)
        return ProcessExecutor(workers, self._preload, gpus) if workers > 1 else Executor()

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
        # Started before any reader's thread, which would keep its workers from being forked.
        executor = self.executor
        done = _read_all(is_done, units) if is_done else [False] * len(units)
        waiting = [number for number in range(len(units)) if not done[number]]
        if waiting and self._output.joined:  # start away from the other process
            start = int.from_bytes(os.urandom(4)) % len(waiting)
            waiting = waiting[start:] + waiting[:start]
        checked = time.monotonic()

        def listen(batch: list[int], place: int, event: ProgressEvent | str | None) -> None:
            nonlocal checked
            if isinstance(event, str):
                warn(event)
            else:
                progress.update(batch[place], event)
            if time.monotonic() - checked > _SECONDS_BETWEEN_CHECKS:
                self._output.stop_if_overtaken()
                checked = time.monotonic()

        with Progress(label, list(map(size, units)), done, show=self.options.progress) as progress:
            batches: Iterable[list[int]] = [waiting]
            if self._helps_other_tasks and is_done:
                batches = self._own_then_undone(waiting, lambda n: is_done(units[n]), progress)
            for batch in batches:
                chosen = [units[number] for number in batch]
                results = executor.run(function, chosen, partial(listen, batch))
                with closing(results):
                    for place, result in results:
                        listen(batch, place, None)
                        yield batch[place], result

    def _own_then_undone(
        self, numbers: list[int], is_done: Callable[[int], bool], progress: Progress
    ) -> Iterator[list[int]]:
        """This task's share of some units, and then those that are undone, a few at a time."""
        shares, share = self.options.shares or 1, self.options.share
        yield [number for number in numbers if number % shares == share]
        others = [number for number in numbers if number % shares != share]
        random.Random().shuffle(others)  # so that tasks seldom take the same
        batch = []
        for number in others:
            if is_done(number):
                progress.update(number, None)
            else:
                batch.append(number)
            if len(batch) == self.executor.workers:
                yield batch
                batch = []
        yield batch

    def run(self, label: str, work: Pass[T, R], units: Sequence[T]) -> list[R]:
        """Do this task's share of the units, and return what every unit has committed."""
        own = units
        if not self._helps_other_tasks:
            shares = self.options.shares or 1
            own = work.divide(units, shares)[self.options.share :: shares]
        own = work.divide(own, self.executor.workers)
        for _ in self.map(label, work, own, work.size, lambda u: work.committed(u) is not None):
            pass
        records = [record for record in _read_all(work.committed, units) if record is not None]
        if len(records) == len(units):
            return records
        self._output.stop_if_overtaken()
        if self.options.in_array and not self._helps_other_tasks:
            raise LeftToOtherShares
        raise TokenmillError(
            "Work that was committed is not there. Every worker must reach the same "
            f"{option('out')} and any {option('spill_dir')}, on a shared file system or in a "
            "bucket, and no other command may write there. Check that, and run the command again."
        )

    def publish(self, output: Output[R], work: Callable[[], R]) -> R:
        """Reuse the finished output, or else call `work`, which runs passes and finishes it."""
        if (finished := output.claim()) is not None:
            return finished
        outer, self._output = self._output, output
        try:
            return work()
        except (TokenmillError, OSError) as error:
            self._output = outer  # recovering may read the sources, which nothing should stop
            if (finished := output.recover(error)) is None:
                raise
            return finished
        finally:
            self._output = outer

    def write_cache(
        self,
        writer: CacheWriter,
        work: Callable[[], Manifest],
        changes: Changes = lambda _: [],
        *,
        scratch: bool = False,
    ) -> Manifest:
        """Publish a cache. A `scratch` one is the job's own, and replaces whatever is there."""
        try:
            return self.publish(
                _CacheOutput(writer, changes, scratch or self.options.overwrite), work
            )
        except OSError as error:
            raise TokenmillError(
                f"Cannot write the cache at {writer.folder.location}: {error}. Put that right and "
                "run the same command again: finished work is kept."
            ) from error


def _read_all(read: Callable[[T], R], units: Sequence[T]) -> list[R]:
    pool = ThreadPoolExecutor(_RECORD_READERS)
    try:
        results: list[R] = []
        for start in range(0, len(units), _RECORDS_AT_ONCE):
            results += pool.map(read, units[start : start + _RECORDS_AT_ONCE])
        return results
    finally:
        pool.shutdown(cancel_futures=True)
