"""A recipe's keys as one table: its file, over the file that it extends, under any overrides."""

import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeAlias

from tokenmill.errors import TokenmillError, naming
from tokenmill.storage.folder import Location

Keys: TypeAlias = dict[str, Any]
Overrides: TypeAlias = Mapping[str, Any] | None

_LARGEST_FILE = 2**22
_LENGTHS = ("epochs", "steps", "tokens")
# A table under one of these keys is one value, so a later one replaces it whole.
_ONE_VALUE = {"packing", "objective", "shuffle", "global_batch_size", "schedule"}
_ONE_VALUE |= {"sample", "without", "upsample"}
_BY_NAME = {"sources", "caches", "views", "weights", "max_epochs"}  # their keys are users' names
# The key that a value stands for, when it is written without its table.
_SHORT_FOR = {"packing": "name", "objective": "name", "sample": "fraction", "without": "where"}
_SHORT_FOR |= {"upsample": "percentile"}
_SHORT_FOR |= {"transforms": "name", "annotate": "name", "sources": "path"}
_OF_THE_DATA = ("data", "sources", "weights", "schedule")  # a stage with caches has its own
_ADDED_UP = ("view", "select", "where", "without", "transforms")  # a stage's adds to these
_KEY_PART = r"""\s*(?:"([^"]*)"|'([^']*)'|([^."'=]+?))\s*"""


class Written(str):
    """A string of a recipe. It knows its file's folder, in case it is a path."""

    folder: Path


def located(where: str, value: Any) -> str:
    """A URL as it is, or a path made absolute."""
    if not isinstance(value, Written) or not value or "\0" in value:
        raise TokenmillError(f"{where} must be a path in quotes, not {value!r}.")
    if "://" in value:
        return str(value)
    return os.path.realpath(value.folder / os.path.expanduser(value))


def written_in(folder: Path, value: Any) -> Any:
    """A value as TOML would give it in a file of this folder."""
    if isinstance(value, str | os.PathLike):
        text = Written(os.fspath(value))
        text.folder = folder
        return text
    if isinstance(value, Mapping):
        return {str(key): written_in(folder, each) for key, each in value.items()}
    if isinstance(value, list | tuple | range):
        return [written_in(folder, each) for each in value]
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    return value


def plain(value: Any) -> Any:
    """The same value, with ordinary strings."""
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(plain, value))
    return str(value) if isinstance(value, str) else value


def as_list(value: Any) -> list[Any]:
    """The values of a key that takes one, or a list of them."""
    return value if isinstance(value, list) else [value]


def read_keys(path: Location, overrides: Overrides = None) -> Keys:
    """The keys of a recipe's file. Paths among the overrides are relative to its folder."""
    file = Path(path).expanduser().absolute()
    return overridden(_extended(file, ()), overrides, file.parent)


def keys_in(text: str, folder: Path) -> Keys:
    try:
        keys: Keys = written_in(folder, tomllib.loads(text))
    except (ValueError, RecursionError) as error:
        raise _not_toml(error) from None
    return keys


def overridden(keys: Keys, overrides: Overrides, folder: Path) -> Keys:
    """The keys, with a new value at each dotted key of `overrides`. None removes a key."""
    if not isinstance(overrides, Mapping | None):
        raise TokenmillError('overrides takes values by key, as in {"weights.web": 0.6}.')
    for dotted, value in (overrides or {}).items():
        with naming(f"The override of {dotted!r}"):
            if not _is_toml(value := written_in(folder, value)) and value is not None:
                raise TokenmillError(f"Give its value as a recipe would, and not as {value!r:.80}.")
            keys = _set(keys, _key_parts(str(dotted)), value, ())
    changed = (dotted for dotted, value in (overrides or {}).items() if value is not None)
    _refuse_hidden(keys, [_key_parts(str(dotted))[0] for dotted in changed])
    return keys


def _refuse_hidden(keys: Keys, changed: Iterable[str]) -> None:
    """Refuse a change to a key that is only the stages' default, if none of them takes it."""
    stages = keys.get("stages")
    if not stages or not isinstance(stages, list) or not all(isinstance(s, dict) for s in stages):
        return
    for key in changed:
        rivals = {key, "data", "sources"} if key in _OF_THE_DATA else {key}
        if key not in _ADDED_UP and all(rivals & stage.keys() for stage in stages):
            raise TokenmillError(
                f"Changing {key} would do nothing, since every stage has its own. Change a "
                f"stage's, as in stages.1.{key}."
            )


def parse_settings(settings: Iterable[str]) -> Keys:
    """The overrides that some `--set KEY=VALUE` flags give."""
    overrides: Keys = {}
    for setting in settings:
        if not (found := re.fullmatch(r"""((?:"[^"]*"|'[^']*'|[^="'])+)=(.*)""", setting, re.S)):
            raise TokenmillError(
                f"Write `--set KEY=VALUE`, as in weights.web=0.6, not {setting!r}."
            )
        key, text = found[1].strip(), found[2].strip()
        overrides.pop(key, None)  # they apply in order
        overrides[key] = toml_value(text) if text else None
    return overrides


def toml_value(text: str) -> Any:
    """A number, `inf`, a [list] or a {table}, as in a recipe. Any other text stands for itself."""
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        if text.lstrip().startswith(("{", "[")):
            raise TokenmillError(
                f'Write {text!r:.80} as in TOML, such as {{name = "windows", stride = 64}}.'
            ) from None
        return text
    return value if _is_toml(value) else text  # a date is likelier to be a folder's name


def _extended(file: Path, later: tuple[Path, ...]) -> Keys:
    if file.resolve() in later:
        raise TokenmillError("It extends itself. Remove one `extends`.")
    try:
        with file.open("rb") as stream:
            data = stream.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise TokenmillError(f"The recipe cannot be read: {error.strerror}.") from None
    if len(data) > _LARGEST_FILE:
        raise TokenmillError("It is larger than 4 MiB, so it is not a recipe.")
    try:
        keys = keys_in(data.decode("utf-8-sig"), file.parent)
    except UnicodeDecodeError as error:
        raise _not_toml(error) from None
    if "extends" not in keys:
        return keys
    base = keys.pop("extends")
    path = Path(located("extends", base))
    with naming(base):
        merged = _merged(_extended(path, (*later, file.resolve())), keys, ())
    if "stages" not in keys:
        _refuse_hidden(merged, keys)
    return merged


def _not_toml(error: Exception) -> TokenmillError:
    return TokenmillError(f"A recipe is TOML, saved as UTF-8, and this is not: {error}.")


def _merged(base: Keys, own: Keys, place: tuple[str, ...]) -> Keys:
    merged = _without_rivals(base, own, place)
    for key, value in own.items():
        inside, earlier = (*place, key), merged.get(key)
        is_one_value = key in _ONE_VALUE and not _has_names(place)
        if isinstance(value, dict) and earlier is not None and not is_one_value:
            earlier = _as_table(earlier, inside)
            if isinstance(earlier, dict) and not (_is_rule(earlier) or _is_rule(value)):
                value = _merged(earlier, value, inside)
        merged[key] = value
    return merged


def _set(container: Any, parts: list[str], value: Any, place: tuple[str, ...]) -> Any:
    """A copy of a table or a list, with a new value at some depth."""
    key: Any = parts[0]
    copy: Any
    rest = parts[1:]
    if isinstance(container, list) and place[-2:-1] != ("sources",):
        if not key.isdecimal() or not 1 <= int(key) <= len(container):
            raise TokenmillError(
                f"{'.'.join(place)} is a list of {len(container)}, counted from 1, so it has no "
                f"entry {key!r}."
            )
        key, copy = int(key) - 1, list(container)
        old = copy[key]
    else:
        copy = _as_table(container, place)
        if not isinstance(copy, dict):
            raise TokenmillError(f"{'.'.join(place)} is not a table, so it has no key {key!r}.")
        # A name with dots in it needs no quotes, if the recipe has it.
        names = (".".join(parts[:n]) for n in range(len(parts), 0, -1))
        key = next((name for name in names if name in copy), key)
        rest = parts[key.count(".") + 1 :] if key != parts[0] else rest
        if value is None and key not in copy:
            raise TokenmillError(f"There is no key {'.'.join((*place, key))!r} to remove.")
        copy = dict(copy) if value is None or rest else _without_rivals(copy, [key], place)
        old = copy.get(key, {})
    if rest:
        copy[key] = _set(old, rest, value, (*place, parts[0] if isinstance(key, int) else key))
    elif value is None:
        del copy[key]
    else:
        copy[key] = value
    return copy


def _without_rivals(table: Keys, new: Iterable[str], place: tuple[str, ...]) -> Keys:
    """A copy of a table, without the keys that some new ones take the place of."""
    gone: set[str] = set()
    if not place or (len(place) == 2 and place[0] == "stages"):
        if not set(_LENGTHS).isdisjoint(new):
            gone |= {*_LENGTHS}
        if "sources" in new:
            gone.add("data")
        if "data" in new:
            gone |= {"sources", "weights", "schedule"}
    return {key: value for key, value in table.items() if key not in gone}


def _as_table(value: Any, place: tuple[str, ...]) -> Any:
    """A value that is short for a table, as that table."""
    if isinstance(value, dict) or not place:
        return value
    outer = place[-2] if len(place) > 1 else ""
    key = _SHORT_FOR.get(outer if outer in ("sources", "transforms", "annotate") else place[-1])
    return {key: value} if key and place[-1] != "sources" else value


def _has_names(place: tuple[str, ...]) -> bool:
    return bool(place) and place[-1] in _BY_NAME


def _is_rule(table: Keys) -> bool:
    return isinstance(table.get("name"), str)


def _key_parts(dotted: str) -> list[str]:
    if not re.fullmatch(rf"{_KEY_PART}(?:\.{_KEY_PART})*", dotted):
        raise TokenmillError('Write its key with dots, as in weights.web or weights."web.en".')
    return ["".join(each) for each in re.findall(rf"{_KEY_PART}(?:\.|$)", dotted)]


def _is_toml(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_toml, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float)
