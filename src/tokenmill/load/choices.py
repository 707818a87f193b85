"""Packings, objectives and shuffles by name: as recipes, flags and states write them."""

import dataclasses
import re
import tomllib
from numbers import Number
from typing import Any

import numpy as np

from tokenmill.load.batching.causal import CausalLM
from tokenmill.load.batching.masked import MaskedLM
from tokenmill.load.frozen import CUSTOM, SERIALIZED
from tokenmill.load.ordering.block_shuffle import BlockShuffle
from tokenmill.load.packing.best_fit import BestFit
from tokenmill.load.packing.concat import Concat
from tokenmill.load.packing.sentence_pairs import SentencePairs
from tokenmill.load.packing.split import SplitDocuments
from tokenmill.load.packing.truncate import Truncate
from tokenmill.load.packing.windows import Windows

CHOICES: dict[str, dict[str, type]] = {
    "packing": {
        "concat": Concat,
        "best_fit": BestFit,
        "split": SplitDocuments,
        "truncate": Truncate,
        "windows": Windows,
        "sentence_pairs": SentencePairs,
    },
    "objective": {"causal_lm": CausalLM, "masked_lm": MaskedLM},
    "shuffle": {"blocks": BlockShuffle},
}
PLAIN_PACKINGS = ("concat", "best_fit", "split", "truncate")  # any cache and objective take them
_NAMES = {kind: name for kinds in CHOICES.values() for name, kind in kinds.items()}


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
    if not (call := re.fullmatch(r"(\w+)\(([\w=.,+ -]*)\)", text)) or call[1] not in names:
        return None
    try:
        options: dict[str, Any] = tomllib.loads(f"table = {{{call[2].lower()}}}")["table"]
    except ValueError:
        return None
    return options if names[call[1]] == "blocks" else {"name": names[call[1]], **options}


def _call(name: str, choice: Any, defaults: dict[str, Any]) -> str:
    """Only plain values are written: a user's class may hold anything."""
    values = {option: getattr(choice, option) for option in defaults}
    changed = [
        f"{option}={value}"
        for option, value in values.items()
        if (value is None or isinstance(value, str | Number | np.bool_))
        and value != defaults[option]
    ]
    return f"{name}({', '.join(changed)})"
