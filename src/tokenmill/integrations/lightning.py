"""A loader as the data module of Lightning's `Trainer`."""

# ruff: noqa: E402
import copy
import inspect
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from tokenmill.errors import TokenmillError, require, switch
from tokenmill.integrations._requirements import (
    LoaderOrRecipe,
    Phase,
    as_loader,
    for_evaluation,
    needs_boundaries,
    require_one_state,
)
from tokenmill.load.batching.objective import Batch
from tokenmill.load.loader import Loader
from tokenmill.patching import replaced

require("lightning", package="lightning", purpose="Training with Lightning")

import torch
from lightning import Callback, LightningDataModule
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from tokenmill.integrations._known_models import transformers_parts
from tokenmill.integrations._micro_batches import MicroBatches
from tokenmill.integrations._tensors import count_scored

__all__ = ["DataModule"]

_DEFAULT_EPOCHS = 1000  # what Lightning fills in if it is given no limit
_BOUNDARIES = "position_ids", "attention_mask", "inputs_segmentation", "inputs_position"


class DataModule(LightningDataModule):  # type: ignore[misc]
    """Batches for `Trainer.fit`, with the loader's state in its checkpoints.

    Each of the loader's steps is one optimizer step, cut into `accumulate_grad_batches` equal
    micro-batches. Training stops at the loader's end.

    The model is the part of the module whose `forward` takes `input_ids`. It is tried on tiny
    batches, and then gets the form in which it keeps packed documents apart, or is refused.

    Args:
        train: The run, or a recipe's path.
        validation: Batches for each validation, cut in the same way.
        check_isolation: False says that the module keeps packed documents apart itself.
    """

    def __init__(
        self,
        train: LoaderOrRecipe,
        validation: LoaderOrRecipe | None = None,
        *,
        check_isolation: bool = True,
    ) -> None:
        super().__init__()
        self._train = as_loader(train)
        self._validation = None if validation is None else as_loader(validation)
        self._check = switch("check_isolation", check_isolation)
        self._batches: _Training | None = None
        self.state_was_loaded = False

    def train_dataloader(self) -> Any:
        trainer = self.trainer
        if trainer.max_epochs not in (None, -1, 1, _DEFAULT_EPOCHS):
            raise TokenmillError(
                f"max_epochs is {trainer.max_epochs}, but a loader is the whole run. For more "
                "passes over the data, give the loader epochs=, and set max_epochs=1."
            )
        if any(isinstance(each, GradientAccumulationScheduler) for each in trainer.callbacks):
            raise TokenmillError(
                "GradientAccumulationScheduler would join the loader's steps and end the run "
                "early. Set accumulate_grad_batches, and ramp the loader's global_batch_size."
            )
        if trainer.global_step:  # a resume, or a second `fit`
            self._train.seek(self._batches.step if self._batches else self._train.step)
        self._batches = _Training(self._train, trainer, check=self._check)
        if not any(isinstance(each, _KeepCounts) for each in trainer.callbacks):
            trainer.callbacks.append(_KeepCounts(trainer))
        return self._batches

    def val_dataloader(self) -> Any:
        if self._validation is None:
            return []
        # Ranks must make as many passes each, and a micro-batch that is all padding has no mean.
        alone = _ranks(self.trainer)[1] == 1
        loader = for_evaluation(self._validation) if alone else copy.copy(self._validation)
        return _Validation(loader, self.trainer, check=self._check)

    # Lightning restores a dataloader's own state only from a checkpoint inside an epoch.
    def state_dict(self) -> dict[str, Any]:
        return (self._batches or self._train).state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._train.load_state_dict(state_dict)
        self.state_was_loaded, trainer = True, self.trainer
        if trainer and trainer.max_epochs == 1 and trainer.limit_train_batches == 1:
            # The checkpoint may count that epoch as done, though the loader has steps left.
            trainer.fit_loop.max_epochs = _DEFAULT_EPOCHS
        if self._batches:  # some strategies restore after `configure_optimizers` has asked for it
            self._batches.seek(self._train.step)


class _KeepCounts(Callback):  # type: ignore[misc]
    """Makes Lightning's counts of epochs and batches the loader's.

    `estimated_stepping_batches` asks for the dataloader before a checkpoint's counts are restored.
    """

    def __init__(self, trainer: Any) -> None:
        self._max_epochs = trainer.max_epochs
        if trainer.max_epochs == _DEFAULT_EPOCHS and not trainer.optimizers:
            trainer.fit_loop.max_epochs = 1  # while a schedule is made from that estimate

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        if self._max_epochs == _DEFAULT_EPOCHS:
            trainer.fit_loop.max_epochs, self._max_epochs = _DEFAULT_EPOCHS, None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        """Lightning steps its optimizer, and ends its epoch, by its own count of batches."""
        data = trainer.train_dataloader
        if trainer.global_step and isinstance(data, _Training):
            if trainer.ckpt_path and not data.step and not trainer.datamodule.state_was_loaded:
                raise TokenmillError(
                    f"The checkpoint has no state for {type(trainer.datamodule).__qualname__}, so "
                    "the data would start again. Resume with a data module of the class that "
                    "saved it. To start this loader on purpose, first call the data module's "
                    "load_state_dict(loader.state_dict())."
                )
            counts = trainer.fit_loop.epoch_loop.batch_progress.current
            shift = data.step * trainer.accumulate_grad_batches - counts.processed
            for name in ("ready", "started", "processed", "completed"):
                setattr(counts, name, getattr(counts, name) + shift)


class _Batches(MicroBatches):
    def __init__(self, loader: Loader, trainer: Any, *, check: bool) -> None:
        self._lightning = trainer
        super().__init__(loader, _ranks(trainer), "Lightning", pinned=True)
        run, module = self._cursor.run, trainer.lightning_module
        name = "inputs" if run.layout == "shifted" else "input_ids"
        models = _parts_that_take(module, name)
        models = [m for m in models if any(p.requires_grad for p in m.parameters())] or models
        packed = check and any(map(needs_boundaries, run.stages))
        if len(models) == 1:
            self._steps.fit_to(models[0], partial(_call, trainer, models[0]), check=check)
        elif packed:
            raise TokenmillError(
                f"Cannot tell whether {type(module).__name__} keeps packed documents apart, since "
                f"it has {len(models)} parts whose forward() takes {name}, and one is needed. If "
                "it does, as isolates_documents() can show, pass the DataModule "
                "check_isolation=False."
            )
        self._unwatched = models[0] if packed else None

    def _convert(self, batch: Batch) -> Batch:
        if self._unwatched is not None:
            _require_boundaries_passed(self._unwatched, batch)
            self._unwatched = None
        return batch

    def _rows(self, phase: Phase) -> int:
        parts, ranks = self._lightning.accumulate_grad_batches, self.loader.world_size
        rows, extra = divmod(phase.batch_size, parts * ranks)
        if extra:
            role = "validation" if isinstance(self, _Validation) else "training"
            raise TokenmillError(
                f"From step {phase.steps.start:,}, the {role} loader's {phase.batch_size} rows "
                f"cannot be cut into accumulate_grad_batches={parts} equal parts on each rank. "
                f"Make its global_batch_size a multiple of {parts * ranks}."
            )
        return int(rows)


class _Training(_Batches):
    def __init__(self, loader: Loader, trainer: Any, *, check: bool) -> None:
        super().__init__(loader, trainer, check=check)
        require_one_state(self._cursor.run, "Lightning")

    def __len__(self) -> int:
        """The run's length. Without it Lightning reads a batch ahead, which a resume skips."""
        return sys.maxsize if self._cursor.run.steps is None else super().__len__()

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint holds no gradients, so a step that has only begun is done again."""
        return self.state_at(self.step)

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

    def __next__(self) -> Batch:
        batch: Batch = super().__next__()
        while self.loader.world_size == 1 and not count_scored(batch):
            batch = super().__next__()
        return batch


def _ranks(trainer: Any) -> tuple[int, int]:
    """The data-parallel rank and world size. Ranks that split one model count as one."""
    replicas = getattr(trainer.strategy, "distributed_sampler_kwargs", None)
    return (replicas["rank"], replicas["num_replicas"]) if replicas else (0, 1)


def _parts_that_take(module: torch.nn.Module, name: str) -> list[torch.nn.Module]:
    if name in inspect.signature(module.forward).parameters:
        return [module]
    return [part for child in module.children() for part in _parts_that_take(child, name)]


def _call(trainer: Any, model: torch.nn.Module, batch: Batch) -> Any:
    """Run the model within the strategy's wrappers. `training_step` would log and count a probe."""
    module = trainer.lightning_module
    parameters = inspect.signature(model.forward).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        batch = {name: value for name, value in batch.items() if name in parameters}
    call = partial(model.forward if model is module else model, **batch)
    with replaced(module, "forward", call), trainer.precision_plugin.forward_context():
        return trainer.strategy.model()


def _require_boundaries_passed(model: torch.nn.Module, batch: Batch) -> None:
    """The probe gave the model a whole batch, so see that the module's next step does too.

    A step may go past the model to a part of it, so whichever is called first is checked.
    """

    def check(part: torch.nn.Module, arguments: Any, keywords: dict[str, Any]) -> None:
        parameters = inspect.signature(part.forward).parameters
        given = dict(zip(parameters, arguments, strict=False)) | keywords
        if not any(map(torch.is_tensor, given.values())):
            return  # a strategy sends `training_step` through the module's own call
        for hook in hooks:
            hook.remove()
        if fault := _lost_boundaries(part, given, batch):
            raise TokenmillError(
                f"The module calls {type(part).__name__} {fault}, so packed documents would see "
                "each other. Call it with **batch alone, or pass the DataModule "
                "check_isolation=False."
            )

    name = "inputs" if "inputs" in batch else "input_ids"
    parts = [each for each in model.modules() if name in inspect.signature(each.forward).parameters]
    hooks = [part.register_forward_pre_hook(check, with_kwargs=True) for part in parts]


def _lost_boundaries(model: torch.nn.Module, given: dict[str, Any], batch: Batch) -> str:
    """How a call with these arguments hides the batch's boundaries, or "" if it does not."""
    parameters = inspect.signature(model.forward).parameters
    needed = [name for name in _BOUNDARIES if name in batch and name in parameters]
    if parts := transformers_parts(model):
        if parts[0] is model:
            needed += batch.keys() & {"cu_seq_lens_q"}
        if getattr(parts[0].config, "use_cache", False) and "use_cache" in parameters:
            needed += batch.keys() & {"use_cache"}
        if given.get("use_cache"):
            return "with use_cache=True"
        own, passed = (getattr(each.get("attention_mask"), "ndim", 0) for each in (batch, given))
        if passed == 2 and own != 2:
            return "with a padding mask of its own"
    missing = [name for name in needed if given.get(name) is None]
    return f"without the batch's {' and '.join(missing)}" if missing else ""
