"""`Exclude`: documents that a run leaves out, with every other token where it was."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.cache.cache import Cache, open_dataset
from tokenmill.cache.parts.union import Parts
from tokenmill.errors import TokenmillError, whole_number


class ExcludedDocuments(NamedTuple):
    """Documents of one cache, with what is known of that cache."""

    documents: Ints | Cache | str  # numbers, a view or a condition
    cache: Parts | str | None  # or its fingerprint
    source: str | None  # a source that reads it

    @property
    def fingerprint(self) -> str | None:
        return self.cache.fingerprint if isinstance(self.cache, Parts) else self.cache


class Exclude:
    """Take documents out of a run: their tokens become padding, and no other token moves.

    Pass it among a loader's `transforms`. It acts after all the others.

    Args:
        documents: Their numbers in the cache, hits of `search`, a view, or a condition as for
            `where`. Hits and views know their cache, and pieces of `trace` their source.
        cache: The cache that the numbers belong to, or its fingerprint. A run that does not read
            it is refused.
        source: A source that reads their cache, if the run has several caches. They leave every
            source that reads it.
        from_step: The first step without them, counted through the whole run.
        until_step: The step from which they are back.
    """

    def __init__(
        self,
        documents: Any,
        *,
        cache: Any = None,
        source: str | None = None,
        from_step: int = 0,
        until_step: int | None = None,
    ) -> None:
        if not isinstance(documents, Cache | str | Iterable) or isinstance(documents, Mapping):
            raise TokenmillError(
                "Exclude takes a list of documents' numbers, hits, a view or a condition, "
                f"not {documents!r:.80}."
            )
        if not isinstance(source, str | None):
            raise TokenmillError(f"source is a name in a mixture, not {source!r:.80}.")
        self.groups = _by_cache(documents, _identified(cache), source)
        first = whole_number("from_step", from_step, least=0)
        stop = None if until_step is None else whole_number("until_step", until_step, least=first)
        self.steps = first, stop

    def __repr__(self) -> str:
        return f"<Exclude from step {self.steps[0]:,}>"


def _identified(cache: Any) -> Parts | str | None:
    if isinstance(cache, Cache):
        return open_dataset(cache).parts
    if cache is None or (isinstance(cache, str) and re.fullmatch("[0-9a-f]{32}", cache)):
        return cache
    raise TokenmillError(
        "cache takes an open cache, or the fingerprint that `tokenmill info` prints for its split, "
        f"not {cache!r:.80}. A path would name other documents after a rebuild."
    )


def _by_cache(
    documents: Any, cache: Parts | str | None, source: str | None
) -> list[ExcludedDocuments]:
    if isinstance(documents, Cache):
        return [ExcludedDocuments(documents, _identified(documents), source)]
    if isinstance(documents, str):
        return [ExcludedDocuments(documents, cache, source)]
    if hasattr(documents, "__array__"):
        return [ExcludedDocuments(np.array(documents), cache, source)]
    numbers: dict[tuple[Parts | str | None, str | None], list[Any]] = {}
    for each in documents:
        number = getattr(each, "document", each)
        if isinstance(number, list | tuple):
            raise TokenmillError("Exclude takes one flat list of documents' numbers.")
        owner = getattr(each, "cache", None) or cache, getattr(each, "source", None) or source
        numbers.setdefault(owner, []).append(number)
    numbers = numbers or {(cache, source): []}
    return [ExcludedDocuments(np.array(own), *owner) for owner, own in numbers.items()]
