"""From selected rows to a batch: gather, rows, transforms, objective, layout."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.load.batching.gather import StepGroup, TokenGrid
from tokenmill.load.batching.layouts import LAYOUTS, check_extras, encoder_mask, extra_arrays
from tokenmill.load.batching.objective import Batch, Objective
from tokenmill.load.batching.rows import DocumentTest, RowContext, Rows, StepRows, Transform
from tokenmill.option_names import option


class Batcher:
    """The steps that make a run's batches."""

    def __init__(
        self,
        context: RowContext,
        by_source: Mapping[str | None, Sequence[Transform]],
        transforms: Sequence[Transform],
        objective: Objective,
        extras: Sequence[str],
    ) -> None:
        self._shifted = context.layout == "shifted"
        objective.check_context(context)
        if self._shifted and objective.bidirectional:
            raise TokenmillError(
                f"{option('layout', 'shifted')} holds next-token targets, which "
                f"{type(objective).__name__} has none of. Use {option('layout', 'transformers')} "
                "or 'varlen'."
            )
        check_extras(extras, context)
        self.context, self._transforms, self._objective = context, transforms, objective
        self._by_source, self._extras = by_source, extras
        self.isolated = objective.isolates(context)
        # A batch's large arrays are views of one fresh block: with separate blocks, glibc would
        # return the pages to the system and fault them in again at every step.
        self._arrays = 4 if objective.bidirectional else 3
        if self._shifted:
            self._arrays = 8
        self._empty: Callable[..., Any] = _aligned if self._shifted else np.empty
        self._type = np.int32 if self._shifted else np.int64

    def gather(self, group: StepGroup) -> TokenGrid:
        return TokenGrid(
            group,
            seq_len=self.context.seq_len,
            dtype=self.context.vocabulary.dtype,
            isolated=self.isolated,
            next_token=self._shifted,
        )

    def rows(
        self, grid: TokenGrid, steps: Iterator[int], erased: DocumentTest | None
    ) -> Iterator[StepRows]:
        """The rows of each step in a grid, transformed. `steps` gives their numbers."""
        for part, step in zip(grid.steps(self.context.pad_id), steps, strict=False):
            shape = self._arrays, len(grid.filled[part.rows]), grid.tokens.shape[1]
            rows = StepRows(self.context, grid, part, step, self._empty(shape, self._type))
            if self._transforms or self._by_source:
                if erased:
                    rows.exclude(erased)
                self._transform(rows)
            yield rows

    def label(self, rows: StepRows) -> tuple[Batch, bool]:
        """The objective's arrays, and whether its inputs and labels are shaped like the rows."""
        made, shape = self._objective(Rows(rows, "objective")), rows.tokens.shape
        name = type(self._objective).__name__
        if not isinstance(made, Mapping) or "input_ids" not in made or "labels" not in made:
            raise TokenmillError(f"{name} must return a dict with input_ids and labels.")
        arrays = {key: np.asarray(array) for key, array in made.items()}
        for key, array in arrays.items():
            if array.shape != shape and (array.shape[:1] != shape[:1] or self._needs_rows_shape):
                raise TokenmillError(
                    f"{name} gave {key} the shape {array.shape}, for rows of {shape}. Each array "
                    f"needs a row for each row, and only {option('layout', 'transformers')} takes "
                    "other widths."
                )
            if key in ("input_ids", "labels") and array.dtype != self._type:
                if array.dtype.kind != "i":
                    raise TokenmillError(f"{name} gave {key} as {array.dtype}, not signed ids.")
                arrays[key] = array.astype(self._type)
            elif not array.flags.writeable or (key != "input_ids" and array is made["input_ids"]):
                arrays[key] = array.copy()
        if (origins := rows.label_origins) is None:
            return arrays, arrays["input_ids"].shape == arrays["labels"].shape == shape
        if origins.places.shape != arrays["labels"].shape or self._needs_rows_shape:
            raise TokenmillError(
                f"{name} set label origins of the shape {origins.places.shape}, for labels of "
                f"{arrays['labels'].shape}. They need the labels' shape, and "
                f"{option('layout', 'transformers')}."
            )
        return arrays, False

    def batch(self, rows: StepRows, extras: Sequence[str] = ()) -> Batch:
        arrays, aligned = self.label(rows)
        if extras or self._extras:
            arrays |= extra_arrays([*self._extras, *extras], rows, arrays["labels"])
        if not aligned:
            return arrays
        batch = LAYOUTS[self.context.layout](rows, arrays)
        needs_mask = self._objective.bidirectional and self.context.layout == "transformers"
        if needs_mask and "attention_mask" not in batch:
            batch["attention_mask"] = encoder_mask(rows, isolated=self.isolated)
        return batch

    @property
    def _needs_rows_shape(self) -> bool:
        return self.context.layout != "transformers"

    def _transform(self, rows: StepRows) -> None:
        for name, own in self._by_source.items():
            here = (rows.sources == name) & (rows.lengths > 0)
            if len(slots := np.flatnonzero(here)):
                rows.edit_some(slots, partial(_apply, own, "source "))
        _apply(self._transforms, "", rows)
        if (least := rows.tokens.min()) < 0:
            raise TokenmillError(
                f"A transform put the id {least} in the rows of step {rows.step:,}. To leave a "
                "token out of the loss, set rows.scored to False there."
            )


def _aligned(shape: tuple[int, int, int], dtype: type[np.int32]) -> Any:
    """Empty arrays that each start at a multiple of 64 bytes, so that JAX need not copy them."""
    count, size = shape[0], shape[1] * shape[2]
    stride = size + -size % 16
    raw = np.empty(count * stride + 16, dtype)
    start = -raw.ctypes.data % 64 // 4
    return raw[start : start + count * stride].reshape(count, stride)[:, :size].reshape(shape)


def _apply(transforms: Sequence[Transform], whose: str, step_rows: StepRows) -> None:
    for number, transform in enumerate(transforms):
        rows = Rows(step_rows, f"{whose}{number}")
        if (result := transform(rows)) is not None and result is not rows:
            raise TokenmillError(
                f"The transform {transform!r} returned a {type(result).__name__}, which would "
                "be ignored. Edit rows.tokens and rows.scored in place, and return nothing."
            )
