"""The executor interface, and the one that stays in the calling process."""

import math
import os
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
R = TypeVar("R")
Listener: TypeAlias = Callable[[int, Any], None]  # takes a unit's number, and an event

_SEND: ContextVar[Callable[[Any], None]] = ContextVar("send")


class Executor:
    """Runs units one after another, here. Subclasses run them elsewhere, in any order."""

    workers = 1

    def run(
        self, function: Callable[[T], R], units: Sequence[T], listen: Listener
    ) -> Generator[tuple[int, R], None, None]:
        """Yield each unit's number and result. `listen` gets what the function passes to `emit`."""
        for number, unit in enumerate(units):
            yield number, call(function, unit, partial(listen, number))

    def close(self) -> None:
        """Stop all work that was started."""


def call(function: Callable[[T], R], unit: T, send: Callable[[Any], None]) -> R:
    """The function's result for a unit. Meanwhile its events go to `send`."""
    outer = _SEND.set(send)
    try:
        return function(unit)
    finally:
        _SEND.reset(outer)


def emit(event: object) -> None:
    """Send an event from a unit's function, wherever it runs, to the process that runs the job."""
    _SEND.get()(event)


def usable_cores() -> int:
    """The cores that a scheduler's affinity mask and a container's quota leave to us."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # there is no quota, or it is "max"
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores
