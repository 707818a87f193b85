"""The Hugging Face `Trainer`, fed by a loader.

The base class sees one batch for each optimizer step, and one epoch. Gradients are accumulated
inside the step, so the global batch is the loader's on any number of processes, and may ramp.
"""

# ruff: noqa: E402
import copy
import json
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from tokenmill.errors import TokenmillError, require, switch, warn, whole_number
from tokenmill.integrations._adapter import bind
from tokenmill.integrations._requirements import for_evaluation
from tokenmill.load.batching.objective import Batch
from tokenmill.load.loader import Loader, cursor_of

for _package in ("torch", "accelerate", "transformers"):
    require(
        _package,
        extra="transformers",
        package="torch 'accelerate>=1.16' 'transformers>=5.27'",
        purpose="Training with the Hugging Face Trainer",
    )

import torch
import transformers
from accelerate.utils import recursively_apply
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, EvalLoopOutput, get_last_checkpoint

from tokenmill.integrations._losses import SourceLosses
from tokenmill.integrations._model_inputs import ModelInputs, data_parallel_error
from tokenmill.integrations._tensors import count_scored, without_extras
from tokenmill.integrations._trainer_hooks import (
    StateWasSaved,
    check_hooks,
    metrics_of,
    recording,
    require_attribute,
)
from tokenmill.integrations.torch import DataLoader, dataloader

__all__ = ["Trainer"]


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` whose `train_dataset` and `eval_dataset` are `Loader`s.

    The loader sets the global batch, the order and the length of the run.
    `per_device_train_batch_size` only bounds the rows of a forward pass; `micro_batch_tokens`
    bounds its positions instead, in evaluation too. The loss is the mean over the scored tokens of
    the global batch, so `compute_loss` must return the mean over its own.

    Before the first packed batch it tries the model on tiny ones. The model then gets the layout in
    which it keeps documents apart, or is refused. `check_isolation=False` skips this. Each log of
    the loss has `loader_step`, the step of its last batch as `tokenmill show` counts.

    `source_losses=True` logs each source's loss, perplexity and bits per byte, in training and in
    evaluation. They are the plain cross-entropy of the logits, without label smoothing or auxiliary
    losses, so the model must return logits. A loader's `extras` never reach the model.
    """

    loss_is_scaled_for_ga = False

    def __init__(
        self,
        model: Any = None,
        args: transformers.TrainingArguments | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        *more: Any,
        micro_batch_tokens: int | None = None,
        check_isolation: bool = True,
        source_losses: bool = False,
        **options: Any,
    ) -> None:
        check_hooks(Trainer)
        given = args or transformers.TrainingArguments()
        endless = isinstance(train_dataset, Loader) and cursor_of(train_dataset).run.steps is None
        if endless and given.max_steps <= 0:
            raise TokenmillError("The loader has no length. Give it steps=, or set max_steps.")
        if micro_batch_tokens is not None:
            whole_number("micro_batch_tokens", micro_batch_tokens, least=1)
            if given.auto_find_batch_size:
                raise TokenmillError(
                    "auto_find_batch_size lowers the rows of a forward pass, which "
                    "micro_batch_tokens overrules. Leave out one of them."
                )
        own = copy.copy(given)
        own.gradient_accumulation_steps, own.average_tokens_across_devices = 1, False
        super().__init__(model, own, data_collator, train_dataset, *more, **options)
        # Some models divide by a count of tokens and others, such as BERT, ignore it. None gets it.
        require_attribute(self, "model_accepts_loss_kwargs")
        self.model_accepts_loss_kwargs = False
        self._micro_batch_tokens = micro_batch_tokens
        self._accumulation = given.gradient_accumulation_steps * own.gradient_accumulation_steps
        own.gradient_accumulation_steps = 1  # `accelerator_config` may have set it again
        self._saved = StateWasSaved()
        self.add_callback(self._saved)
        self._checkpoint: str | None = None
        self._drawn_for: int | None = None  # the optimizer step that last drew a batch
        self._evaluated: list[torch.Tensor] | None = None
        self._logs_sources = switch("source_losses", source_losses)
        self._train_losses: SourceLosses | None = None
        self._checks_isolation = switch("check_isolation", check_isolation)
        self._model_inputs: ModelInputs | None = None
        self._collates = not (
            data_collator in (None, transformers.default_data_collator)
            or isinstance(data_collator, transformers.DefaultDataCollator)
        )
        if isinstance(train_dataset, Loader):
            self._require_settings()

    def train(self, resume_from_checkpoint: Any = None, *more: Any, **options: Any) -> Any:
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)  # type: ignore[no-untyped-call]
        self._checkpoint = checkpoint or None
        return super().train(checkpoint or resume_from_checkpoint, *more, **options)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data: Any = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(data, str) and self.eval_dataset is not None:
            data = self.eval_dataset[data]
        if isinstance(data, Loader):
            return self._for_evaluation(data)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Loader):
            return self._for_evaluation(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def get_train_dataloader(self) -> DataLoader:
        self._data = self._adapt(self.train_dataset)
        self._train_losses = self._losses_of(self._data)
        if self.model_init is not None:  # each run has a new model, so it may have the same batches
            cursor_of(self._data.loader).rewind()
        if self._checkpoint and not self.args.ignore_data_skip:
            self._data.load_state_dict(_read_state(self._state_file(self._checkpoint)))
        return self._data

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader  # its state has put it there

    def set_initial_training_values(
        self, args: transformers.TrainingArguments, dataloader: Any
    ) -> tuple[int, int, int, int, int, int, int]:
        loader = self._data.loader
        steps, run = _steps(loader, args), cursor_of(loader).run
        stated = args.train_batch_size * self._accumulation * loader.world_size
        if self._accumulation > 1 and stated not in run.batch_sizes:
            warn(
                f"The arguments multiply to {stated:,} rows a step, but a step is one of the "
                "loader's global batches, accumulated in as many passes as that takes. Set the "
                "size with global_batch_size=, and leave out gradient_accumulation_steps."
            )
        rows = run.position(steps)
        return 1, steps, rows, rows, run.schedule.batch_size(steps - 1), steps, steps

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], None]:
        batch = next(epoch_iterator, None)
        if batch is None:
            done, planned = self.state.global_step, self.state.max_steps
            warn(f"The loader has ended, so training stops after {done:,} of {planned:,} steps.")
            self.control.should_training_stop = True
            return [], None
        self._drawn_for = self.state.global_step
        return [batch], None

    def training_step(self, model: Any, inputs: Batch, num_items_in_batch: Any = None) -> Any:
        gradients = self.accelerator.gradient_state
        always_sync = gradients.plugin_kwargs.get("sync_each_batch") or self.is_deepspeed_enabled
        # The ranks' gradients and losses are averaged.
        rank_share = self._data.scored_tokens(inputs).clamp(min=1) / self._data.loader.world_size
        fit = self._fitting(model, inputs, self._data)
        rows = self.get_total_train_batch_size(self.args) // self._data.loader.world_size
        parts = self._micro_batches(self._data, inputs, rows)
        require_attribute(self, "current_gradient_accumulation_steps")  # the loss's divisor
        total = torch.zeros((), device=self.args.device)
        for part in parts:
            count, is_last = count_scored(part), part is parts[-1]
            self.current_gradient_accumulation_steps = rank_share / count  # type: ignore[assignment]
            self.accelerator.sync_gradients = is_last
            items = count if self.compute_loss_func else None
            syncing = nullcontext() if is_last or always_sync else self.accelerator.no_sync(model)
            with syncing, recording(self._train_losses, model, part):
                loss = super().training_step(model, fit(part), items)
            total += loss.where(count > 0, 0)  # the mean of no tokens is NaN
        return total

    def log(self, logs: dict[str, float], *more: Any, **options: Any) -> None:
        if logs.keys() >= {"loss", "learning_rate"} and self._drawn_for is not None:
            logs["loader_step"] = self._data.latest_step
            if self._train_losses:  # every rank logs it
                logs |= metrics_of(self._train_losses)
        super().log(logs, *more, **options)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        options = description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(dataloader, DataLoader):
            self._evaluated = None
            return super().evaluation_loop(dataloader, *options)
        rows, self._evaluated, self._eval_data = self.args.eval_batch_size, [], dataloader
        parts: Any = (
            p for batch in dataloader for p in self._micro_batches(dataloader, batch, rows)
        )
        self._eval_losses = self._losses_of(dataloader)
        output = super().evaluation_loop(parts, *options)
        metrics = output.metrics or {}
        if self._evaluated:  # the base class averages the batches' means
            sums = self.accelerator.reduce(torch.stack(self._evaluated).sum(0), "sum")
            metrics[f"{metric_key_prefix}_loss"] = (sums[0] / sums[1]).item()
        if self._eval_losses:
            metrics |= metrics_of(self._eval_losses, f"{metric_key_prefix}_")
        rows = cursor_of(dataloader.loader).run.position(dataloader.step)
        return output._replace(metrics=metrics, num_samples=rows)

    def prediction_step(self, model: Any, inputs: Batch, *more: Any, **options: Any) -> Any:
        if self._evaluated is None:
            return super().prediction_step(model, inputs, *more, **options)
        fitted = self._fitting(model, inputs, self._eval_data)(inputs)
        count, shape = count_scored(inputs).float(), fitted["input_ids"].shape

        def in_loaders_layout(array: torch.Tensor) -> torch.Tensor:
            per_token = array.shape[:2] == shape
            return (
                array.reshape(inputs["input_ids"].shape + array.shape[2:]) if per_token else array
            )

        with recording(self._eval_losses, model, inputs):
            loss, *rest = super().prediction_step(model, fitted, *more, **options)
        if loss is not None:
            self._evaluated.append(torch.stack([loss.where(count > 0, 0) * count, count]))
        return loss, *recursively_apply(in_loaders_layout, rest)

    def _fitting(self, model: Any, batch: Batch, data: DataLoader) -> Callable[[Batch], Batch]:
        """A function that makes the model's inputs from this batch, or from some of its rows."""
        stage = cursor_of(data.loader).run.stage_at(data.latest_step)
        fit = self._inputs().fitting(self._probe_forward(model), batch, stage)
        return lambda part: fit(without_extras(part))

    def _inputs(self) -> ModelInputs:
        """The form of inputs that the current model needs. `model_init` makes one for each run."""
        model: Any = self.model
        if self._model_inputs is None or self._model_inputs.model is not model:
            self._model_inputs = ModelInputs(model, check=self._checks_isolation)
        return self._model_inputs

    def _losses_of(self, data: DataLoader) -> SourceLosses | None:
        """The tracker of each source's loss, if asked for. The data then gives its extras."""
        if not self._logs_sources:
            return None
        has_text = all(each.context.vocabulary.kind for each in cursor_of(data.loader).run.stages)
        data.added_extras = ("source_ids", "token_bytes") if has_text else ("source_ids",)
        return SourceLosses(data.loader)

    def _probe_forward(self, model: Any) -> Callable[[Batch], Any]:
        """The path that a batch takes to the model's outputs."""
        inner: Any = self.model
        own_loss = type(self).compute_loss is not transformers.Trainer.compute_loss
        # A model's hooks should not count the probe as data, but sharded weights need theirs.
        whole = model is inner or isinstance(model, torch.nn.parallel.DistributedDataParallel)
        sharded = self.is_fsdp_enabled or self.is_distributed_loading_by_transformers or not whole

        def forward(batch: Batch) -> Any:
            batch = self._prepare_inputs(batch)
            with self.compute_loss_context_manager():
                if own_loss:
                    return self.compute_loss(model, batch, return_outputs=True)
                if self.compute_loss_func or self.label_smoother:
                    del batch["labels"]
                return (model if sharded else inner.forward)(**batch)

        return forward

    def _micro_batches(self, data: DataLoader, batch: Batch, rows: int) -> list[Batch]:
        tokens = self._micro_batch_tokens
        return data.micro_batches(batch, rows=None if tokens else rows, tokens=tokens)

    def _for_evaluation(self, loader: Loader) -> DataLoader:
        config = cursor_of(loader).run.configs[-1]
        if (config.epochs, config.steps, config.tokens) == (None, None, None):
            raise TokenmillError("Evaluation would never end. Give its loader steps= or epochs=.")
        if self.args.batch_eval_metrics:
            raise TokenmillError(
                "batch_eval_metrics needs Accelerate's own DataLoader to find the last batch. "
                "Leave it out, and shrink the logits with preprocess_logits_for_metrics."
            )
        return self._adapt(for_evaluation(loader))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """The state comes first, so that no checkpoint that looks whole lacks it.

        No public hook does that: `on_save` comes last, and not at all on SIGTERM.
        """
        self._saved.step = step = self.state.global_step
        if self.args.should_save or self._data.rank_key():
            untrained = self._drawn_for == step  # a checkpoint on SIGTERM can come within a step
            folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{step}")
            folder.mkdir(parents=True, exist_ok=True)
            state = self._data.state_at(self._data.step - 1 if untrained else self._data.step)
            self._state_file(folder).write_text(json.dumps(state))
            if recipe := self._data.loader.recipe:
                Path(folder, "tokenmill_recipe.toml").write_text(recipe, "utf-8")
        super()._save_checkpoint(model, trial)

    def _state_file(self, checkpoint: str | Path) -> Path:
        return Path(checkpoint, f"tokenmill_{self._data.rank_key() or 'state'}.json")

    def _require_settings(self) -> None:
        if self.args.n_gpu > 1:
            raise data_parallel_error()
        if self._collates:
            raise TokenmillError(
                "A loader makes whole batches, so data_collator would never run. Leave it out: for "
                "masks give the loader objective=MaskedLM(), and for other edits transforms=[...]. "
                "If an eval_dataset that is no loader needs it, set trainer.data_collator."
            )

    def _adapt(self, loader: Any) -> DataLoader:
        cursor = cursor_of(loader, "train_dataset must be")
        if cursor.run.layout == "shifted":
            raise TokenmillError(
                'The Trainer\'s models do not take layout="shifted". '
                'Use "transformers", the default, or "varlen".'
            )
        if self.get_cp_size() * self.get_sp_size() > 1:
            raise TokenmillError(
                "Context and sequence parallelism cut rows after their tokens are counted, so the "
                "loss would be weighted wrongly. Use integrations.torch.dataloader in a loop."
            )
        self._require_settings()
        self._inputs().require(cursor.run)
        args, sharing = self.args, self.get_tp_size()
        bind(cursor, args.process_index // sharing, args.world_size // sharing, "the Trainer")
        data = dataloader(
            loader,
            args.dataloader_num_workers,
            check_isolation=False,
            device=args.device,
            pin_memory=None if args.dataloader_pin_memory else False,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
        )
        data.fitted_later = True
        return data


def _steps(loader: Loader, args: transformers.TrainingArguments) -> int:
    """The length of the run. Left alone, the Trainer would go through the loader several times."""
    run = cursor_of(loader).run
    steps, epochs = run.steps, run.configs[-1].epochs
    if args.max_steps > 0:
        if steps is not None and args.max_steps > steps:
            raise TokenmillError(
                f"max_steps is {args.max_steps:,}, but the loader ends after {steps:,} steps. "
                f"Make it with steps={args.max_steps}, for as many epochs as that takes."
            )
        return args.max_steps
    if args.num_train_epochs not in (1, epochs):
        advice = "A loader is the whole run: give it epochs=, and set num_train_epochs=1."
        if args.num_train_epochs != transformers.TrainingArguments.num_train_epochs:
            raise TokenmillError(f"num_train_epochs is {args.num_train_epochs}. {advice}")
        if epochs == 1:  # neither was chosen, as far as can be told
            warn(f"Training for 1 epoch, not num_train_epochs={args.num_train_epochs:g}. {advice}")
    return len(loader)


def _read_state(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (FileNotFoundError, ValueError):
        raise TokenmillError(
            f"{file} is missing or damaged, so the place in the data is unknown. Resume from a "
            "checkpoint that this Trainer saved (with Stream(shard=True), on as many processes), "
            "or set ignore_data_skip=True and call the loader's seek() to choose the place."
        ) from None
