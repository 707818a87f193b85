"""Progress on standard error: a bar on a terminal, plain lines anywhere else."""

import sys
import time
from collections.abc import Sequence
from datetime import timedelta
from itertools import compress
from typing import TYPE_CHECKING, NamedTuple, Self

if TYPE_CHECKING:
    from rich.progress import Progress as Bar

_SECONDS_BETWEEN_LINES = 5


class ProgressEvent(NamedTuple):
    """What a unit has done since its last event."""

    bytes: int
    tokens: int = 0
    reused: bool = False  # an earlier run had done it


class Progress:
    """The progress of one pass over a job's units."""

    def __init__(
        self, label: str, sizes: Sequence[int], done: Sequence[bool], *, show: bool
    ) -> None:
        """`sizes` has each unit's bytes, or 0 if they are not known."""
        self._label, self._sizes, self._show = label, sizes, show
        self._left = list(sizes)
        self._total = sum(sizes)
        self._bytes = self._reused = sum(compress(sizes, done))
        self._tokens = 0
        self._started = self._printed = time.monotonic()
        self._bar: Bar | None = None

    def __enter__(self) -> Self:
        if self._show and sys.stderr.isatty():
            from rich import console, progress

            columns = progress.BarColumn(bar_width=16), progress.TextColumn("{task.description}")
            # It is no terminal for the moments in which a tokenizer's panics are held back.
            terminal = console.Console(stderr=True, force_terminal=True)
            self._bar = progress.Progress(*columns, console=terminal, transient=True)
            self._task = self._bar.add_task(self._line(), total=self._total or None)
            self._bar.start()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if self._bar:
            self._bar.stop()
        if self._show and not failure:
            print(self._line(finished=True), file=sys.stderr, flush=True)

    def update(self, unit: int, event: ProgressEvent | None) -> None:
        """Count an event, or with None the rest of the unit. A retried unit counts once."""
        count, tokens, reused = event or ProgressEvent(self._left[unit])
        if self._sizes[unit]:
            count = min(count, self._left[unit])
            self._left[unit] -= count
        self._bytes += count
        self._tokens += tokens
        self._reused += count * reused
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
