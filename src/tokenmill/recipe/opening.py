"""Opening what a recipe describes: its caches, views, mixtures and stages, and its loader."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations_with_replacement
from typing import Any, TypeAlias, cast

from tokenmill.cache.cache import Cache, open_cache
from tokenmill.errors import TokenmillError, naming
from tokenmill.load.config import LoaderSettings, in_stage, stage_configs
from tokenmill.load.loader import Loader, cursor_of
from tokenmill.load.mixtures.mixture import Mixture
from tokenmill.load.run.run import Run
from tokenmill.load.source import Source
from tokenmill.load.stages.stage import Stage
from tokenmill.load.tables import keys_of
from tokenmill.recipe.parsing import parse_recipe, resolve
from tokenmill.recipe.resolving import as_text
from tokenmill.recipe.schema import CachePath, Recipe, SourceTable, Takes, ViewTable
from tokenmill.recipe.upsampling import awaits_takes, grouped_and_upsampled, takes_of
from tokenmill.recipe.variants import read_keys
from tokenmill.storage.folder import Location

# A table, then the mixtures that hold it, and last its stage.
_Tables: TypeAlias = Sequence[Recipe | SourceTable]

_OPEN_CACHE_KEYS = ("split", "attributes_dir", "storage_options", "verify_checksums")


def load_recipe(
    path: Location,
    *,
    overrides: Mapping[str, Any] | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    allow_code: bool = False,
) -> Loader:
    """The loader that a TOML file describes. Paths in it are relative to the file.

    It starts no build. If the recipe has `[caches]`, `prepare_recipe` must have made them.

    Args:
        path: The recipe's file.
        overrides: New values by dotted key, as if they were written in the file, such as
            `{"weights.web": 0.6, "stages.2.steps": 500}`. None removes a key.
        rank: This process's data-parallel rank. Left out, it is found as `Loader` finds it.
        world_size: The number of data-parallel ranks.
        allow_code: Run the Python code that the recipe names. Otherwise such a recipe is refused.
    """
    with naming(str(path)):
        keys = read_keys(path, overrides)
        resolved = resolve(keys, str(path))
        settings = loader_settings(parse_recipe(resolved, allow_code=allow_code))
        loader = Loader(**vars(settings), rank=rank, world_size=world_size)
    cursor_of(loader).recipe = as_text(resolved, keys.get("caches"))
    return loader


def loader_settings(recipe: Recipe) -> LoaderSettings:
    """The settings of a recipe's loader, with its caches opened."""
    return settings_with(with_takes(recipe), _open_data)


def settings_with(recipe: Recipe, open_data: Callable[[Recipe], Any]) -> LoaderSettings:
    """The same, with the data that a function gives for each stage."""
    for key in ("seq_len", "global_batch_size"):
        if not all(each.given(key) for each in recipe.by_stage()):
            raise TokenmillError(f"{key} is missing. Add it above the first [table].")

    by_stage, stages = recipe.by_stage(), []
    for number, stage in enumerate(recipe.stages):
        with in_stage(number, len(recipe.stages)):
            data = open_data(by_stage[number])
        own = {key: value for key, value in stage.given(*keys_of(Stage)).items() if key != "data"}
        stages.append(Stage(data, **own))

    # The loader gets caches that are already open, and so none of the keys for opening them.
    keys = [key for key in keys_of(LoaderSettings) if key not in ("data", *_OPEN_CACHE_KEYS)]
    return LoaderSettings(data=stages or open_data(recipe), **recipe.given(*keys))


def with_takes(recipe: Recipe) -> Recipe:
    """The recipe, with a budget from its run for each `upsample` that has no `tokens`."""
    by_stage = recipe.by_stage()
    if not any(map(awaits_takes, by_stage)):
        return recipe
    run = Run(stage_configs(loader_settings(replace(recipe, takes=Takes({}, {})))))
    takes = takes_of(run, by_stage)
    stages = (replace(stage, takes=own) for stage, own in zip(recipe.stages, takes, strict=False))
    return replace(recipe, takes=takes[0], stages=tuple(stages))


def open_sources(stage: Recipe) -> Mapping[Any, Cache]:
    """The caches or views of a recipe of one stage, by name. That of `data` has the name None."""
    data = _open_table([stage], stage.data, None)
    if not isinstance(data, Mixture):
        return {None: data}
    as_written = (each for name in stage.sources or () for each in data.groups.get(name, [name]))
    return {name: data.sources[name] for name in as_written} | data.sources


def _open_data(stage: Recipe) -> Cache | Mixture:
    is_one_cache = stage.data is not None and stage.groups is None
    if is_one_cache and isinstance(stage.max_epochs, int | float):
        raise TokenmillError(
            "max_epochs caps only sources, and this stage has data. Give it sources, or move "
            "max_epochs into the stages that have them."
        )
    return _open_table([stage], stage.data, None)


def _open_table(tables: _Tables, path: CachePath | None, name: str | None) -> Cache | Mixture:
    """What the first of these tables stands for, given its path and its whole name."""
    table, stage = tables[0], cast(Recipe, tables[-1])
    if path is not None:
        by_epochs = any(each.epochs for each in tables[:-1])
        return grouped_and_upsampled(_open_cache(path, tables), table, stage, name, by_epochs)
    sources = {
        key: Source(
            _open_table([each, *tables], each.path, key if name is None else f"{name}/{key}"),
            packing=each.packing,
            transforms=each.transforms or (),
            epochs=each.epochs,
        )
        for key, each in (table.sources or {}).items()
    }
    return Mixture(sources, **table.given("weights", "schedule", "max_epochs", "allow_changes"))


def _open_cache(path: CachePath, tables: _Tables) -> Cache:
    """A cache, under the view of each table in turn."""
    view = whole = open_cache(path, **opening_keywords(tables))
    views = [each for table in tables for each in table.in_order()]
    for earlier, later in combinations_with_replacement(views, 2):
        _refuse_nested_samples(earlier, later)
    for table in tables:
        view = _view(view, table, whole)
    return view


def opening_keywords(tables: _Tables) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    for table in reversed(tables):
        keywords |= table.given(*_OPEN_CACHE_KEYS)
    return keywords


def _view(view: Cache, table: ViewTable, whole: Cache) -> Cache:
    for named in table.view:
        view = _view(view, named, whole)
    for documents in table.select:
        view = view.select(documents)
    for condition in table.where:
        view = view.where(condition)
    if table.sample is not None:
        view = view.sample(**table.sample.given())
    for other in table.without:
        view = view.without(_view(whole, other, whole))
    if table.repeat is not None:
        view = view.repeat(table.repeat)
    return view


def _refuse_nested_samples(earlier: ViewTable, later: ViewTable) -> None:
    """A `without` table chooses from the whole cache, so its sample knows of no earlier one."""
    removed = (each for table in later.without for each in table.in_order())
    if (draw := _unseeded_draw(earlier)) and draw in map(_unseeded_draw, removed):
        raise TokenmillError(
            "sample and the sample under without both have no seed, so they favour the same "
            "documents, and too few would be left. Write sample = {fraction = F, seed = 1} "
            "for an independent one, or seed = 0 to keep it as it is."
        )


def _unseeded_draw(table: ViewTable) -> str | None:
    """What a table's sample hashes, if it has no seed."""
    if table.sample is None or table.sample.seed is not None:
        return None
    key = table.sample.key or "document"
    return (key if isinstance(key, str) else ",".join(key)).replace(" ", "").lower()
