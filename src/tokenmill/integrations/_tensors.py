"""A batch as PyTorch tensors: moving it, cutting it, and changing its layout or its mask."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from tokenmill.load.batching.layouts import EXTRAS
from tokenmill.load.batching.objective import Batch
from tokenmill.load.batching.rows import IGNORED


def as_tensors(batch: Batch, *, pinned: bool = False) -> Batch:
    """The tensors share the arrays' memory, unless they are copied to pinned memory."""
    convert = _pinned if pinned else torch.from_numpy
    return {k: convert(v) if isinstance(v, np.ndarray) else v for k, v in batch.items()}


def can_pin() -> bool:
    """Whether memory can be pinned, as PyTorch's `DataLoader` decides it."""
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
    """Some rows of a flattened batch. Every row starts a segment, so none is cut."""
    bounds = batch["cu_seq_lens_q"]
    bounds = bounds[(start <= bounds) & (bounds <= stop)] - start
    return _part(batch, np.s_[:, start:stop]) | varlen_keys(bounds)


def as_varlen(batch: Batch) -> Batch:
    """A batch of the `transformers` layout, with isolated documents, in the `varlen` layout."""
    arrays = {k: v for k, v in batch.items() if k != "attention_mask"}
    return _reshaped(arrays, rows=1) | segment_keys(batch["position_ids"])


def as_rows(batch: Batch, rows: int, *, masked: bool) -> Batch:
    """A batch of the `varlen` layout in the `transformers` layout. An encoder's is `masked`."""
    arrays = {k: v for k, v in batch.items() if not k.startswith(("cu_seq_lens_", "max_length_"))}
    batch = _reshaped(arrays, rows)
    return batch | {"attention_mask": block_mask(batch["position_ids"])} if masked else batch


def segment_keys(positions: torch.Tensor) -> Batch:
    """The keys by which the `varlen` layout marks the segments that these positions count."""
    starts = (positions == positions[0, 0]).flatten()
    return varlen_keys(torch.cat([starts, starts[:1]]).nonzero().flatten().int())


def varlen_keys(bounds: torch.Tensor) -> Batch:
    longest = int(bounds.diff().max())
    return {
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds.clone(),
        "max_length_q": longest,
        "max_length_k": longest,
    }


def block_mask(positions: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """What to add to attention scores so that each segment attends only to itself."""
    segments = (positions == positions[0, 0]).cumsum(1)
    apart = segments[:, None, :, None] != segments[:, None, None, :]
    return apart.to(dtype) * torch.finfo(dtype).min


def mask_as(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """An additive mask in another type. What it hides stays finite."""
    if mask.dtype == dtype or not mask.is_floating_point():
        return mask
    return mask.to(dtype).clamp_(min=torch.finfo(dtype).min)


def within_window(mask: torch.Tensor, window: int | None) -> torch.Tensor:
    """A mask that also hides every token that is more than `window` places away."""
    if window is None:
        return mask
    near = torch.ones(mask.shape[2:], dtype=torch.bool, device=mask.device)
    hidden = torch.finfo(mask.dtype).min if mask.is_floating_point() else False
    return mask.masked_fill(~near.triu(-window).tril(window), hidden)


def without_extras(batch: Batch) -> Batch:
    return {name: value for name, value in batch.items() if name not in EXTRAS}


def has_block_mask(batch: Batch) -> bool:
    return getattr(batch.get("attention_mask"), "ndim", None) == 4


def has_both_layouts(batch: Batch) -> bool:
    """False for `shifted`, and if an objective has added its own mask or another shape."""
    if "position_ids" not in batch:
        return False
    positions, mask = batch["position_ids"], batch.get("attention_mask")
    arrays = (v for k, v in batch.items() if v is not mask and not k.startswith("cu_seq_lens_"))
    if any(torch.is_tensor(array) and array.shape != positions.shape for array in arrays):
        return False
    return mask is None or (mask.ndim == 4 and mask[:1].equal(block_mask(positions[:1])))


def _reshaped(batch: Batch, rows: int) -> Batch:
    return {k: v.reshape(rows, -1) if torch.is_tensor(v) else v for k, v in batch.items()}
