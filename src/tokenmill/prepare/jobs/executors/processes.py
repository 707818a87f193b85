"""Worker processes on this machine.

They are fresh interpreters: `fork` deadlocks once torch or tokenizers has started threads, and
`multiprocessing`'s `spawn` runs the user's script again unless it has a `__main__` guard.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle

from tokenmill.errors import TokenmillError
from tokenmill.prepare.jobs.executors.base import Event, Executor, Task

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


class Processes(Executor):
    def __init__(self, workers: int, *, preload: Sequence[str] = ()) -> None:
        """Start the workers. They import the modules in `preload` while the caller goes on."""
        self.workers = workers
        self._processes: dict[Connection, subprocess.Popen[bytes]] = {}
        for _ in range(workers):
            ours, theirs = socket.socketpair()
            with ours, theirs:
                ours.setblocking(True)  # whatever `socket.setdefaulttimeout` says
                theirs.setblocking(True)
                arguments = [str(theirs.fileno()), " ".join(preload), *map(str, sys.path)]
                self._processes[Connection(ours.detach())] = subprocess.Popen(
                    [sys.executable, "-c", _START, *arguments],
                    stdin=subprocess.PIPE,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | _ENVIRONMENT,
                )

    def __exit__(self, *_: object) -> None:
        for process in self._processes.values():
            process.kill()
        for connection, process in self._processes.items():
            process.communicate()
            connection.close()
        self._processes.clear()

    def run(self, job: Callable[[Task], Iterable[Event]], tasks: Iterable[Task]) -> Iterator[Event]:
        waiting = iter(tasks)
        busy: set[Connection] = set()
        packed = pack(job)

        def assign(connection: Connection, new_job: bytes | None) -> None:
            busy.discard(connection)
            for task in waiting:
                with suppress(ConnectionError):  # a dead worker is reported by `_receive`
                    connection.send((new_job, task))
                return busy.add(connection)
            return None

        for connection in self._processes:
            assign(connection, packed)
        while busy:
            ready = wait(busy)
            for connection in busy.intersection(ready):
                kind, value = self._receive(connection)
                if kind == "event":
                    yield value
                elif kind == "error":
                    raise value
                else:
                    assign(connection, None)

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


def pack(job: object) -> bytes:
    try:
        return bytes(cloudpickle.dumps(job))
    except (pickle.PicklingError, TypeError) as error:
        raise TokenmillError(
            f"The settings cannot be sent to a worker process: {error}. Have your function open "
            "such things on its first call, or pass workers=1."
        ) from None


def serve(descriptor: int, preload: list[str]) -> None:
    """A worker's life: run each task that arrives, and send back what happens."""
    threading.Thread(target=_die_with_parent, daemon=True).start()
    for module in preload:
        import_module(module)
    with suppress(EOFError, ConnectionError), Connection(descriptor) as connection:
        while True:
            new_job, task = connection.recv()
            try:
                if new_job:
                    job = pickle.loads(new_job)
                for event in job(task):
                    connection.send(("event", event))
            except (TokenmillError, OSError, MemoryError) as error:
                connection.send(("error", error))
            except Exception:
                connection.send(("error", RuntimeError(f"In a worker:\n{traceback.format_exc()}")))
            else:
                connection.send(("done", None))


def _die_with_parent() -> None:
    os.read(0, 1)  # the parent never writes, and the pipe closes however it ends
    os._exit(1)
