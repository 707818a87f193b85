"""A run as one series of micro-batches, for trainers that accumulate gradients themselves."""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tokenmill.errors import TokenmillError, warn
from tokenmill.integrations._adapter import Adapter, bind
from tokenmill.integrations._requirements import Phase, phases
from tokenmill.integrations.torch import dataloader
from tokenmill.load.batching.objective import Batch
from tokenmill.load.batching.rows import IGNORED
from tokenmill.load.config import RunConfig
from tokenmill.load.loader import Loader

_PROGRESS = "micro_batches"


class MicroBatches(Adapter):
    """An iterator of this rank's micro-batches. A second loop goes on where the first stopped.

    A subclass says how many rows one has, in `_rows`, and what the trainer gets, in `_convert`.
    """

    _batches: Iterator[Batch] | None  # the loop over the loader's steps, once it has begun
    _waiting: deque[Batch]  # the rest of the latest step
    _taken: int  # of that step's micro-batches, if some are left

    def __init__(
        self, loader: Loader, ranks: tuple[int, int] | None, trainer: str, *, pinned: bool = False
    ) -> None:
        super().__init__(loader)
        if ranks is not None:
            bind(self._cursor, *ranks, trainer)
        self._trainer = trainer
        self._steps = dataloader(
            loader, check_isolation=False, pin_memory=None if pinned else False
        )
        self._cursor.rewind()  # a look at the first batch does not count
        self._go_to(0)
        self._check()

    @property
    def step(self) -> int:
        """The step of the next micro-batch."""
        return self._loader.step - bool(self._waiting)

    def __len__(self) -> int:
        """This rank's micro-batches in the whole run, wherever it starts."""
        every = phases(self._cursor.run, 0, len(self._loader))
        return sum(len(phase.steps) * self._count(phase) for phase in every)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if not self._waiting:
            if self._batches is None:
                self._check()
                self._batches = iter(self._steps)
            batch = next(self._batches)
            phase = self._phase(self._loader.step - 1)
            parts = self._steps.micro_batches(batch, rows=self._rows(phase))
            self._waiting.extend(parts[self._taken :])
        part = self._waiting.popleft()
        self._taken = self._taken + 1 if self._waiting else 0
        return self._convert(part)

    def seek(self, step: int) -> None:
        super().seek(step)
        self._go_to(0)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last micro-batch that the caller received."""
        if self._taken:
            warn(
                f"This checkpoint falls inside one of the loader's steps, so {self._trainer}'s "
                "global batch is not the loader's. It resumes exactly, but only with the same "
                "ranks and batch sizes. Make the two global batches agree."
            )
        return super().state_dict() | {_PROGRESS: self._progress(self._taken)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        progress = ""
        if isinstance(state, Mapping):
            progress = state.get(_PROGRESS, "")
            state = {key: value for key, value in state.items() if key != _PROGRESS}
        super().load_state_dict(state)
        self._go_to(int(progress.partition(" ")[0] or 0))
        if progress != (now := self._progress(self._taken)):
            raise TokenmillError(
                f"The state was saved inside step {self.step:,}, after {progress}, and this would "
                f"be {now}. Resume with the ranks and batch sizes that saved it."
            )

    @abstractmethod
    def _rows(self, phase: Phase) -> int: ...

    def _convert(self, batch: Batch) -> Any:
        return batch

    def _as_rows(self, batch: Batch) -> Batch:
        """A micro-batch of the latest step as rows of `tokens`, `labels` and `position_ids`."""
        return _next_token_rows(batch, self._cursor.run.stage_at(self._loader.step - 1).config)

    def _go_to(self, taken: int) -> None:
        """Start again at the loader's step, past this many of its micro-batches."""
        self._batches, self._waiting, self._taken = None, deque(), taken

    def _check(self) -> None:
        run = self._cursor.run
        for phase in phases(run, self.step, run.steps or 2**62):
            self._count(phase)

    def _count(self, phase: Phase) -> int:
        world_size, rows = self.loader.world_size, self._rows(phase)
        count, extra = divmod(phase.batch_size, world_size * rows)
        if extra:
            raise TokenmillError(
                f"From step {phase.steps.start:,}, a global batch of {phase.batch_size} rows is "
                f"not a whole number of {self._trainer}'s micro-batches, of {rows} rows on each of "
                f"{world_size} ranks. Use a global_batch_size that {world_size * rows} divides."
            )
        return count

    def _phase(self, step: int) -> Phase:
        return next(phases(self._cursor.run, step, step + 1))

    def _progress(self, taken: int) -> str:
        """How far the current step has got, or "" between steps.

        It is one string, since a distributed checkpoint needs the same keys in every state.
        """
        if not taken:
            return ""
        phase = self._phase(self.step)
        count, ranks = self._count(phase), self.loader.world_size
        return f"{taken} of {count} micro-batches of {self._rows(phase)} rows on {ranks} ranks"

    def _find_ranks(self) -> None:
        """Do nothing: the ranks were given to the constructor, or are the loader's own."""


def _next_token_rows(batch: Batch, config: RunConfig) -> Batch:
    """A batch of any layout as rows of `tokens`, shifted `labels`, `position_ids` and extras.

    Unscored labels are -100. The `shifted` layout's padding, whose positions are all 0, becomes the
    tail of the row's last segment, where nothing attends to it.
    """
    seq_len, offset = config.input_len, config.position_offset or 0
    arrays = {k: v for k, v in batch.items() if torch.is_tensor(v) and v.ndim == 2}
    if "inputs" not in arrays:
        arrays = {k: v.reshape(-1, seq_len) for k, v in arrays.items()}
        own = {"tokens": arrays.pop("input_ids"), "position_ids": arrays.pop("position_ids")}
        arrays = {k: v.roll(-1, 1) for k, v in arrays.items()}
        arrays["labels"][:, -1] = IGNORED
        return own | arrays
    is_text, positions = arrays["inputs_segmentation"] > 0, arrays["inputs_position"].long()
    last = (is_text.sum(1, keepdim=True) - 1).clamp(min=0)
    tail = positions.gather(1, last).clamp(min=offset) + torch.arange(seq_len) - last
    return {k: v for k, v in arrays.items() if not k.startswith(("inputs", "targets"))} | {
        "tokens": arrays["inputs"].long(),
        "labels": arrays["targets"].long().where(arrays["targets_segmentation"] > 0, IGNORED),
        "position_ids": positions.where(is_text, tail),
    }
