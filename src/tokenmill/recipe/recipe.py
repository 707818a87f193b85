"""A recipe: a TOML file whose keys are the keywords of `Loader`, `Mixture` and `Stage`.

Values are checked here, and `recipe_data.py` opens the caches that they name.
"""

import functools
import importlib
import inspect
import math
import os
import runpy
import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenmill.errors import TokenmillError, message_of
from tokenmill.load.choices import chosen
from tokenmill.load.loader import Loader
from tokenmill.load.schedule import is_ramp_table
from tokenmill.load.tables import by_step, check_keys, check_place, typed
from tokenmill.option_names import option
from tokenmill.recipe.data import MIXTURE, OPENING, STAGE, VIEWS, loader_keywords
from tokenmill.storage.folder import Location

_RANKS = ("rank", "world_size")
_TYPES = {
    name: parameter.annotation
    for name, parameter in {**inspect.signature(Loader).parameters, **OPENING, **MIXTURE}.items()
    if name not in (*_RANKS, "path")
} | {"stages": Any, **VIEWS}
_OF_A_STAGE = [*STAGE, *MIXTURE, *VIEWS, "split"]
_OF_A_SOURCE = [*OPENING, *VIEWS, "packing", "transforms"]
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
        return Loader(**loader_keywords(keywords), rank=rank, world_size=world_size)


def read_recipe(path: Location, allow_code: bool) -> dict[str, Any]:
    """A recipe's keywords, checked and with Python's values. No cache is opened."""
    with _naming(path):
        file = Path(path).expanduser().absolute()
        keywords = keywords_of(_parse(file), file.parent, allow_code)
        for stage in keywords.get("stages") or [{}]:
            own = stage if stage.keys() & {"data", "sources"} else keywords | stage
            if ("data" in own) == ("sources" in own):
                raise TokenmillError(
                    'It needs either data = "CACHE" for one cache, or a [sources] table for a '
                    "mixture."
                )
            if "data" in own and (unused := [key for key in MIXTURE if key in own]):
                raise TokenmillError(f"{unused[0]} goes with a [sources] table, in place of data.")
            if "sources" in own:
                _check_source_names(own)
        return keywords


def keywords_of(table: Mapping[str, Any], folder: Path, allow_code: bool = False) -> dict[str, Any]:
    """Some of a recipe's keys, as keywords."""
    if ranks := [key for key in _RANKS if key in table]:
        raise TokenmillError(
            f"{ranks[0]} is no part of a recipe, which is the same for every rank. "
            "Pass it to load_recipe."
        )
    return _Values(folder, allow_code).table("", table, _TYPES)


@contextmanager
def _naming(path: Location) -> Iterator[None]:
    try:
        yield
    except TokenmillError as error:
        raise TokenmillError(f"{path}: {message_of(error)}") from None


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


class _Values:
    """Turns a recipe's values into Python's. Paths are relative to `folder`."""

    def __init__(self, folder: Path, allow_code: bool) -> None:
        self._folder, self._allow_code = folder, allow_code

    def table(self, where: str, table: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
        check_keys(table, known, where)
        if "steps" in table and table.get("epochs", math.inf) != math.inf:
            raise TokenmillError("epochs and steps both say how long the run is. Give one of them.")
        return {k: self._value(f"{where}.{k}".lstrip("."), k, v) for k, v in table.items()}

    def _value(self, where: str, key: str, value: Any) -> Any:
        match key:
            case "data" | "path" | "index_dir" | "attributes_dir":
                return _located(where.removesuffix(".path"), value, self._folder)
            case "sources":
                if not (sources := typed(where, value, dict[str, Any])):
                    raise TokenmillError(
                        '[sources] is empty. List caches under it, as in web = "CACHE".'
                    )
                return {
                    name: self._source(f"{where}.{name}", name, sources[name]) for name in sources
                }
            case "stages" if isinstance(value, dict):
                raise TokenmillError("Begin each stage with [[stages]], in double brackets.")
            case "stages":
                stages = enumerate(typed(where, value, list[dict[str, Any]]), 1)
                return [self.table(f"stages.{n}", stage, _OF_A_STAGE) for n, stage in stages]
            case "without" if isinstance(value, dict):
                return self.table(where, value, VIEWS)
            case "packing" | "objective":
                return self._chosen(key, value)
            case "transforms":
                return [self._chosen("transform", each) for each in typed(where, value, list[Any])]
            case "shuffle":
                return value if isinstance(value, dict) else typed(where, value, bool)
            case "global_batch_size" if isinstance(value, dict):
                return value if is_ramp_table(value) else by_step(where, value, int)
            case "global_batch_size":
                return typed(where, value, int)
            case "schedule":
                return by_step(where, value, dict[str, float])
            case "weights" | "max_epochs" if isinstance(value, dict):
                for name in (name for name in value if not isinstance(value[name], int | float)):
                    check_place(f"{where}.{name}", name)
                return typed(where, value, _TYPES[key])
            case "allow_repeats":
                return typed(where, value, bool)
            case "epochs":
                return value if value == math.inf else typed(where, value, int)
            case _:
                return typed(where, value, _TYPES[key])

    def _source(self, where: str, name: str, value: Any) -> dict[str, Any]:
        if not isinstance(value, str | dict):
            check_place(where, name)
        table = value if isinstance(value, dict) else {"path": value}
        if "path" not in table:
            raise TokenmillError(
                f"{where} must be a cache's path, or a table with a path. A name with a dot in it "
                'needs quotes, as in "web.en" = "caches/web".'
            )
        return self.table(where, table, _OF_A_SOURCE)

    def _chosen(self, key: str, value: Any) -> Any:
        """A packing, objective or transform: its name, or a table of its name and options."""
        table = value if isinstance(value, dict) else {"name": value}
        if not isinstance(name := table.get("name"), str) or ":" not in name:
            return chosen(key, table)
        if self._allow_code is not True:
            raise TokenmillError(
                f"The {key} {name!r} is Python code, which loading would run. If you trust it, "
                f"pass {option('allow_code', True)}."
            )
        return _from_code(name, {k: v for k, v in table.items() if k != "name"}, self._folder)


def _located(where: str, value: Any, folder: Path) -> str:
    if not isinstance(value, str) or not value or "\0" in value:
        raise TokenmillError(f"{where} must be a path in quotes, not {value!r}.")
    return value if "://" in value else os.path.realpath(folder / os.path.expanduser(value))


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


def _check_source_names(table: Mapping[str, Any]) -> None:
    by_source = {key: table.get(key) for key in ("weights", "max_epochs")}
    if isinstance(table.get("schedule"), dict):
        by_source |= {f"schedule.{step}": entry for step, entry in table["schedule"].items()}
    for where, numbers in by_source.items():
        if isinstance(numbers, dict):
            check_keys(numbers, table["sources"], where)
