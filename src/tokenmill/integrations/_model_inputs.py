"""What the Trainer changes in a batch for its model: the first position, and the form."""

from collections import Counter
from collections.abc import Callable, Hashable
from enum import IntEnum
from typing import Any

import torch

from tokenmill.errors import TokenmillError, warn
from tokenmill.integrations._forms import as_rows, as_varlen, has_block_mask
from tokenmill.integrations._isolation import InconclusiveProbe, breaks_flash_attention, isolates
from tokenmill.load.batching.objective import IGNORED, Batch

Form = Callable[[Batch, int], Batch]  # takes a batch and its number of rows


class _Verdict(IntEnum):
    LEAKS = 0
    UNKNOWN = 1
    ISOLATES = 2


class FormChooser:
    """Finds the form of a batch in which a model isolates its documents, or refuses the model.

    Every rank must call it in step, since they may share the model's weights.
    """

    def __init__(self, add_over_ranks: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._add_over_ranks = add_over_ranks
        self._chosen: dict[Hashable, Form] = {}
        self._tries: Counter[Hashable] = Counter()

    def choose(self, model: torch.nn.Module, forward: Callable[[Batch], Any], batch: Batch) -> Form:
        attention = getattr(getattr(model, "config", None), "_attn_implementation", None)
        kind = id(model), attention, tuple(batch), has_block_mask(batch)
        if kind in self._chosen:
            return self._chosen[kind]
        if not self._add_over_ranks(_needs_isolation(batch).int()):
            return as_given
        self._tries[kind] += 1
        if self._tries[kind].bit_count() > 1:  # a model that starts at zero can be judged later
            return as_given

        verdicts, reasons = [], []
        for form in (as_given, _in_other_layout):
            verdict, reason = _judge(model, forward, batch, form)
            votes = torch.nn.functional.one_hot(torch.tensor(verdict), len(_Verdict))
            verdicts.append(_Verdict(int(self._add_over_ranks(votes).argmax())))
            reasons.append(reason)
            if verdicts[-1] is _Verdict.ISOLATES:
                _warn_of_lost_window(model, batch, form)
                return self._chosen.setdefault(kind, form)
        name = type(model).__name__ + (f", with {attention} attention," if attention else "")
        if _Verdict.LEAKS in verdicts:
            raise TokenmillError(
                f"{name} lets the documents of a packed row see each other, in every layout. Give "
                'each its own row with packing="split" and layout="transformers", or train on '
                "unbroken rows with isolate_documents=False in the loader's objective. To train "
                "on these batches anyway, pass the Trainer check_isolation=False."
            )
        if self._tries[kind] == 1:
            warn(
                f"Cannot tell yet whether {name} keeps packed documents apart: {reasons[0]}. It "
                "gets the loader's batches as they are. check_isolation=False turns this check off."
            )
        return as_given


def as_given(batch: Batch, rows: int) -> Batch:
    return batch


def _in_other_layout(batch: Batch, rows: int) -> Batch:
    if "cu_seq_lens_q" in batch:
        return as_rows(batch, rows, masked="use_cache" not in batch)  # only decoders have that key
    return as_varlen(batch)


def _needs_isolation(batch: Batch) -> torch.Tensor:
    """False for a decoder's rows of one document and its padding, and for unbroken rows."""
    if "cu_seq_lens_q" in batch or "attention_mask" in batch:
        return torch.tensor("attention_mask" not in batch or has_block_mask(batch))
    positions, scored = batch["position_ids"], batch["labels"] != IGNORED
    follows_another = (positions[:, 1:] == positions[0, 0]).cumsum(1) > 0
    return (follows_another & scored[:, 1:]).any()


def _judge(
    model: torch.nn.Module, forward: Callable[[Batch], Any], batch: Batch, form: Form
) -> tuple[_Verdict, str]:
    """The verdict, and if it is unknown, why."""
    if form is as_given and breaks_flash_attention(model, batch):
        return _Verdict.LEAKS, ""

    def in_form(probe: Batch) -> Any:
        if breaks_flash_attention(model, probe := form(probe, 2)):
            raise InconclusiveProbe("FlashAttention takes no 4-D mask")
        return forward(probe)

    try:
        isolated = isolates(model, in_form, batch, rows=1 if "cu_seq_lens_q" in batch else 2)
    except InconclusiveProbe as error:
        return _Verdict.UNKNOWN, str(error)
    except Exception as error:  # models reject a form that they do not know in many ways
        return _Verdict.UNKNOWN, f"a tiny batch raised {error!r}"
    return _Verdict.ISOLATES if isolated else _Verdict.LEAKS, ""


def _warn_of_lost_window(model: torch.nn.Module, batch: Batch, form: Form) -> None:
    config = getattr(model, "config", None)
    encoder = "use_cache" not in batch
    masked = encoder and ("cu_seq_lens_q" not in batch) == (form is as_given)
    if masked and (window := getattr(config, "sliding_window", None)):
        warn(
            f"The mask that isolates documents replaces the model's sliding window of {window}, so "
            "every layer attends to whole documents. To keep the window, use FlashAttention, or "
            'packing="split".'
        )


def position_offset(model: torch.nn.Module, given: int | None, seq_len: int) -> int:
    """What to add to the positions of a loader that was given this `position_offset`.

    RoBERTa and its kin keep a position for padding, at the pad id, and count from the next.
    """
    for module in model.modules():
        table, pad = getattr(module, "position_embeddings", None), vars(module).get("padding_idx")
        if pad is not None and getattr(table, "padding_idx", None) == pad:
            break
    else:
        return 0
    first, name = int(pad) + 1, type(model).__name__
    if given is not None:
        if given != first:
            warn(
                f"The loader has position_offset={given}, but {name} counts positions from "
                f"{first} when it is given none. Leave it out, and the Trainer takes the model's."
            )
        return 0
    if (size := getattr(table, "num_embeddings", None)) and seq_len + first > size:
        raise TokenmillError(
            f"{name} has {size} positions and counts from {first}, so rows of {seq_len} tokens do "
            f"not fit. Use a seq_len of at most {size - first}, or raise max_position_embeddings."
        )
    return first
