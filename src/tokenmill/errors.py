"""What tokenmill raises and warns with, and the checks and wording that its messages share."""

import functools
import importlib
import inspect
import math
import operator
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from fractions import Fraction
from numbers import Real
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

from tokenmill.option_names import as_flags, as_keywords, option_name

P = ParamSpec("P")
R = TypeVar("R")


class _Problem(Exception):
    """An error or a warning. `str` names options as keywords; `message` keeps the placeholders."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        self.message = str(self)
        if (text := as_keywords(self.message)) != self.message:
            self.args = (text,)

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickle without calling `__init__`, whose parameters differ among the subclasses."""
        return type(self).__new__, (type(self),), vars(self) | {"args": self.args}


class TokenmillError(_Problem):
    """Base of every error that a user can cause. It says what is wrong, where, and what to do."""


class TokenmillWarning(_Problem, UserWarning):
    """Category of every warning that tokenmill gives."""


def message_of(problem: object) -> str:
    """The text of any exception, with its placeholders, for quoting in another message."""
    return problem.message if isinstance(problem, _Problem) else str(problem)


def for_command_line(problem: object, keywords: Collection[str]) -> str:
    """The text of an error or a warning, for a command that takes those keywords as flags."""
    return printable(as_flags(message_of(problem), keywords))


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Put a place, such as a file or a stage, before the message of any `TokenmillError`."""
    try:
        yield
    except TokenmillError as error:
        raise TokenmillError(f"{place}: {message_of(error)}") from None


def warn(message: str) -> None:
    warnings.warn(TokenmillWarning(message), stacklevel=3)


def require(module: str, *, purpose: str, extra: str = "", package: str = "") -> ModuleType:
    """Import an optional dependency, or say how to install it.

    The command names the package itself, so it works however tokenmill was installed. `package` is
    for one that is not named like its module.
    """
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        wanted = package or module.partition(".")[0]
        also = f", or install tokenmill with its extra [{extra}]" if extra else ""
        raise TokenmillError(
            f"{purpose} needs the package {error.name}. "
            f"Install it with `pip install {wanted}`{also}."
        ) from None


def _must_be(name: str, wanted: str, value: object) -> TokenmillError:
    """The error for a wrong value. `name` is a keyword, or a phrase that describes the setting."""
    subject = option_name(name) if name.isidentifier() else name
    return TokenmillError(f"{subject} must be {wanted}, not {value!r}.")


def whole_number(name: str, value: Any, *, least: int) -> int:
    """Return a setting as a plain int, refusing floats, booleans and values that are too small."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise _must_be(name, f"a whole number of at least {least}", value)
    return operator.index(value)


def above_zero(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise TokenmillError(f"{name} must be a number above 0, not {value!r}.")
    return float(value)


def count_of_tokens(value: Any) -> int:
    """Return a number of tokens as an int. It may be written as "1.5B"."""
    text = str(value).replace("_", "").strip().upper()
    if found := re.fullmatch(r"(\d{1,20}\.?\d{0,20}(?:E\+?\d\d?)?) ?([KMBT]?)", text):
        count = Fraction(found[1]) * 1000 ** " KMBT".index(found[2] or " ")
        if count.denominator == 1 and 0 < count < 2**60:
            return int(count)
    raise TokenmillError(
        f'tokens must be a whole number, or one such as "500M", "1.5B" or "8T", not {value!r}.'
    )


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise _must_be(name, f"one of {', '.join(choices)}", value)
    return value


def switch(name: str, value: Any) -> bool:
    """Return a setting as a bool, refusing such values as "false", which Python takes for true."""
    if value is not None and (hasattr(value, "__len__") or value not in (True, False)):
        raise _must_be(name, "True or False", value)
    return bool(value)


def check_types(function: Any, given: Mapping[str, Any]) -> None:
    """Refuse a value of another type for any keyword that is a switch or a string."""
    for name, kind in inspect.get_annotations(function).items():
        if name in given and kind in (bool, bool | None):
            switch(name, given[name])
        elif (
            name in given and kind in (str, str | None) and not isinstance(given[name], str | None)
        ):
            raise _must_be(name, "a string", given[name])


def checks_keywords(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function to refuse a value of another type for any switch or string."""

    @functools.wraps(function)
    def checked(*arguments: P.args, **keywords: P.kwargs) -> R:
        check_types(function, inspect.signature(function).bind(*arguments, **keywords).arguments)
        return function(*arguments, **keywords)

    return checked


def share(name: str, value: Any) -> float:
    """Return a setting as a float, refusing anything but a number from 0 to 1."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise _must_be(name, "a number from 0 to 1", value)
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
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def printable(text: str) -> str:
    """Text with its control characters spelled out, so that a terminal shows and never obeys it."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
