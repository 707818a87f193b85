"""Hooks into the Hugging Face Trainer: checks that they still exist, and each source's loss.

An override of a method that is gone is never called, and training would go on without it.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import transformers

from tokenmill.errors import TokenmillError
from tokenmill.integrations._losses import SourceLosses
from tokenmill.load.batching.objective import Batch

_TESTED = "5.27"
# The private methods that ours calls or overrides, and how many arguments it gives them.
_PRIVATE = {"_save_checkpoint": 3, "_get_output_dir": 2, "_prepare_inputs": 2}

_LOGITS_AT_ONCE = 2**24  # bounds their copy in float32


def check_hooks(subclass: type) -> None:
    """Refuse a base class that lacks a public member of the subclass, or a private method."""
    for name in vars(subclass):
        if not name.startswith("_"):
            require_attribute(transformers.Trainer, name)
    for name, count in _PRIVATE.items():
        require_attribute(transformers.Trainer, name)
        try:
            inspect.signature(getattr(transformers.Trainer, name)).bind(*range(count))
        except TypeError:
            _refuse(f"has changed the parameters of {name}")


def require_attribute(owner: object, name: str) -> None:
    if not hasattr(owner, name):
        _refuse(f"has no {name}")


class StateWasSaved(transformers.TrainerCallback):
    """Stops a run whose checkpoints could not be resumed."""

    step: int | None = None  # whose checkpoint last got the loader's state

    def on_save(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self.step != state.global_step:
            raise TokenmillError(
                f"The checkpoint of step {state.global_step:,} lacks the loader's state, since it "
                "was made without this Trainer's _save_checkpoint(). If you override that, call "
                f"super(). Otherwise upgrade tokenmill, or install transformers {_TESTED}."
            )


def _refuse(problem: str) -> NoReturn:
    raise TokenmillError(
        f"The Trainer of transformers {transformers.__version__} {problem}, which tokenmill's "
        f"needs. Upgrade tokenmill, or install transformers {_TESTED}, with which it is tested."
    )


@contextmanager
def recording(losses: SourceLosses | None, model: torch.nn.Module, batch: Batch) -> Iterator[None]:
    """Add the token losses of the model's first forward pass within, which is on this batch."""
    if losses is None:
        yield
        return
    recorded = False

    def record(module: object, inputs: object, output: Any) -> None:
        nonlocal recorded
        logits = output.get("logits") if isinstance(output, Mapping) else None
        if not recorded and logits is not None:
            recorded = logits.shape[:-1].numel() == batch["labels"].numel()
            if recorded:
                losses.add(_token_losses(logits.detach(), batch), batch)

    with model.register_forward_hook(record):
        yield
    if not recorded:
        raise TokenmillError(
            "source_losses=True needs the logits of every token, and the model did not return "
            "them. Turn off any fused loss, such as Liger's, or leave out source_losses."
        )


def metrics_of(losses: SourceLosses, prefix: str = "") -> dict[str, float]:
    """What was added since the last call, as `loss/web` and the like. Every rank must call it."""
    found = losses.compute()
    losses.reset()
    metrics = {}
    for source, figures in found.items():
        suffix = "" if source is None else f"/{source}"
        if source is not None:  # the Trainer logs a lone cache's loss itself
            metrics[f"{prefix}loss{suffix}"] = figures.loss
        metrics[f"{prefix}perplexity{suffix}"] = figures.perplexity
        if figures.bits_per_byte is not None:
            metrics[f"{prefix}bits_per_byte{suffix}"] = figures.bits_per_byte
    return metrics


def _token_losses(logits: torch.Tensor, batch: Batch) -> torch.Tensor:
    """A loss at the place of each label, flattened, whichever layout the model was given."""
    shift = int("use_cache" in batch and "position_ids" in batch)  # a next-token model's
    labels = batch["labels"].to(logits.device).flatten().roll(-shift)  # no row starts with a label
    rows = max(_LOGITS_AT_ONCE // logits.shape[-1], 1)
    parts = zip(torch.split(logits.flatten(0, -2), rows), torch.split(labels, rows), strict=True)
    losses = [torch.nn.functional.cross_entropy(x.float(), y, reduction="none") for x, y in parts]
    return torch.cat(losses).roll(shift)
