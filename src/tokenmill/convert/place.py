"""Where an export goes, and what its files are called."""

import os
import re
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from tokenmill.convert.outputs import Create, Target
from tokenmill.convert.staging import Staging
from tokenmill.errors import TokenmillError
from tokenmill.prepare.sources.names import is_cache
from tokenmill.storage.folder import Location
from tokenmill.storage.remote import is_url


@dataclass(frozen=True)
class Place:
    target: Target
    folder: Path
    stem: str | None = None  # of the one file that was named
    suffix: str = ""

    @classmethod
    def of(cls, out: Location, target: Target, *, prefix: bool) -> "Place":
        if not isinstance(out, str | os.PathLike) or not os.fspath(out) or is_url(out):
            raise TokenmillError("An export goes to a path on this machine. Copy it from there.")
        path = Path(out).expanduser().absolute()
        for folder in (path.resolve(), *path.resolve().parents):
            if os.access(folder, os.R_OK) and folder.is_dir() and is_cache(os.listdir(folder)):
                raise TokenmillError(
                    f"--out is, or lies inside, the cache at {folder}. Name a path outside it."
                )
        if path.is_dir() or os.fspath(out).endswith("/"):
            return cls(target, path)
        if path.suffix.lower() in target.suffixes:
            suffix = target.suffixes[0] if target.companions else path.suffix
            return cls(target, path.parent, path.stem, suffix)
        if prefix:
            return cls(target, path.parent, path.name, target.suffixes[0])
        if os.path.lexists(path):
            raise TokenmillError(
                f"{path} is not a folder. Name one, or a file that ends in {target.suffixes[0]}."
            )
        return cls(target, path)

    def creator(self, staging: Staging, split: str, *, main: bool) -> Create:
        def create(number: int, count: int, companion: str) -> AbstractContextManager[IO[bytes]]:
            return staging.create(self._name(split, f"{number:05}", f"{count:05}", main, companion))

        return create

    def existing(self, split: str) -> list[Path]:
        """The files of an earlier export of this split, however many there were."""
        found = set()
        for companion in ("", *self.target.companions):
            for main in (True, False):
                parent, _, name = self._name(split, "\0", "\0", main, companion).rpartition("/")
                pattern = re.compile("[0-9]{5,}".join(map(re.escape, name.split("\0"))))
                found |= {p for p in (self.folder / parent).glob("*") if pattern.fullmatch(p.name)}
        return sorted(found)

    def _name(self, split: str, number: str, count: str, main: bool, companion: str) -> str:
        if self.stem is not None:
            return self.stem + (companion or self.suffix)
        name = self.target.name.format(
            split=re.sub(r"\W", "_", split),
            short="val" if split == "validation" else split,
            folder="" if main else f"{split}/",
            number=number,
            count=count,
        )
        return name + (companion or self.target.suffixes[0])
