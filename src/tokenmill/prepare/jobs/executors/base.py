"""The executor interface, and the one that stays in the calling process."""

import math
import os
from collections.abc import Callable, Generator, Iterator, Sequence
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


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that a scheduler's affinity mask and any cgroup's CPU quota leave to us."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    for group in _cpu_groups(root):
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:  # cgroup v2, and v1
            with suppress(OSError, ValueError):  # there is no such file, or the quota is "max"
                quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
                if quota > 0:
                    cores = min(cores, math.ceil(quota / period))
    return cores


def usable_gpus() -> list[str]:
    """The GPUs that PyTorch can use, each as `CUDA_VISIBLE_DEVICES` names it."""
    import torch

    count = torch.cuda.device_count()
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return allowed.split(",")[:count] if allowed else [str(number) for number in range(count)]


def _cpu_groups(root: Path) -> Iterator[Path]:
    """The folders of this process's cgroup and those above it. A container sees only the top."""
    own = []
    with suppress(OSError):
        own = (root / "proc/self/cgroup").read_text(errors="replace").splitlines()
    for line in ["0::/", "0:cpu:/", *own]:
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            group = Path(path.lstrip("/"))
            for mount in {controllers, controllers and "cpu"}:
                yield from (root / "sys/fs/cgroup" / mount / p for p in (group, *group.parents))
