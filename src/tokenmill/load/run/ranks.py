"""Which slice of each global batch a process takes."""

import os
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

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
    """The given ranks. What is left out comes from a running framework, or the environment."""
    if world_size == 1 and rank is None:
        return Ranks(0, 1)
    source = None
    if rank is None or world_size is None:
        rank, world_size, source = _fill_in(rank, world_size)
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
    if source and world_size > 1:
        import logging

        logging.getLogger("tokenmill").info(
            "Loading as rank %d of %d, from %s.", rank, world_size, source
        )
    return Ranks(rank, world_size)


def likely_world_size(world_size: int | None) -> int:
    """The world size that the environment suggests, for use before the ranks are checked."""
    text = os.environ.get("WORLD_SIZE", "")
    sizes = [ranks.world_size for ranks in framework_ranks().values()]
    return world_size or max([*sizes, int(text) if text.isdecimal() else 1])


def framework_ranks() -> dict[str, Ranks]:
    """The ranks in each framework that runs on several processes. It imports and starts none."""
    found = {"torch.distributed": _torch_ranks(), "JAX": _jax_ranks()}
    return {name: ranks for name, ranks in found.items() if ranks and ranks.world_size > 1}


def data_parallel(ranks: Ranks) -> Ranks:
    """The data-parallel ranks. Under Accelerate, ranks that split a model read the same rows."""
    state = accelerate_state()
    mesh = getattr(state, "parallelism_config", None)
    sharing = mesh.tp_size * mesh.cp_size if mesh else 1
    if deepspeed := getattr(state, "deepspeed_plugin", None):  # its AutoTP is in no mesh
        autotp = deepspeed.deepspeed_config.get("tensor_parallel", {}).get("autotp_size", 0)
        sharing = max(sharing, autotp)
    return Ranks(ranks.rank // sharing, ranks.world_size // sharing)


def accelerate_state() -> Any:
    """The state of this process's `Accelerator`, if it has made one."""
    state = sys.modules.get("accelerate.state")
    return state.AcceleratorState() if state and state.is_initialized() else None


def _fill_in(rank: int | None, world_size: int | None) -> tuple[int | None, int | None, str]:
    """The ranks as far as anything tells them, and what told them."""
    variables = (
        _variable("RANK") if rank is None else None,
        _variable("WORLD_SIZE") if world_size is None else None,
    )
    filled = (
        variables[0] if rank is None else rank,
        variables[1] if world_size is None else world_size,
    )
    frameworks = framework_ranks()
    if not frameworks:
        return *filled, "RANK and WORLD_SIZE"
    (name, ranks), *others = frameworks.items()
    claims = [
        f"{other} makes it rank {its[0]} of {its[1]}" for other, its in others if its != ranks
    ]
    for variable, value, expected in zip(("RANK", "WORLD_SIZE"), variables, ranks, strict=True):
        if value not in (None, expected):
            claims.append(f"{variable} is {value}")
    own = data_parallel(ranks)
    if rank in (None, own.rank) and world_size in (None, own.world_size):
        filled = own
    elif None in filled:
        claims.append(f"the loader has rank={rank} and world_size={world_size}")
    if claims:
        raise TokenmillError(
            f"{name} makes this process rank {ranks.rank} of {ranks.world_size}, but "
            f"{' and '.join(claims)}, so rows could be lost or repeated. Pass both the "
            "data-parallel rank= and world_size=; world_size=1 to read everything."
        )
    return *filled, name


def _torch_ranks() -> Ranks | None:
    dist = sys.modules.get("torch.distributed")
    if dist is None or not hasattr(dist, "get_world_size") or not dist.is_initialized():
        return None
    return Ranks(dist.get_rank(), dist.get_world_size())


def _jax_ranks() -> Ranks | None:
    """JAX's rank and world size, found without starting its backends."""
    jax, bridge = sys.modules.get("jax"), sys.modules.get("jax._src.xla_bridge")
    if jax is None or bridge is None or not hasattr(jax, "distributed"):
        return None
    if bridge.backends_are_initialized():
        return Ranks(jax.process_index(), jax.process_count())
    state = sys.modules["jax._src.distributed"].global_state
    return None if state.client is None else Ranks(state.process_id, state.num_processes)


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
