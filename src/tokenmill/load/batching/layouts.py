"""The arrays of a batch, as each kind of model takes them. Targets come from the objective."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tokenmill.load.batching.objective import Batch, Objective
from tokenmill.load.batching.rows import Rows


def _transformers(rows: Rows, arrays: Batch, objective: Objective) -> Batch:
    arrays = _with_positions(rows, arrays)
    # For a decoder, a mask would stop transformers from reading the positions.
    if not objective.bidirectional or "attention_mask" in arrays:
        return arrays
    if objective._isolates(rows._context):
        return arrays | {"attention_mask": _block_diagonal(rows)}
    mask, filled = rows._new_array(), rows._filled
    mask[:] = 1 if filled.min() == mask.shape[1] else rows._left_of(filled)
    if rows._excluded is not None:
        mask[rows._excluded] = 0
    return arrays | {"attention_mask": mask}


def _varlen(rows: Rows, arrays: Batch, objective: Objective) -> Batch:
    batch = {name: array.reshape(1, -1) for name, array in _with_positions(rows, arrays).items()}
    bounds = np.append(rows._slice.segment_starts, rows.tokens.size).astype(np.int32)
    longest = int(rows._slice.segment_lengths.max())
    return batch | {
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds.copy(),
        "max_length_q": longest,
        "max_length_k": longest,
    }


def _shifted(rows: Rows, arrays: Batch, objective: Objective) -> Batch:
    """The rows are one token longer than the batch: inputs lack the last, and targets the first."""
    context, count = rows._context, len(rows.tokens)
    size = count * context.seq_len
    inputs, segments, positions, targets, target_segments, target_positions = (
        rows._new_array().ravel()[:size].reshape(count, -1) for _ in range(6)
    )
    inputs[:], targets[:] = arrays.pop("input_ids")[:, :-1], arrays.pop("labels")[:, 1:]
    segments[:] = rows._narrow_segments()[:, :-1]
    positions[:] = rows._narrow_positions(context.position_offset)[:, :-1]
    if rows._filled.min() < context.seq_len:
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


LAYOUTS: dict[str, Callable[[Rows, Batch, Objective], Batch]] = {
    "transformers": _transformers,
    "varlen": _varlen,
    "shifted": _shifted,
}


def _with_positions(rows: Rows, arrays: Batch) -> Batch:
    if "position_ids" not in arrays:
        arrays["position_ids"] = positions = rows._new_array()
        positions[:] = rows._narrow_positions(rows._context.position_offset)
    return arrays


def _block_diagonal(rows: Rows) -> NDArray[np.float32]:
    """A mask to add to attention scores: eager attention would add a boolean one as 0 and 1."""
    segments = rows._narrow_segments()
    apart = segments[:, None, :, None] != segments[:, None, None, :]
    return np.asarray(apart * np.finfo(np.float32).min)
