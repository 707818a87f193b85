"""Computing the next item in a background thread while the caller uses this one."""

import atexit
import os
import threading
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_JOIN_SECONDS = 5.0  # a thread that is stuck in a read ends by itself when that returns


class Prefetch(Generic[T, R]):
    """Like `map`, but `start` computes the next result in a thread that then ends.

    What `work` raises there is raised by `next`. A forked child, which inherits no thread, does
    the pending work again.
    """

    def __init__(self, work: Callable[[T], R], items: Iterator[T]) -> None:
        self._work, self._items = work, items
        self._pending: _PrefetchThread[T, R] | None = None

    def __iter__(self) -> Iterator[R]:
        return self

    def __next__(self) -> R:
        if (thread := self._pending) is None:
            return self._work(next(self._items))
        if thread.process != os.getpid():
            self._pending = None
            return self._work(thread.item)
        thread.done.wait()
        thread.join()
        self._pending = None
        if thread.error:
            raise thread.error
        return thread.result

    def start(self) -> None:
        """Begin on the next item, unless that has begun."""
        if self._pending is None and (item := next(self._items, None)) is not None:
            self._pending = _PrefetchThread(self._work, item)
            self._pending.start()

    def close(self) -> None:
        if thread := self._pending:
            self._pending = None
            thread.wait(cancel=True)


def stop_if_cancelled() -> None:
    """Unwind prefetched work that is no longer wanted. Long work calls this often."""
    if isinstance(thread := threading.current_thread(), _PrefetchThread) and thread.cancelled:
        raise SystemExit  # no `except Exception` catches it


class _PrefetchThread(threading.Thread, Generic[T, R]):
    """A daemon, since `concurrent.futures` would wait at exit for a read that never returns."""

    def __init__(self, work: Callable[[T], R], item: T) -> None:
        super().__init__(name="tokenmill-prefetch", daemon=True)
        self.work, self.item, self.process = work, item, os.getpid()
        self.error: BaseException | None = None
        self.cancelled = False
        self.done = threading.Event()  # `join` forgets a thread if Ctrl-C interrupts it

    def run(self) -> None:
        try:
            self.result = self.work(self.item)
        except BaseException as error:
            self.error = None if self.cancelled else error
        finally:
            self.done.set()

    def wait(self, *, cancel: bool) -> None:
        self.cancelled |= cancel
        if self.is_alive() and self is not threading.current_thread():
            self.join(_JOIN_SECONDS)


def _wait_for_all(*, cancel: bool = False) -> None:
    for _ in range(2):  # a stream's thread may start others while it is waited for
        for thread in threading.enumerate():
            if isinstance(thread, _PrefetchThread):
                thread.wait(cancel=cancel)


os.register_at_fork(before=_wait_for_all)  # a lock that is held in a fork stays locked in the child
atexit.register(_wait_for_all, cancel=True)  # a thread inside a native library could crash the exit
