"""One context-parallel rank's share of a batch: the same rows, and some of their columns.

The columns are worked out with NumPy. The batch's own arrays are only indexed, so they may be
PyTorch's too, on any device.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill.arrays import Ints, bounds_of, ranges
from tokenmill.errors import TokenmillError, one_of, switch, whole_number
from tokenmill.load.batching.objective import Batch
from tokenmill.load.batching.rows import IGNORED

# The arrays that are aligned with the labels, and what each holds where there is no target.
_NO_TARGET = {"labels": IGNORED, "source_ids": -1, "document_ids": -1, "token_bytes": 0}


@dataclass(frozen=True)
class ContextShare:
    """The options of `Loader.context_share`, which documents them."""

    rank: int
    world_size: int
    order: str
    per_segment: bool
    pad_to_multiple_of: int

    def __post_init__(self) -> None:
        whole_number("world_size", self.world_size, least=1)
        if whole_number("rank", self.rank, least=0) >= self.world_size:
            raise TokenmillError(
                f"rank={self.rank} does not fit world_size={self.world_size}. Pass this process's "
                "rank in its context-parallel group, from 0, and that group's size."
            )
        one_of("order", self.order, ("zigzag", "contiguous"))
        switch("per_segment", self.per_segment)
        whole_number("pad_to_multiple_of", self.pad_to_multiple_of, least=1)

    def of(self, batch: Batch, pad_id: int) -> Batch:
        if "inputs" not in batch and not batch.keys() >= {"input_ids", "labels", "position_ids"}:
            raise TokenmillError(
                "context_share() takes a batch with its positions, as the loader gives it or as "
                f"micro_batches() cuts it. This has only {', '.join(batch)}."
            )
        if "cu_seq_lens_q" in batch:
            return self._of_flat(batch, pad_id)
        if self.per_segment or self.pad_to_multiple_of > 1:
            raise TokenmillError(
                "Padding segments, as per_segment= and pad_to_multiple_of= do, makes rows longer. "
                'Only a flat batch has room for that, so give the loader layout="varlen".'
            )
        width = batch["inputs" if "inputs" in batch else "input_ids"].shape[1]
        if width % self._chunks:
            raise TokenmillError(
                f"Rows of {width:,} tokens cannot be cut into {self._chunks} equal parts, for "
                f"{self.order} shares on {self.world_size} ranks. Use a seq_len that it divides."
            )
        columns = self._columns(np.array([0, width]))
        if "inputs" in batch:  # its targets are shifted already
            return {name: array[:, columns] for name, array in batch.items()}
        return _taken(batch, columns, np.zeros_like(columns), pad_id)

    @property
    def _chunks(self) -> int:
        return self.world_size * (2 if self.order == "zigzag" else 1)

    def _of_flat(self, batch: Batch, pad_id: int) -> Batch:
        given = batch["cu_seq_lens_q"]
        bounds, multiple = np.array(given.tolist()), self.pad_to_multiple_of
        lengths, whole = np.diff(bounds), math.lcm(multiple, self._chunks)
        padded = lengths + -lengths % (whole if self.per_segment else multiple)
        padded[-1] += -padded.sum() % whole
        edges = bounds_of(padded)
        places = self._columns(edges if self.per_segment else edges[[0, -1]])
        segment = edges.searchsorted(places, side="right") - 1
        within = places - edges[segment]
        past_end = np.maximum(within - lengths[segment] + 1, 0)
        share = _taken(batch, bounds[segment] + within - past_end, past_end, pad_id)
        for side in "qk":
            share[f"cu_seq_lens_{side}"] = _like(given, edges)
            share[f"max_length_{side}"] = int(padded.max())
        return share

    def _columns(self, edges: Ints) -> Ints:
        """The columns that this rank takes from each span between two edges."""
        own = [self.rank]
        if self.order == "zigzag":
            own.append(self._chunks - 1 - self.rank)
        sizes = np.diff(edges)[:, None] // self._chunks
        return ranges((edges[:-1, None] + sizes * own).ravel(), sizes.repeat(len(own)))


def _taken(batch: Batch, columns: Ints, past_end: Ints, pad_id: int) -> Batch:
    """Some columns of a batch, with the labels shifted.

    Where `past_end` is above 0, the result is padding that stands that far after its column.
    """
    positions, added = batch["position_ids"], np.flatnonzero(past_end)
    width = positions.shape[1]
    no_target = np.flatnonzero((past_end > 0) | (columns == width - 1))
    share = {}
    for name, array in batch.items():
        if getattr(array, "ndim", 0) < 2:
            share[name] = array
        elif array.shape[:2] != positions.shape or name == "attention_mask":
            raise TokenmillError(
                f"The batch's {name} cannot be shared by column. Take it out of the batch first."
            )
        elif name in _NO_TARGET:
            share[name] = array[:, np.minimum(columns + 1, width - 1)]
            share[name][:, no_target] = _NO_TARGET[name]
        else:
            share[name] = array[:, columns]
            share[name][:, added] = pad_id if name == "input_ids" else 0
    share["position_ids"] = positions[:, columns] + _like(positions, past_end)
    share["segment_ids"] = (positions == positions[0, 0]).cumsum(1)[:, columns]
    share["shift_labels"] = share.pop("labels")  # so that no model shifts them again
    return share


def _like(array: Any, values: Ints) -> Any:
    """The values with the array's library, type and device."""
    return array.new_tensor(values) if hasattr(array, "new_tensor") else values.astype(array.dtype)
