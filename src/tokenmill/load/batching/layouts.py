"""The arrays of a batch, as each kind of model takes them.

A batch's large arrays are views of one fresh block: with separate blocks, glibc would return the
pages to the system and fault them in again at every step.
"""

from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.load.batching.objective import Batch, Labeller
from tokenmill.load.batching.rows import Rows


class Layout(ABC):
    reads_following = False

    def __init__(self, labeller: Labeller, pad_id: int, position_offset: int) -> None:
        self._labeller = labeller
        self._pad_id = pad_id
        self._position_offset = position_offset

    @abstractmethod
    def batch(self, rows: Rows) -> Batch: ...

    def _number(self, rows: Rows, positions: NDArray[Any]) -> None:
        """Count from the start of each segment."""
        count, seq_len = positions.shape
        # The work is done in a narrow type. Places wrap around in it, and their differences do not.
        ramp = _ramp(count * seq_len, self._position_offset, seq_len)
        if len(rows.segment_starts) == count:
            positions[:] = ramp[:seq_len]
        else:
            starts = rows.segment_starts.astype(ramp.dtype).repeat(rows.segment_lengths)
            positions.ravel()[:] = np.subtract(ramp, starts, out=starts)

    def _labelled(self, rows: Rows, *more: str) -> Batch:
        """The arrays that `transformers` and `varlen` share, and unfilled ones named in `more`."""
        names = ["input_ids", "labels", "position_ids", *more]
        if self._labeller.token_types:
            names.append("token_type_ids")
        block = np.empty((len(names), *rows.tokens.shape), np.int64)
        batch: Batch = {name: block[index] for index, name in enumerate(names)}
        batch |= self._labeller.label(rows, batch["input_ids"], batch["labels"])
        self._number(rows, batch["position_ids"])
        if self._labeller.token_types:
            batch["token_type_ids"][:] = _before(rows, rows.filled) ^ _before(
                rows, rows.first_width
            )
        return batch


class _Transformers(Layout):
    def batch(self, rows: Rows) -> Batch:
        if not self._labeller.bidirectional:
            return self._labelled(rows)  # a mask would stop transformers from reading the positions
        if self._labeller.isolated:
            return self._labelled(rows) | {"attention_mask": _block_diagonal(rows)}
        batch = self._labelled(rows, "attention_mask")
        full = rows.filled.min() == rows.tokens.shape[1]
        batch["attention_mask"][:] = 1 if full else _before(rows, rows.filled)
        return batch


class _Varlen(Layout):
    def batch(self, rows: Rows) -> Batch:
        batch = {name: array.reshape(1, -1) for name, array in self._labelled(rows).items()}
        bounds = np.append(rows.segment_starts, rows.tokens.size).astype(np.int32)
        longest = int(rows.segment_lengths.max())
        return batch | {
            "cu_seq_lens_q": bounds,
            "cu_seq_lens_k": bounds.copy(),
            "max_length_q": longest,
            "max_length_k": longest,
        }


class _Shifted(Layout):
    reads_following = True

    def batch(self, rows: Rows) -> Batch:
        count, seq_len = rows.tokens.shape
        block = np.empty((6, count, seq_len), np.int32)
        inputs, segments, positions, targets, target_segments, target_positions = block
        inputs[:] = rows.tokens
        targets.ravel()[:-1] = rows.tokens.ravel()[1:]

        row, column = np.divmod(rows.segment_starts, seq_len)
        numbers = np.arange(1, len(row) + 1) - np.flatnonzero(column == 0)[row]
        numbers *= column < rows.filled[row]
        narrow = numbers.astype(np.min_scalar_type(seq_len))
        segments.ravel()[:] = narrow.repeat(rows.segment_lengths)
        self._number(rows, positions)
        if rows.filled.min() < seq_len:
            positions *= segments > 0
        target_segments[:], target_positions[:] = segments, positions

        ignored = rows.unscored - 1  # every row's first place is unscored, so every last is here
        targets.ravel()[ignored], target_segments.ravel()[ignored] = self._pad_id, 0
        cut = np.flatnonzero(rows.following >= 0)
        targets[cut, -1], target_segments[cut, -1] = rows.following[cut], segments[cut, -1]
        return {
            "inputs": inputs,
            "inputs_segmentation": segments,
            "inputs_position": positions,
            "targets": targets,
            "targets_segmentation": target_segments,
            "targets_position": target_positions,
        }


LAYOUTS: dict[str, type[Layout]] = {
    "transformers": _Transformers,
    "varlen": _Varlen,
    "shifted": _Shifted,
}


@lru_cache(maxsize=4)
def _ramp(size: int, first: int, seq_len: int) -> NDArray[Any]:
    return np.arange(first, first + size).astype(np.min_scalar_type(first + seq_len))


def _before(rows: Rows, columns: NDArray[Any]) -> NDArray[np.bool_]:
    """True to the left of each row's given column."""
    narrow = np.min_scalar_type(rows.tokens.shape[1])
    return np.arange(rows.tokens.shape[1], dtype=narrow) < columns.astype(narrow)[:, None]


def _block_diagonal(rows: Rows) -> NDArray[np.float32]:
    """A mask to add to attention scores: eager attention would add a boolean one as 0 and 1."""
    segments = rows.segment_starts.repeat(rows.segment_lengths).reshape(rows.tokens.shape)
    apart = segments[:, None, :, None] != segments[:, None, None, :]
    return np.asarray(apart * np.finfo(np.float32).min)
