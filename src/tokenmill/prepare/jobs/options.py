"""The keywords that every job takes: their types, defaults and help.

A public function takes them as `**job: Unpack[JobKeywords]`, is decorated with `job_function`, and
makes `JobOptions(**job)`.
"""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypedDict, get_args

from tokenmill.errors import (
    P,
    R,
    TokenmillError,
    check_types,
    checks_keywords,
    one_of,
    whole_number,
)
from tokenmill.option_names import option
from tokenmill.prepare.jobs.executors.base import usable_cores

_BYTES_FOR_A_WORKER = 2**28  # one process copies fewer before another has started


class WorkerKeywords(TypedDict, total=False):
    """The keywords that say where work runs."""

    workers: int | None
    executor: Literal["local", "ray"]
    ray_address: str | None


class JobKeywords(WorkerKeywords, total=False):
    """The keywords of a job that writes an output."""

    share: int | None
    shares: int | None
    progress: bool


_HELP = {
    "workers": "How many processes to use. By default one a core, if there is work for them.",
    "executor": "Run on this machine, or on Ray.",
    "ray_address": "The Ray cluster. By default `RAY_ADDRESS`, or else a new local one.",
    "share": "In a job array, this task's number, from 0. In Python, only a task that finds "
    "the output complete returns the result, and the others return None.",
    "shares": "The number of tasks in the job array.",
    "progress": "Show progress on standard error.",
}


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """Where and how a job runs. None of them changes a byte of its output."""

    workers: int | None = None
    executor: str = "local"
    ray_address: str | None = None
    share: int | None = None
    shares: int | None = None
    overwrite: bool = False
    progress: bool = True

    def __post_init__(self) -> None:
        check_types(JobKeywords, vars(self))
        for name, least in ("workers", 1), ("share", 0), ("shares", 1):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole_number(name, value, least=least))
        if one_of("executor", self.executor, ("local", "ray")) != "ray" and self.ray_address:
            raise TokenmillError(
                f"{option('ray_address')} is only for {option('executor', 'ray')}."
            )
        if (self.share is None) != (self.shares is None):
            raise TokenmillError(
                f"A task of a job array needs both {option('share')} and {option('shares')}."
            )
        if self.share and self.shares and self.share >= self.shares:
            raise TokenmillError(
                f"Shares count from 0, so {option('share')} must be below {self.shares}, not "
                f"{self.share}."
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


def job_function(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a public function that takes `**job`, to check its keywords and list each by name.

    `help`, the command line's flags and recipes then see the job keywords like any other.
    """
    signature = inspect.signature(function)
    *own, job = signature.parameters.values()
    [keywords] = get_args(job.annotation)
    shared = [
        inspect.Parameter(
            name, job.KEYWORD_ONLY, default=getattr(JobOptions, name), annotation=annotation
        )
        for name, annotation in keywords.__annotations__.items()
    ]
    vars(function)["__signature__"] = signature.replace(parameters=own + shared)
    helps = "\n".join(f"    {each.name}: {_HELP[each.name]}" for each in shared)
    function.__doc__ = re.sub(r" +\*\*job: .*", helps, inspect.getdoc(function) or "")
    return checks_keywords(function)
