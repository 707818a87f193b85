"""The arrays of a batch: the layouts that models take, and the extras beside the labels."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.errors import TokenmillError, one_of
from tokenmill.load.batching.objective import Batch
from tokenmill.load.batching.rows import IGNORED, RowContext, StepRows, left_of
from tokenmill.load.packing.infilling import FillInTheMiddle


def _with_positions(rows: StepRows, arrays: Batch) -> Batch:
    if "position_ids" not in arrays:
        arrays["position_ids"] = positions = rows.new_array()
        positions[:] = rows.positions(rows.context.position_offset)
    return arrays


def _varlen(rows: StepRows, arrays: Batch) -> Batch:
    batch = {name: array.reshape(1, -1) for name, array in _with_positions(rows, arrays).items()}
    bounds = np.append(rows.part.segment_starts, rows.tokens.size).astype(np.int32)
    longest = int(rows.part.segment_lengths.max())
    return batch | {
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds.copy(),
        "max_length_q": longest,
        "max_length_k": longest,
    }


def _shifted(rows: StepRows, arrays: Batch) -> Batch:
    """Inputs and targets, from rows of one more token: inputs lack the last, targets the first."""
    context, count = rows.context, len(rows.tokens)
    size = count * context.seq_len
    inputs, segments, positions, targets, target_segments, target_positions = (
        rows.new_array().ravel()[:size].reshape(count, -1) for _ in range(6)
    )
    inputs[:], targets[:] = arrays.pop("input_ids")[:, :-1], arrays.pop("labels")[:, 1:]
    segments[:] = rows.segments()[:, :-1]
    positions[:] = rows.positions(context.position_offset)[:, :-1]
    if rows.lengths.min() < context.seq_len:
        positions *= segments > 0
    target_segments[:], target_positions[:] = segments, positions
    ignored = np.flatnonzero(targets < 0)
    targets.ravel()[ignored], target_segments.ravel()[ignored] = context.pad_id, 0
    return {name: array[:, 1:].copy() for name, array in arrays.items()} | {
        "inputs": inputs,
        "inputs_segmentation": segments,
        "inputs_position": positions,
        "targets": targets,
        "targets_segmentation": target_segments,
        "targets_position": target_positions,
    }


LAYOUTS: dict[str, Callable[[StepRows, Batch], Batch]] = {
    "transformers": _with_positions,
    "varlen": _varlen,
    "shifted": _shifted,
}


def encoder_mask(rows: StepRows, *, isolated: bool) -> NDArray[Any]:
    """The `attention_mask` of the `transformers` layout.

    A decoder gets none, since a mask would stop transformers from reading the positions.
    """
    if isolated:
        # This is added to attention scores. Eager attention would add a boolean one as 0 and 1.
        segments = rows.segments()
        apart = segments[:, None, :, None] != segments[:, None, None, :]
        return np.asarray(apart * np.finfo(np.float32).min)
    mask, lengths = rows.new_array(), rows.lengths
    width = mask.shape[1]
    mask[:] = 1 if lengths.min() == width else left_of(lengths, width)
    if rows.excluded is not None:
        mask[rows.excluded] = 0
    return mask


def _source_ids(rows: StepRows, labels: Ints) -> Ints:
    names = rows.context.source_names
    numbers = dict(zip(names, range(len(names)), strict=True))
    ids = [numbers.get(name, -1) for name in rows.sources.tolist()]
    return np.where(labels == IGNORED, -1, np.array(ids, labels.dtype)[:, None])


def _document_ids(rows: StepRows, labels: Ints) -> Ints:
    return np.where(labels == IGNORED, -1, _at_labels(rows, rows.documents))


def _token_bytes(rows: StepRows, labels: Ints) -> Ints:
    context = rows.context
    tokenizer, ignored = context.tokenizer, labels == IGNORED
    sizes = tokenizer.byte_lengths.take(labels, mode="clip").astype(labels.dtype, copy=False)
    if tokenizer.added_spaces.any() or context.has_packing(FillInTheMiddle):
        offsets = _at_labels(rows, rows.offsets)
        first = offsets == len(context.vocabulary.before)
        sizes[first] -= tokenizer.added_spaces.take(labels[first], mode="clip")
        ignored |= offsets < 0  # sentinels are no part of the text
    if rows.label_origins is not None:
        ignored.ravel()[rows.label_origins.added] = True
    np.putmask(sizes, ignored, 0)
    return sizes


EXTRAS: dict[str, Callable[[StepRows, Ints], Ints]] = {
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


def extra_arrays(names: Sequence[str], rows: StepRows, labels: Ints) -> Batch:
    if labels.shape != rows.tokens.shape and rows.label_origins is None:
        raise TokenmillError(
            "extras need labels that are shaped like the rows, and this objective's are not. "
            "Have it call rows.set_label_origins(), or return arrays of its own, from "
            "rows.sources and rows.documents."
        )
    return {name: EXTRAS[name](rows, labels) for name in dict.fromkeys(names)}


def _at_labels(rows: StepRows, values: Ints) -> Ints:
    origins = rows.label_origins
    return values if origins is None else values.take(origins.places, mode="clip")
