"""The user's folder for indexes and memos, which is outside every cache and safe to delete."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from tokenmill.storage.local import atomic_write


def home() -> Path:
    if path := os.environ.get("TOKENMILL_HOME"):
        return Path(path)
    import platformdirs

    return platformdirs.user_cache_path("tokenmill")


def remembered(kind: str, key: str, compute: Callable[[], str]) -> str:
    """A short result that depends only on its key, computed once for each home folder."""
    path = home() / kind / key
    with suppress(OSError, ValueError):
        value, _, stated = path.read_text("utf-8").rpartition(" ")
        if stated == xxh3_64_hexdigest((key + value).encode()):
            return value
    value = compute()
    with suppress(OSError), atomic_write(path, durable=False) as file:
        file.write(f"{value} {xxh3_64_hexdigest((key + value).encode())}".encode())
    return value
