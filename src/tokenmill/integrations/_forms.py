"""The two forms in which a model can be told where packed documents end: rows, or one flat row."""

import torch

from tokenmill.load.batching.extras import EXTRAS
from tokenmill.load.batching.objective import Batch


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
