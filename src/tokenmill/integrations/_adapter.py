"""What every adapter shares: the loader's place in its run, and the choice of its ranks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.load.loader import Loader, cursor_of
from tokenmill.load.run.cursor import RunCursor


class Adapter(ABC):
    """A loader in the form that a framework takes. The two share one place in the run."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._cursor = loader, cursor_of(loader, "dataloader() takes")

    @property
    def loader(self) -> Loader:
        """The loader, with the ranks that the framework gives it."""
        self._find_ranks()
        return self._loader

    @property
    def step(self) -> int:
        """The step of the next batch."""
        return self._loader.step

    def __len__(self) -> int:
        """The steps of the whole run, wherever it starts."""
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def seek(self, step: int) -> None:
        """Go on from this step, in a loop that is running and in every later one."""
        self.loader.seek(step)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that the caller received. Read-ahead does not count."""
        return self.state_at(self.step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state, with any number of ranks or workers."""
        loader, key = self.loader, self.rank_key()
        if key is not None and isinstance(state, Mapping) and "version" not in state:
            if key not in state:
                raise TokenmillError(
                    f"This is {key}, and the state is of {', '.join(map(str, state))}. With "
                    "Stream(shard=True), each rank saves and loads its own, under one world size."
                )
            state = state[key]
        loader.load_state_dict(state)

    def state_at(self, step: int) -> dict[str, Any]:
        key, state = self.rank_key(), self._cursor.run.state(step, self._cursor.recipe)
        return state if key is None else {key: state}

    def rank_key(self) -> str | None:
        """The key of this rank's state, or None if all ranks have the same state.

        A distributed checkpoint keeps only one rank's value for each key.
        """
        loader = self.loader
        per_rank = self._cursor.run.per_rank
        return f"rank_{loader.rank}_of_{loader.world_size}" if per_rank else None

    @abstractmethod
    def _find_ranks(self) -> None:
        """Give the loader the framework's ranks. It runs at each use: a group may start late."""


def bind(cursor: RunCursor, rank: int, world_size: int, authority: str) -> None:
    """Give a loader its data-parallel ranks, unless it was made with others."""
    given_rank, given_size = cursor.given_ranks
    if given_rank not in (None, rank) or given_size not in (None, world_size):
        raise TokenmillError(
            f"The loader has rank={given_rank} and world_size={given_size}, but {authority} makes "
            f"this process rank {rank} of {world_size}, so rows would be lost or repeated. "
            "Make the loader without rank= and world_size=."
        )
    if cursor.given_ranks != (rank, world_size):
        cursor.bind(rank, world_size)
