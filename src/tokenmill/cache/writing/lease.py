"""Taking turns at the few steps of writing a cache that replace or delete files.

The lease is a file that is created if absent, since `flock` hangs on some clusters and buckets have
none. Its holder keeps changing its content, so one that stays the same is that of a dead process.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tokenmill.errors import TokenmillError
from tokenmill.storage.folder import UNFINISHED, Folder

LEASE = f"{UNFINISHED}/lease"
_SECONDS_TO_EXPIRE = 10.0


@contextmanager
def lease(folder: Folder) -> Iterator[None]:
    """Wait until no other process holds the folder's lease, and hold it."""
    _acquire(folder)
    released = threading.Event()

    def renew() -> None:
        while not released.wait(_SECONDS_TO_EXPIRE / 5):
            with suppress(OSError, TokenmillError):
                folder.write(LEASE, os.urandom(8))

    renewing = threading.Thread(target=renew, daemon=True)
    try:
        renewing.start()
        yield
    finally:
        released.set()
        renewing.join()
        folder.delete([LEASE])


def _acquire(folder: Folder) -> None:
    mine, seen, since = os.urandom(8), None, time.monotonic()
    while True:
        expired = time.monotonic() - since > _SECONDS_TO_EXPIRE
        try:
            if folder.write(LEASE, mine, replace=False):
                return
        except FileNotFoundError:  # the holder deletes scratch files, even this write's
            if expired and seen is None:
                raise
        if (held := folder.read(LEASE)) == mine:  # a write that was retried had gone through
            return
        if held != seen:
            seen, since = held, time.monotonic()
        elif expired and held is not None:
            folder.delete([LEASE])
        time.sleep(0.02 + int.from_bytes(os.urandom(1)) / 2560)  # so that waiters act apart
