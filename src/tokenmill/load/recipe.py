"""A recipe: a TOML file whose keys are the keywords of `Loader` and `Mixture`.

What TOML cannot say directly is spelled thus:

    epochs = inf                                  epochs=None
    global_batch_size = {0 = 64, 1000 = 512}      a schedule, by step
    objective = "masked_lm"                       MaskedLM()
    packing = {name = "windows", stride = 64}     Windows(stride=64)
    transforms = ["mine.py:noise"]                your own code, if the caller allows it
    shuffle = {block_tokens = 65536}              BlockShuffle(block_tokens=65536)
    sources.web = {path = "web", split = "test"}  open_cache("web", split="test")
"""

import difflib
import functools
import importlib
import inspect
import math
import os
import runpy
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from tokenmill.cache.reader import Cache, open_cache
from tokenmill.errors import TokenmillError
from tokenmill.load.choices import CHOICES
from tokenmill.load.loader import Loader
from tokenmill.load.mixture import Mixture
from tokenmill.load.ordering.block_shuffle import BlockShuffle
from tokenmill.storage.folder import Location

_RANKS = ("rank", "world_size")
_MIXTURE = inspect.signature(Mixture).parameters
_OPENING = inspect.signature(open_cache).parameters
_KEYS = {
    name: parameter
    for name, parameter in {**inspect.signature(Loader).parameters, **_MIXTURE}.items()
    if name not in _RANKS
}
_LARGEST_FILE = 2**22


def load_recipe(
    path: Location,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    allow_code: bool = False,
) -> Loader:
    """The loader that a TOML file describes. Paths in it are relative to the file.

    Left out, `rank` and `world_size` come from the variables `RANK` and `WORLD_SIZE`. A recipe
    that names Python code is refused unless `allow_code` is True: loading it then runs that code.
    """
    keywords = read_recipe(path, allow_code)
    with _naming(path):
        return loader_of(keywords, rank, world_size)


def read_recipe(path: Location, allow_code: bool) -> dict[str, Any]:
    """A recipe's keywords, checked and with Python's values. No cache is opened."""
    with _naming(path):
        file = Path(path).expanduser().absolute()
        keywords = keywords_of(_parse(file), file.parent, allow_code)
        if ("data" in keywords) == ("sources" in keywords):
            raise TokenmillError(
                'It needs either data = "CACHE" for one cache, or a [sources] table for a mixture.'
            )
        if keywords.get("sources") == {}:
            raise TokenmillError('[sources] is empty. List caches under it, as in web = "CACHE".')
        if "data" in keywords and (unused := [key for key in _MIXTURE if key in keywords]):
            raise TokenmillError(f"{unused[0]} goes with a [sources] table, in place of data.")
        return keywords


def keywords_of(table: Mapping[str, Any], folder: Path, allow_code: bool = False) -> dict[str, Any]:
    """Some of a recipe's keys, as keywords."""
    if ranks := [key for key in _RANKS if key in table]:
        raise TokenmillError(
            f"{ranks[0]} is no part of a recipe, which is the same for every rank. "
            "Pass it to load_recipe."
        )
    _check_keys(table, _KEYS)
    if "steps" in table and table.get("epochs", math.inf) != math.inf:
        raise TokenmillError("epochs and steps both say how long the run is. Give one of them.")
    if isinstance(table.get("sources"), dict):
        _check_source_names(table)
    return {key: _value(key, value, folder, allow_code) for key, value in table.items()}


def caches_of(keywords: Mapping[str, Any]) -> dict[Any, Cache]:
    """The caches by name. A lone one has the name None."""
    shared = {key: keywords[key] for key in _OPENING if key in keywords}
    sources = keywords.get("sources", {None: {"path": keywords.get("data")}})
    return {name: open_cache(**shared | source) for name, source in sources.items()}


def loader_of(keywords: Mapping[str, Any], rank: int | None, world_size: int | None) -> Loader:
    for key in ("seq_len", "global_batch_size"):
        if key not in keywords:
            raise TokenmillError(f"{key} is missing. Add it above the first [table].")
    rest = {key: value for key, value in keywords.items() if key not in {*_MIXTURE, *_OPENING}}
    if "sources" in keywords:
        if "steps" not in keywords and keywords.get("epochs", 1) is not None:
            raise TokenmillError(
                "A mixture has no epochs, since each source repeats at its own pace. "
                "Set steps, or set epochs to inf for an endless run."
            )
        mixture = {key: keywords[key] for key in _MIXTURE if key in keywords}
        mixture["sources"] = caches_of(keywords)
        rest["data"] = Mixture(**mixture)
    else:
        rest["data"] = caches_of(keywords)[None]
    return Loader(**rest, rank=rank, world_size=world_size)


@contextmanager
def _naming(path: Location) -> Iterator[None]:
    try:
        yield
    except TokenmillError as error:
        raise TokenmillError(f"{path}: {error}") from None


def _parse(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            data = stream.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise TokenmillError(f"The recipe cannot be read: {error.strerror}.") from None
    if len(data) > _LARGEST_FILE:
        raise TokenmillError("It is larger than 4 MiB, so it is not a recipe.")
    try:
        return tomllib.loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise TokenmillError(
            f"A recipe is TOML, saved as UTF-8, and this is not: {error}."
        ) from None


def _value(key: str, value: Any, folder: Path, allow_code: bool) -> Any:
    is_table = isinstance(value, dict)
    match key:
        case "data" | "index_dir":
            return _located(key, value, folder)
        case "sources":
            sources = _typed(key, value, dict[str, Any])
            return {name: _source(f"sources.{name}", sources[name], folder) for name in sources}
        case "packing" | "objective":
            return _chosen(key, value, folder, allow_code)
        case "transforms":
            listed = _typed(key, value, list[Any])
            return [_chosen("transform", each, folder, allow_code) for each in listed]
        case "shuffle":
            return _made(key, BlockShuffle, value) if is_table else _typed(key, value, bool)
        case "global_batch_size":
            return _by_step(key, value, int) if is_table else _typed(key, value, int)
        case "schedule":
            return _by_step(key, value, dict[str, float])
        case "epochs" if value == math.inf:
            return None
        case _:
            return _typed(key, value, _KEYS[key].annotation)


def _source(where: str, value: Any, folder: Path) -> dict[str, Any]:
    if not isinstance(value, str | dict):
        _check_place(where, where.removeprefix("sources."))
    table = value if isinstance(value, dict) else {"path": value}
    if "path" not in table:
        raise TokenmillError(
            f"{where} must be a cache's path, or a table with a path. A name with a dot in it "
            'needs quotes, as in "web.en" = "caches/web".'
        )
    path = _located(where, table["path"], folder)
    return _arguments(where, open_cache, table, given=["path"]) | {"path": path}


def _located(where: str, value: Any, folder: Path) -> str:
    if not isinstance(value, str) or not value or "\0" in value:
        raise TokenmillError(f"{where} must be a path in quotes, not {value!r}.")
    return value if "://" in value else os.path.realpath(folder / os.path.expanduser(value))


def _chosen(key: str, value: Any, folder: Path, allow_code: bool) -> Any:
    """A packing, objective or transform: its name, or a table of its name and options."""
    kinds = CHOICES.get(key, {})
    table = value if isinstance(value, dict) else {"name": value}
    name = table.get("name")
    if isinstance(name, str) and ":" in name:
        if allow_code is not True:
            raise TokenmillError(
                f"The {key} {name!r} is Python code, which loading would run. If you trust it, "
                "pass --allow-code."
            )
        return _from_code(name, {k: v for k, v in table.items() if k != "name"}, folder)
    if not isinstance(name, str) or name not in kinds:
        if not kinds:
            raise TokenmillError(f'A {key} is named as "FILE.py:NAME" or "MODULE:NAME".')
        if name is None:
            raise TokenmillError(f"The table {key} needs a name: one of {', '.join(kinds)}.")
        raise TokenmillError(f"There is no {key} {name!r}. {suggestion(str(name), kinds)}")
    return _made(key, kinds[name], table, given=["name"])


def _from_code(reference: str, options: dict[str, Any], folder: Path) -> Any:
    """An instance of a user's class, or a function with its options bound."""
    place, _, name = reference.rpartition(":")
    try:
        if place.endswith(".py"):
            found = runpy.run_path(_located(reference, place, folder)).get(name)
        else:
            found = getattr(importlib.import_module(place), name, None)
        if isinstance(found, type):
            return found(**options)
        if found is not None and options:
            inspect.signature(found).bind(None, **options)
            return functools.partial(found, **options)
    except Exception as error:
        raise TokenmillError(f"Loading {reference} raised {error!r}.") from error
    if found is None:
        raise TokenmillError(f"{place} defines no {name}.")
    return found


def _made(where: str, kind: type, table: dict[str, Any], given: Collection[str] = ()) -> Any:
    return kind(**_arguments(where, kind, table, given))


def _arguments(
    where: str, function: Callable[..., Any], table: dict[str, Any], given: Collection[str]
) -> dict[str, Any]:
    """A table as a function's keywords, but for those that the caller sees to."""
    parameters = inspect.signature(function).parameters
    _check_keys(table, [*given, *(name for name in parameters if name not in given)], where)
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in table:
            raise TokenmillError(
                f"This {where} needs {name}. Give it as a table: "
                f'{{name = "{table["name"]}", {name} = ...}}.'
            )
    return {
        key: _typed(f"{where}.{key}", value, parameters[key].annotation)
        for key, value in table.items()
        if key not in given
    }


def _by_step(where: str, value: Any, kind: Any) -> dict[int, Any]:
    schedule: dict[int, Any] = {}
    for key, entry in _typed(where, value, dict[str, Any]).items():
        _check_place(f"{where}.{key}", key)
        digits = key.replace("_", "")
        if not digits.isdecimal() or len(digits) > 18 or int(digits) in schedule:
            raise TokenmillError(
                f"The keys of {where} are the steps from which each entry holds, each given once. "
                f"{key!r} is not one."
            )
        schedule[int(digits)] = _typed(f"{where}.{key}", entry, kind)
    return schedule


def _typed(where: str, value: Any, kind: Any) -> Any:
    """Refuses such values as "false", which Python would take for true."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        if isinstance(value, dict) and "$[...]" in str(error):  # msgspec does not name the key
            if len(value) > 1:
                for key in value:
                    _typed(where, {key: value[key]}, kind)
            where += f".{next(iter(value))}"
        problem = str(error).partition(" - at ")[0].replace(" | null", "").replace("`", "")
        problem = problem.replace("object", "table")
        raise TokenmillError(f"{where} has the wrong type. {problem}.") from None


def _check_keys(table: Mapping[str, Any], known: Collection[str], where: str = "") -> None:
    for key in table:
        if key not in known:
            spelled = f"{where}.{key}".removeprefix(".")
            _check_place(spelled, key)
            raise TokenmillError(f"There is no key {spelled!r}. {suggestion(key, known)}")


def _check_source_names(table: Mapping[str, Any]) -> None:
    by_source = {key: table.get(key) for key in ("weights", "max_epochs")}
    if isinstance(table.get("schedule"), dict):
        by_source |= {f"schedule.{step}": entry for step, entry in table["schedule"].items()}
    for where, numbers in by_source.items():
        if isinstance(numbers, dict):
            _check_keys(numbers, table["sources"], where)


def _check_place(where: str, key: str) -> None:
    if key in _KEYS:
        raise TokenmillError(
            f"{key} is read as {where}, since it comes after a [table]'s heading. "
            "Move it above the first table."
        )


def suggestion(word: str, known: Collection[str]) -> str:
    """The known word that was probably meant, or else some of them."""
    if close := difflib.get_close_matches(word.lower(), known, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"The choices are: {', '.join(list(known)[:30])}{', ...' * (len(known) > 30)}."
