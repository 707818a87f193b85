"""Starting the executor that a command asks for."""

from collections.abc import Sequence

from tokenmill.errors import TokenmillError, one_of
from tokenmill.prepare.jobs.executors.base import Executor, worker_count
from tokenmill.prepare.jobs.executors.processes import Processes
from tokenmill.prepare.jobs.executors.ray import Ray


def start_executor(
    name: str,
    *,
    workers: int | None,
    tasks: int,
    ray_address: str | None = None,
    preload: Sequence[str] = (),
) -> Executor:
    count = min(worker_count(workers), tasks)
    if one_of("executor", name, ("local", "ray")) == "ray":
        return Ray(ray_address, workers=workers)
    if ray_address is not None:
        raise TokenmillError("--ray-address is only for --executor ray.")
    return Processes(count, preload=preload) if count > 1 else Executor()
