"""A run as one rank sees it: a sequence of batches, and a place in it."""

import copy
import itertools
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

from tokenmill.cache.reader import Cache
from tokenmill.errors import TokenmillError, TokenmillWarning, one_of, whole_number
from tokenmill.load.batching.causal import CausalLM
from tokenmill.load.batching.layouts import LAYOUTS
from tokenmill.load.batching.objective import Batch, Objective
from tokenmill.load.ordering.block_shuffle import BlockShuffle
from tokenmill.load.packing.names import packing_for
from tokenmill.load.packing.packer import Counts, Packer, Packing
from tokenmill.load.ranks import Ranks, find_ranks, likely_world_size
from tokenmill.load.run import Piece, Run
from tokenmill.load.settings import Settings, open_data, run_length
from tokenmill.load.state import State
from tokenmill.load.supply import Data, SequentialSupply
from tokenmill.load.timeline import batch_size_schedule
from tokenmill.storage.folder import Location, StorageOptions

T = TypeVar("T")


class Usage(NamedTuple):
    """What a run takes from one source."""

    rows: int
    epochs: float


class Use(NamedTuple):
    """A place where a run uses a document."""

    step: int
    row: int
    """Counted through the global batch, not one rank's slice."""


class Loader:
    """The batches of a whole run, each a pure function of the data, the settings and the step.

    A batch is a dict of fresh NumPy arrays that hold this rank's rows. Loop over the loader once,
    or take any step as `loader[step]`. `len(loader)` counts the steps of the whole run.

    Args:
        data: A cache, a cache's path or URL, a `Mixture` or a `Stream`.
        seq_len: Tokens in a row.
        global_batch_size: Rows in a step, over all ranks. A dict from step to size is a ramp.
        packing: `"concat"`, `"best_fit"`, `"split"` or `"truncate"`; or `Concat`, `BestFit`,
            `Windows` or `SentencePairs`, with their options.
        objective: `CausalLM()`, the default, or `MaskedLM()`.
        layout: `"transformers"`, `"varlen"` or `"shifted"`.
        position_offset: The first position of a segment. RoBERTa's is 2.
        shuffle: True for a new order of all rows in each epoch, False for the stored order, or a
            `BlockShuffle`.
        seed: Decides the order and the masks.
        epochs: Passes over the data, which follow each other without a gap. None is endless.
        steps: The length of the run, in place of `epochs`.
        drop_last: Leave out a last batch that is not full. False pads it.
        rank: This process's data-parallel rank. By default, the variable `RANK`.
        world_size: The number of data-parallel ranks. By default, `WORLD_SIZE`.
        split: The split to open, when `data` is a path or URL.
        storage_options: For fsspec, when `data` is a URL.
        index_dir: Where packing indexes are kept. By default, in the user's cache directory.
    """

    def __init__(
        self,
        data: Cache | Data | Location,
        *,
        seq_len: int,
        global_batch_size: int | Mapping[int, int],
        packing: str | Packing = "concat",
        objective: Objective | None = None,
        layout: str = "transformers",
        position_offset: int = 0,
        shuffle: bool | BlockShuffle = True,
        seed: int = 0,
        epochs: int | None = 1,
        steps: int | None = None,
        drop_last: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        split: str | None = None,
        storage_options: StorageOptions = None,
        index_dir: Location | None = None,
    ) -> None:
        epochs, steps = run_length(epochs, steps)
        settings = Settings(
            data=open_data(data, split, storage_options),
            seq_len=whole_number("seq_len", seq_len, least=2),
            batch_sizes=batch_size_schedule(global_batch_size),
            packing=packing_for(packing),
            objective=CausalLM() if objective is None else objective,
            layout=one_of("layout", layout, LAYOUTS),
            position_offset=whole_number("position_offset", position_offset, least=0),
            shuffle=shuffle,
            seed=whole_number("seed", seed, least=0),
            epochs=epochs,
            steps=steps,
            drop_last=drop_last,
            index_dir=None if index_dir is None else Path(index_dir).expanduser().absolute(),
        )
        _check_ranks(rank, world_size, settings)
        self._run = Run(settings, likely_world_size(world_size))
        self._bind(rank, world_size, settings)
        self._start = self._next = 0
        self._moves = 0  # seeks and loads, which a running loop follows

    @property
    def rank(self) -> int:
        """This process's data-parallel rank."""
        return self._ranks.rank

    @property
    def world_size(self) -> int:
        """The number of data-parallel ranks."""
        return self._ranks.world_size

    @property
    def seq_len(self) -> int:
        """Tokens in a row."""
        return self._run.settings.seq_len

    @property
    def step(self) -> int:
        """The step of the next batch: what `state_dict` would resume from."""
        return self._next

    def __len__(self) -> int:
        """The steps of the whole run, wherever it starts. It is the same on every rank."""
        if self._run.steps is None and self._run.settings.epochs is not None:
            raise _Endless("A stream's epochs have no known length. For one, pass steps=.")
        if self._run.steps is None:
            raise _Endless("An endless run has no length. For one, pass steps= or epochs=.")
        return self._run.steps

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, step: int) -> Batch:
        """The batch of any step. This does not move the loader."""
        if isinstance(self._run.supply, SequentialSupply):
            self._run.supply.refuse()
        return next(self._run.batches([self._checked(step)], self._ranks.rows))

    def __getitems__(self, steps: object) -> NoReturn:
        """PyTorch calls this to batch a dataset, which would train on a part of the data."""
        raise TokenmillError(
            "A loader gives whole batches, already shared among the ranks; a DataLoader or Trainer "
            "would batch and shard them again. Use tokenmill.integrations.torch.dataloader(loader) "
            "or tokenmill.integrations.transformers.Trainer."
        )

    def __iter__(self) -> Iterator[Batch]:
        """Start at step 0, or at the step that `seek` or `load_state_dict` set."""
        pick = self._ranks.rows
        return self._follow(lambda run, steps: run.batches(steps, pick))

    def __repr__(self) -> str:
        unknown = "endless" if self._run.settings.epochs is None else "length unknown"
        steps = unknown if self._run.steps is None else f"{self._run.steps:,} steps"
        return f"<Loader of {self._run.settings.data!r}: {steps}, at step {self._next:,}>"

    def seek(self, step: int) -> None:
        """Go on from this step, in a loop that is running and in every later one."""
        at_end = whole_number("step", step, least=0) == self._run.steps
        self._start = self._next = operator.index(step) if at_end else self._checked(step)
        self._moves += 1

    def trace(self, step: int) -> list[list[Piece]]:
        """For each of this rank's rows of a step, the pieces of documents that it holds."""
        return self._run.trace(self._checked(step), self._ranks.rows)

    def find(
        self, document: int, *, source: str | None = None, before: int | None = None
    ) -> list[Use]:
        """Where the run uses a document, in order, up to the step `before` if that is given."""
        packer = self._packer(source)
        if whole_number("document", document, least=0) >= packer.store.num_documents:
            raise TokenmillError(
                f"There is no document {document}: the source has {packer.store.num_documents:,}."
            )
        stop = self._position_before(before)
        positions = self._run.supply.positions_of(source, packer.rows_of(document), stop)
        steps, rows = self._run.timeline.locate(positions)
        return list(map(Use, steps.tolist(), rows.tolist()))

    def counts(self, source: str | None = None) -> Counts:
        """The rows, tokens, padding, cut documents and discarded tokens of one epoch."""
        return self._packer(source).counts()

    def usage(self, *, before: int | None = None) -> dict[str | None, Usage]:
        """What the run takes from each source, up to the step `before` if that is given."""
        packers = self._run.supply.packers
        used = self._run.supply.rows_used(self._position_before(before))
        return {
            name: Usage(used[name], used[name] / packer.num_rows)
            for name, packer in packers.items()
        }

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed out. It is small, and the same on every rank."""
        return self._run.state(self._next).to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state, with any ranks, batch size or run length.

        Any other difference in the data or its order is an error.
        """
        saved = State.from_dict(state)
        run = Run(self._run.settings, likely_world_size(self._given_ranks[1]), saved)
        if run.steps is not None and saved.step > run.steps:
            raise TokenmillError(
                f"The state is at step {saved.step:,}, past the end of this run's {run.steps:,} "
                "steps. Raise steps= or epochs=."
            )
        self._run = run.for_ranks(*self._given_ranks)
        self.seek(saved.step)

    def for_rank(self, rank: int, world_size: int) -> "Loader":
        """A loader of the same run, at the same place, for other ranks."""
        other = copy.copy(self)
        other._bind(rank, world_size, self._run.settings)
        return other

    def _bind(self, rank: int | None, world_size: int | None, settings: Settings) -> None:
        _check_ranks(rank, world_size, settings)
        self._run = self._run.for_ranks(rank, world_size)
        self._given_ranks = rank, world_size
        vars(self).pop("_ranks", None)

    @cached_property
    def _ranks(self) -> Ranks:
        """The environment is read at first use, since an adapter may rebind the ranks till then."""
        ranks = find_ranks(*self._given_ranks)
        ranks.check_divides(self._run.settings.batch_sizes.values())
        return ranks

    def _follow(self, produce: Callable[[Run, Iterable[int]], Iterable[T]]) -> Iterator[T]:
        """Begin a loop over what `produce` makes of the steps, and count what it hands out."""
        if self._run.settings.shuffle and self._next > self._start + 1:
            warnings.warn(
                f"This loop starts again at step {self._start:,}, so it repeats the same batches "
                "in the same order. A loader is the whole run: for more passes, each in a new "
                "order, pass epochs= and loop once.",
                TokenmillWarning,
                stacklevel=3,  # the loop, past its `__iter__`
            )
        self._next = self._start
        return self._hand_out(produce)

    def _hand_out(self, produce: Callable[[Run, Iterable[int]], Iterable[T]]) -> Iterator[T]:
        moves = None
        while moves != self._moves:
            moves, start, stop = self._moves, self._start, self._run.steps
            steps = itertools.count(start) if stop is None else range(start, stop)
            for step, item in enumerate(produce(self._run, steps), start):
                self._next = step + 1
                yield item
                if moves != self._moves:
                    break

    def _checked(self, step: int) -> int:
        if not hasattr(step, "__index__"):
            raise _NoSuchStep(f"A step is a whole number, not {step!r}.")
        step, steps = operator.index(step), self._run.steps
        if steps is not None and -steps <= step < steps:
            return step % steps
        if steps is None and step >= 0 and self._run.position(step) < 2**60:
            return step
        extent = "an endless run counts from 0" if steps is None else f"the run has {steps:,}"
        raise _NoSuchStep(f"There is no step {step:,}: {extent}.")

    def _position_before(self, step: int | None) -> int:
        steps = self._run.steps
        if step is not None:
            step = whole_number("before", step, least=0)
            return self._run.position(step if steps is None else min(step, steps))
        if steps is None:
            raise TokenmillError("The run is endless. Say how far to look with before=STEP.")
        return self._run.position(steps)

    def _packer(self, source: str | None) -> Packer:
        packers = self._run.supply.packers
        if source not in packers:
            names = ", ".join(map(repr, packers))
            raise TokenmillError(f"source must be one of {names}, not {source!r}.")
        return packers[source]


def _check_ranks(rank: int | None, world_size: int | None, settings: Settings) -> None:
    if world_size is not None:
        whole_number("world_size", world_size, least=1)
    if rank is not None and world_size is not None:
        find_ranks(rank, world_size).check_divides(settings.batch_sizes.values())


class _Endless(TokenmillError, TypeError):
    """A TypeError too, which is how `list` and progress bars learn that there is no length."""


class _NoSuchStep(TokenmillError, IndexError):
    pass
