"""The keywords that every job takes."""

from dataclasses import dataclass

from tokenmill.errors import TokenmillError, one_of, whole_number
from tokenmill.prepare.jobs.executors.base import usable_cores

_BYTES_FOR_A_WORKER = 2**28  # one process copies fewer before another has started


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """Where and how a job runs. None of them changes a byte of its output."""

    workers: int | None = None
    executor: str = "local"
    ray_address: str | None = None
    share: int | None = None
    shares: int | None = None
    overwrite: bool = False
    progress: bool = False

    def __post_init__(self) -> None:
        for name, least in ("workers", 1), ("share", 0), ("shares", 1):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole_number(name, value, least=least))
        if one_of("executor", self.executor, ("local", "ray")) != "ray" and self.ray_address:
            raise TokenmillError("--ray-address is only for --executor ray.")
        if (self.share is None) != (self.shares is None):
            raise TokenmillError("A task of a job array needs both --share and --shares.")
        if self.share and self.shares and self.share >= self.shares:
            raise TokenmillError(
                f"Shares count from 0, so --share must be below {self.shares}, not {self.share}."
            )

    @property
    def processes(self) -> int:
        """How many workers one machine runs."""
        return self.workers or usable_cores()

    @property
    def in_array(self) -> bool:
        """Whether other tasks of a job array do some of the units."""
        return (self.shares or 1) > 1

    def workers_to_copy(self, size: int) -> int:
        """The most workers that are worth starting to copy this many bytes of ids."""
        return self.workers or size // _BYTES_FOR_A_WORKER
