"""Which slice of each global batch a process takes."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from tokenmill.errors import TokenmillError, whole_number

_TASK_COUNTS = ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


class Ranks(NamedTuple):
    rank: int
    world_size: int

    def rows(self, batch_size: int) -> range:
        self.check_divides([batch_size])
        share = batch_size // self.world_size
        return range(self.rank * share, (self.rank + 1) * share)

    def check_divides(self, batch_sizes: Iterable[int]) -> None:
        for size in batch_sizes:
            if extra := size % self.world_size:
                near = [str(n) for n in (size - extra, size - extra + self.world_size) if n]
                raise TokenmillError(
                    f"A global batch of {size} rows cannot be shared equally by "
                    f"{self.world_size} ranks. Use a global_batch_size of {' or '.join(near)}."
                )


def find_ranks(rank: int | None, world_size: int | None) -> Ranks:
    """The given ranks. What is left out comes from the environment."""
    given = rank is not None and world_size is not None
    if world_size == 1 and rank is None:
        return Ranks(0, 1)
    rank = _variable("RANK") if rank is None else rank
    world_size = _variable("WORLD_SIZE") if world_size is None else world_size
    if world_size is None:
        _refuse_other_launchers()
        world_size = 1
    world_size = whole_number("world_size", world_size, least=1)
    if rank is None and world_size > 1:
        raise TokenmillError(f"There are {world_size} ranks, but which is this? Pass rank=.")
    rank = whole_number("rank", 0 if rank is None else rank, least=0)
    if rank >= world_size:
        raise TokenmillError(
            f"rank={rank} does not fit world_size={world_size}: ranks count from 0. "
            "Pass this process's data-parallel rank= and world_size=."
        )
    if not given and world_size > 1:
        import logging

        logging.getLogger("tokenmill").info(
            "Loading as rank %d of %d, from RANK and WORLD_SIZE.", rank, world_size
        )
    return Ranks(rank, world_size)


def likely_world_size(world_size: int | None) -> int:
    """For use before the ranks are checked."""
    text = os.environ.get("WORLD_SIZE", "")
    return world_size or (int(text) if text.isdecimal() else 1)


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise TokenmillError(
            f"The environment variable {name} is {text!r}, not a whole number. "
            "Mend it, or pass rank= and world_size=."
        )
    return int(text) if text else None


def _refuse_other_launchers() -> None:
    for name in _TASK_COUNTS:
        if (text := os.environ.get(name, "")).isdecimal() and int(text) > 1:
            raise TokenmillError(
                f"{name} shows {text} tasks, but WORLD_SIZE is not set, so each would train on the "
                "same rows. Pass the data-parallel rank= and world_size=; world_size=1 if this "
                "process is to read everything."
            )
