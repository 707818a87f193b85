"""The user's own cleaning step."""

import importlib
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.prepare.cleaning.code_digest import code_digest
from tokenmill.prepare.cleaning.steps import RecordStep
from tokenmill.prepare.sources.records import BadRecord, ReadOptions

_REFERENCE = re.compile(r"(.+):(\w+)@(.+)")


class CleaningFunction:
    """Your own step for `clean=`: a function from a record to its new text, or None to drop it.

    The record is a dict whose text field holds the text as earlier steps left it. The function must
    always give the same result for the same record. A cache knows it by `name`, `version` and its
    code. Change the version when its results change for another reason, such as a new model.

    The code is a hash of the function's bytecode, and of your own functions, classes, constants and
    patterns that it refers to. So another minor version of Python changes it too.
    """

    def __init__(
        self, function: Callable[[dict[str, Any]], str | None], *, name: str, version: str | int
    ) -> None:
        if not callable(function):
            raise TokenmillError(f"A CleaningFunction needs a function, not {function!r}.")
        if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
            raise TokenmillError(f"A function's name must be one word, not {name!r}.")
        if not isinstance(version, str | int) or not str(version).strip():
            raise TokenmillError(f"A function's version must be text or a number, not {version!r}.")
        self._function = function
        self._identity = f"function:{name}@{version}"

    def __repr__(self) -> str:
        return f"<CleaningFunction {self._identity.removeprefix('function:')}>"


def step_of(given: CleaningFunction) -> RecordStep:
    return RecordStep(
        given._identity, partial(_apply, given), reads_fields=True, code=digest_of(given._function)
    )


def _apply(
    given: CleaningFunction, text: str, fields: dict[str, Any], options: ReadOptions
) -> str | BadRecord | None:
    try:
        result = given._function(_with_text(fields, options.field, text))
    except (MemoryError, TokenmillError):
        raise
    except Exception as error:
        # A bad record's message is stored in the cache, which holds no path.
        frame = traceback.extract_tb(error.__traceback__)[-1]
        line = f"{Path(frame.filename).name}:{frame.lineno}"
        failure = f"{given._identity} raised {error!r:.300} at {line}"
        if isinstance(error, OSError | ImportError):  # not this record's fault, so never skipped
            raise TokenmillError(f"{failure}. Finished work is kept.") from error
        return BadRecord(failure)
    if not isinstance(result, str | None):
        return BadRecord(
            f"{given._identity} returned a {type(result).__name__}, not a string or None"
        )
    try:
        (result or "").encode()
    except UnicodeEncodeError:
        return BadRecord(f"{given._identity} returned text with a lone surrogate")
    return result


def named_function(reference: str) -> CleaningFunction:
    function, name, version = referenced_function(reference)
    return CleaningFunction(function, name=name, version=version)


def referenced_function(reference: str) -> tuple[Callable[[Any], Any], str, str]:
    """The function, name and version of `FILE.py:NAME@VERSION` or `MODULE:NAME@VERSION`."""
    if not (match := _REFERENCE.fullmatch(reference)):
        raise TokenmillError("Write function:FILE.py:NAME@VERSION or function:MODULE:NAME@VERSION.")
    place, name, version = match.groups()
    try:
        source = Path(place).read_bytes() if place.endswith(".py") else None
    except OSError as error:
        raise TokenmillError(f"Cannot read {place}: {error.strerror}.") from None
    _load(place, source, name)
    # The file's source travels to the workers, which may be on other machines.
    return _ReferencedFunction(place, source, name), name, version


@dataclass(frozen=True)
class _ReferencedFunction:
    place: str
    source: bytes | None
    name: str

    def __call__(self, argument: Any) -> Any:
        return _load(self.place, self.source, self.name)(argument)


def digest_of(function: Callable[[Any], Any]) -> str:
    """A hash of the code that a function runs, whether it was passed or referenced."""
    if isinstance(function, _ReferencedFunction):
        function = _load(function.place, function.source, function.name)
    return code_digest(function)


def _load(place: str, source: bytes | None, name: str) -> Any:
    if not callable(function := getattr(_module(place, source), name, None)):
        raise TokenmillError(f"{place} has no function {name}.")
    return function


@cache
def _module(place: str, source: bytes | None) -> ModuleType:
    try:
        if source is None:
            return importlib.import_module(place)
        module = ModuleType(f"_tokenmill_cleaning_{Path(place).stem}")
        module.__file__, sys.modules[module.__name__] = place, module
        exec(compile(source, place, "exec"), vars(module))
        return module
    except Exception as error:
        raise TokenmillError(f"Importing {place} raised {error!r}.") from error


def _with_text(record: Mapping[str, Any], field: str, text: str) -> dict[str, Any]:
    head, dot, rest = field.partition(".")
    if dot and isinstance(record.get(head), Mapping):
        return {**record, head: _with_text(record[head], rest, text)}
    return {**record, field: text}
