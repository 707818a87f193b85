"""A loader as the data of Composer's `Trainer`."""

# ruff: noqa: E402
import traceback
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from tokenmill.errors import TokenmillError, require, switch
from tokenmill.integrations._requirements import (
    LoaderOrRecipe,
    as_loader,
    for_evaluation,
    needs_boundaries,
    require_one_state,
)
from tokenmill.load.batching.objective import Batch
from tokenmill.load.loader import Loader

require("composer", package="mosaicml", purpose="Training with Composer")

import torch
from composer import Trainer
from composer.core import DataSpec, get_precision_context
from composer.utils import dist

from tokenmill.integrations import _tensors
from tokenmill.integrations._adapter import bind
from tokenmill.integrations.torch import DataLoader, SealedDataset

__all__ = ["dataloader"]


def dataloader(
    loader: LoaderOrRecipe, *, evaluation: bool = False, check_isolation: bool = True
) -> DataSpec:
    """A `DataSpec` whose batches are the loader's steps, which Composer cuts into micro-batches.

    The `Trainer`'s model is tried on tiny batches, and then gets the form in which it keeps packed
    documents apart, or is refused.

    Args:
        loader: The run, or a recipe's path. Its state goes into Composer's checkpoints.
        evaluation: For `eval_dataloader`: each loop has every row, and no state is saved.
        check_isolation: False says that the model is known to keep packed documents apart.
    """
    loader = as_loader(loader)
    if switch("evaluation", evaluation):
        loader = for_evaluation(loader)
    data = _DataLoader(loader, evaluation, switch("check_isolation", check_isolation))
    return DataSpec(
        data,
        split_batch=lambda batch, rows: data.micro_batches(batch, rows=rows),
        get_num_samples_in_batch=data.count_rows,
        get_num_tokens_in_batch=lambda batch: {
            "total": _inputs(batch).numel(),
            "loss_generating": int(_tensors.count_scored(batch)),
        },
    )


class _DataLoader(DataLoader):
    def __init__(self, loader: Loader, evaluation: bool, check: bool) -> None:
        super().__init__(loader, None, None, {"pin_memory": torch.cuda.is_available()})
        self._evaluation, self._resumed, self._ended = evaluation, False, False
        self._check = check
        if not evaluation:
            require_one_state(self._cursor.run, "Composer")
            vars(self)["dataset"] = _Dataset(self)

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        if self._ended and not self._evaluation:
            raise TokenmillError(
                f"The loader ended after {self.step:,} steps, and Composer asks for more. A loader "
                "is the whole run: use max_duration='1ep', or raise its steps= or epochs=."
            )
        # In a second `fit`, Composer itself skips what it has had, unless it loaded a state.
        if self._resumed:
            self.seek(self.step)
        self._cursor.rewind()
        self._find_model()
        for batch in super().__iter__():
            self._ended = self.step == self._cursor.run.steps
            yield batch
        self._ended = True

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._resumed, self._ended = True, False

    def count_rows(self, batch: Batch) -> int:
        return int(_inputs(batch).numel()) // self._seq_len_of(batch)

    def _find_model(self) -> None:
        """Fit batches to the model of the calling `Trainer`, which is found on the call stack.

        Composer gives a dataloader no other way to reach the model.
        """
        callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
        trainer = next((each for each in callers if isinstance(each, Trainer)), None)
        if trainer is not None:
            if self._inputs is None or self._inputs.model is not trainer.state.model:
                self.fit_to(trainer.state.model, partial(_call, trainer.state), check=self._check)
        elif self._check and any(map(needs_boundaries, self._cursor.run.stages)):
            raise TokenmillError(
                "Outside Composer's Trainer there is no model to try on packed documents. If your "
                "loop keeps them apart itself, pass check_isolation=False."
            )

    def _find_ranks(self) -> None:
        """Composer's tensor parallelism leaves the choice of rows to the user, so ours does too."""
        if self._cursor.given_ranks == (None, None):
            bind(self._cursor, dist.get_global_rank(), dist.get_world_size(), "Composer")


class _Dataset(SealedDataset):
    """Composer looks for a state on the dataloader's dataset, and then skips no batches itself."""

    def __init__(self, data: DataLoader) -> None:
        self._data = data

    def state_dict(self, num_samples: int, from_beginning: bool) -> dict[str, Any]:
        return self._data.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._data.load_state_dict(state)


def _call(state: Any, batch: Batch) -> Any:
    with get_precision_context(state.precision, state.precision_config):
        return state.model(batch)


def _inputs(batch: Batch) -> Any:
    return batch["input_ids" if "input_ids" in batch else "inputs"]
