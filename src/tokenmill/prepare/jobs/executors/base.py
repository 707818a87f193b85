"""The executor interface, and the one that stays in the calling process."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

from tokenmill.errors import whole_number

Task = TypeVar("Task")
Event = TypeVar("Event")


class Executor:
    """Runs tasks one after another, here. Subclasses run them elsewhere, in any order."""

    workers = 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Stop all work that was started."""

    def run(self, job: Callable[[Task], Iterable[Event]], tasks: Iterable[Task]) -> Iterator[Event]:
        """Yield the events of `job(task)` for every task. A retried task repeats its own."""
        for task in tasks:
            yield from job(task)


def worker_count(workers: int | None) -> int:
    return usable_cores() if workers is None else whole_number("workers", workers, least=1)


def usable_cores() -> int:
    """The cores that a scheduler's affinity mask and a container's quota leave to us."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # there is no quota, or it is "max"
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores
