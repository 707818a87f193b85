"""What tokenmill raises and warns with, and the checks and wording that its messages share."""

import importlib
import inspect
import operator
import sys
import warnings
from collections.abc import Collection, Mapping
from numbers import Real
from types import ModuleType
from typing import Any

from tokenmill.option_names import as_flags, as_keywords


class _NamesOptions(Exception):
    """Its text names options as Python's keywords, and the command line asks for them as flags."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        self._written = written = str(self)
        # The message may quote the exception that is being handled, whose text is left as it is.
        parts, quoted = [written], str(cause := sys.exception())
        if isinstance(cause, _NamesOptions):
            self._written = written.replace(quoted, cause._written)
        is_prose = type(cause).__module__.startswith("tokenmill.")  # such as a BadFile's
        if "--" in quoted and (isinstance(cause, _NamesOptions) or not is_prose):
            parts = written.split(quoted)
        if "--" in written:
            self.args = (quoted.join(map(as_keywords, parts)),)

    def __reduce__(self) -> tuple[Any, ...]:
        """Both wordings come back from a worker as they were made."""
        return type(self).__new__, (type(self),), vars(self) | {"args": self.args}


class TokenmillError(_NamesOptions):
    """Base of every error that a user can cause. It says what is wrong, where, and what to do."""


class TokenmillWarning(_NamesOptions, UserWarning):
    """Category of every warning that tokenmill gives."""


def for_command_line(problem: object, keywords: Collection[str]) -> str:
    """The text of an error or a warning, with the flags of a command that takes those keywords."""
    if isinstance(problem, _NamesOptions):
        problem = as_flags(problem._written, keywords)
    return printable(str(problem))


def warn(message: str) -> None:
    warnings.warn(TokenmillWarning(message), stacklevel=3)


def require(module: str, *, purpose: str, extra: str = "", package: str = "") -> ModuleType:
    """Import an optional dependency, or name the extra or the package that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        own = f'`pip install ".[{extra}]"` in tokenmill\'s folder'
        raise TokenmillError(
            f"{purpose} needs the package {error.name}. "
            f"Install it with {own if extra else f'`pip install {package}`'}."
        ) from None


def whole_number(name: str, value: Any, *, least: int) -> int:
    """Return a setting as a plain int, refusing floats, booleans and values that are too small."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise TokenmillError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return operator.index(value)


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise TokenmillError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    return value


def switch(name: str, value: Any) -> bool:
    """Return a setting as a bool, refusing such values as "false", which Python takes for true."""
    if value is not None and (hasattr(value, "__len__") or value not in (True, False)):
        raise TokenmillError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def check_types(function: Any, given: Mapping[str, Any]) -> None:
    """Refuse a value of another type for any keyword that is a switch or a string."""
    for name, kind in inspect.get_annotations(function).items():
        if name in given and kind in (bool, bool | None):
            switch(name, given[name])
        elif (
            name in given and kind in (str, str | None) and not isinstance(given[name], str | None)
        ):
            raise TokenmillError(f"{name} must be a string, not {given[name]!r}.")


def share(name: str, value: Any) -> float:
    """Return a setting as a float, refusing anything but a number from 0 to 1."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise TokenmillError(f"{name} must be a number from 0 to 1, not {value!r}.")
    return float(value)


def differences(old: Mapping[str, Any], new: Mapping[str, Any], unset: str = "None") -> list[str]:
    """A phrase for each setting that has changed."""

    def show(value: Any) -> str:
        return unset if value is None else repr(value)

    return [
        f"{name} was {show(old.get(name))} and is now {show(new.get(name))}"
        for name in sorted({*old, *new})
        if old.get(name) != new.get(name)
    ]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def printable(text: str) -> str:
    """Text with its control characters spelled out, so that a terminal shows and never obeys it."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
