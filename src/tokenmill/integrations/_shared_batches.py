"""Passing batches from a worker to the training process, through shared memory that is reused.

PyTorch would make new shared memory for every tensor, which takes twenty times as long as building
the batch. Here a worker copies a batch into a buffer of its own, and the receiver copies it out.
A buffer's first byte says whether it holds a batch, so a worker never writes over one, however far
ahead it runs: it makes another buffer.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from tokenmill.integrations._tensors import as_tensors
from tokenmill.load.batching.objective import Batch

_ALIGNMENT = 64  # of each array; the first stands after the flag


class _Array(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    offset: int


class SharedBatch(NamedTuple):
    """A batch whose arrays are in a buffer."""

    key: tuple[int, int]  # the worker, and its number for the buffer
    new: torch.Tensor | None  # the buffer, the first time
    size: int
    values: Batch


class Sender:
    """Sends one worker's batches through shared memory, for one loop."""

    def __init__(self, worker: int) -> None:
        self._worker, self._buffers = worker, dict[int, Any]()

    def send(self, batch: Batch) -> SharedBatch:
        arrays = {name: value for name, value in batch.items() if isinstance(value, np.ndarray)}
        places, size = {}, _ALIGNMENT
        for name, array in arrays.items():
            places[name] = _Array(array.shape, array.dtype.str, size)
            size += array.nbytes + -array.nbytes % _ALIGNMENT
        number = next((n for n, each in self._buffers.items() if not each[0]), len(self._buffers))
        new = None
        if len(self._buffers.get(number, ())) < size:
            # With room to spare, since a flat batch's boundaries vary in number.
            new = torch.empty(size + size // 8, dtype=torch.uint8, device="cpu").share_memory_()  # type: ignore[no-untyped-call]
            self._buffers[number] = new.numpy()
        buffer = self._buffers[number]
        buffer[0] = 1
        for name, array in arrays.items():
            _view(buffer, places[name])[...] = array
        return SharedBatch((self._worker, number), new, size, batch | places)


class Receiver:
    """Receives all the workers' batches from shared memory, for one loop."""

    def __init__(self, *, pinned: bool) -> None:
        self._pinned, self._buffers = pinned, dict[tuple[int, int], Any]()

    def receive(self, shared: SharedBatch) -> Batch:
        """The batch, as tensors that own their memory."""
        if shared.new is not None:
            self._buffers[shared.key] = shared.new.numpy()
        buffer, values = self._buffers[shared.key], shared.values
        data = buffer if self._pinned else buffer[: shared.size].copy()  # pinning is a copy too
        arrays = {k: _view(data, v) if isinstance(v, _Array) else v for k, v in values.items()}
        batch = as_tensors(arrays, pinned=self._pinned)
        buffer[0] = 0
        return batch


def _view(buffer: Any, place: _Array) -> Any:
    return np.ndarray(place.shape, place.dtype, buffer, place.offset)
