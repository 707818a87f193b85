"""Worker processes on this machine.

They are fresh interpreters: `fork` deadlocks once torch or tokenizers has started threads, and
`multiprocessing`'s `spawn` runs the user's script again unless it has a `__main__` guard. Only a
process with one thread and no open file, such as the command, forks to spare the imports.

loky solves both too, but failed the tests and the benchmark: its workers outlive a parent that gets
SIGKILL, its resource tracker then warns of leaked semaphores, and it takes twice as long to start.
"""

import ctypes
import gc
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from importlib import import_module
from itertools import islice
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

import cloudpickle

from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.prepare.jobs.executors.base import Executor, Listener, R, T, call

# Ctrl-C reaches the whole process group, and only the parent should answer it.
_START = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[3:]; "
    f"from {__name__} import serve; serve(int(sys.argv[1]), sys.argv[2].split())"
)
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
# Otherwise glibc hands back each large buffer, and faults its pages in again for the next.
_MALLOC_OPTIONS = {-3: 32 * 2**20, -1: 128 * 2**20}  # M_MMAP_THRESHOLD and M_TRIM_THRESHOLD


class ProcessExecutor(Executor):
    def __init__(self, workers: int, preload: str) -> None:
        self.workers, self._preload = workers, preload
        self._processes: dict[Connection, subprocess.Popen[bytes] | _Fork] = {}
        self._start()

    def _start(self) -> None:
        forks = _can_fork()
        while len(self._processes) < self.workers:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                ours.setblocking(True)  # whatever `socket.setdefaulttimeout` says
                theirs.setblocking(True)
                if forks:
                    self._processes[Connection(ours.detach())] = _Fork(theirs.fileno())
                    continue
                arguments = [str(theirs.fileno()), self._preload, *map(str, sys.path)]
                self._processes[Connection(ours.detach())] = subprocess.Popen(
                    [sys.executable, "-c", _START, *arguments],
                    stdin=subprocess.PIPE,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | _ENVIRONMENT,
                )

    def close(self) -> None:
        for process in self._processes.values():
            process.kill()
        for connection, process in self._processes.items():
            process.communicate()
            connection.close()
        self._processes.clear()

    def run(
        self, function: Callable[[T], R], units: Sequence[T], listen: Listener
    ) -> Generator[tuple[int, R], None, None]:
        waiting, packed = enumerate(units), pack(function)
        busy: dict[Connection, int] = {}

        def assign(connection: Connection, new_function: bytes | None) -> None:
            for number, unit in islice(waiting, 1):
                busy[connection] = number
                with suppress(ConnectionError):  # a dead worker is reported by `_receive`
                    connection.send((new_function, pack(unit)))

        self._start()
        try:
            for connection in self._processes:
                assign(connection, packed)
            while busy:
                for connection in set(busy).intersection(wait(busy)):
                    kind, value = self._receive(connection)
                    if kind == "error":
                        raise value
                    if kind == "event":
                        listen(busy[connection], value)
                    else:
                        number = busy.pop(connection)
                        assign(connection, None)
                        yield number, value
        finally:
            if busy:  # their results must not reach a later run
                self.close()

    def _receive(self, connection: Connection) -> Any:
        try:
            return connection.recv()
        except (EOFError, OSError):
            code = self._processes[connection].wait()
        how = f"by {signal.Signals(-code).name}" if code < 0 else f"with exit status {code}"
        raise TokenmillError(
            f"A worker process died, ended {how}. If memory ran out, pass a smaller "
            f"{option('workers')}. Run the command again: finished work is kept."
        )


def _can_fork() -> bool:
    """Whether a child would share nothing with this process but its standard streams."""
    try:
        threads, files = (sorted(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd"))
    except OSError:  # not Linux
        return False
    # The fourth file is the listing's own. A parent that ignores SIGCHLD cannot wait for a child.
    waits = signal.getsignal(signal.SIGCHLD) == signal.SIG_DFL
    return len(threads) == 1 and files == ["0", "1", "2", "3"] and waits


class _Fork:
    """A forked worker, with the methods of `Popen` that the executor uses."""

    def __init__(self, descriptor: int) -> None:
        self._code: int | None = None
        watched, self._held = os.pipe()
        for stream in sys.stdout, sys.stderr:  # or the child might write the same again
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            self._pid = os.fork()
            if not self._pid:
                self._serve(descriptor, watched, blocked)
        finally:
            os.close(watched)
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    @staticmethod
    def _serve(descriptor: int, watched: int, blocked: Iterable[int]) -> NoReturn:
        """The child never returns to its parent's code."""
        code = 1
        try:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
            gc.freeze()  # collecting the parent's objects would copy their pages
            os.dup2(watched, 0)
            for other in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, descriptor}:
                with suppress(OSError):  # the listing's own is closed already
                    os.close(other)
            os.environ.update(_ENVIRONMENT)
            serve(descriptor, [])
            code = 0
        except SystemExit as error:  # a user's function asked for it
            code = error.code if isinstance(error.code, int) else 1
        finally:
            os._exit(code)

    def kill(self) -> None:
        if self._code is None:
            os.kill(self._pid, signal.SIGKILL)

    def wait(self) -> int:
        if self._code is None:
            self._code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        return self._code

    def communicate(self) -> None:
        os.close(self._held)
        self.wait()


def pack(value: object) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except (pickle.PicklingError, TypeError) as error:
        raise TokenmillError(
            f"The settings cannot be sent to a worker process: {error}. Have your function open "
            f"such things on its first call, or pass {option('workers', 1)}."
        ) from None


def serve(descriptor: int, preload: list[str]) -> None:
    """A worker's life: run each unit that arrives, and send back what happens."""
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with suppress(AttributeError):  # only glibc has it
        for setting in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(*setting)
    for module in preload:
        import_module(module)
    with suppress(EOFError, ConnectionError), Connection(descriptor) as connection:
        while True:
            new_function, unit = connection.recv()
            try:
                if new_function:
                    function = pickle.loads(new_function)
                result = call(function, pickle.loads(unit), lambda e: connection.send(("event", e)))
            except (TokenmillError, OSError, MemoryError) as error:
                connection.send(("error", error))
            except Exception:
                connection.send(("error", RuntimeError(f"In a worker:\n{traceback.format_exc()}")))
            else:
                connection.send(("result", result))


def _die_with_parent() -> None:
    os.read(0, 1)  # the parent never writes, and the pipe closes however it ends
    os._exit(1)
