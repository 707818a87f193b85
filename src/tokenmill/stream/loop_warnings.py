"""What a loop over a stream warns about, in the caller's thread and once for each kind."""

import time
from collections.abc import Generator
from contextlib import closing

from tokenmill.errors import warn
from tokenmill.load.config import RunConfig
from tokenmill.load.ordering.orders import StoredOrder
from tokenmill.stream.windows import ShuffleWindow

_LONG_WAIT = 3.0  # seconds, in all
_WAITING_SHARE = 0.1


def with_warnings(
    windows: Generator[ShuffleWindow, None, None], run: RunConfig, shard: bool, first_row: int
) -> Generator[ShuffleWindow, None, None]:
    """The same windows. Waiting for them is timed once the loop's first row is ready."""
    given: set[str] = set()
    began, asked, waited = None, 0.0, 0.0
    with closing(windows):
        for window in windows:
            now, messages = time.monotonic(), dict(window.warnings)
            if began is None:
                began = now if window.stop.row > first_row else None
            elif (waited := waited + now - asked) > max(_LONG_WAIT, _WAITING_SHARE * (now - began)):
                messages["waiting"] = (
                    f"The loop has waited for the stream for {waited:.0f} of its {now - began:.0f} "
                    "seconds: reading and tokenizing do not keep up. Build a cache with "
                    f"tokenmill.build{'' if shard else ', or with several ranks pass shard=True'}."
                )
            if window.start.epoch and run.steps is not None:
                order = "the same order" if isinstance(run.order, StoredOrder) else "a new order"
                messages["repeat"] = (
                    f"steps={run.steps:,} takes more than the stream holds, so it repeats its "
                    f"data, in {order}. This is epoch {window.start.epoch + 1:,}."
                )
            for kind in sorted(messages.keys() - given):
                given.add(kind)
                warn(messages[kind])
            yield window
            asked = time.monotonic()
