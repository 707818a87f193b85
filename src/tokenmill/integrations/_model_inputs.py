"""Fitting a run's batches to a model: its first position, its layout and its kind of mask."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from tokenmill.errors import TokenmillError
from tokenmill.integrations import _known_models
from tokenmill.integrations._isolation import Forward, InconclusiveProbe, isolates
from tokenmill.integrations._requirements import needs_boundaries
from tokenmill.integrations._tensors import (
    as_rows,
    as_varlen,
    has_block_mask,
    has_both_layouts,
    mask_as,
    on_device,
    within_window,
    without_extras,
)
from tokenmill.load.batching.objective import Batch
from tokenmill.load.config import RunConfig
from tokenmill.load.run.run import Run
from tokenmill.load.run.stage_run import StageRun

Form = Callable[[Batch, int], Batch]  # takes a batch and its number of rows

_PROBE_IDS = 256


class ModelInputs:
    """Fits batches to a model, or refuses a model that would learn the wrong thing from them.

    The probe does not depend on a rank's own rows, so ranks that share the model's weights make
    the same passes and reach the same answer.
    """

    def __init__(self, model: torch.nn.Module, *, check: bool) -> None:
        self.model, self._check = model, check
        self._table = _known_models.position_table(model)
        self._windows = _known_models.sliding_windows(model)
        self._forms: dict[Hashable, Form] = {}

    def require(self, run: Run) -> None:
        """Refuse what is known to be wrong in any stage, before the first has begun."""
        if any(isinstance(each, torch.nn.DataParallel) for each in self.model.modules()):
            raise data_parallel_error()
        for config in run.configs:
            _known_models.require_objective(self.model, config.objective)
            self._missing_offset(config)

    def fitting(self, forward: Forward, batch: Batch, stage: StageRun) -> Callable[[Batch], Batch]:
        """The function that makes the model's inputs from some rows of this batch."""
        if "position_ids" not in batch and "inputs_position" not in batch:
            return lambda part: part  # an objective has made arrays of its own shapes
        inputs, positions = ("input_ids", "position_ids")
        if "inputs" in batch:
            inputs, positions = ("inputs", "inputs_position")
        offset, seq_len = self._missing_offset(stage.config), stage.config.input_len

        def renumbered(part: Batch) -> Batch:
            return part | {positions: part[positions] + offset} if offset else part

        form: Form = _as_given
        if self._check and (needs_boundaries(stage) or has_block_mask(batch)):
            like = without_extras(batch)
            kind = _known_models.attention_of(self.model), tuple(like), has_block_mask(like)
            if kind not in self._forms:
                self._forms[kind] = self._isolating_form(forward, renumbered(like), stage)
            form = self._forms[kind]
        return lambda part: self._masked(form(renumbered(part), part[inputs].numel() // seq_len))

    def _isolating_form(self, forward: Forward, batch: Batch, stage: StageRun) -> Form:
        forms = [_as_given, _in_other_layout] if has_both_layouts(batch) else [_as_given]
        doubts: list[str] = []
        errors: list[Exception] = []
        for form in forms:
            try:
                if self._isolates(forward, batch, stage, form):
                    return form
            except InconclusiveProbe as error:
                doubts.append(str(error))
            except Exception as error:  # models reject a form that they do not know in many ways
                errors.append(error)
        name = type(self.model).__name__
        if attention := _known_models.attention_of(self.model):
            name += f", with {attention} attention,"
        cause = errors[0] if len(errors) == len(forms) else None
        if cause and "inputs" in batch and _known_models.transformers_parts(self.model):
            raise TokenmillError(
                f'{name} raised {cause!r} on a tiny batch with layout="shifted". Hugging Face '
                'models take layout="transformers", the default, or "varlen".'
            ) from cause
        if cause or doubts:
            reason = doubts[0] if doubts else f"a tiny batch raised {cause!r}"
            problem = f"Cannot tell whether {name} keeps packed documents apart: {reason}"
        else:
            problem = f"{name} does not keep the documents of a packed row apart, in any layout"
        raise TokenmillError(
            f'{problem}. Give each its own row with packing="split" and layout="transformers", or '
            "train on unbroken rows with isolate_documents=False in the objective. To use these "
            "batches anyway, pass check_isolation=False."
        ) from cause

    def _isolates(self, forward: Forward, batch: Batch, stage: StageRun, form: Form) -> bool:
        def in_form(probe: Batch) -> Any:
            if _known_models.cannot_take(self.model, probe := form(probe, 2)):
                raise _Misread
            return forward(self._masked(probe))

        size = min(stage.context.vocabulary.size, _PROBE_IDS)
        rows, length = 1 if "cu_seq_lens_q" in batch else 2, stage.config.input_len
        try:
            return isolates(self.model, in_form, batch, rows=rows, size=size, length=length)
        except _Misread:
            return False

    def _masked(self, batch: Batch) -> Batch:
        """A 4-D mask in the model's own type, and with its sliding windows.

        cuDNN's attention reads a float32 mask beside bfloat16 queries as if it were bfloat16.
        """
        if not has_block_mask(batch):
            return batch
        weights = (each for each in self.model.parameters() if each.is_floating_point())
        mask = mask_as(batch["attention_mask"], next(weights, torch.zeros(())).dtype)
        if not self._windows:
            return batch | {"attention_mask": mask}
        masks = {window: within_window(mask, window) for window in set(self._windows.values())}
        return batch | {"attention_mask": {k: masks[v] for k, v in self._windows.items()}}

    def _missing_offset(self, config: RunConfig) -> int:
        """What to add to the loader's positions."""
        if self._table is None:
            return 0
        (first, size), given = self._table, config.position_offset
        name = type(self.model).__name__
        if given not in (None, first) and self._check:
            raise TokenmillError(
                f"The loader has position_offset={given}, but {name} counts positions from {first} "
                "when it is given none. Leave position_offset out, and the model's is taken. To "
                "keep yours, pass check_isolation=False."
            )
        if given is None and first and size and config.input_len + first > size:
            raise TokenmillError(
                f"{name} has {size} positions and counts from {first}, so rows of "
                f"{config.input_len} tokens do not fit. Use a seq_len of at most {size - first}, "
                "or raise max_position_embeddings."
            )
        return first if given is None else 0


class _Misread(Exception):
    """The model is known to misread a form."""


def data_parallel_error() -> TokenmillError:
    return TokenmillError(
        "Several GPUs in one process use nn.DataParallel, which cuts a batch without regard to its "
        "boundaries and averages the parts' losses. Start a process for each GPU with "
        "`torchrun --nproc-per-node gpu train.py`, or choose one with CUDA_VISIBLE_DEVICES."
    )


def on_models_device(model: torch.nn.Module, batch: Batch) -> Batch:
    """A probe for a loop that moves its batches itself. Offloaded weights lie on the CPU."""
    tensors = (*model.parameters(), *model.buffers())
    elsewhere = (each.device for each in tensors if each.device.type not in ("cpu", "meta"))
    device = next(elsewhere, None)
    return batch if device is None else on_device(batch, device, pinned=False)


def _as_given(batch: Batch, rows: int) -> Batch:
    return batch


def _in_other_layout(batch: Batch, rows: int) -> Batch:
    if "cu_seq_lens_q" in batch:
        return as_rows(batch, rows, masked="use_cache" not in batch)  # only decoders have that key
    return as_varlen(batch)
