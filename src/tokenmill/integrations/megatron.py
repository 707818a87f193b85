"""A loader as Megatron's micro-batches, and as the data of Megatron-LM's `pretrain`."""

# ruff: noqa: E402
import copy
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tokenmill.errors import TokenmillError, require, switch, whole_number
from tokenmill.integrations import _requirements
from tokenmill.integrations._adapter import bind
from tokenmill.integrations._requirements import LoaderOrRecipe, Phase, as_loader
from tokenmill.load.batching.objective import Batch
from tokenmill.load.batching.rows import IGNORED
from tokenmill.load.loader import Loader, cursor_of
from tokenmill.load.run.run import Run

require("megatron.core", package="megatron-core", purpose="Training with Megatron")

import torch
from megatron.core import num_microbatches_calculator, parallel_state

from tokenmill.integrations._megatron_settings import Settings, batch_options
from tokenmill.integrations._micro_batches import MicroBatches

__all__ = ["DataLoader", "dataloader", "provider"]


def dataloader(
    loader: LoaderOrRecipe, *, micro_batch_size: int = 1, attention_mask: bool = False
) -> "DataLoader":
    """An iterator of micro-batches: `tokens`, shifted `labels`, `loss_mask` and `position_ids`.

    Isolated documents add `cu_seqlens`, with each row's boundaries and its end repeated to fill the
    array, and `max_seqlen`. Only in the `shifted` layout does a row's last token have a target. The
    ranks are Megatron's data-parallel ones, once `initialize_model_parallel` has run.

    Args:
        loader: A loader of any layout, or a recipe's path. It shares its place with the result.
        micro_batch_size: Rows in a micro-batch. It must divide each rank's share of a step.
        attention_mask: In place of `cu_seqlens`, give the boolean mask that Megatron's local
            attention takes. It is True where a token may not look.
    """
    loader, rows = as_loader(loader), whole_number("micro_batch_size", micro_batch_size, least=1)
    masked = switch("attention_mask", attention_mask)
    isolated = any(stage.isolated for stage in cursor_of(loader).run.stages)
    return DataLoader(loader, rows, packed=isolated and not masked, masked=masked)


def provider(
    train: LoaderOrRecipe, validation: LoaderOrRecipe | None = None
) -> Callable[..., tuple[Any, Any, None]]:
    """The `train_valid_test_dataset_provider` of Megatron-LM's `pretrain`.

    It needs `--dataloader-type external`. The loader's state is saved with Megatron's arguments,
    and a checkpoint without one resumes from its consumed samples.
    """

    def provide(sizes: object, vp_stage: int | None = None) -> tuple[Any, Any, None]:
        from megatron.training import global_vars

        settings = Settings(global_vars)
        args = settings.args
        if args.dataloader_type != "external":
            raise TokenmillError("tokenmill's provider needs `--dataloader-type external`.")
        if validation is None and args.eval_iters:
            raise TokenmillError("Give provider() a validation loader, or pass `--eval-iters 0`.")
        # Each virtual pipeline stage reads the run for itself.
        data = _Training(copy.copy(as_loader(train)), settings)
        if validation is None:
            return data, None, None
        return data, _validation(copy.copy(as_loader(validation)), settings), None

    provide.is_distributed = True  # type: ignore[attr-defined]  # so that every rank checks
    return provide


class DataLoader(MicroBatches):
    """What `dataloader` returns. It is an iterator, so a second loop goes on from the first."""

    def __init__(
        self, loader: Loader, rows: int, *, packed: bool, masked: bool, eod_mask_loss: bool = False
    ) -> None:
        _requirements.require_next_tokens(cursor_of(loader).run, "Megatron")
        self._micro_batch_size, self._packed, self._masked = rows, packed, masked
        self._eod_mask_loss, self._causal = eod_mask_loss, np.empty((0, 0), bool)
        super().__init__(loader, None, "Megatron")

    def _rows(self, phase: Phase) -> int:
        return self._micro_batch_size

    def _find_ranks(self) -> None:
        """Tensor-, pipeline- and context-parallel ranks share one data-parallel rank."""
        if parallel_state.is_initialized():
            rank = parallel_state.get_data_parallel_rank()
            bind(self._cursor, rank, parallel_state.get_data_parallel_world_size(), "Megatron")

    def _convert(self, batch: Batch) -> Batch:
        batch = self._as_rows(batch)
        scored, positions = batch["labels"] != IGNORED, batch["position_ids"]
        if self._eod_mask_loss:
            scored &= batch["tokens"] != self._cursor.run.stages[0].context.vocabulary.eos_id
        batch |= {"labels": batch["labels"] * scored, "loss_mask": scored.float()}
        starts, width = positions == positions[0, 0], positions.shape[1]
        if self._masked:
            batch["attention_mask"] = self._attention_mask(starts)
        if self._packed:
            # Rows with fewer documents repeat their end, as in Megatron's own dataset.
            places = torch.arange(width).where(starts, width).sort().values
            bounds = torch.nn.functional.pad(places[:, : starts.sum(1).max()], (0, 1), value=width)
            batch |= {"cu_seqlens": bounds.int(), "max_seqlen": bounds.diff().amax(1).int()}
        return batch

    def _attention_mask(self, starts: torch.Tensor) -> torch.Tensor:
        """True where a token may not look. Each segment is a corner of one causal mask."""
        rows, width = starts.shape
        if len(self._causal) != width:
            self._causal = ~np.tri(width, dtype=bool)
        mask = np.ones((rows, 1, width, width), bool)
        for own, row in zip(mask[:, 0], starts.numpy(), strict=True):
            for first, stop in itertools.pairwise([*np.flatnonzero(row), width]):
                own[first:stop, first:stop] = self._causal[: stop - first, : stop - first]
        return torch.from_numpy(mask)


class _Training(DataLoader):
    """The run under `pretrain`. Its checkpoints hold its arguments, so the state is one of them."""

    def __init__(self, loader: Loader, settings: Settings) -> None:
        run, args, progress = cursor_of(loader).run, settings.args, settings.progress
        self._args = args
        _requirements.require_one_state(run, "Megatron")
        super().__init__(
            loader,
            settings.require("micro_batch_size", "train.micro_batch_size"),
            **batch_options(run, settings),
        )
        if consumed := progress.consumed_train_samples:
            self._resume(consumed, progress.iteration)
        run, left = self._cursor.run, 0
        if not settings.find("skip_train", "validation.skip_train"):
            left = settings.require("train_iters", "train.train_iters") - progress.iteration
        length = "`--train-samples`" if args.train_samples else "`--train-iters`"
        _requirements.require_length(run, self.step + left, length)
        if exit_interval := settings.find("exit_interval", "train.exit_interval"):
            left = min(left, exit_interval - progress.iteration % exit_interval)
        for phase in _requirements.phases(run, self.step, self.step + left):
            _requirements.require_same(
                "seq_len",
                settings.require("seq_length"),
                "`--seq-length`",
                phase,
                steps_option="`--exit-interval`",
            )
        args.tokenmill_state = json.dumps(self.state_dict())

    def __next__(self) -> Any:
        if not self._waiting:  # Megatron has a ramp of its own, so look at every step
            size = num_microbatches_calculator.get_current_global_batch_size()
            option = "Megatron's global batch"
            _requirements.require_same("batch_size", size, option, self._phase(self.step))
        batch = super().__next__()
        if not self._waiting:
            self._args.tokenmill_state = json.dumps(self.state_dict())
        return batch

    def _resume(self, consumed: int, iteration: int) -> None:
        from megatron.training.checkpointing import load_args_from_checkpoint

        found = load_args_from_checkpoint(copy.copy(self._args))
        if text := isinstance(found, tuple) and getattr(found[1], "tokenmill_state", None):
            self.load_state_dict(json.loads(text))
            if self.step == iteration:
                return
        step, row = _locate(self._cursor.run, consumed)
        if row:
            raise TokenmillError(
                f"The checkpoint has consumed {consumed:,} samples, which is inside the loader's "
                f"step {step:,}. Give global_batch_size the sizes that the run has had, by step."
            )
        self.seek(step)


class _Validation(DataLoader):
    def skip_samples(self, samples: int) -> None:
        """Go on from the micro-batch that follows this many rows of the run."""
        step, row = _locate(self._cursor.run, samples)
        self.seek(step)
        self._cursor.reached = step  # it has no state, and another order after an erasure will do
        self._go_to(row // (self._micro_batch_size * self.loader.world_size))


def _validation(loader: Loader, settings: Settings) -> Iterator[Batch]:
    """Endless validation batches. As in Megatron, each evaluation goes on from the last."""
    args, progress = settings.args, settings.progress
    if args.full_validation:
        raise TokenmillError("`--full-validation` is not supported. Use `--eval-iters`.")
    run, seq_len = cursor_of(loader).run, settings.require("seq_length")
    rows = settings.find("eval_micro_batch_size", "validation.eval_micro_batch_size")
    data = _Validation(loader, rows or args.micro_batch_size, **batch_options(run, settings))
    for phase in _requirements.phases(run, 0, len(loader)):
        _requirements.require_same("seq_len", seq_len, "`--seq-length`", phase)
    total = sum(
        len(each.steps) * each.batch_size for each in _requirements.phases(run, 0, len(loader))
    )
    data.skip_samples(progress.consumed_valid_samples % total)

    def cycle() -> Iterator[Batch]:
        while True:
            yield from data
            data.seek(0)

    return cycle()


def _locate(run: Run, samples: int) -> tuple[int, int]:
    steps, rows = run.schedule.locate(np.array([samples]))
    return int(steps[0]), int(rows[0])
