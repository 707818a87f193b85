"""What the Trainer changes in a batch for its model: the first position, and the layout."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from enum import IntEnum
from typing import Any

import torch

from tokenmill.errors import TokenmillError, warn
from tokenmill.integrations._forms import as_rows, as_varlen, has_block_mask, has_both_layouts
from tokenmill.integrations._isolation import Forward, InconclusiveProbe, cannot_take, isolates
from tokenmill.load.batching.objective import Batch
from tokenmill.load.batching.rows import IGNORED

Form = Callable[[Batch, int], Batch]  # takes a batch and its number of rows


class _Verdict(IntEnum):
    """What a probe showed of one form. The highest decides."""

    RAISES = 0
    LEAKS = 1
    UNKNOWN = 2
    ISOLATES = 3


class _Misread(Exception):
    """The model is known to misread a form."""


class ModelInputs:
    """Fits batches to a model, or refuses a model that would mix packed documents.

    Every rank must call it in step, since they may share the model's weights.
    """

    def __init__(self, add_over_ranks: Callable[[torch.Tensor], torch.Tensor], check: bool) -> None:
        self._add_over_ranks, self._check = add_over_ranks, check
        self._offsets: dict[Hashable, int] = {}
        self._forms: dict[Hashable, tuple[Form, _Verdict]] = {}
        self._tries: Counter[Hashable] = Counter()

    def fitting(
        self, model: Any, forward: Forward, batch: Batch, seq_len: int, given_offset: int | None
    ) -> Callable[[Batch], Batch]:
        """The function that makes the model's inputs from some rows of this batch."""
        if "position_ids" not in batch:  # an objective has made arrays of its own shapes
            return lambda part: part
        if (key := (weakref.ref(model), seq_len, given_offset)) not in self._offsets:
            self._offsets[key] = _missing_offset(model, seq_len, given_offset)
        offset = self._offsets[key]

        def renumbered(part: Batch) -> Batch:
            return part | {"position_ids": part["position_ids"] + offset} if offset else part

        form = self._form(model, forward, renumbered(batch)) if self._check else _as_given
        return lambda part: form(renumbered(part), part["input_ids"].numel() // seq_len)

    def _form(self, model: torch.nn.Module, forward: Forward, batch: Batch) -> Form:
        attention = getattr(getattr(model, "config", None), "_attn_implementation", None)
        kind = weakref.ref(model), attention, tuple(batch), has_block_mask(batch)
        form, verdict = self._forms.get(kind, (_as_given, _Verdict.UNKNOWN))
        if verdict is not _Verdict.UNKNOWN or not self._on_any_rank(_needs_isolation(batch)):
            return form
        tries = self._tries[kind] + 1
        if tries.bit_count() == 1:  # a model that starts at zero can be judged once it has learnt
            form, verdict, reason = self._best_form(model, forward, batch)
            name = type(model).__name__ + (f", with {attention} attention," if attention else "")
            if verdict is _Verdict.LEAKS:
                raise TokenmillError(
                    f"{name} does not keep the documents of a packed row apart, in any layout. "
                    'Give each its own row with packing="split" and layout="transformers", or '
                    "train on unbroken rows with isolate_documents=False in the objective. To use "
                    "these batches anyway, pass the Trainer check_isolation=False."
                )
            if verdict is _Verdict.ISOLATES:
                _warn_of_lost_window(model, batch, form)
            elif tries == 1:
                warn(
                    f"Cannot tell yet whether {name} keeps packed documents apart: {reason}. The "
                    "Trainer goes on. To turn this check off, pass it check_isolation=False."
                )
        self._forms[kind], self._tries[kind] = (form, verdict), tries
        return form

    def _best_form(
        self, model: torch.nn.Module, forward: Forward, batch: Batch
    ) -> tuple[Form, _Verdict, str]:
        one_layout = self._on_any_rank(not has_both_layouts(batch))
        tried = []
        for form in [_as_given] if one_layout else [_as_given, _in_other_layout]:
            own, reason = _judge(model, forward, batch, form)
            votes = self._add_over_ranks(torch.tensor([int(own is each) for each in _Verdict]))
            tried.append((form, verdict := _Verdict(int(votes.argmax())), reason))
            if verdict is _Verdict.ISOLATES:
                break
        return max(tried, key=lambda trial: trial[1])

    def _on_any_rank(self, true: bool) -> bool:
        return bool(self._add_over_ranks(torch.tensor(int(true))))


def _as_given(batch: Batch, rows: int) -> Batch:
    return batch


def _in_other_layout(batch: Batch, rows: int) -> Batch:
    if "cu_seq_lens_q" in batch:
        return as_rows(batch, rows, masked="use_cache" not in batch)  # only decoders have that key
    return as_varlen(batch)


def _needs_isolation(batch: Batch) -> bool:
    """False for unbroken rows, and for a decoder's rows of one document and its padding."""
    if "cu_seq_lens_q" in batch or "attention_mask" in batch:
        return "cu_seq_lens_q" in batch or has_block_mask(batch)
    positions, scored = batch["position_ids"], batch["labels"] != IGNORED
    follows_another = (positions[:, 1:] == positions[0, 0]).cumsum(1) > 0
    return bool((follows_another & scored[:, 1:]).any())


def _judge(
    model: torch.nn.Module, forward: Forward, batch: Batch, form: Form
) -> tuple[_Verdict, str]:
    """The verdict, and if the probe could not tell, why."""

    def in_form(probe: Batch) -> Any:
        if cannot_take(model, probe := form(probe, 2)):
            raise _Misread
        return forward(probe)

    try:
        isolated = isolates(model, in_form, batch, rows=1 if "cu_seq_lens_q" in batch else 2)
    except _Misread:
        isolated = False
    except InconclusiveProbe as error:
        return _Verdict.UNKNOWN, str(error)
    except Exception as error:  # models reject a form that they do not know in many ways
        return _Verdict.RAISES, f"a tiny batch raised {error!r}"
    return _Verdict.ISOLATES if isolated else _Verdict.LEAKS, ""


def _warn_of_lost_window(model: torch.nn.Module, batch: Batch, form: Form) -> None:
    config = getattr(model, "config", None)
    in_rows = ("cu_seq_lens_q" not in batch) == (form is _as_given)
    if in_rows and "use_cache" not in batch and (window := getattr(config, "sliding_window", None)):
        warn(
            f"The mask that isolates documents replaces the model's sliding window of {window}, so "
            "every layer attends to whole documents. To keep the window, use FlashAttention, or "
            'packing="split".'
        )


def _missing_offset(model: torch.nn.Module, seq_len: int, given: int | None) -> int:
    """What to add to the positions of a loader that was given this `position_offset`."""
    for module in model.modules():
        if first := _first_position(module):
            break
    else:
        return 0
    name, size = type(model).__name__, getattr(module.position_embeddings, "num_embeddings", None)
    if given not in (None, first):
        warn(
            f"The loader has position_offset={given}, but {name} counts positions from {first} "
            "when it is given none. Leave it out, and the Trainer takes the model's."
        )
    if given is None and size and seq_len + first > size:
        raise TokenmillError(
            f"{name} has {size} positions and counts from {first}, so rows of {seq_len} tokens do "
            f"not fit. Use a seq_len of at most {size - first}, or raise max_position_embeddings."
        )
    return first if given is None else 0


def _first_position(module: torch.nn.Module) -> int:
    """Where a transformers module of embeddings starts to count, and 0 for other modules."""
    table, pad = getattr(module, "position_embeddings", None), vars(module).get("padding_idx")
    if table is None:
        return 0
    if pad is not None and getattr(table, "padding_idx", None) == pad:
        return int(pad) + 1  # RoBERTa and its kin keep the pad id as the position of padding
    defaults = dict(module.named_buffers(recurse=False)).get("position_ids")
    return 0 if defaults is None else int(defaults.min())
