"""An export's files stay in a hidden folder until all of them are whole."""

import glob
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tokenmill.storage.folder import UNFINISHED


def staging_folder(folder: Path, label: str, key: str) -> Path:
    """The hidden folder of an export to `folder`. One left by other settings is removed.

    `label` tells this export from others nearby, and `key` stands for its settings.
    """
    prefix = f".tokenmill-{label}-"
    # A new folder is staged beside its place, so that it arrives by one rename.
    staging = (folder if folder.is_dir() else folder.parent) / f"{prefix}{key}"
    for left in (p for at in (folder, folder.parent) for p in at.glob(f"{glob.escape(prefix)}*")):
        if left.name.startswith(staging.name):
            staging = left if left.name == staging.name else staging
        else:
            discard(left)
    return staging


def discard(staging: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(_take(staging))


def publish(staging: Path, folder: Path, names: Sequence[str], replaced: Sequence[Path]) -> bool:
    """Put the files in place, in order. Return False if another process has taken them."""
    try:
        taken = _take(staging)
    except FileNotFoundError:
        return False
    try:
        if not all((taken / name).exists() for name in names):
            return False
        shutil.rmtree(taken / UNFINISHED)
        if not folder.exists():
            taken.rename(folder)
            return True
        for path in replaced:  # all go first, so that old and new never pair up
            path.unlink()
        for name in names:
            (folder / name).parent.mkdir(exist_ok=True)
            (taken / name).replace(folder / name)
        return True
    finally:
        shutil.rmtree(taken, ignore_errors=True)


def _take(staging: Path) -> Path:
    """Rename the folder, so that a live export that uses it fails and never ends up short."""
    return staging.rename(f"{staging}-{os.urandom(8).hex()}")
