"""From a recipe's keywords to the caches, views, mixtures and stages that they describe."""

import inspect
from collections.abc import Mapping
from typing import Any

from tokenmill.cache.cache import Cache, open_cache
from tokenmill.errors import TokenmillError
from tokenmill.load.config import in_stage
from tokenmill.load.mixtures.mixture import Mixture
from tokenmill.load.sampling.source import Source
from tokenmill.load.stages.stage import Stage
from tokenmill.load.tables import arguments

MIXTURE = inspect.signature(Mixture).parameters
OPENING = inspect.signature(open_cache).parameters
STAGE = inspect.signature(Stage).parameters
# The keys that make a view, in the order in which they apply.
VIEWS: dict[str, Any] = {
    "select": list[int],
    "where": str,
    "sample": float | dict[str, Any],
    "without": str,  # or a table of these keys
    "repeat": float | str,
}
_FILTERS = ("select", "where", "without")


def amended(keywords: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords under a stage's or a command's. Filters add up, as a tuple. Others are replaced."""
    both = [key for key in _FILTERS if key in keywords and key in changes]
    filters = {key: (*_each(keywords[key]), *_each(changes[key])) for key in both}
    return {**keywords, **changes, **filters}


def loader_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of the recipe's `Loader`, but for its ranks."""
    for key in ("seq_len", "global_batch_size"):
        if not all(key in stage or key in keywords for stage in keywords.get("stages") or [{}]):
            raise TokenmillError(f"{key} is missing. Add it above the first [table].")
    of_data = {*MIXTURE, *OPENING, *VIEWS, "data", "stages"}
    rest = {key: value for key, value in keywords.items() if key not in of_data}
    if not keywords.get("stages"):
        return rest | {"data": _data(keywords)}
    stages, merged = [], stage_keywords(keywords)
    for number, own in enumerate(keywords["stages"]):
        with in_stage(number, len(merged)):
            data = _data(merged[number])
        stages.append(Stage(data, **{key: own[key] for key in own if key not in of_data}))
    return rest | {"data": stages}


def stage_keywords(keywords: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each stage's keys, over the recipe's. One with weights has only the sources that it names."""
    stages: list[dict[str, Any]] = []
    for stage in keywords.get("stages") or [{}]:
        replaced = {"data", *MIXTURE} if stage.keys() & {"data", "sources"} else set()
        replaced -= {"max_epochs", "allow_changes"}
        merged = amended({k: v for k, v in keywords.items() if k not in replaced}, stage)
        if stage.get("weights") and "sources" not in stage:
            if keywords.get("schedule") and "schedule" not in stage:
                raise TokenmillError(
                    f"Stage {len(stages) + 1} has weights, which the recipe's own schedule would "
                    "replace. Move the schedule into the stages that are to follow it."
                )
            named = {
                *stage["weights"],
                *(n for w in merged.get("schedule", {}).values() for n in w),
            }
            merged["sources"] = {n: each for n, each in merged["sources"].items() if n in named}
            merged["weights"] = dict.fromkeys(named, 0) | stage["weights"]
        if isinstance(most := merged.get("max_epochs"), Mapping) and "sources" in merged:
            listed = {*keywords.get("sources", ()), *stage.get("sources", ())}
            absent = listed - merged["sources"].keys()
            merged["max_epochs"] = {name: most[name] for name in most if name not in absent}
        stages.append(merged)
    return stages


def caches_of(keywords: Mapping[str, Any]) -> dict[Any, Cache]:
    """One stage's caches or views, by name. A lone one has the name None."""
    shared = {key: keywords[key] for key in OPENING if key in keywords}
    caches = {}
    for name, table in keywords.get("sources", {None: {"path": keywords.get("data")}}).items():
        cache = open_cache(**shared | {key: table[key] for key in OPENING if key in table})
        _refuse_nested_samples(table, keywords)
        caches[name] = _view(_view(cache, table, cache), keywords, cache)
    return caches


def _data(keywords: Mapping[str, Any]) -> Cache | Mixture:
    caches = caches_of(keywords)
    if "sources" not in keywords:
        if isinstance(keywords.get("max_epochs"), int | float):
            raise TokenmillError(
                "max_epochs caps only sources, and this stage has data. Give it sources, or move "
                "max_epochs into the stages that have them."
            )
        return caches[None]
    sources = {
        name: Source(caches[name], packing=own.get("packing"), transforms=own.get("transforms", ()))
        for name, own in keywords["sources"].items()
    }
    options = {key: keywords[key] for key in MIXTURE if key in keywords and key != "sources"}
    return Mixture(sources, **options)


def _view(view: Cache, table: Mapping[str, Any], whole: Cache) -> Cache:
    for key in (key for key in VIEWS if key in table):
        for value in _each(table[key]):
            if key == "without":
                other = value if isinstance(value, dict) else {"where": value}
                view = view.without(_view(whole, other, whole))
            elif isinstance(value, dict):
                view = view.sample(**arguments("sample", view.sample, value, ()))
            else:
                view = getattr(view, key)(value)
    return view


def _refuse_nested_samples(own: Mapping[str, Any], shared: Mapping[str, Any]) -> None:
    """A `without` table chooses from the whole cache, so its sample knows of no earlier one."""
    for first, later in ((own, own), (own, shared), (shared, shared)):
        if _samples_unseeded(first) and any(map(_samples_unseeded, _each(later.get("without")))):
            raise TokenmillError(
                "sample and the sample under without both have no seed, so they favour the same "
                "documents, and too few would be left. Write sample = {fraction = F, seed = 1} "
                "for an independent one, or seed = 0 to keep it as it is."
            )


def _samples_unseeded(table: Any) -> bool:
    sample = table.get("sample") if isinstance(table, Mapping) else None
    return sample is not None and not (isinstance(sample, dict) and "seed" in sample)


def _each(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)
