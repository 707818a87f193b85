"""Where an export goes, and what its files are called."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from tokenmill.cache.format import TOKENIZER
from tokenmill.convert.outputs import ExportFormat
from tokenmill.errors import TokenmillError
from tokenmill.prepare.sources.names import is_cache
from tokenmill.storage.folder import Location
from tokenmill.storage.remote import is_url


@dataclass(frozen=True)
class ExportDestination:
    """A folder for every split, or one named file in it."""

    format: ExportFormat
    folder: Path
    stem: str | None = None  # of the one file that was named
    suffix: str = ""

    @classmethod
    def of(cls, out: Location, format: ExportFormat, *, prefix: bool) -> "ExportDestination":
        if not isinstance(out, str | os.PathLike) or not os.fspath(out) or is_url(out):
            raise TokenmillError("An export goes to a path on this machine. Copy it from there.")
        path = Path(out).expanduser().absolute()
        for folder in (path.resolve(), *path.resolve().parents):
            if os.access(folder, os.R_OK) and folder.is_dir() and is_cache(os.listdir(folder)):
                raise TokenmillError(
                    f"--out is, or lies inside, the cache at {folder}. Name a path outside it."
                )
        if path.is_dir() or os.fspath(out).endswith("/"):
            return cls(format, path)
        if path.suffix.lower() in format.suffixes:
            suffix = format.suffixes[0] if format.companions else path.suffix
            return cls(format, path.parent, path.stem, suffix)
        if prefix:
            return cls(format, path.parent, path.name, format.suffixes[0])
        if os.path.lexists(path):
            raise TokenmillError(
                f"{path} is not a folder. Name one, or a file that ends in {format.suffixes[0]}."
            )
        return cls(format, path)

    def names(
        self, split: str, number: int, count: int, *, main: bool, masked: bool
    ) -> dict[str, str]:
        """The names of a file, under "", and of its companions, under their suffixes."""
        return {
            companion: self._name(split, f"{number:05}", f"{count:05}", main, companion)
            for companion in ("", *self.format.companions, *[self.format.loss_mask or ""] * masked)
        }

    def replaced(
        self, splits: Iterable[str], tokenizer: Mapping[str, bytes], *, overwrite: bool
    ) -> list[Path]:
        """The files that are in the way. The same tokenizer is not: splits may share it."""
        paths = [path for split in splits for path in self._existing(split)]
        there = [p for p in (self.folder / TOKENIZER).glob("*") if p.is_file()] if tokenizer else []
        if any(p.name not in tokenizer or p.read_bytes() != tokenizer[p.name] for p in there):
            paths += there
        if paths and not overwrite:
            more = f", with {len(paths) - 1:,} more" * (len(paths) > 1)
            raise TokenmillError(
                f"{min(paths)} is already there{more}. Pass --overwrite to replace "
                f"{'them' if more else 'it'}, or choose another --out."
            )
        return paths

    def _existing(self, split: str) -> list[Path]:
        """The files of an earlier export of this split, however many there were."""
        found = set()
        for companion in {"", *self.format.companions, self.format.loss_mask or ""}:
            for main in (True, False):
                parent, _, name = self._name(split, "\0", "\0", main, companion).rpartition("/")
                pattern = re.compile("[0-9]{5,}".join(map(re.escape, name.split("\0"))))
                found |= {p for p in (self.folder / parent).glob("*") if pattern.fullmatch(p.name)}
        return sorted(found)

    def _name(self, split: str, number: str, count: str, main: bool, companion: str) -> str:
        if self.stem is not None:
            return self.stem + (companion or self.suffix)
        name = self.format.name.format(
            split=re.sub(r"\W", "_", split),
            short="val" if split == "validation" else split,
            folder="" if main else f"{split}/",
            number=number,
            count=count,
        )
        return name + (companion or self.format.suffixes[0])
