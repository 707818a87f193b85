"""More arrays for a batch, aligned with its labels: where each target is from, and its size."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.errors import TokenmillError, one_of
from tokenmill.load.batching.objective import Batch
from tokenmill.load.batching.rows import IGNORED, RowContext, Rows
from tokenmill.load.packing.infilling import FillInTheMiddle


def _source_ids(rows: Rows, labels: Ints) -> Ints:
    names = rows._context.source_names
    numbers = dict(zip(names, range(len(names)), strict=True))
    ids = [numbers.get(name, -1) for name in rows._grid.sources[rows._slice.rows].tolist()]
    return np.where(labels == IGNORED, -1, np.array(ids, labels.dtype)[:, None])


def _document_ids(rows: Rows, labels: Ints) -> Ints:
    return np.where(labels == IGNORED, -1, _at_labels(rows, rows.documents))


def _token_bytes(rows: Rows, labels: Ints) -> Ints:
    context = rows._context
    tokenizer, ignored = context.tokenizer, labels == IGNORED
    sizes = tokenizer.byte_lengths.take(labels, mode="clip").astype(labels.dtype, copy=False)
    if tokenizer.added_spaces.any() or context.has_packing(FillInTheMiddle):
        offsets = _at_labels(rows, rows._origins[1])
        first = offsets == len(context.vocabulary.before)
        sizes[first] -= tokenizer.added_spaces.take(labels[first], mode="clip")
        ignored |= offsets < 0  # sentinels are no part of the text
    if rows._label_origins is not None:
        ignored.ravel()[rows._label_origins.added] = True
    np.putmask(sizes, ignored, 0)
    return sizes


EXTRAS: dict[str, Callable[[Rows, Ints], Ints]] = {
    "source_ids": _source_ids,
    "document_ids": _document_ids,
    "token_bytes": _token_bytes,
}


def chosen_extras(names: Any) -> tuple[str, ...]:
    if not isinstance(names, list | tuple):
        raise TokenmillError(f"extras must be a list of some of {list(EXTRAS)}, not {names!r}.")
    return tuple(dict.fromkeys(one_of("Each of extras", name, EXTRAS) for name in names))


def check_extras(names: Sequence[str], context: RowContext) -> None:
    if "document_ids" in names and not context.numbers_documents:
        raise TokenmillError(
            "A stream's documents have no numbers, so it has no document_ids. Leave them out of "
            "extras, or build a cache with tokenmill.build."
        )
    if "token_bytes" in names and not context.vocabulary.kind:
        raise TokenmillError(
            "token_bytes needs a tokenizer, and this data holds only ids. Leave it out of extras, "
            "or make the data again with its tokenizer."
        )


def extra_arrays(names: Sequence[str], rows: Rows, labels: Ints) -> Batch:
    if labels.shape != rows.tokens.shape and rows._label_origins is None:
        raise TokenmillError(
            "extras need labels that are shaped like the rows, and this objective's are not. "
            "Have it return arrays of its own, from rows.sources and rows.documents."
        )
    return {name: EXTRAS[name](rows, labels) for name in dict.fromkeys(names)}


def _at_labels(rows: Rows, values: Ints) -> Ints:
    origins = rows._label_origins
    return values if origins is None else values.take(origins.places, mode="clip")
