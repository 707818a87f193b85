"""What a stream warns about."""

import time
from collections.abc import Callable

from tokenmill.errors import warn
from tokenmill.load.ordering.orders import StoredOrder
from tokenmill.load.supply import Demand
from tokenmill.stream.windows import Window

_LONG_WAIT = 3.0  # seconds, in all
_WAITING_SHARE = 0.1


class Notices:
    """The warnings of one loop, each kind once. They are given in the caller's thread."""

    def __init__(self, demand: Demand, shard: bool, first_row: int) -> None:
        self._demand, self._shard, self._first_row = demand, shard, first_row
        self._given: set[str] = set()
        self._began: float | None = None  # when the first rows were ready
        self._waited = 0.0

    def timed(self, take: Callable[[], Window | None]) -> Window | None:
        asked = time.monotonic()
        window = take()
        now = time.monotonic()
        if self._began is None:
            self._began = now if window and window.stop.row > self._first_row else None
            return window
        self._waited += now - asked
        if self._waited > max(_LONG_WAIT, _WAITING_SHARE * (now - self._began)):
            self._once(
                "waiting",
                f"The loop has waited for the stream for {self._waited:.0f} of its "
                f"{now - self._began:.0f} seconds: reading and tokenizing do not keep up. Build a "
                "cache with tokenmill.build"
                + ("." if self._shard else ", or with several ranks pass shard=True."),
            )
        return window

    def give(self, window: Window) -> None:
        for kind, message in window.warnings.items():
            self._once(kind, message)
        if window.start.epoch and self._demand.steps is not None:
            order = (
                "the same order" if isinstance(self._demand.order, StoredOrder) else "a new order"
            )
            self._once(
                "repeat",
                f"steps={self._demand.steps:,} takes more than the stream holds, so it repeats its "
                f"data, in {order}. This is epoch {window.start.epoch + 1:,}.",
            )

    def _once(self, kind: str, message: str) -> None:
        if kind not in self._given:
            self._given.add(kind)
            warn(message)
