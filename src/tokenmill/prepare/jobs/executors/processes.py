"""Worker processes on this machine.

They are fresh interpreters: `fork` deadlocks once torch or tokenizers has started threads, and
`multiprocessing`'s `spawn` runs the user's script again unless it has a `__main__` guard.

loky solves both too, but failed the tests and the benchmark: its workers outlive a parent that gets
SIGKILL, its resource tracker then warns of leaked semaphores, and it takes twice as long to start.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from importlib import import_module
from itertools import islice
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle

from tokenmill.errors import TokenmillError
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
    # Otherwise glibc hands back each large buffer, and faults its pages in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(128 * 2**20),
}


class ProcessExecutor(Executor):
    def __init__(self, workers: int, preload: str) -> None:
        self.workers, self._preload = workers, preload
        self._processes: dict[Connection, subprocess.Popen[bytes]] = {}
        self._start()

    def _start(self) -> None:
        while len(self._processes) < self.workers:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                ours.setblocking(True)  # whatever `socket.setdefaulttimeout` says
                theirs.setblocking(True)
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
            f"A worker process died, ended {how}. If memory ran out, pass a smaller --workers. "
            "Run the command again: finished work is kept."
        )


def pack(value: object) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except (pickle.PicklingError, TypeError) as error:
        raise TokenmillError(
            f"The settings cannot be sent to a worker process: {error}. Have your function open "
            "such things on its first call, or pass workers=1."
        ) from None


def serve(descriptor: int, preload: list[str]) -> None:
    """A worker's life: run each unit that arrives, and send back what happens."""
    threading.Thread(target=_die_with_parent, daemon=True).start()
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
