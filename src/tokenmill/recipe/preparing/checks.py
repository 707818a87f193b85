"""Finding a recipe's mistakes before any work, while its caches may not exist."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tokenmill.cache.cache import open_cache
from tokenmill.cache.stored.attribute_index import BUILT_IN
from tokenmill.cache.views import sql
from tokenmill.errors import TokenmillError, naming, share
from tokenmill.load.batching.exclude import Exclude
from tokenmill.load.config import in_stage, stage_configs
from tokenmill.load.source import CompositeData
from tokenmill.load.tables import suggestion
from tokenmill.prepare.cleaning.pipeline import Cleaning
from tokenmill.recipe.caches import CacheTable
from tokenmill.recipe.opening import opening_keywords, settings_with
from tokenmill.recipe.preparing.calls import Call
from tokenmill.recipe.schema import CachePath, Recipe, SourceTable, ViewTable
from tokenmill.recipe.stamps import StampedCache, caches_at

_EXPRESSION_KEYS = ("where", "by", "join", "best", "score", "on")
_ORDERS = ("random", "length", "characters", "unigram", "count", "position")  # of `reorder`
_ANY = "*"  # among a cache's names: it may have more, from a side file or a function


def check_run(recipe: Recipe, made: Collection[str]) -> None:
    """Check a run's settings, and open those of its caches whose folders are not in `made`."""
    configs = stage_configs(settings_with(recipe, lambda _: CompositeData()))
    for number, (stage, config) in enumerate(zip(recipe.by_stage(), configs, strict=True)):
        with in_stage(number, len(configs)):
            if stage.given("weights", "schedule") and config.epochs is not None:
                raise TokenmillError("A mixture with weights needs steps, tokens or epochs = inf.")
            for label, paths, tables in _sources("data", stage.data, stage, []):
                with naming(label):
                    for path in set(paths).difference(made):
                        open_cache(path, **opening_keywords(tables))
                for table in tables:
                    _check_weights(table)


def _check_weights(table: Recipe | SourceTable) -> None:
    if not isinstance(table.weights, dict):
        return
    for name, source in (table.sources or {}).items():
        may_have_none = source.epochs or source.sources
        if table.weights.get(name, 0 if may_have_none else -1) < 0:
            raise TokenmillError(f"weights needs a number of 0 or more for {name!r}.")


class Attributes:
    """The names of the attributes that each table's caches will have."""

    def __init__(self, tables: Iterable[CacheTable], calls: Mapping[Any, Call]) -> None:
        """Check the steps of some tables, each of which comes after those that it reads."""
        self._names: dict[CacheTable, set[str]] = {}
        for table in tables:
            names = self._names[table] = {*BUILT_IN}
            if not any(step.command != "annotate" for step in table.steps):
                names |= _stored(table)
            for step in table.steps:
                with naming(step.label):
                    self._follow(calls[step], names)

    def check_views(self, recipe: Recipe, used: Mapping[str, CacheTable]) -> None:
        """Check the views of a recipe's run. `used` has the tables that it reads, by folder."""
        every: set[str] = set()
        for stage in recipe.by_stage():
            for label, paths, views in _sources("data", stage.data, stage, []):
                tables = list(map(used.get, paths))
                names = {_ANY} if any(each.attributes_dir for each in views) else set()
                for table in tables:
                    names |= self._names[table] | _stored(table) if table else {_ANY}
                every |= names
                with naming(label):
                    for view in views:
                        _check_view(view, names)
        for transforms in (recipe.transforms, *(stage.transforms for stage in recipe.stages)):
            for each in transforms or ():
                if isinstance(each, Exclude):
                    _require(
                        _names_in([group.documents for group in each.groups]), every, "exclude"
                    )

    def _follow(self, call: Call, names: set[str]) -> None:
        """Check what a step reads, and add what it makes to its table's names."""
        step, keywords = call.step, call.step.keywords
        if step.command != "annotate":
            share("validation_fraction", keywords.get("validation_fraction", 0))
            fields = Cleaning.of(keywords.get("clean")).fields
            if not step.table.reads_files:
                inherited = set[str]().union(*(self._names[t] | _stored(t) for t in step.reads))
                names |= inherited | {f"old_{name}" for name in inherited if "clean" in keywords}
                names |= {_ANY} if step.files or "attributes_dir" in keywords else set()
                _require(fields, names, "clean")
            elif step.command != "import" and not _reads_text(call):
                names.add(_ANY)  # its source is a cache that the recipe does not make
        for key in _EXPRESSION_KEYS:
            if key in keywords and not (key == "by" and keywords[key] in _ORDERS):
                _require(_names_in(keywords[key]), names | _stored(step.table), key)
        names |= {name.lower() for name in call.names} if call.names is not None else {_ANY}
        if "join" in keywords:
            names.add(_ANY)


def _reads_text(call: Call) -> bool:
    options = call.step.table.storage_options
    sources = call.argument if isinstance(call.argument, list) else [call.argument]
    is_cache = (caches_at(each, options) for each in sources if each)
    return call.step.command == "build" and not any(is_cache)


def _stored(table: CacheTable) -> set[str]:
    """The attributes that a table's caches have already, whatever made them."""
    caches = (StampedCache(out, table.storage_options) for out in table.outs())
    return {name for cache in caches for name in cache.attributes}


def _sources(
    label: str, path: CachePath | None, table: Recipe | SourceTable, outer: list[Any]
) -> Iterator[tuple[str, Sequence[str], list[Any]]]:
    """Each cache or union under a table, with all the tables whose views hold for it."""
    if path is not None:
        yield label, [path] if isinstance(path, str) else path, [table, *outer]
    for name, source in (table.sources or {}).items():
        yield from _sources(f"sources.{name}", source.path, source, [table, *outer])


def _check_view(view: ViewTable, names: set[str]) -> None:
    for inner in (*view.view, *view.without):
        _check_view(inner, names)
    expressions: dict[str, Any] = {"where": [*view.where], "repeat": view.repeat}
    if view.sample:
        share("sample", view.sample.fraction)
        expressions["sample"] = view.sample.key
    if isinstance(view, Recipe | SourceTable):
        expressions |= {
            "groups": view.groups,
            "upsample": view.upsample and view.upsample.percentile,
        }
    for key, given in expressions.items():
        _require(_names_in(given), names, key)


def _names_in(given: Any) -> list[str]:
    """The attributes that an SQL expression reads, or a list of them. Other values read none."""
    if isinstance(given, list):
        return [name for each in given for name in _names_in(each)]
    if not isinstance(text := given, str):
        return []
    with sql.deep_recursion():
        parsed = json.loads(sql.serialized(f"1 ORDER BY {text}\n"))
    if parsed["error"]:
        raise TokenmillError(f"{text!r} is not an SQL expression: {parsed['error_message']}.")
    nodes = [node for top in sql.children(parsed) for node in sql.nodes(top)]
    if any(node["class"] == "LAMBDA" for node in nodes):  # its parameters look like attributes
        return []
    return [node["column_names"][0] for node in nodes if node["class"] == "COLUMN_REF"]


def _require(wanted: Sequence[str], names: set[str], key: str) -> None:
    for name in wanted:
        if name.lower() not in names and _ANY not in names:
            known = sorted(each for each in names if not each.startswith("old_"))
            raise TokenmillError(
                f"{key} reads the attribute {name!r}, which no earlier step makes. "
                f"{suggestion(name, known)} Keep a field with `fields`, or add to `annotate`."
            )
