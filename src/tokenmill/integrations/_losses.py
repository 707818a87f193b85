"""`SourceLosses`: the loss of each source, added up over steps and ranks."""

import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.load.loader import Loader, cursor_of


class SourceLoss(NamedTuple):
    """What `SourceLosses.compute` gives for one source."""

    loss: float
    """The mean over its targets, in nats."""
    perplexity: float
    bits_per_byte: float | None
    """None without the extra `token_bytes`, or if the targets hold no text."""
    tokens: int
    """Its targets."""
    bytes: int


class SourceLosses:
    """Adds up token losses into each source's loss, perplexity and bits per byte.

    It takes PyTorch tensors, which stay on their device, or NumPy arrays.

    Args:
        loader: The loader whose batches are added. It needs `extras=["source_ids"]`, and for bits
            per byte also `"token_bytes"`.
        group: The data-parallel process group, if it is not PyTorch's default one.
        sum_over_ranks: In place of PyTorch, a function that adds up a NumPy array over the ranks.
    """

    def __init__(
        self,
        loader: Loader,
        *,
        group: Any = None,
        sum_over_ranks: Callable[[Any], Any] | None = None,
    ) -> None:
        run = cursor_of(loader, "SourceLosses takes").run
        self._next_token = not all(each.objective.bidirectional for each in run.configs)
        self._groups = {name: run.sources_of(name) for groups in run.groups for name in groups}
        self._loader, self._group, self._sum_over_ranks = loader, group, sum_over_ranks
        self.reset()

    def reset(self) -> None:
        """Forget what was added."""
        self._totals: Any = None  # nats, targets and bytes, for no target and then for each source

    def add(self, losses: Any, batch: Mapping[str, Any]) -> None:
        """Count a batch. `losses` are in nats, and those of places without a target are ignored.

        They have one value for each of the batch's labels or targets, or for each of
        `labels[:, 1:]`, as a next-token model gives them. Those may be padded with a zero at the
        end of each row, as in transformers' own loss. They may be flattened.
        """
        if "source_ids" not in batch:
            raise TokenmillError(
                'The batch has no source_ids. Give the loader extras=["source_ids", "token_bytes"].'
            )
        sources, sizes = batch["source_ids"], batch.get("token_bytes")
        if (count := math.prod(losses.shape)) != math.prod(sources.shape):
            if "targets" in batch or count != math.prod(sources[:, 1:].shape):
                raise TokenmillError(
                    f"The losses have the shape {tuple(losses.shape)}, and the batch's labels "
                    f'{tuple(sources.shape)}. Pass a loss for each token, from reduction="none".'
                )
            sources, sizes = sources[:, 1:], None if sizes is None else sizes[:, 1:]
        elif self._next_token and "labels" in batch and "attention_mask" not in batch:
            losses = _at_their_labels(losses, sources >= 0)
        sums = _tensor_sums if hasattr(losses, "detach") else _array_sums
        columns = [losses, sources >= 0, 0 * sources if sizes is None else sizes]
        totals = sums(sources + 1, columns, len(self._loader.source_names) + 1)
        self._totals = totals if self._totals is None else self._totals + totals

    def compute(self) -> dict[str | None, SourceLoss]:
        """The figures of each source that has had a target, on all ranks. Each must call it.

        A mixture inside another is listed too, with the figures of all its sources together.
        """
        names, totals = self._loader.source_names, self._totals
        totals = np.zeros((3, len(names) + 1)) if totals is None else np.array(totals.tolist())
        totals = totals[:, 1:].copy()
        if self._sum_over_ranks:
            totals = np.asarray(self._sum_over_ranks(totals))
        elif self._loader.world_size > 1:
            totals = self._with_torch(totals)
        sums = dict(zip(names, totals.T, strict=True))
        sums |= {group: sum(sums[name] for name in own) for group, own in self._groups.items()}
        return {
            name: SourceLoss(
                loss=nats / count,
                perplexity=math.inf if nats / count > 700 else math.exp(nats / count),
                bits_per_byte=nats / math.log(2) / size if size else None,
                tokens=round(count),
                bytes=round(size),
            )
            for name, (nats, count, size) in ((name, each.tolist()) for name, each in sums.items())
            if count
        }

    def _with_torch(self, totals: Any) -> Any:
        world_size, torch = self._loader.world_size, sys.modules.get("torch")
        if not (torch and torch.distributed.is_available() and torch.distributed.is_initialized()):
            raise TokenmillError(
                f"The loader has {world_size} ranks, whose losses must be added up. Start "
                "PyTorch's process group first, or give SourceLosses a function as sum_over_ranks=."
            )
        from tokenmill.integrations._tensors import sum_over_ranks

        return sum_over_ranks(torch.from_numpy(totals), world_size, self._group).numpy()


def _at_their_labels(losses: Any, scored: Any) -> Any:
    """Move next-token losses one place on, if each stands at the input before its label.

    Such rows end without a loss, and have one at an input that is no target itself, such as
    a document's first. The choice is made on the losses' device, without waiting for it.
    """
    library: Any = sys.modules["torch"] if hasattr(losses, "detach") else np
    if library is np:
        losses, scored = np.asarray(losses, float), np.asarray(scored)
    else:
        losses, scored = losses.detach(), library.as_tensor(scored, device=losses.device)
    losses = losses.reshape(scored.shape)
    present = abs(losses) > 0  # false for NaN too
    before_a_target = scored[:, 1:] & ~scored[:, :-1]
    shifted = (present[:, :-1] & before_a_target).any() & ~present[:, -1].any()
    return library.where(shifted, library.roll(losses, 1, 1), losses)


def _array_sums(bins: Any, columns: list[Any], size: int) -> Any:
    bins = np.ravel(bins)
    return np.array([np.bincount(bins, np.asarray(c, float).ravel(), size) for c in columns])


def _tensor_sums(bins: Any, columns: list[Any], size: int) -> Any:
    import torch

    device = "cpu" if columns[0].is_mps else columns[0].device  # which has no float64
    bins, *columns = (torch.as_tensor(a).detach().to(device).flatten() for a in (bins, *columns))
    values = torch.stack([column.double() for column in columns])
    return values.new_zeros(3, size).index_add_(1, bins.long(), values)
