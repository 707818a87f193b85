"""A batch as PyTorch tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from tokenmill.integrations._forms import varlen_keys
from tokenmill.load.batching.objective import Batch
from tokenmill.load.batching.rows import IGNORED


def as_tensors(batch: Batch, *, pinned: bool = False) -> Batch:
    """The tensors share the arrays' memory, unless they are copied to pinned memory."""
    convert = _pinned if pinned else torch.from_numpy
    return {k: convert(v) if isinstance(v, np.ndarray) else v for k, v in batch.items()}


def can_pin() -> bool:
    """As PyTorch's `DataLoader` decides it."""
    return torch.accelerator.is_available() and not torch.backends.mps.is_available()


def _pinned(array: Any) -> torch.Tensor:
    return torch.from_numpy(array).pin_memory()


def on_device(batch: Batch, device: torch.device, *, pinned: bool) -> Any:
    return _mapped(batch, lambda tensor: tensor.to(device, non_blocking=pinned))


def _mapped(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A batch with each tensor changed. Its mask may be a dict, with one for each kind of layer."""
    if isinstance(value, dict):
        return {name: _mapped(each, change) for name, each in value.items()}
    return change(value) if torch.is_tensor(value) else value


def count_scored(batch: Batch) -> torch.Tensor:
    scored = batch["labels"] != IGNORED if "labels" in batch else batch["targets_segmentation"]
    return torch.count_nonzero(scored)


def sum_over_ranks(
    values: torch.Tensor, world_size: int, group: "dist.ProcessGroup | None"
) -> torch.Tensor:
    """The sum over `world_size` data-parallel ranks, of which the group may hold several copies."""
    total = values.to(_collective_device(group, values.device))
    dist.all_reduce(total, group=group)
    # Ranks that hold the same rows, as tensor-parallel ones do, have each counted them.
    total, size = total.to(values.device) * world_size, dist.get_world_size(group)
    return total / size if total.is_floating_point() else total // size


def _collective_device(group: "dist.ProcessGroup | None", preferred: torch.device) -> torch.device:
    """A device that the group can reduce on. A backend's name may be "undefined", or a list."""
    kinds = [pair.split(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return preferred if preferred.type in kinds else torch.device(kinds[0])


def cut(batch: Batch, rows: int, seq_len: int) -> list[Batch]:
    """Runs of `rows` rows, each a batch of the same layout."""
    if "cu_seq_lens_q" in batch:
        width, total = rows * seq_len, batch["input_ids"].shape[1]
        return [_flat_part(batch, start, start + width) for start in range(0, total, width)]
    total = len(next(filter(torch.is_tensor, batch.values())))
    return [_part(batch, slice(start, start + rows)) for start in range(0, total, rows)]


def holds_rows(batch: Batch, seq_len: int) -> bool:
    """Whether a flat batch can be cut into rows of this length, each starting a segment."""
    rows, rest = divmod(batch["input_ids"].shape[1], seq_len)
    return not rest and int((batch["cu_seq_lens_q"] % seq_len == 0).sum()) == rows + 1


def _part(batch: Batch, index: Any) -> Batch:
    return dict(_mapped(batch, lambda tensor: tensor[index] if tensor.ndim > 1 else tensor))


def _flat_part(batch: Batch, start: int, stop: int) -> Batch:
    """Every row starts a segment, so this cuts none."""
    bounds = batch["cu_seq_lens_q"]
    bounds = bounds[(start <= bounds) & (bounds <= stop)] - start
    return _part(batch, np.s_[:, start:stop]) | varlen_keys(bounds)
