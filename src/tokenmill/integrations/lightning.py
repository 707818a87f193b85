"""A loader as the data module of Lightning's `Trainer`."""

# ruff: noqa: E402
import sys
from collections.abc import Iterator
from typing import Any

from tokenmill.errors import TokenmillError, require, warn
from tokenmill.integrations._requirements import LoaderOrRecipe, Phase, as_loader, require_one_state
from tokenmill.load.batching.objective import Batch
from tokenmill.load.loader import Loader

require("lightning", package="lightning", purpose="Training with Lightning")

from lightning import LightningDataModule

from tokenmill.integrations._micro_batches import MicroBatches

__all__ = ["DataModule"]

_DEFAULT_EPOCHS = 1000  # what Lightning fills in if it is given no limit


class DataModule(LightningDataModule):  # type: ignore[misc]
    """Batches for `Trainer.fit`, with the loader's state in its checkpoints.

    Each of the loader's steps is one optimizer step, cut into `accumulate_grad_batches` equal
    micro-batches. Training stops at the loader's end.

    Args:
        train: The run, or a recipe's path.
        validation: Batches for each validation, cut in the same way.
    """

    def __init__(self, train: LoaderOrRecipe, validation: LoaderOrRecipe | None = None) -> None:
        super().__init__()
        self._train = as_loader(train)
        self._validation = None if validation is None else as_loader(validation)
        self._batches: _Training | None = None

    def train_dataloader(self) -> Any:
        if self.trainer.max_epochs not in (None, -1, 1, _DEFAULT_EPOCHS):
            warn(
                "Training stops at the loader's end, whatever max_epochs says. "
                "For more passes over the data, give the loader epochs=."
            )
        if self.trainer.global_step:  # a resume, or a second `fit`
            step = self._batches.step if self._batches else self._train.step
            self._train.seek(step)
            _count_from(self.trainer, step * self.trainer.accumulate_grad_batches)
        self._batches = _Training(self._train, self.trainer)
        return self._batches

    def val_dataloader(self) -> Any:
        return [] if self._validation is None else _Validation(self._validation, self.trainer)

    # Lightning restores a dataloader's own state only from a checkpoint inside an epoch.
    def state_dict(self) -> dict[str, Any]:
        return (self._batches or self._train).state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._train.load_state_dict(state_dict)
        self._batches = None


def _count_from(trainer: Any, batches: int) -> None:
    """Lightning steps its optimizer by its own count of batches, so that must be the loader's."""
    counts = trainer.fit_loop.epoch_loop.batch_progress.current
    shift = batches - counts.processed
    for name in ("ready", "started", "processed", "completed"):
        setattr(counts, name, getattr(counts, name) + shift)


class _Batches(MicroBatches):
    def __init__(self, loader: Loader, trainer: Any) -> None:
        self._lightning = trainer
        # A strategy that splits the model counts only its replicas here.
        replicas = getattr(trainer.strategy, "distributed_sampler_kwargs", None)
        ranks = (replicas["rank"], replicas["num_replicas"]) if replicas else (0, 1)
        super().__init__(loader, ranks, "Lightning", pinned=True)

    def _rows(self, phase: Phase) -> int:
        parts, ranks = self._lightning.accumulate_grad_batches, self.loader.world_size
        rows, extra = divmod(phase.batch_size, parts * ranks)
        if extra:
            raise TokenmillError(
                f"From step {phase.steps.start:,}, a global batch of {phase.batch_size} rows "
                f"cannot be cut into accumulate_grad_batches={parts} equal parts on each of "
                f"{ranks} ranks."
            )
        return int(rows)


class _Training(_Batches):
    def __init__(self, loader: Loader, trainer: Any) -> None:
        super().__init__(loader, trainer)
        require_one_state(self._cursor.run, "Lightning")

    def __len__(self) -> int:
        """Without a length Lightning would read a batch ahead, and a resume would skip it."""
        return sys.maxsize if self._cursor.run.steps is None else super().__len__()

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint holds no gradients, so a step that has only begun is done again."""
        return self._state_at(self.step)

    def __next__(self) -> Batch:
        try:
            batch: Batch = super().__next__()
        except StopIteration:
            self._lightning.should_stop = True
            raise
        if self.step == self._cursor.run.steps:
            self._lightning.should_stop = True
        return batch


class _Validation(_Batches):
    def __iter__(self) -> Iterator[Batch]:
        self.seek(0)
        return self
