"""What every adapter shares: the loader's place in its run, and the choice of its ranks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.load.loader import Loader


class Adapter(ABC):
    """A view of a loader. The two have one place in the run, so either may save or move it."""

    def __init__(self, loader: Loader) -> None:
        self._loader = checked(loader, "dataloader() takes")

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
        return self._state_at(self.step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state, with any number of ranks or workers."""
        loader, key = self.loader, self._rank_key()
        if key is not None and isinstance(state, Mapping) and "version" not in state:
            if key not in state:
                raise TokenmillError(
                    f"This is {key}, and the state is of {', '.join(map(str, state))}. With "
                    "Stream(shard=True), each rank saves and loads its own, under one world size."
                )
            state = state[key]
        loader.load_state_dict(state)

    def _state_at(self, step: int) -> dict[str, Any]:
        state, key = self.loader._run.state(step).to_dict(), self._rank_key()
        return state if key is None else {key: state}

    def _rank_key(self) -> str | None:
        """Names a state that is one rank's own. A distributed checkpoint keeps one value a key."""
        loader = self.loader
        per_rank = loader._run.supply.per_rank
        return f"rank_{loader.rank}_of_{loader.world_size}" if per_rank else None

    @abstractmethod
    def _find_ranks(self) -> None:
        """This runs at each use, since a script may start its processes' group late."""


def checked(loader: object, who: str) -> Loader:
    if not isinstance(loader, Loader):
        raise TokenmillError(
            f"{who} a tokenmill.Loader, not a {type(loader).__name__}. "
            "Make one with tokenmill.Loader(cache, seq_len=..., global_batch_size=...)."
        )
    return loader


def bind(loader: Loader, rank: int, world_size: int, authority: str) -> None:
    """Give a loader its data-parallel ranks, unless it was made with others."""
    given_rank, given_size = loader._given_ranks
    if given_rank not in (None, rank) or given_size not in (None, world_size):
        raise TokenmillError(
            f"The loader has rank={given_rank} and world_size={given_size}, but {authority} makes "
            f"this process rank {rank} of {world_size}, so rows would be lost or repeated. "
            "Make the loader without rank= and world_size=."
        )
    if loader._given_ranks != (rank, world_size):
        loader._bind(rank, world_size, loader._run.settings)
