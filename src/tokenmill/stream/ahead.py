"""Making the next item in the background while the caller uses this one."""

import os
import threading
import weakref
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

T = TypeVar("T")
# The maker calls this often. It raises once the work is no longer wanted.
Check = Callable[[], None]

_PATIENCE = 5.0  # seconds; a thread that is stuck in a read ends by itself when that returns


class Ahead(Generic[T]):
    """The items of `make(previous item or None, check)`, each made by a thread of its own.

    No thread idles, so one that is forgotten ends too. A forked child, which inherits no thread,
    calls `make` again to go on after the last item that was taken.
    """

    def __init__(self, make: Callable[[T | None, Check], Generator[T, None, None]]) -> None:
        self._make = make
        self._last: T | None = None
        self._maker: _Maker[T] | None = None

    def take(self) -> T | None:
        """The next item, or None at the end. What the maker raised is raised here."""
        if self._maker is None or self._maker.process != os.getpid():
            self._maker = _Maker(self._make, self._last)
            # This runs at exit too, where a thread inside a native library could crash the process.
            self._stop = weakref.finalize(self, self._maker.stop)
            self._maker.start()
        if (item := self._maker.finish()) is not None:
            self._last = item
            self._maker.start()
        return item

    def close(self) -> None:
        if self._maker:
            self._stop()


class _Unwanted(BaseException):
    """It unwinds the maker, which closes its files."""


class _Maker(Generic[T]):
    def __init__(
        self, make: Callable[[T | None, Check], Generator[T, None, None]], last: T | None
    ) -> None:
        self.process = os.getpid()
        self._items = make(last, self._check)
        self._wanted = True
        self._thread: threading.Thread | None = None
        _makers.add(self)

    def start(self) -> None:
        self._item: T | None = None
        self._error: BaseException | None = None
        self._done = threading.Event()  # `join` forgets a thread if Ctrl-C interrupts it
        self._thread = threading.Thread(target=self._work, name="tokenmill-stream", daemon=True)
        self._thread.start()

    def finish(self) -> T | None:
        self._done.wait()
        self.join()
        if self._error:
            raise self._error
        return self._item

    def stop(self) -> None:
        self._wanted = False
        if self.join() and self.process == os.getpid():
            self._item = None
            self._items.close()

    def join(self) -> bool:
        """Wait for the thread, within a bound, and say whether it has ended."""
        thread = self._thread
        if thread and thread.is_alive() and thread is not threading.current_thread():
            thread.join(_PATIENCE)
        return not (thread and thread.is_alive())

    def _check(self) -> None:
        if not self._wanted:
            raise _Unwanted

    def _work(self) -> None:
        try:
            self._item = next(self._items, None)
        except _Unwanted:
            pass
        except BaseException as error:
            self._error = error
        finally:
            self._done.set()


_makers: "weakref.WeakSet[_Maker[Any]]" = weakref.WeakSet()


def _rest() -> None:
    """A lock that a thread holds during a fork stays locked in the child."""
    for maker in list(_makers):
        maker.join()


os.register_at_fork(before=_rest)
