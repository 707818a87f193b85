"""Kernels: plain loops over arrays, which numba compiles to machine code on their first call.

Importing a module of kernels does not import numba. numba keeps the machine code in the
`__pycache__` beside the source, or in the user's cache directory if the install is read-only, or
where `NUMBA_CACHE_DIR` says. If none can be written, each process compiles for itself.

When you write a kernel:

- It checks no index. Test it with `NUMBA_BOUNDSCHECK=1`.
- It is compiled again for each dtype, and for read-only or strided arrays.
- Import other modules' kernels, numbers and small tables by name, and pass the rest as arguments.
  A change to anything else outside its file would not be noticed, and old machine code would run.
- A helper that takes an array and has a loop counts references at each call. Keep it off hot paths.
- `int` keeps an integer's width there, so widen with `np.int64`.
- Mixing `np.uint64` with a signed number gives a float or a signed number, so make every term of
  a hash a `np.uint64`.
"""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, cached_property, update_wrapper
from importlib import import_module
from numbers import Number
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenmill.patching import replaced

Bytes: TypeAlias = NDArray[np.uint8]
Records: TypeAlias = NDArray[Any]  # of a structured dtype, whose fields a kernel reads by name
F = TypeVar("F", bound=Callable[..., Any])

_LARGEST_CONSTANT = 2**12  # bytes of a table that a kernel may read as a global
_ANNOUNCE = ContextVar("announce", default=False)  # whether to say so if compiling starts


def kernel(function: F) -> F:
    """Compile a module-level function. Python and other kernels can call it."""
    return cast(F, _Kernel(function, inlined=False))


def inline(function: F) -> F:
    """Compile a module-level function into each kernel that calls it. Python runs it as it is."""
    return cast(F, _Kernel(function, inlined=True))


@contextmanager
def compiling(*, progress: bool) -> Iterator[None]:
    """Say on standard error if the kernels that are called inside have to be compiled.

    A job calls its kernels here on a small input, before its workers start. Forked workers then
    inherit the machine code, and others on this machine read it from the disk.
    """
    outer = _ANNOUNCE.set(progress)
    try:
        yield
    finally:
        _ANNOUNCE.reset(outer)


class _Kernel:
    """A function that becomes a numba dispatcher when it is first used."""

    def __init__(self, function: Any, *, inlined: bool) -> None:
        self._function, self._inlined = function, inlined
        self._was_called = False
        update_wrapper(self, function)

    def __call__(self, *arguments: Any) -> Any:
        if self._inlined:
            return self._function(*arguments)
        if self._was_called:
            return self.dispatcher(*arguments)
        # numba would first import every package that extends it, such as Awkward. No kernel needs
        # them, and numba still loads them for anyone else's function.
        core, self._was_called = _numba().core, True
        without_extensions = replaced(core.entrypoints, "init_all", lambda: None)
        with core.compiler_lock.global_compiler_lock, without_extensions:
            return self.dispatcher(*arguments)

    def __reduce__(self) -> str:
        return str(self._function.__name__)  # a worker imports it

    @cached_property
    def dispatcher(self) -> Any:
        numba, function = _numba(), self._function
        options = {"error_model": "numpy"}
        if self._inlined:
            return numba.njit(function, forceinline=True, **options)
        # numba names its files after the function, and notices changes only to the function's file.
        function.__qualname__ = f"{function.__name__}_{_version(function.__module__)}"
        try:
            return numba.njit(function, nogil=True, cache=True, **options)
        except RuntimeError:  # there is no folder that it can write to
            return numba.njit(function, nogil=True, **options)


@cache
def _numba() -> Any:
    """numba, set up to let kernels call each other and to announce compiling."""
    import numba
    from numba.core import event

    class Announcer(event.Listener):
        def on_start(self, _: object) -> None:
            if _ANNOUNCE.get():
                _ANNOUNCE.set(False)
                print("Compiling for this machine, only this once", file=sys.stderr, flush=True)

        def on_end(self, _: object) -> None:
            pass

    api: Any = numba
    api.core.event.register("numba:compile", Announcer())
    api.extending.typeof_impl.register(_Kernel, lambda callee, _: api.typeof(callee.dispatcher))
    return api


@cache
def _version(module_name: str) -> str:
    """A digest of all that decides the machine code of a module's kernels."""
    from llvmlite.binding import get_host_cpu_name

    # Unlike machines that share a folder would otherwise race for the same file names.
    parts = [get_host_cpu_name(), os.environ.get("NUMBA_BOUNDSCHECK", "")]
    module = import_module(module_name)
    parts += [inspect.getsource(module), inspect.getsource(sys.modules[__name__])]
    for value in vars(module).values():
        if isinstance(value, _Kernel) and value.__module__ != module_name:
            parts.append(_version(value.__module__))
        elif isinstance(value, Number):
            parts.append(repr(value))
        elif isinstance(value, np.ndarray) and value.nbytes <= _LARGEST_CONSTANT:
            parts.append(value.tobytes().hex())
    return xxhash.xxh3_64_hexdigest(repr(parts).encode())


@inline
def mixed(value: np.uint64) -> np.uint64:
    """What `randomness.mix` gives for one value."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@kernel
def drop_repeats(ascending: NDArray[np.uint64]) -> int:
    """Move the distinct values to the front, and return how many there are."""
    count = min(len(ascending), 1)
    for value in ascending[1:]:
        is_new = value != ascending[count - 1]
        ascending[count] = value
        count += is_new
    return count


@inline
def eight_bytes(data: Bytes, start: int) -> np.uint64:
    """Eight bytes as a little-endian number. The compiler makes this one read."""
    value = np.uint64(0)
    for byte in range(8):
        value |= np.uint64(data[np.uint64(start + byte)]) << np.uint64(8 * byte)
    return value


@inline
def put_sixteen_bytes(out: Bytes, start: int, first: np.uint64, second: np.uint64) -> None:
    """Store two numbers as `eight_bytes` reads them. The compiler makes each one write."""
    for byte in range(8):
        out[np.uint64(start + byte)] = np.uint8(first >> np.uint64(8 * byte))
    for byte in range(8):
        out[np.uint64(start + 8 + byte)] = np.uint8(second >> np.uint64(8 * byte))


@inline
def append_bytes(out: Bytes, size: int, more: Bytes) -> int:
    """Copy `more` to `out` from `size` on, and return where it ends."""
    target = out[size : size + len(more)]
    for place in range(len(more)):  # much faster in numba than assigning to the slice
        target[place] = more[place]
    return size + len(more)
