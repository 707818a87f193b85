"""Finding out, by experiment, whether a model keeps packed documents apart.

A probe batch holds two pairs of documents. The first of each pair is changed in two ways, and the
outputs of the second must not move:

- It is edited. In a mixture of experts that resizes the experts' products, which then round
  differently, so only a large move counts.
- It trades places with the other pair's. Then every kernel runs as before, so even in bfloat16 the
  least move counts, as the faint leaks of an untrained recurrent layer need. This alone would miss
  attention over a whole flat batch, which sees the same documents in either order.
"""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from tokenmill.errors import TokenmillError
from tokenmill.integrations._tensors import block_mask, segment_keys
from tokenmill.load.batching.objective import Batch

Forward = Callable[[Batch], Any]

_PAIR_TOKENS = 32
_ROUNDING = 8 * torch.finfo(torch.float32).eps


class InconclusiveProbe(TokenmillError):
    """The model's outputs cannot show whether it isolates."""


def isolates(
    model: torch.nn.Module, forward: Forward, like: Batch, *, rows: int, size: int, length: int
) -> bool:
    """Whether `forward` isolates documents, in batches of 1 or 2 rows with the keys of `like`.

    The model is known to take ids below `size`, and rows of `length`. It gets the same passes
    whatever their values show, so that ranks that share a model keep in step.
    """
    ids = like["input_ids" if "input_ids" in like else "inputs"]
    offset = int(like["position_ids" if "position_ids" in like else "inputs_position"][0, 0])
    size, pair = max(size, 4), max(min(length // 2, _PAIR_TOKENS), 4)
    first = (pair // 2 - 1) | 1  # an odd length ends within a block, if the model has blocks
    tokens = torch.randint(size, (2, pair), generator=torch.Generator(), device="cpu")
    tokens[1, :first] = (tokens[0, :first] + 1) % size
    traded, edited, own_edited = tokens.clone(), tokens.clone(), tokens.clone()
    traded[:, :first] = tokens[:, :first].flip(0)
    edited[:, :first] = (tokens[:, :first] + 2) % size
    own_edited[:, first:-1] = (tokens[:, first:-1] + 2) % size

    def second_documents(tokens: torch.Tensor) -> torch.Tensor:
        batch = _probe_batch(like, tokens.to(ids), first, offset, rows)
        with _random_state_kept(ids.device):
            output = _token_outputs(forward(batch), tokens.numel())
            if output is None:
                output = _last_hidden_states(model, forward, batch, tokens.numel())
        if output is None:
            raise InconclusiveProbe("neither it nor its layers give a vector for each token")
        return output.reshape(2, pair, -1)[:, first:].to("cpu", torch.float32, copy=True)

    with _zeros_filled(model), _evaluating(model):
        usual, *others = [second_documents(t) for t in (tokens, tokens, traded, edited, own_edited)]
    if usual.isnan().any():
        raise InconclusiveProbe("its outputs are NaN")
    # How far each token's outputs moved. Those that are always -inf give NaN here.
    noise, by_trade, by_edit, by_own = ((o - usual).abs().nan_to_num(0).amax(2) for o in others)
    tolerance = max(4 * noise.max(), _ROUNDING * usual.nan_to_num(0, 0, 0).abs().max())
    context = by_own[:, -1].max()
    # A leak moves both second documents.
    if by_trade.amax(1).min() > tolerance or by_edit.median() > max(tolerance, context / 8):
        return False
    if context <= 8 * tolerance:
        raise InconclusiveProbe(
            "its outputs hardly depend on other tokens of the same document, or they differ from "
            "one pass to the next"
        )
    return True


def _probe_batch(like: Batch, tokens: torch.Tensor, first: int, offset: int, rows: int) -> Batch:
    """A batch in which each row of `tokens` is two documents. The first has `first` tokens."""
    columns = torch.arange(tokens.shape[1], device=tokens.device).repeat(2).reshape(rows, -1)
    positions = columns.where(columns < first, columns - first) + offset
    by_suffix = {
        ("input_ids", "labels", "inputs", "targets"): tokens.reshape(rows, -1),
        ("position_ids", "_position"): positions,
        ("_segmentation",): (positions == offset).cumsum(1),
    }
    batch = {}
    for name, value in like.items():
        if torch.is_tensor(value) and value.ndim == 2:
            known = (array for suffixes, array in by_suffix.items() if name.endswith(suffixes))
            value = next(known, torch.full_like(positions, name == "attention_mask")).to(
                value, copy=True
            )
        elif torch.is_tensor(value) and value.ndim == 4:
            value = block_mask(positions, value.dtype)
        elif isinstance(value, dict):  # a mask for each kind of layer
            value = {kind: block_mask(positions, mask.dtype) for kind, mask in value.items()}
        batch[name] = value
    return batch | segment_keys(positions) if "cu_seq_lens_q" in like else batch


def _token_outputs(output: Any, tokens: int) -> torch.Tensor | None:
    """The logits, or else the first tensor that has a value or a vector for each token."""
    if isinstance(output, torch.Tensor):
        fits = output.ndim and tokens in (output.shape[0], output.shape[:2].numel())
        return output if fits and output.is_floating_point() else None
    parts = [output.get("logits"), *output.values()] if isinstance(output, Mapping) else output
    if not isinstance(parts, tuple | list):
        parts = [parts.logits] if hasattr(parts, "logits") else []
    found = (_token_outputs(part, tokens) for part in parts)
    return next((tensor for tensor in found if tensor is not None), None)


def _last_hidden_states(
    model: torch.nn.Module, forward: Forward, batch: Batch, tokens: int
) -> torch.Tensor | None:
    """The last hidden states that any layer gave, for a model that returns only its loss."""
    shapes, last = [(2, tokens // 2), (1, tokens), (tokens,)], None

    def note(module: object, inputs: object, output: Any) -> None:
        nonlocal last
        found = _token_outputs(output, tokens)
        if found is not None and found.shape[:-1] in shapes:
            last = found.clone()

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(note))
        forward(batch)
    return last


@contextmanager
def _zeros_filled(model: torch.nn.Module) -> Iterator[None]:
    """Weights that start at zero are random meanwhile, or they would hide their layer's leak."""
    weights = (each.data for name, each in model.named_parameters() if not name.endswith("bias"))
    whole = (each for each in weights if type(each) is torch.Tensor and not each.is_meta)
    zeros = [each for each in whole if each.is_floating_point() and each.numel() and not each.any()]
    generator = torch.Generator()
    try:
        for each in zeros:
            values = torch.randn(each.shape, generator=generator, device="cpu")
            each.copy_(values / (each.shape[-1] if each.ndim else 1) ** 0.5)
        torch.clear_autocast_cache()
        yield
    finally:
        for each in zeros:
            each.zero_()
        torch.clear_autocast_cache()


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Turn off dropout, gradients and compiling, and afterwards restore each module's mode."""
    modes: dict[Any, bool] = {module: module.training for module in model.modules()}
    # BigBird gives up sparse attention for good when it meets a short row.
    sparse = [m for m in modes if vars(m).get("attention_type") == "block_sparse"]
    try:
        for module in modes:
            module.training = False  # not eval(), in which some adapters merge their weights
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module, training in modes.items():
            module.training = training
        with _random_state_kept(torch.device("cpu")):
            for module in sparse:
                if hasattr(module, "set_attention_type"):
                    module.set_attention_type("block_sparse")
        for module in modes:
            if module.training and vars(module).get("layers_are_rescaled"):
                # RWKV scales its weights in place for evaluation.
                module._rescale_layers()  # noqa: SLF001


@contextmanager
def _random_state_kept(device: torch.device) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    on_cpu = device.type == "cpu"
    try:
        with torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
