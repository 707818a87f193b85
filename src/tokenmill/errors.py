"""What tokenmill raises and warns with, and the checks and wording that its messages share."""

import importlib
import operator
import warnings
from collections.abc import Collection, Mapping
from numbers import Real
from types import ModuleType
from typing import Any


class TokenmillError(Exception):
    """Base of every error that a user can cause. It says what is wrong, where, and what to do."""


class TokenmillWarning(UserWarning):
    """Category of every warning that tokenmill gives."""


def warn(message: str) -> None:
    warnings.warn(message, TokenmillWarning, stacklevel=3)


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise TokenmillError(
            f"{purpose} needs the package {error.name}. "
            f'Install it with `pip install ".[{extra}]"` in tokenmill\'s folder.'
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
