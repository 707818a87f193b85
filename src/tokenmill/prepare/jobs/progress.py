"""Progress on standard error: a bar on a terminal, plain lines anywhere else."""

import sys
import time
from collections.abc import Hashable
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple, Self

if TYPE_CHECKING:
    from rich.progress import Progress as Bar

_SECONDS_BETWEEN_LINES = 5


class Advance(NamedTuple):
    """How far one task has come. Totals, not steps, so a retried task is not counted twice."""

    task: Hashable
    bytes: int
    tokens: int = 0
    reused_bytes: int = 0  # the part of `bytes` that an earlier run had done


class Progress:
    def __init__(self, label: str, total_bytes: int, *, show: bool) -> None:
        """`total_bytes` is 0 if it is not known."""
        self._label = label
        self._total = total_bytes
        self._show = show
        self._tasks: dict[Hashable, Advance] = {}
        self._bytes = self._tokens = self._reused = 0
        self._started = self._printed = time.monotonic()
        self._bar: Bar | None = None

    def __enter__(self) -> Self:
        if self._show and sys.stderr.isatty():
            from rich import console, progress

            columns = progress.BarColumn(bar_width=16), progress.TextColumn("{task.description}")
            self._bar = progress.Progress(
                *columns, console=console.Console(stderr=True), transient=True
            )
            self._task = self._bar.add_task(self._line(), total=self._total or None)
            self._bar.start()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if self._bar:
            self._bar.stop()
        if self._show and not failure:
            print(self._line(finished=True), file=sys.stderr, flush=True)

    def update(self, advance: Advance) -> None:
        before = self._tasks.get(advance.task, Advance(advance.task, 0))
        self._tasks[advance.task] = advance
        self._bytes += advance.bytes - before.bytes
        self._tokens += advance.tokens - before.tokens
        self._reused += advance.reused_bytes - before.reused_bytes
        if self._bar:
            self._bar.update(self._task, completed=self._bytes, description=self._line())
        elif self._show and time.monotonic() - self._printed >= _SECONDS_BETWEEN_LINES:
            self._printed = time.monotonic()
            print(self._line(), file=sys.stderr, flush=True)

    def _line(self, *, finished: bool = False) -> str:
        elapsed = max(time.monotonic() - self._started, 1e-6)
        parts = [size(self._bytes) + (f" of {size(self._total)}" if self._total else "")]
        if self._reused:
            parts.append(f"{size(self._reused)} reused")
        if self._tokens:
            parts.append("{}{} tokens/s".format(*_scaled(self._tokens / elapsed)))
        if finished:
            parts.append(f"took {timedelta(seconds=round(elapsed))}")
        elif self._total and (fresh := self._bytes - self._reused):
            left = max(self._total - self._bytes, 0) * elapsed / fresh
            parts.append(f"{timedelta(seconds=round(left))} left")
        return f"{self._label}: {', '.join(parts)}"


def size(count: int) -> str:
    number, prefix = _scaled(count)
    return f"{number} {prefix}B"


def _scaled(value: float) -> tuple[str, str]:
    power = min((len(str(int(value))) - 1) // 3, 5)
    return f"{value / 1000**power:.{1 if power else 0}f}", ("", "k", "M", "G", "T", "P")[power]
