"""MaxText's own training loop, on a loader's batches."""

# ruff: noqa: E402
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tokenmill.errors import TokenmillError, require
from tokenmill.integrations import _requirements
from tokenmill.integrations._requirements import LoaderOrRecipe, as_loader
from tokenmill.load.loader import cursor_of
from tokenmill.load.packing.best_fit import BestFit
from tokenmill.load.run.run import Run
from tokenmill.patching import replaced

require("maxtext", package="maxtext", purpose="Training with MaxText")

from grain.experimental import ElasticIterator
from maxtext.input_pipeline import input_pipeline_interface
from maxtext.trainers.pre_train import train as pre_train
from maxtext.utils.sharding import get_input_data_sharding

from tokenmill.integrations.jax import dataloader

__all__ = ["train"]

# MaxText saves an iterator's state only for Grain, which must be given files. None is read.
_AS_GRAIN = "dataset_type=grain", "grain_train_files=tokenmill", "grain_eval_files=tokenmill"


def train(
    loader: LoaderOrRecipe, arguments: Sequence[str], *, validation: LoaderOrRecipe | None = None
) -> None:
    """Run MaxText's pretraining, with the loader's state in its checkpoints.

    Args:
        loader: A loader with `layout="shifted"`, or a recipe's path.
        arguments: MaxText's command line: its config file, then `key=value` for each setting.
        validation: Batches for each evaluation, if `eval_interval` is set.
    """
    failures: list[Exception] = []

    def create_data_iterator(config: Any, mesh: Any) -> tuple["_Batches", "_Batches | None"]:
        sharding = get_input_data_sharding(config, mesh)
        batches = _Batches(loader, config, sharding, failures, evaluation=False)
        if config.eval_interval <= 0:
            return batches, None
        if validation is None:
            raise TokenmillError("eval_interval is set, so train() needs validation=.")
        return batches, _Batches(validation, config, sharding, failures, evaluation=True)

    for argument in arguments:
        if (key := argument.partition("=")[0]) in (each.split("=")[0] for each in _AS_GRAIN):
            raise TokenmillError(f"The data is the loader's, so leave {key} out of the arguments.")
    # MaxText has no hook for a pipeline of one's own.
    try:
        with replaced(input_pipeline_interface, "create_data_iterator", create_data_iterator):
            pre_train.main(["train", *arguments, *_AS_GRAIN])
    finally:
        if failures:
            raise failures[0] from None


@contextmanager
def _noting(failures: list[Exception]) -> Iterator[None]:
    """Record the block's error, so that `train` can raise it.

    MaxText logs an iterator's error and ends as if all were well. Orbax hides a state's error.
    """
    try:
        yield
    except Exception as error:
        if not isinstance(error, StopIteration):
            failures.append(error)
        raise


class _Batches:
    """The iterator that MaxText trains or evaluates on."""

    def __init__(
        self,
        loader: LoaderOrRecipe,
        config: Any,
        sharding: Any,
        failures: list[Exception],
        *,
        evaluation: bool,
    ) -> None:
        loader = as_loader(loader)
        if evaluation:
            loader = _requirements.for_evaluation(loader)
        _check_settings(cursor_of(loader).run, config)
        self._data, self._config = dataloader(loader, sharding), config
        self._failures, self._evaluation = failures, evaluation
        self._batches: Iterator[Any] | None = None
        self.local_iterator = _State(self._data, failures)

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> Any:
        with _noting(self._failures):
            if self._batches is None:  # only now is a checkpoint's step known
                self._check_steps()
                self._batches = iter(self._data)
            return next(self._batches)

    def reset(self) -> None:
        self._data.seek(0)
        self._batches = None

    def _check_steps(self) -> None:
        config, run = self._config, cursor_of(self._data.loader).run
        size, stop = config.global_batch_size_to_load, config.steps
        if self._evaluation:
            size, stop = config.global_batch_size_to_load_eval, run.steps or 2**62
        else:
            _requirements.require_length(run, stop, "MaxText's steps")
        for phase in _requirements.phases(run, self._data.step, stop):
            for name, wanted, setting in (
                ("seq_len", config.max_target_length, "max_target_length"),
                ("batch_size", size, "MaxText's global batch"),
            ):
                _requirements.require_same(name, wanted, setting, phase, steps_option="steps=")


class _State(ElasticIterator):  # type: ignore[misc]
    """MaxText saves this kind of iterator as one file, which any number of processes can load."""

    def __init__(self, data: Any, failures: list[Exception]) -> None:
        self._data, self._failures = data, failures

    def get_state(self) -> Any:
        return self._data.state_dict()

    def set_state(self, state: Mapping[str, Any]) -> None:
        with _noting(self._failures):
            self._data.load_state_dict(state)


def _check_settings(run: Run, config: Any) -> None:
    _requirements.require_shifted(run, "MaxText")
    _requirements.require_one_state(run, "MaxText")
    _requirements.require_vocabulary(run, config.vocab_size, "vocab_size")
    for name in ("enable_rampup_batch_size", "enable_diloco", "elastic_enabled"):
        if getattr(config, name):
            raise TokenmillError(f"The adapter for MaxText does not support {name}. Turn it off.")
    if (config.global_batch_size_to_load, config.global_batch_size_to_load_eval) != (
        config.global_batch_size_to_train_on,
        config.global_batch_size_to_eval_on,
    ):
        raise TokenmillError(
            "MaxText would drop some rows of each batch. Use a per_device_batch_size of at least "
            "1, and no expansion_factor_real_data."
        )
    if not _requirements.packs_isolated_documents(run):
        return
    if not config.packing:
        raise TokenmillError("MaxText needs packing=true to keep packed documents apart.")
    if (most := config.max_segments_per_seq) > 0 and not all(
        isinstance(packing, BestFit) and (packing.max_pieces or most + 1) <= most
        for stage in run.stages
        for packing in stage.context.packings
    ):
        raise TokenmillError(
            f"max_segments_per_seq is {most}, and a row may hold more documents. "
            f"Use packing=BestFit(max_pieces={most})."
        )
