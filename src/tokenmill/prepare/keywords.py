"""Filling a config from the keywords of a public function."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypeVar

T = TypeVar("T")


def from_keywords(kind: type[T], keywords: Mapping[str, Any], **others: Any) -> T:
    """A dataclass, made from those keywords that it has a field for, and from `others`."""
    names = {field.name for field in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: keywords[name] for name in names & keywords.keys()} | others)
