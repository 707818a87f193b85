"""Checking tables of settings, as recipes, flags and Python's dicts give them."""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import MISSING, fields
from typing import Any, TypeVar

import msgspec

from tokenmill.errors import TokenmillError

T = TypeVar("T")

# In TOML, one of these that comes after a [table]'s heading is read as a key of that table.
_TOP_KEYS = {
    *("data", "split", "storage_options", "verify_checksums", "index_dir"),
    *("seq_len", "global_batch_size", "packing", "transforms", "objective"),
    *("layout", "extras", "position_offset", "shuffle", "seed"),
    *("epochs", "steps", "tokens", "drop_last", "max_epochs", "allow_changes"),
}


def keys_of(kind: Any) -> list[str]:
    """The names of a dataclass's fields."""
    return [field.name for field in fields(kind)]


def from_table(kind: type[T], where: str, table: Mapping[str, Any], *, named: bool = False) -> T:
    """A dataclass from a table of its fields. A `named` table also has a `name`, which chose it."""
    known = {field.name: field for field in fields(kind)}  # type: ignore[arg-type]
    check_keys(table, ["name", *known] if named else known, where)
    values = {}
    for key, field in known.items():
        if key in table:
            values[key] = typed(f"{where}.{key}", table[key], field.type)
        elif field.default is MISSING:
            name = f'name = "{table["name"]}", ' if named else ""
            raise TokenmillError(
                f"This {where} needs {key}. Give it as a table: {{{name}{key} = ...}}."
            )
    return kind(**values)


def typed(where: str, value: Any, kind: Any) -> Any:
    """The value, if it has this type. So "false" is refused, which Python would take for true."""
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


def check_keys(table: Mapping[str, Any], known: Collection[str], where: str = "") -> None:
    """Refuse a key that is not known, and suggest the one that was meant."""
    for key in table:
        if key not in known:
            spelled = f"{where}.{key}".removeprefix(".")
            check_place(spelled, key)
            raise TokenmillError(f"There is no key {spelled!r}. {suggestion(key, known)}")


def check_place(where: str, key: str) -> None:
    """Refuse a top-level key that has slipped into a table."""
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
