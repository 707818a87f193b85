"""An annotator's arguments as they are recorded with its attributes: short, and safe to pass on."""

import inspect
import math
import os
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from tokenmill.cache.cache import Cache
from tokenmill.cache.stored.lineage import public_name
from tokenmill.errors import counted

_MOST_LISTED = 16


def recorded_arguments(kind: type, given: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call of one of our classes, with their defaults. None is left out."""
    constructor = kind.__init__  # type: ignore[misc]
    if not getattr(constructor, "__module__", "").startswith("tokenmill."):
        return {}  # a user's own may take a credential
    try:
        bound = inspect.signature(constructor).bind_partial(None, *given, **named)
    except TypeError:  # the call itself raises it again
        return {}
    bound.apply_defaults()
    _, *arguments = bound.arguments.items()
    return recorded({name: value for name, value in arguments if name != "storage_options"})


def recorded(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _readable(value) for name, value in settings.items() if value is not None}


def _readable(value: Any) -> Any:
    if isinstance(value, bool):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, str | os.PathLike):
        return public_name(os.fsdecode(value)).encode(errors="replace").decode()
    if isinstance(value, Cache):
        return f"a cache, {value.fingerprint}"
    if not isinstance(value, Mapping | list | tuple):
        return f"a {type(value).__name__}"
    if len(value) <= _MOST_LISTED:
        if isinstance(value, Mapping):
            return recorded({str(name): each for name, each in value.items()})
        if all(map(_is_name, value)):
            return list(map(_readable, value))
    return counted(len(value), "item")


def _is_name(item: Any) -> bool:
    """Whether a list's item names something. One that is a text, such as an exam's, is not kept."""
    if isinstance(item, str):
        return len(public_name(item).split()) == 1 and len(item) < 1024 and item.isascii()
    return isinstance(item, os.PathLike | Cache | Real)
