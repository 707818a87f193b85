"""Tasks on a Ray cluster. Ray schedules them, and redoes those of a lost worker or node."""

import importlib
import logging
import os
import pickle
import sys
from collections.abc import Callable, Generator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from tokenmill.errors import TokenmillError, require
from tokenmill.option_names import option
from tokenmill.prepare.jobs.executors.base import Executor, Listener, R, T, call
from tokenmill.prepare.jobs.executors.processes import pack

_RETRIES = 8
_WAITING_PER_CORE = 4  # enough for an autoscaler to see demand


class RayExecutor(Executor):
    def __init__(self, address: str | None, workers: int | None, *, uses_gpus: bool) -> None:
        """Use this process's Ray if it has one, else the cluster named, else a local one."""
        address = address or os.environ.get("RAY_ADDRESS") or "local"
        if address == "local" and "ray" not in sys.modules:
            # A cluster of our own listens on loopback only, and reports to no one.
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        self._ray = ray = require("ray", extra="ray", purpose=option("executor", "ray"))
        self._limit = workers
        self._connected = not ray.is_initialized()
        if self._connected:
            try:
                if address == "local":
                    _start_local_cluster(ray, workers)
                else:
                    ray.init(address, logging_level=logging.ERROR)
            except (ConnectionError, ValueError) as error:
                raise TokenmillError(
                    f"Cannot reach the Ray cluster at {address}: {error} Check "
                    f"{option('ray_address')}, or leave it out to start a local cluster."
                ) from None
        gpus = int(ray.cluster_resources().get("GPU", 0)) if uses_gpus else 0
        # Ray gives a task with a GPU a new process, which sees only that one.
        self._gpus_for_a_task = min(gpus, 1)
        self.workers = workers or gpus or self._cores()

    def close(self) -> None:
        if self._connected:
            self._ray.shutdown()

    def run(
        self, function: Callable[[T], R], units: Sequence[T], listen: Listener
    ) -> Generator[tuple[int, R], None, None]:
        from ray.util.queue import Queue

        ray = self._ray
        # On the head node, the queue lasts as long as the cluster does.
        events = Queue(actor_options={"num_cpus": 0, "resources": {"node:__internal_head__": 1e-3}})
        needs = {"num_cpus": 1, "num_gpus": self._gpus_for_a_task}
        remote = ray.remote(**needs, max_retries=_RETRIES)(_run_task)
        waiting, shared = enumerate(units), list[memoryview]()
        packed = ray.put(pack(function, shared))
        arrays = ray.put([np.asarray(each) for each in shared])  # a node's workers map one copy
        running: list[Any] = []
        try:
            while True:
                free = (self._limit or _WAITING_PER_CORE * self._cores()) - len(running)
                for number, unit in islice(waiting, max(free, 0)):
                    running.append(remote.remote(packed, arrays, number, pack(unit), events))
                if not running:
                    return
                done, running = ray.wait(running, num_returns=len(running), timeout=0.2)
                for event in events.get_nowait_batch(events.qsize()):
                    listen(*event)
                yield from self._results(done)
        finally:
            for reference in running:
                ray.cancel(reference, force=True)
            events.shutdown(force=True)

    def _results(self, done: list[Any]) -> Any:
        try:
            return self._ray.get(done)
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, TokenmillError | OSError):
                raise error.cause from None
            raise
        except self._ray.exceptions.RayError as error:
            raise TokenmillError(
                f"Ray could not finish a task: {error}\nCheck that every node has tokenmill and "
                "enough memory, and run the command again: finished work is kept."
            ) from None

    def _cores(self) -> int:
        return max(1, int(self._ray.cluster_resources().get("CPU", 1)))


def _start_local_cluster(ray: Any, workers: int | None) -> None:
    """Start Ray without the two parts that ask the clouds' metadata addresses where they run.

    One is the API server, which asks even with the dashboard and usage reports off. Tasks do not
    need it, and no option leaves it out. The other is the detection of TPUs.
    """
    node = importlib.import_module("ray._private.node").Node
    start_api_server, node.start_api_server = node.start_api_server, lambda *_, **__: None
    try:
        ray.init(
            "local",
            num_cpus=workers,
            resources={"TPU": 0},
            include_dashboard=False,
            logging_level=logging.ERROR,
        )
    finally:
        node.start_api_server = start_api_server


# The latest function, by its pickle and its arrays' addresses, which it keeps from being reused.
_LOADED: dict[object, Any] = {}


def _run_task(
    packed: bytes, arrays: list[Any], number: int, unit: bytes, events: Any
) -> tuple[int, Any]:
    key = packed, *(array.ctypes.data for array in arrays)
    if key not in _LOADED:  # a function keeps its loaded tokenizer from unit to unit
        _LOADED.clear()
        _LOADED[key] = pickle.loads(packed, buffers=arrays)
    return number, call(_LOADED[key], pickle.loads(unit), lambda e: events.put((number, e)))
