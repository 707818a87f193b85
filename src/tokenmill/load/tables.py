"""Checking tables of settings, as recipes, flags and Python's dicts give them."""

import difflib
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import msgspec

from tokenmill.errors import TokenmillError

# In TOML, one of these that comes after a [table]'s heading is read as a key of that table.
_TOP_KEYS = {"data", "seq_len", "global_batch_size", "packing", "transforms", "objective", "layout"}
_TOP_KEYS |= {"extras"}
_TOP_KEYS |= {
    "position_offset",
    "shuffle",
    "seed",
    "epochs",
    "steps",
    "tokens",
    "drop_last",
    "split",
}
_TOP_KEYS |= {"storage_options", "verify_checksums", "index_dir", "max_epochs", "allow_changes"}


def arguments(
    where: str, function: Callable[..., Any], table: dict[str, Any], given: Collection[str]
) -> dict[str, Any]:
    """A table as a function's keywords, but for those that the caller sees to."""
    parameters = inspect.signature(function).parameters
    check_keys(table, [*given, *(name for name in parameters if name not in given)], where)
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in table:
            named = "".join(f'{key} = "{table[key]}", ' for key in given)
            raise TokenmillError(
                f"This {where} needs {name}. Give it as a table: {{{named}{name} = ...}}."
            )
    return {
        key: typed(f"{where}.{key}", value, parameters[key].annotation)
        for key, value in table.items()
        if key not in given
    }


def typed(where: str, value: Any, kind: Any) -> Any:
    """Refuses such values as "false", which Python would take for true."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        if isinstance(value, dict) and "$[...]" in str(error):  # msgspec does not name the key
            if len(value) > 1:
                for key in value:
                    typed(where, {key: value[key]}, kind)
            where += f".{next(iter(value))}"
        problem = str(error).partition(" - at ")[0].replace(" | null", "").replace("`", "")
        problem = problem.replace("object", "table")
        raise TokenmillError(f"{where} has the wrong type. {problem}.") from None


def by_step(where: str, value: Any, kind: Any) -> dict[int, Any]:
    schedule: dict[int, Any] = {}
    for key, entry in typed(where, value, dict[str, Any]).items():
        check_place(f"{where}.{key}", key)
        digits = key.replace("_", "")
        if not digits.isdecimal() or len(digits) > 18 or int(digits) in schedule:
            raise TokenmillError(
                f"The keys of {where} are the steps from which each entry holds, each given once. "
                f"{key!r} is not one."
            )
        schedule[int(digits)] = typed(f"{where}.{key}", entry, kind)
    return schedule


def check_keys(table: Mapping[str, Any], known: Collection[str], where: str = "") -> None:
    for key in table:
        if key not in known:
            spelled = f"{where}.{key}".removeprefix(".")
            check_place(spelled, key)
            raise TokenmillError(f"There is no key {spelled!r}. {suggestion(key, known)}")


def check_place(where: str, key: str) -> None:
    if key in _TOP_KEYS and where != key:
        raise TokenmillError(
            f"{key} is read as {where}, since it comes after a [table]'s heading. "
            "Move it above the first table."
        )


def suggestion(word: str, known: Collection[str]) -> str:
    """The known word that was probably meant, or else some of them."""
    if close := difflib.get_close_matches(word.lower(), known, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"The choices are: {', '.join(list(known)[:40])}{', ...' * (len(known) > 40)}."
