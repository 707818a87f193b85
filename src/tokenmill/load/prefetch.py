"""Working one item ahead, in a thread."""

import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

T = TypeVar("T")
R = TypeVar("R")


class Prefetch(Generic[T, R]):
    """Like `map`. Until `start` is called, it has no thread and does nothing early."""

    def __init__(self, work: Callable[[T], R], items: Iterator[T]) -> None:
        self._work = work
        self._items = items
        self._process = os.getpid()
        self._pool: ThreadPoolExecutor | None = None
        self._pending: tuple[T, Future[R]] | None = None

    def __iter__(self) -> Iterator[R]:
        return self

    def __next__(self) -> R:
        if self._pending is None:
            return self._work(next(self._items))
        (item, result), self._pending = self._pending, None
        return self._work(item) if self._forked() else result.result()

    def start(self) -> None:
        """Begin on the next item, unless that has begun."""
        if self._pending or self._forked() or (item := next(self._items, None)) is None:
            return
        if self._pool is None:
            from concurrent.futures import ThreadPoolExecutor

            self._pool = ThreadPoolExecutor(1, "tokenmill-prefetch")
        self._pending = item, self._pool.submit(self._work, item)

    def close(self) -> None:
        if self._pool and not self._forked():
            self._pool.shutdown(cancel_futures=True)

    def _forked(self) -> bool:
        """A forked process does not have the thread."""
        return os.getpid() != self._process
