"""A loader as a PyTorch `DataLoader`, for plain loops and for Accelerate."""

# ruff: noqa: E402
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.context import BaseContext
from typing import Any, NoReturn

from tokenmill.errors import TokenmillError, checks_keywords, require, whole_number
from tokenmill.integrations._adapter import Adapter, bind
from tokenmill.integrations._requirements import needs_boundaries
from tokenmill.load.batching.objective import Batch
from tokenmill.load.inspection import useful_workers
from tokenmill.load.loader import Loader, cursor_of, require_offset
from tokenmill.load.run.ranks import Ranks, accelerate_state, data_parallel
from tokenmill.load.run.run import Run

require("torch", extra="torch", purpose="Training with PyTorch")

import torch
import torch.distributed as dist
import torch.utils.data

from tokenmill.integrations import _isolation, _known_models, _tensors
from tokenmill.integrations._isolation import Forward
from tokenmill.integrations._model_inputs import ModelInputs, on_models_device
from tokenmill.integrations._shared_batches import Receiver, Sender, SharedBatch

__all__ = ["DataLoader", "dataloader", "isolates_documents"]


@checks_keywords
def dataloader(
    loader: Loader,
    num_workers: int = 0,
    *,
    model: torch.nn.Module | None = None,
    forward: Callable[[Batch], Any] | None = None,
    check_isolation: bool = True,
    group: "dist.ProcessGroup | None" = None,
    device: torch.device | str | None = None,
    pin_memory: bool | None = None,
    prefetch_factor: int | None = None,
    persistent_workers: bool = False,
    multiprocessing_context: BaseContext | str | None = None,
) -> "DataLoader":
    """A `DataLoader` of this rank's batches, as dicts of tensors. No option changes the rows.

    Packed, isolated documents need either `model` or `check_isolation=False`.

    Args:
        loader: The run. It shares its place in the run with the result.
        num_workers: Processes that build batches ahead. A `Stream` uses none, since it has a
            thread of its own, and a `BlockShuffle` at most one, so that blocks are read once.
        model: The model as the loop runs it. It is tried on tiny batches before the first, and then
            gets the layout, positions and mask that are right for it, or is refused.
        forward: Runs the model on a batch, if that is not `model(**batch)`.
        check_isolation: False says that the loop keeps packed documents apart itself.
        group: The data-parallel group. By default the ranks are those given to the loader, or
            else Accelerate's, the default process group's or the environment's.
        device: Where batches are put. By default they stay on the CPU, or go to Accelerate's
            device if there is an `Accelerator`.
        pin_memory: Copy batches into pinned memory. By default, if CUDA is available.
        prefetch_factor: Batches that each worker keeps ready; 2 by default.
        persistent_workers: Keep the workers for the next loop that starts at the same step.
        multiprocessing_context: How workers are started, such as `"spawn"`.
    """
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TokenmillError(
            'group must be a process group that this rank is in, such as mesh["dp"].get_group(), '
            f"not {group!r}."
        )
    try:
        device = None if device is None else torch.device(device)
    except (TypeError, RuntimeError) as error:
        raise TokenmillError(f"device={device!r} names no device. PyTorch says: {error}") from None
    options: dict[str, Any] = {
        "num_workers": whole_number("num_workers", num_workers, least=0),
        "pin_memory": torch.cuda.is_available() if pin_memory is None else pin_memory,
    }
    if prefetch_factor is not None:
        whole_number("prefetch_factor", prefetch_factor, least=1)
    if num_workers:
        options |= {
            "prefetch_factor": prefetch_factor,
            "persistent_workers": persistent_workers,
            "multiprocessing_context": multiprocessing_context,
        }
    run = cursor_of(loader, "dataloader() takes").run
    if model is None and forward is None:
        if check_isolation and any(map(needs_boundaries, run.stages)):
            raise TokenmillError(
                "These batches mark where documents end, and many models ignore that and mix them. "
                "Call dataloader(loader, model=model), which tries the model and gives it the form "
                "that it needs. If your loop keeps documents apart itself, pass "
                "check_isolation=False."
            )
        return DataLoader(loader, group, device, options)
    if not isinstance(model, torch.nn.Module):
        raise TokenmillError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    data = DataLoader(loader, group, device, options)
    data.fit_to(model, forward or partial(_call, model), check=check_isolation)
    return data


def _call(model: torch.nn.Module, batch: Batch) -> Any:
    """Run the model on a batch, as a loop on one rank would."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        model = model.module  # the wrapper would wait for the other ranks
    device = batch["input_ids" if "input_ids" in batch else "inputs"].device
    wide = any(each.dtype == torch.float32 for each in model.parameters())
    if wide and device.type == "cuda" and "flash" in _known_models.attention_of(model):
        with torch.autocast("cuda", torch.bfloat16):  # the kernel takes no float32
            return model(**batch)
    return model(**batch)


def isolates_documents(
    model: torch.nn.Module, batch: Batch, *, forward: Callable[[Batch], Any] | None = None
) -> bool:
    """Whether a model keeps packed documents apart, in batches of the same form as this one.

    It runs the model on five tiny batches, and leaves it, its mode and the random generators as
    they were. If ranks share the model's weights, every rank must call it. Outputs that cannot
    tell, such as those that differ from pass to pass, raise an error.

    Args:
        model: The model as the loop runs it, with the same attention and precision.
        batch: A batch as the model gets it, on its device. Only its form matters, not its text.
        forward: Takes a batch and returns logits, alone or in a dict or tuple. By default it is
            `model(**batch)`.
    """
    if not isinstance(batch, Mapping) or not batch.keys() & {"position_ids", "inputs_position"}:
        raise TokenmillError(
            "isolates_documents() takes the model and, from a dataloader, one of its batches with "
            f"its positions, not this {type(batch).__name__}."
        )
    batch = _tensors.as_tensors(batch)
    if forward is None and _known_models.cannot_take(model, batch):
        return False
    ids = batch["input_ids" if "input_ids" in batch else "inputs"]
    try:
        return _isolation.isolates(
            model,
            forward or (lambda probe: model(**probe)),
            batch,
            rows=min(len(ids), 2),
            size=int(ids.max()) + 1,
            length=batch.get("max_length_q", ids.shape[1]),
        )
    except _isolation.InconclusiveProbe as error:
        raise TokenmillError(
            f"Cannot tell whether {type(model).__name__} keeps packed documents apart: {error}."
        ) from None


class DataLoader(Adapter, torch.utils.data.DataLoader[Batch]):
    """What `dataloader` returns. With workers, each loop runs an ordinary `DataLoader`."""

    _is_accelerate_prepared = True  # so that Accelerate neither shards it again nor reads ahead
    added_extras: tuple[str, ...] = ()  # that the Trainer asks for, beside the loader's
    _inputs: ModelInputs | None = None  # if it serves a model
    fitted_later = False  # the Trainer fits each micro-batch to its model

    def __init__(
        self,
        loader: Loader,
        group: "dist.ProcessGroup | None",
        device: torch.device | None,
        options: dict[str, Any],
    ) -> None:
        Adapter.__init__(self, loader)
        torch.utils.data.DataLoader.__init__(self, SealedDataset(), batch_size=None, **options)
        self._group, self._device, self._options = group, device, options
        self.latest_step = loader.step  # of the batch that was handed out last
        self._idle: dict[_Batches, torch.utils.data.DataLoader[SharedBatch]] = {}
        if group is not None:
            self._find_ranks()

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        self._find_ranks()
        self._require_shared_rows()
        if not (self._inputs or self.fitted_later):
            require_offset(self._cursor.run)
        ranks, accelerate = self._cursor.ranks, accelerate_state()
        device = self._device or (accelerate and accelerate.device)

        def produce(run: Run, steps: Iterable[int]) -> Iterator[Batch]:
            if (start := next(iter(steps), None)) is None:
                return
            with closing(self._read(_Batches(run, ranks, start, self.added_extras))) as batches:
                for step, batch in enumerate(batches, start):
                    self.latest_step = step
                    if device is not None:
                        batch = _tensors.on_device(batch, device, pinned=self.pin_memory)
                    if self._inputs:
                        batch = self._inputs.fitting(self._probe, batch, run.stage_at(step))(batch)
                    yield batch

        return self._cursor.loop(produce)

    def micro_batches(
        self, batch: Batch, *, rows: int | None = None, tokens: int | None = None
    ) -> list[Batch]:
        """Cut a batch into batches of `rows` rows, or of the rows that fit in `tokens` positions.

        The last may have fewer. A row is never cut, even if it is longer than `tokens`.
        """
        if (rows is None) == (tokens is None):
            raise TokenmillError("micro_batches() takes either rows= or tokens=.")
        seq_len = self._seq_len_of(batch)
        if rows is None:
            rows = max(whole_number("tokens", tokens, least=1) // seq_len, 1)
        return _tensors.cut(batch, whole_number("rows", rows, least=1), seq_len)

    def scored_tokens(self, batch: Batch) -> torch.Tensor:
        """How many targets the global batch has, on all ranks together. Every rank must call it."""
        count, world_size = _tensors.count_scored(batch), self.loader.world_size
        if world_size == 1:
            return count
        if not _distributed():
            raise TokenmillError(
                f"Counting the tokens of {world_size} ranks needs a process group. "
                "Call torch.distributed.init_process_group() first."
            )
        return _tensors.sum_over_ranks(count, world_size, self._group)

    @property
    def batch_size(self) -> int:
        """This rank's rows in the largest step. Accelerate fills DeepSpeed's config from it."""
        loader = self.loader
        return max(self._cursor.run.batch_sizes) // loader.world_size

    @batch_size.setter
    def batch_size(self, size: int | None) -> None:
        """PyTorch's constructor sets it, and PyTorch refuses any later change."""

    @property
    def use_stateful_dataloader(self) -> bool:
        """Has Accelerate's `save_state` and `load_state` keep the state."""
        if self.rank_key() is not None:
            raise TokenmillError(
                "Accelerate keeps one state of a DataLoader for all ranks, and with "
                "Stream(shard=True) each rank has its own. Leave the dataloader out of prepare(), "
                "which it does not need, and save its state_dict() on every rank."
            )
        return True

    def __getitems__(self, indices: object) -> NoReturn:
        """PyTorch calls this on what it takes for a dataset."""
        _refuse_rereading()

    def fit_to(self, model: torch.nn.Module, forward: Forward, *, check: bool) -> None:
        """Fit all later batches to this model."""
        self._inputs, self._forward = ModelInputs(model, check=check), forward
        self._inputs.require(self._cursor.run)

    def _probe(self, batch: Batch) -> Any:
        assert self._inputs
        return self._forward(on_models_device(self._inputs.model, batch))

    def _require_shared_rows(self) -> None:
        """Refuse to give different rows to the tensor-parallel ranks of one model.

        transformers can split a model among ranks without telling Accelerate.
        """
        parts = _known_models.transformers_parts(self._inputs.model) if self._inputs else []
        sharing = max((getattr(part, "_tp_size", None) or 1 for part in parts), default=1)
        if sharing > 1 and self._loader.world_size * sharing > dist.get_world_size():
            raise TokenmillError(
                f"The model is split among {sharing} tensor-parallel ranks, which would get "
                "different rows. Pass the data-parallel group as group=, or give the loader the "
                "data-parallel rank= and world_size=."
            )

    def _find_ranks(self) -> None:
        if self._group is not None:
            ranks = dist.get_rank(self._group), dist.get_world_size(self._group)
            bind(self._cursor, *ranks, "group=")
        elif self._cursor.given_ranks == (None, None) and _distributed():
            ranks = data_parallel(Ranks(dist.get_rank(), dist.get_world_size()))
            bind(self._cursor, *ranks, "the process group")

    def _seq_len_of(self, batch: Batch) -> int:
        """The length of a batch's rows.

        A flat batch does not show it, so this takes the latest stage's length if the batch can be
        cut into such rows, and otherwise another stage's.
        """
        if "cu_seq_lens_q" not in batch:
            return int(batch["inputs" if "inputs" in batch else "input_ids"].shape[1])
        latest = self._cursor.run.stage_at(self.latest_step).config.input_len
        others = {config.input_len for config in self._cursor.run.configs} - {latest}
        lengths = latest, *sorted(others)
        fitting = (each for each in lengths if _tensors.holds_rows(batch, each))
        return next(fitting, lengths[0]) if others else lengths[0]

    def _read(self, batches: "_Batches") -> Generator[Batch, None, None]:
        workers = useful_workers(batches.run, self.num_workers)
        pinned = self.pin_memory and _tensors.can_pin()
        if not workers:  # PyTorch's iterator would add nothing but time
            yield from (_tensors.as_tensors(batch, pinned=pinned) for batch in batches.arrays())
            return
        # Workers hold a copy of the run, so those that are kept serve only the same run and start.
        reader = self._idle.pop(batches, None)
        self._idle.clear()
        if reader is None:
            options: dict[str, Any] = self._options | {"num_workers": workers, "pin_memory": False}
            reader = torch.utils.data.DataLoader(
                batches,
                batch_size=None,
                collate_fn=_unchanged,
                generator=torch.Generator(),  # a seed from the global one would shift dropout
                **options,
            )
        iterator, keep = iter(reader), False
        try:
            with suppress(GeneratorExit):
                yield from map(Receiver(pinned=pinned).receive, iterator)
            keep = reader.persistent_workers
        except KeyboardInterrupt:
            _unlock_queues(iterator)
            raise
        finally:
            if keep:
                self._idle = {batches: reader}
            else:  # now, since a traceback can keep the iterator alive
                iterator._shutdown_workers()  # type: ignore[attr-defined]  # noqa: SLF001


def _unlock_queues(iterator: Any) -> None:
    """Ctrl-C inside a queue's `put` can leave its lock held, and stopping the workers needs it."""
    for queue in iterator._index_queues:  # noqa: SLF001
        lock = queue._notempty  # noqa: SLF001
        lock.acquire(timeout=1)  # no other thread holds it for long
        lock.release()


@dataclass(frozen=True)
class _Batches(torch.utils.data.IterableDataset[SharedBatch]):
    """A rank's batches from a step on. Workers take turns, as PyTorch reads from them."""

    run: Run
    ranks: Ranks
    start: int
    extras: tuple[str, ...]

    def arrays(self, turn: int = 0, turns: int = 1) -> Iterator[Batch]:
        steps = range(self.start + turn, self.run.steps or sys.maxsize, turns)
        batches = self.run.batches(steps, self.ranks.rows, self.extras)
        for batch, step in zip(batches, steps, strict=False):
            config = self.run.stage_at(step).config  # each stage may have its own objective
            # With a cache, transformers would let packed documents attend to each other.
            causal = not config.objective.bidirectional and config.layout != "shifted"
            if causal:
                batch["use_cache"] = False
            yield batch

    def __iter__(self) -> Iterator[SharedBatch]:
        worker = torch.utils.data.get_worker_info()
        assert worker is not None
        try:
            yield from map(Sender(worker.id).send, self.arrays(worker.id, worker.num_workers))
        except TokenmillError as error:
            # PyTorch passes on only those kinds that it can make from a message.
            raise TokenmillError(str(error)) from error


class SealedDataset(torch.utils.data.IterableDataset[Batch]):
    """The `dataset` that others see. A `DataLoader` made from it would not keep the place."""

    def __iter__(self) -> NoReturn:
        _refuse_rereading()


def _refuse_rereading() -> NoReturn:
    raise TokenmillError(
        "A tokenmill dataloader gives whole batches, already shared among the ranks, and keeps its "
        "own place; another DataLoader over it would lose some. Loop over it directly, and resume "
        "with load_state_dict() or seek(), not skip_first_batches(). For the Hugging Face Trainer, "
        "give the Loader to tokenmill.integrations.transformers.Trainer."
    )


def _unchanged(shared: Any) -> Any:
    return shared


def _distributed() -> bool:
    return dist.is_available() and dist.is_initialized()
