"""Parsing a recipe's keys into a `Recipe`. Keys and types are checked; no cache is opened."""

import functools
import importlib
import inspect
import math
import runpy
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from tokenmill.errors import TokenmillError, naming
from tokenmill.load.choices import chosen
from tokenmill.load.mixtures.rules import rule_of
from tokenmill.load.ordering.orders import BlockShuffle
from tokenmill.load.schedule import Ramp, is_ramp_table
from tokenmill.load.tables import check_keys, check_place, from_table, keys_of, typed
from tokenmill.option_names import option
from tokenmill.recipe.document_lists import read_document_list
from tokenmill.recipe.resolving import Resolver
from tokenmill.recipe.schema import (
    Recipe,
    SampleTable,
    SourceTable,
    StageTable,
    Table,
    UpsampleTable,
    ViewTable,
    Weights,
)
from tokenmill.recipe.stamps import require_prepared
from tokenmill.recipe.variants import Keys, Overrides, read_keys, written_in
from tokenmill.storage.folder import Location

T = TypeVar("T", bound=Table)


def read_recipe(path: Location, overrides: Overrides = None, *, allow_code: bool = False) -> Recipe:
    """The recipe in a file, whose `[caches]` must have been prepared."""
    with naming(str(path)):
        return parse_recipe(resolve(read_keys(path, overrides), str(path)), allow_code=allow_code)


def resolve(keys: Keys, name: str) -> Keys:
    """A recipe's keys, standing alone. This refuses caches that are not as it describes them."""
    resolver = Resolver(keys, name)
    require_prepared(resolver.caches, resolver.used)
    return dict(resolver.keys)


def parse_recipe(resolved: Keys, *, allow_code: bool = False, needs_data: bool = True) -> Recipe:
    """A whole recipe, from its resolved keys."""
    recipe = _parse(resolved, allow_code)
    for stage in recipe.stages or ((StageTable(),) if needs_data else ()):
        _check_data(stage if stage.names_caches else recipe.amended(stage))
    return recipe


def parse_keys(keys: Mapping[str, Any], folder: Path, *, allow_code: bool = False) -> Recipe:
    """Any of a recipe's top-level keys, as TOML gives them. Paths are relative to `folder`."""
    return _parse(Resolver(written_in(folder, keys), "").keys, allow_code)


def _parse(keys: Keys, allow_code: bool) -> Recipe:
    for key in ("rank", "world_size"):
        if key in keys:
            raise TokenmillError(
                f"{key} is no part of a recipe, which is the same for every rank. "
                "Pass it to load_recipe."
            )
    check_keys(keys, [*(key for key in keys_of(Recipe) if key != "takes"), "caches", "extends"])
    parser = _Parser(allow_code)
    for name, view in typed("views", keys.get("views", {}), dict[str, dict[str, Any]]).items():
        parser.table(ViewTable, f"views.{name}", view)
    return parser.table(Recipe, "", keys)


@dataclass(frozen=True)
class _Parser:
    """Turns resolved values into the schema's. `where` is a value's dotted key, for messages."""

    allow_code: bool

    def table(self, kind: type[T], where: str, table: Mapping[str, Any]) -> T:
        types = {field.name: field.type for field in fields(kind) if field.name != "takes"}
        check_keys(table, types, where)
        if "steps" in table and table.get("epochs", math.inf) != math.inf:
            raise TokenmillError("epochs and steps both say how long the run is. Give one of them.")
        prefix = f"{where}." if where else ""
        return kind(
            **{key: self._value(prefix + key, key, table[key], types[key]) for key in table}
        )

    def _value(self, where: str, key: str, value: Any, field_type: Any) -> Any:
        """The value of a field. Most are written in TOML as the schema types them."""
        is_table = isinstance(value, dict)
        match key:
            case "data" | "path" if value == []:
                where = where.removesuffix(".path")
                raise TokenmillError(f"{where} is an empty list. A union needs at least one cache.")
            case "data" | "path":
                return tuple(value) if isinstance(value, list) else value
            case "view":
                tables = typed(where, value, list[dict[str, Any]])
                return tuple(self.table(ViewTable, where, each) for each in tables)
            case "select" if isinstance(value, str):
                return (read_document_list(value),)
            case "sources":
                return self._sources(where, value)
            case "stages":
                return self._stages(where, value)
            case "select":
                return (typed(where, value, list[int]),)
            case "where":
                return (typed(where, value, str),)
            case "without" if is_table:
                return (self.table(ViewTable, where, value),)
            case "without":
                return (ViewTable(where=(typed(where, value, str),)),)
            case "sample" if is_table:
                return from_table(SampleTable, where, value)
            case "sample":
                return SampleTable(fraction=typed(where, value, float))
            case "upsample" if is_table:
                return from_table(UpsampleTable, where, value)
            case "upsample":
                return UpsampleTable(percentile=typed(where, value, str))
            case "packing" | "objective":
                return self._chosen(key, value)
            case "transforms":
                return [self._chosen("transform", each) for each in typed(where, value, list[Any])]
            case "shuffle" if is_table:
                return from_table(BlockShuffle, where, value)
            case "shuffle":
                return typed(where, value, bool)
            case "global_batch_size" if is_ramp_table(value):
                return from_table(Ramp, where, value)
            case "global_batch_size" if is_table:
                return _by_step(where, value, int)
            case "global_batch_size":
                return typed(where, value, int)
            case "schedule":
                entries = _by_step(where, value, dict[str, Any]).items()
                return {step: _weights(f"{where}.{step}", entry) for step, entry in entries}
            case "weights":
                return _weights(where, value)
            case "max_epochs" if is_table:
                return _by_source(where, value)
            case "epochs" if "sources." not in where:
                return value if value == math.inf else typed(where, value, int)
            case _:
                return typed(where, value, field_type)

    def _stages(self, where: str, value: Any) -> tuple[StageTable, ...]:
        if isinstance(value, dict):
            raise TokenmillError("Begin each stage with [[stages]], in double brackets.")
        numbered = enumerate(typed(where, value, list[dict[str, Any]]), 1)
        return tuple(self.table(StageTable, f"{where}.{n}", stage) for n, stage in numbered)

    def _sources(self, where: str, value: Any) -> dict[str, SourceTable]:
        sources = typed(where, value, dict[str, Any])
        if not sources:
            raise TokenmillError('[sources] is empty. List caches under it, as in web = "CACHE".')
        return {name: self._source(f"{where}.{name}", name, sources[name]) for name in sources}

    def _source(self, where: str, name: str, value: Any) -> SourceTable:
        if not isinstance(value, dict):
            check_place(where, name)
            raise TokenmillError(f"{where} must be a path in quotes, not {value!r}.")
        if ("path" in value) == ("sources" in value):
            raise TokenmillError(
                f"{where} must be a cache's path, or a table with either a path or sources. "
                'A name with a dot in it needs quotes, as in "web.en" = "caches/web".'
            )
        source = self.table(SourceTable, where, value)
        _check_mixture(source, f"{where}.")
        return source

    def _chosen(self, key: str, value: Any) -> Any:
        """A packing, objective or transform, from its name or a table of its name and options."""
        table = value if isinstance(value, dict) else {"name": value}
        name = table.get("name")
        if not isinstance(name, str) or ":" not in name:
            return chosen(key, table)
        if self.allow_code is not True:
            raise TokenmillError(
                f"The {key} {name!r} is Python code, which loading would run. If you trust it, "
                f"pass {option('allow_code', True)}."
            )
        return _from_code(name, {k: v for k, v in table.items() if k != "name"})


def _weights(where: str, value: Any) -> Weights:
    return rule_of(where, value) or _by_source(where, value)


def _by_source(where: str, value: Any) -> dict[str, float]:
    for name, number in typed(where, value, dict[str, Any]).items():
        if not isinstance(number, int | float):
            check_place(f"{where}.{name}", name)
    numbers: dict[str, float] = typed(where, value, dict[str, float])
    return numbers


def _by_step(where: str, value: Any, entry_type: Any) -> dict[int, Any]:
    """A table whose keys are steps."""
    schedule: dict[int, Any] = {}
    for key, entry in typed(where, value, dict[str, Any]).items():
        check_place(f"{where}.{key}", key)
        digits = key.replace("_", "")
        if not digits.isdecimal() or len(digits) > 18 or int(digits) in schedule:
            raise TokenmillError(
                f"The keys of {where} are the steps from which each entry holds, each given once. "
                f"{key!r} is not one."
            )
        schedule[int(digits)] = typed(f"{where}.{key}", entry, entry_type)
    return schedule


def _from_code(reference: str, options: dict[str, Any]) -> Any:
    """An instance of a user's class, or a user's function with its options bound."""
    place, _, name = reference.rpartition(":")
    try:
        if place.endswith(".py"):
            found = runpy.run_path(place).get(name)
        else:
            found = getattr(importlib.import_module(place), name, None)
        if isinstance(found, type):
            return found(**options)
        if found is not None and options:
            inspect.signature(found).bind(None, **options)  # fail now, and not at the first batch
            return functools.partial(found, **options)
    except Exception as error:
        raise TokenmillError(f"Loading {reference} raised {error!r}.") from error
    if found is None:
        raise TokenmillError(f"{place} defines no {name}.")
    return found


def _check_data(stage: Recipe | StageTable) -> None:
    """Check that a stage has one cache or a mixture."""
    if (stage.data is None) == (stage.sources is None):
        raise TokenmillError(
            'It needs either data = "CACHE" for one cache, or a [sources] table for a mixture.'
        )
    _check_mixture(stage)


def _check_mixture(table: Recipe | StageTable | SourceTable, prefix: str = "") -> None:
    """Check that a mixture's keys name its sources, and that only a mixture has them."""
    if table.sources is not None and (misplaced := list(table.given("groups", "upsample"))):
        raise TokenmillError(
            f"{prefix}{misplaced[0]} is for one cache or union. Move it into a source with a path."
        )
    if table.sources is None:
        if table.groups is not None:  # their names are known only once the cache is open
            return
        if unused := list(table.given("weights", "schedule", "max_epochs", "allow_changes")):
            check_place(prefix + unused[0], unused[0])
            raise TokenmillError(
                f"{prefix}{unused[0]} goes with a [{prefix}sources] table, in place of "
                f"{'path' if prefix else 'data'}."
            )
        return
    later = {f"schedule.{step}": weights for step, weights in (table.schedule or {}).items()}
    for key, numbers in (
        {"weights": table.weights, "max_epochs": table.max_epochs} | later
    ).items():
        if isinstance(numbers, dict):
            check_keys(numbers, table.sources, prefix + key)
