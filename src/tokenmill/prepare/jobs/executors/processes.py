"""Worker processes on this machine.

They are fresh interpreters: `fork` deadlocks once torch or tokenizers has started threads, and
`multiprocessing`'s `spawn` runs the user's script again unless it has a `__main__` guard. Only a
process with one thread and no open file, such as the command, forks to spare the imports.

loky solves both too, but failed the tests and the benchmark: its workers outlive a parent that gets
SIGKILL, its resource tracker then warns of leaked semaphores, and it takes twice as long to start.
"""

import ctypes
import gc
import mmap
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from itertools import islice
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import recv_handle, send_handle
from typing import IO, Any, NoReturn

import cloudpickle

from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.prepare.jobs.executors.base import Executor, Listener, R, T, call, usable_cores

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
_LEAST_SHARED, _ALIGNMENT = 2**16, 64  # bytes


class ProcessExecutor(Executor):
    def __init__(self, workers: int, preload: str, gpus: Sequence[str] = ()) -> None:
        """The workers take any `gpus` in turn."""
        self.workers, self._preload, self._gpus = workers, preload, gpus
        self._processes: dict[Connection, subprocess.Popen[bytes] | _Fork] = {}
        self._start()

    def _start(self) -> None:
        forks = not self._gpus and _can_fork()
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
                    env=os.environ | self._environment(len(self._processes)),
                )

    def _environment(self, worker: int) -> dict[str, str]:
        if not self._gpus:
            return _ENVIRONMENT
        # There are more cores than GPUs, and a tokenizer needs several to keep one busy.
        return {
            "OMP_NUM_THREADS": "1",
            "RAYON_NUM_THREADS": str(max(usable_cores() // self.workers, 1)),
            "CUDA_VISIBLE_DEVICES": self._gpus[worker % len(self._gpus)],
        }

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
        waiting, shared = enumerate(units), list[memoryview]()
        packed = pack(function, shared)
        busy: dict[Connection, int] = {}

        def assign(connection: Connection, *, first: bool = False) -> None:
            for number, unit in islice(waiting, 1):
                busy[connection] = number
                with suppress(ConnectionError):  # a dead worker is reported by `_receive`
                    connection.send(((packed, spans) if first else None, pack(unit)))
                    if first and file:
                        send_handle(connection, file.fileno(), None)

        self._start()
        try:
            with _in_a_file(shared) as (file, spans):
                for connection in self._processes:
                    assign(connection, first=True)
            while busy:
                for connection in set(busy).intersection(wait(busy)):
                    kind, value = self._receive(connection)
                    if kind == "error":
                        raise value
                    if kind == "event":
                        listen(busy[connection], value)
                    else:
                        number = busy.pop(connection)
                        assign(connection)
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
    if "torch" in sys.modules:  # it has chosen its threads already, and would use every core
        return False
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


def pack(value: object, shared: list[memoryview] | None = None) -> bytes:
    """A pickle. With `shared`, large read-only arrays go there, so that workers can share them."""

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        data = buffer.raw()
        if shared is None or not data.readonly or len(data) < _LEAST_SHARED:
            return True
        shared.append(data)
        return False

    try:
        return bytes(cloudpickle.dumps(value, 5, stays_inside))
    except (pickle.PicklingError, TypeError) as error:
        raise TokenmillError(
            f"The settings cannot be sent to a worker process: {error}. Have your function open "
            f"such things on its first call, or pass {option('workers', 1)}."
        ) from None


@contextmanager
def _in_a_file(buffers: list[memoryview]) -> Iterator[tuple[IO[bytes] | None, list[slice]]]:
    """A nameless file of any buffers, which lasts while a worker maps it, and where each lies."""
    if not buffers:
        yield None, []
        return
    with tempfile.TemporaryFile() as file:
        spans = []
        try:
            for buffer in buffers:
                start = file.seek(file.tell() + -file.tell() % _ALIGNMENT)
                spans.append(slice(start, start + file.write(buffer)))
            file.flush()
        except OSError as error:
            raise TokenmillError(
                f"Cannot write what the workers share in {tempfile.gettempdir()}: {error}. Make "
                "room there, or name another folder in the variable TMPDIR."
            ) from error
        yield file, spans


def _unpack(packed: bytes, spans: list[slice], connection: Connection) -> Any:
    """A function from `pack`. If it has shared arrays, their file comes next on the connection."""
    if not spans:
        return pickle.loads(packed)
    with open(recv_handle(connection), "rb") as file:
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return pickle.loads(packed, buffers=[data[span] for span in spans])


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
                    packed, spans = new_function
                    function = _unpack(packed, spans, connection)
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
