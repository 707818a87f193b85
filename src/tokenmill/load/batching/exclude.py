"""`Exclude`: documents that a run leaves out, with every other token where it was."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tokenmill.cache.reader import Cache
from tokenmill.errors import TokenmillError, whole_number


class Exclude:
    """Take documents out of a run: their tokens become padding, and no other token moves.

    Pass it among a loader's `transforms`. It acts after all the others.

    Args:
        documents: Their numbers in the cache, hits of `search`, a view, or a condition as for
            `where`.
        source: A source that reads their cache, if the run has several caches. They leave every
            source that reads it.
        from_step: The first step without them, counted through the whole run.
        until_step: The step from which they are back.
    """

    def __init__(
        self,
        documents: Any,
        *,
        source: str | None = None,
        from_step: int = 0,
        until_step: int | None = None,
    ) -> None:
        if not isinstance(documents, Cache | str | Iterable) or isinstance(documents, Mapping):
            raise TokenmillError(
                "Exclude takes a list of documents' numbers, hits, a view or a condition, "
                f"not {documents!r:.80}."
            )
        if not isinstance(documents, Cache | str):
            if not hasattr(documents, "__array__"):
                documents = [getattr(each, "document", each) for each in documents]
                if any(isinstance(each, list | tuple) for each in documents):
                    raise TokenmillError("Exclude takes one flat list of documents' numbers.")
            documents = np.array(documents)
        if not isinstance(source, str | None):
            raise TokenmillError(f"source is a name in a mixture, not {source!r:.80}.")
        self._documents, self._source = documents, source
        first = whole_number("from_step", from_step, least=0)
        stop = None if until_step is None else whole_number("until_step", until_step, least=first)
        self._steps = first, stop

    def __repr__(self) -> str:
        return f"<Exclude from step {self._steps[0]:,}>"
