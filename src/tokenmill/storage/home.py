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
    """A result that depends only on its key, computed once for each home folder."""
    path = home() / kind / key
    if (value := _read(path)) is not None:
        return value
    value = compute()
    with suppress(OSError), atomic_write(path, durable=False) as file:
        file.write(f"{value} {xxh3_64_hexdigest((key + value).encode())}".encode())
    return value


def all_remembered(kind: str) -> dict[str, str]:
    """Every result of one kind, by its key."""
    found = {path.name: _read(path) for path in sorted((home() / kind).glob("*"))}
    return {key: value for key, value in found.items() if value is not None}


def _read(path: Path) -> str | None:
    with suppress(OSError, ValueError):
        value, _, stated = path.read_text("utf-8").rpartition(" ")
        if stated == xxh3_64_hexdigest((path.name + value).encode()):
            return value
    return None
