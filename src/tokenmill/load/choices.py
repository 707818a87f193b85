"""Packings, objectives and shuffles by name: as recipes, flags and states write them."""

import dataclasses
import json
import re
import tomllib
from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.load.batching.exclude import Exclude
from tokenmill.load.batching.loss_filters import Goldfish, SkipRepetitive
from tokenmill.load.batching.masked import MaskedLM
from tokenmill.load.batching.objective import CausalLM, Objective
from tokenmill.load.batching.span_corruption import SpanCorruption
from tokenmill.load.frozen import CUSTOM, SERIALIZED
from tokenmill.load.ordering.orders import BlockShuffle
from tokenmill.load.packing.best_fit import BestFit
from tokenmill.load.packing.concat import Concat, Windows
from tokenmill.load.packing.infilling import FillInTheMiddle
from tokenmill.load.packing.one_per_row import SplitDocuments, Truncate
from tokenmill.load.packing.packer import BasePacking
from tokenmill.load.packing.sentence_pairs import SentencePairs
from tokenmill.load.tables import from_table, suggestion

CHOICES: dict[str, dict[str, type]] = {
    "packing": {
        "concat": Concat,
        "best_fit": BestFit,
        "split": SplitDocuments,
        "truncate": Truncate,
        "windows": Windows,
        "sentence_pairs": SentencePairs,
        "fill_in_the_middle": FillInTheMiddle,
    },
    "objective": {"causal_lm": CausalLM, "masked_lm": MaskedLM, "span_corruption": SpanCorruption},
    "transform": {
        "exclude": Exclude,
        "goldfish": Goldfish,
        "skip_repetitive": SkipRepetitive,
    },
    "shuffle": {"blocks": BlockShuffle},
}
PLAIN_PACKINGS = ("concat", "best_fit", "split", "truncate")  # any cache and objective take them
_BASES: dict[str, Any] = {"packing": BasePacking, "objective": Objective, "transform": Callable}
_QUOTED = r'"(?:[^"\\]|\\.)*"'
_NAMES = {kind: name for kinds in CHOICES.values() for name, kind in kinds.items()}


@dataclasses.dataclass(frozen=True)
class ExcludeTable:
    """The options of `Exclude`. Every other choice is a dataclass of its own options."""

    documents: Any
    cache: Any = None
    source: str | None = None
    from_step: int = 0
    until_step: int | None = None


def chosen(key: str, value: Any) -> Any:
    """A packing, objective or transform, given as itself, by name, or as a table with options."""
    kinds = CHOICES[key]
    if not isinstance(value, str | Mapping):
        base = _BASES[key]
        if isinstance(value, base) and not isinstance(value, type):
            return value
        if isinstance(value, type) and issubclass(value, base):
            raise TokenmillError(f"{key} must be an instance, as in {value.__name__}().")
        raise TokenmillError(
            f"{key} must be one of {', '.join(kinds)}, or an instance of one of their classes or "
            f"of your own, not {value!r}."
        )
    table = dict(value) if isinstance(value, Mapping) else {"name": value}
    if (name := table.get("name")) is None:
        raise TokenmillError(f"The table {key} needs a name: one of {', '.join(kinds)}.")
    if not isinstance(name, str) or name not in kinds:
        hint = suggestion(str(name), kinds)
        listed = "" if ", ".join(kinds) in hint else f" The choices are: {', '.join(kinds)}."
        raise TokenmillError(f"There is no {key} {name!r}. {hint}{listed}")
    if kinds[name] is Exclude:
        return Exclude(**vars(from_table(ExcludeTable, key, table, named=True)))
    return from_table(kinds[name], key, table, named=True)


def chosen_transforms(values: Any) -> tuple[tuple[Any, ...], tuple[Exclude, ...]]:
    """A `transforms` setting, split into the transforms proper and the exclusions.

    Exclusions are kept apart so that adding one changes no transform's random draws.
    """
    if not isinstance(values, list | tuple) or not all(
        isinstance(each, str | Mapping | Exclude)
        or (callable(each) and not isinstance(each, type | Objective))
        for each in values
    ):
        raise TokenmillError(
            "transforms must be a list of functions, or callable objects, that each take a "
            f"batch's Rows and edit them, not {values!r}."
        )
    made = [each if isinstance(each, Exclude) else chosen("transform", each) for each in values]
    exclusions = tuple(each for each in made if isinstance(each, Exclude))
    return tuple(each for each in made if not isinstance(each, Exclude)), exclusions


def describe(choice: Any) -> str:
    """A choice as people read it: its name, and any options that were changed."""
    if not dataclasses.is_dataclass(choice):
        choice = getattr(choice, "func", choice)  # a recipe binds a function to its options
        return str(getattr(choice, "__name__", type(choice).__name__))
    defaults = {field.name: field.default for field in dataclasses.fields(choice)}
    name = _NAMES.get(type(choice), type(choice).__name__)
    return _call(name, choice, defaults).removesuffix("()")


def serialize(choice: Any) -> str:
    """A packing or a block shuffle as a state writes it."""
    name = next((_NAMES[kind] for kind in type(choice).__mro__ if kind in _NAMES), None)
    if name is None:
        return CUSTOM + describe(choice)
    return _call(SERIALIZED[name][0], choice, SERIALIZED[name][1])


def deserialize(text: str) -> dict[str, Any] | None:
    """A state's "BestFit(max_pieces=4)" as a recipe's table, or None if it is not built in."""
    names = {written: name for name, (written, _) in SERIALIZED.items()}
    if (
        not (call := re.fullmatch(rf"(\w+)\(((?:[\w=.,+ -]|{_QUOTED})*)\)", text))
        or call[1] not in names
    ):
        return None
    lowered = re.sub(
        rf"({_QUOTED})|True|False", lambda found: found[1] or found[0].lower(), call[2]
    )
    try:
        options: dict[str, Any] = tomllib.loads(f"table = {{{lowered}}}")["table"]
    except ValueError:
        return None
    return options if names[call[1]] == "blocks" else {"name": names[call[1]], **options}


def _call(name: str, choice: Any, defaults: dict[str, Any]) -> str:
    """A choice written as a call, with those of its options that differ from the defaults.

    Only plain values are written, since a user's class may hold anything.
    """
    values = {option: getattr(choice, option) for option in defaults}
    changed = [
        f"{option}={json.dumps(value, ensure_ascii=False) if isinstance(value, str) else value}"
        for option, value in values.items()
        if (value is None or isinstance(value, str | Number | np.bool_))
        and value != defaults[option]
    ]
    return f"{name}({', '.join(changed)})"
