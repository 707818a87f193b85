"""A loader as the data module of litgpt's `pretrain`."""

# ruff: noqa: E402
from collections.abc import Iterator
from typing import Any

from tokenmill.errors import TokenmillError, require
from tokenmill.integrations import _requirements
from tokenmill.integrations._requirements import Phase, as_loader
from tokenmill.load.batching.objective import Batch
from tokenmill.load.batching.rows import IGNORED
from tokenmill.load.loader import Loader, cursor_of
from tokenmill.load.packing.concat import Concat
from tokenmill.load.run.run import Run

require("litgpt", package="litgpt", purpose="Training with litgpt")

import litgpt.data
import torch

from tokenmill.integrations._micro_batches import MicroBatches
from tokenmill.integrations.torch import SealedDataset

__all__ = ["DataModule"]


class DataModule(litgpt.data.DataModule):  # type: ignore[misc]
    """Rows of `seq_len + 1` tokens for `litgpt pretrain`, with the state in its checkpoints.

    litgpt attends to a whole row and scores every token, so the loaders need `layout="shifted"`,
    `CausalLM(isolate_documents=False)`, `concat` packing, and no loss masks or transforms.

    Args:
        train: The run, or a recipe's path.
        validation: Batches for each validation, which litgpt always runs.
    """

    # With a class among an argument's types, litgpt's command would read the recipe as its YAML.
    def __init__(self, train: Any, validation: Any) -> None:
        super().__init__()
        self._train, self._validation = as_loader(train), as_loader(validation)
        for loader in (self._train, self._validation):
            _require_plain_rows(cursor_of(loader).run)

    def connect(
        self,
        tokenizer: object = None,
        batch_size: int = 1,
        max_seq_length: int | None = None,
        **others: Any,
    ) -> None:
        self._shape = batch_size, max_seq_length

    def train_dataloader(self) -> Any:
        return _Training(self._train, *self._shape)

    def val_dataloader(self) -> Any:
        return _Validation(self._validation, *self._shape)


class _Tokens:
    """Rows of `seq_len + 1` tokens, from which litgpt slices its inputs and its targets.

    One tensor could not hold both a padding id as an input and -100 as a target.
    """

    def __init__(self, inputs: torch.Tensor, targets: torch.Tensor) -> None:
        self._inputs, self._targets = inputs, targets

    def to(self, *where: Any, **how: Any) -> "_Tokens":
        return _Tokens(self._inputs.to(*where, **how), self._targets.to(*where, **how))

    def __getitem__(self, index: tuple[slice, slice]) -> torch.Tensor:
        rows, columns = index
        start = columns.start or 0
        return (self._inputs, self._targets)[start][rows, : columns.stop - start]


class _Rows(MicroBatches, torch.utils.data.DataLoader[Any]):  # type: ignore[misc]
    """Fabric takes only a `DataLoader`, and leaves one over an iterable dataset unsharded."""

    def __init__(self, loader: Loader, rows: int, seq_len: int | None) -> None:
        self._micro_batch_size = rows
        torch.utils.data.DataLoader.__init__(self, SealedDataset(), batch_size=None)
        MicroBatches.__init__(self, loader, None, "litgpt")
        run = self._cursor.run
        for phase in _requirements.phases(run, 0, run.steps or 2**62) if seq_len else ():
            _requirements.require_same("seq_len", seq_len or 0, "litgpt's max_seq_length", phase)

    def _rows(self, phase: Phase) -> int:
        return self._micro_batch_size

    def _convert(self, batch: Batch) -> _Tokens:
        scored = batch["targets_segmentation"] > 0
        return _Tokens(batch["inputs"], batch["targets"].where(scored, IGNORED))


class _Training(_Rows):
    def __iter__(self) -> Iterator[_Tokens]:  # type: ignore[override]
        while True:
            step, taken = self.step, self._taken
            try:
                yield next(self)
            except StopIteration:
                return
            except GeneratorExit:
                # litgpt draws a batch that it does not train on, then saves its last checkpoint.
                self.seek(step)
                self._go_to(taken)
                raise


class _Validation(_Rows):
    def __iter__(self) -> Iterator[_Tokens]:  # type: ignore[override]
        self.seek(0)
        return self


def _require_plain_rows(run: Run) -> None:
    _requirements.require_shifted(run, "litgpt")
    _requirements.require_one_state(run, "litgpt")
    for stage in run.stages:
        context = stage.context
        padded = not all(isinstance(packing, Concat) for packing in context.packings)
        faults = {
            "keep documents apart. Use CausalLM(isolate_documents=False)": stage.isolated,
            "leave tokens out of the loss. Use no loss masks or transforms": context.limits_scoring,
            'ignore padding. Use packing="concat" and drop_last=True': padded
            or not stage.config.drop_last,
        }
        for fault, found in faults.items():
            if found:
                raise TokenmillError(f"litgpt's pretrain cannot {fault}.")
