"""A hash of a user's function, so that work is not reused after the function has been edited.

It covers the function's bytecode, and the functions, classes, constants and patterns that it
refers to, at any depth. So it describes the code that runs, whatever its file says by now, and
comments and layout do not count. It does not cover installed libraries, or data that is read from
files: the user's version stands for those.
"""

import dis
import functools
import re
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

from tokenmill.cache.stored.manifest import checksum, to_json

_PLAIN = str | bytes | int | float | complex | range | None
_CODE = FunctionType, re.Pattern
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")

# What a running program changes in place, such as a counter or a memo, is state and not code. So
# a process hashes each mutable object once. The object is kept, or another could take its `id`.
_FIRST_SEEN: dict[int, tuple[object, str]] = {}


def code_digest(function: object) -> str:
    return _Hasher(getattr(function, "__module__", None)).digest(function)


def data_digest(value: object) -> str:
    """A hash of all that an object holds now, as it would be pickled."""
    return _DataHasher(type(value).__module__).digest(value)


class _Hasher:
    def __init__(self, module: str | None) -> None:
        # The package that holds the function is the user's own, even if it is installed.
        self._package = (module or "").partition(".")[0]
        self._visited: set[int] = set()

    def digest(self, value: Any) -> str:
        return checksum(to_json(self._describe(value)))

    def _describe(self, value: Any) -> Any:
        if isinstance(value, _PLAIN):
            return ascii(value)
        if isinstance(value, PurePath):  # the folder differs between machines
            return ascii(value.name)
        if isinstance(value, re.Pattern):
            return [ascii(value.pattern), int(value.flags)]
        if isinstance(value, tuple):
            return self._each(value)
        if isinstance(value, frozenset):
            return sorted(self._each(value))
        if isinstance(value, CodeType):
            return [(step.opname, self.digest(step.argval)) for step in dis.get_instructions(value)]
        if isinstance(value, functools.partial):
            return self._each([value.func, value.args, *value.keywords.items()])
        if isinstance(value, MethodType):
            return self._each([value.__func__, value.__self__])
        if isinstance(value, property):
            return self._describe(value.fget)
        if isinstance(value, functools.cached_property):
            return self._describe(value.func)
        if isinstance(value, FunctionType | type | ModuleType):
            return self._definition(value)
        if (wrapped := _wrapped(value)) is not None:  # as by `functools.cache`
            return self._describe(wrapped)
        if isinstance(value, BuiltinFunctionType | MethodDescriptorType):  # as a pattern's `sub`
            return [value.__qualname__, self.digest(getattr(value, "__self__", None))]
        return [self._definition(type(value)), self._state(value)]

    def _each(self, values: Iterable[Any]) -> list[str]:
        return [self.digest(value) for value in values]

    def _definition(self, value: Any) -> Any:
        if isinstance(value, ModuleType) or id(value) in self._visited:
            return value.__name__
        if not self._is_users(value):
            return [value.__name__, self.digest(_wrapped(value))]
        self._visited.add(id(value))
        if isinstance(value, type):
            # Python adds names of its own to a class, some of them only once it has been pickled.
            members = [
                (name, member)
                for name, member in vars(value).items()
                if isinstance(member, FunctionType) or not name.startswith("_") or name.isupper()
            ]
            return self._each([*members, *value.__bases__])
        defaults = [value.__defaults__, *(value.__kwdefaults__ or {}).items()]
        return self._each([value.__code__, *defaults, *self._cells(value), *self._globals(value)])

    def _cells(self, function: FunctionType) -> list[Any]:
        """The enclosing variables. Those that hold data count as state."""
        cells = [cell for cell in function.__closure__ or () if cell != CellType()]
        return [cell.cell_contents if callable(cell.cell_contents) else cell for cell in cells]

    def _globals(self, function: FunctionType) -> list[Any]:
        """The global values that a function reads, also those in the user's other modules."""
        steps = list(_instructions(function.__code__))
        assigned = {step.argval for step in steps if step.opname == "STORE_GLOBAL"}
        names = dict.fromkeys(step.argval for step in steps if step.opcode in dis.hasname)
        read = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
        found = [
            function.__globals__.get(name)
            for name in dict.fromkeys(read)
            if name not in assigned and not name.startswith("__")
        ]
        for value in found:  # it grows, so that `package.module.function` is reached
            if isinstance(value, ModuleType) and self._is_users(value):
                members = [vars(value)[name] for name in names if name in vars(value)]
                found += [each for each in members if not any(each is old for old in found)]
        return found

    def _state(self, value: Any) -> list[str]:
        """A mutable object's data as it was first seen, and the code that it holds now."""
        if id(value) in self._visited:
            return []
        self._visited.add(id(value))
        if isinstance(value, CellType):
            parts = [value.cell_contents]
        elif isinstance(value, dict):
            parts = [part for pair in value.items() for part in pair]
        elif isinstance(value, list | set):
            parts = list(value)
        elif self._is_users(type(value)):
            parts = list(getattr(value, "__dict__", {}).values())
        else:
            return []
        if id(value) not in _FIRST_SEEN:
            _FIRST_SEEN[id(value)] = value, ""  # in case it holds itself
            hasher = _Hasher(self._package)
            data = hasher._each(part for part in parts if not isinstance(part, _CODE))
            data = sorted(data) if isinstance(value, set) else data
            _FIRST_SEEN[id(value)] = value, checksum(to_json(data))
        code = self._each(part for part in parts if isinstance(part, _CODE))
        return [_FIRST_SEEN[id(value)][1], *(sorted(code) if isinstance(value, set) else code)]

    def _is_users(self, value: FunctionType | type | ModuleType) -> bool:
        if isinstance(value, FunctionType):
            name, path = value.__globals__.get("__name__", ""), value.__code__.co_filename
        else:
            name = value.__name__ if isinstance(value, ModuleType) else value.__module__
            path = getattr(sys.modules.get(name), "__file__", None) or ""
        package = name.partition(".")[0]
        if package == "tokenmill" or (package in sys.stdlib_module_names and _is_standard(path)):
            return False
        is_installed = {"site-packages", "dist-packages"} & {*PurePath(path).parts}
        return package == self._package or not is_installed


class _DataHasher(_Hasher):
    def __init__(self, module: str | None) -> None:
        super().__init__(module)
        self._held: dict[int, object] = {}  # kept, or another could take its `id`

    def _describe(self, value: Any) -> Any:
        if isinstance(value, bytes):
            return checksum(value)
        if isinstance(value, PurePath):
            return ascii(value)
        if isinstance(value, FunctionType | type | ModuleType):
            return _Hasher(self._package).digest(value)
        return super()._describe(value)

    def _state(self, value: Any) -> list[str]:
        if id(value) in self._held:
            return [str(list(self._held).index(id(value)))]
        self._held[id(value)] = value
        if isinstance(value, dict):
            return self._each(value.items())
        if isinstance(value, list):
            return self._each(value)
        if isinstance(value, set):
            return sorted(self._each(value))
        try:
            reduced = value.__reduce_ex__(2)
        except TypeError:  # such as a lock or an open file, which holds no setting
            return []
        if isinstance(reduced, str):
            return [reduced]
        return self._each([*reduced[1:3], *(list(items or ()) for items in reduced[3:5])])


def _is_standard(path: str) -> bool:
    return not path or path.startswith((_STANDARD_LIBRARY, "<frozen"))


def _wrapped(value: Any) -> Any:
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    return None if isinstance(value, type) else getattr(value, "__dict__", {}).get("__wrapped__")


def _instructions(code: CodeType) -> Iterable[dis.Instruction]:
    """Those of a function, and of the functions and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
