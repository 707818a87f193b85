"""Where an export goes, what its files are called, and how they get there.

They stay in a hidden folder until all of them are whole.
"""

import glob
import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tokenmill.cache.parts.in_place import resolved
from tokenmill.cache.stored.commits import CommitLog
from tokenmill.cache.stored.format import TOKENIZER
from tokenmill.cache.stored.manifest import checksum
from tokenmill.convert.outputs import ExportFormat, ExportRecord, ExportUnit
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.prepare.jobs.job import Job, LeftToOtherShares, Output, Pass
from tokenmill.prepare.jobs.options import JobOptions
from tokenmill.prepare.sources.names import is_cache
from tokenmill.storage.bucket import Bucket
from tokenmill.storage.folder import UNFINISHED, Folder, Location, StorageOptions
from tokenmill.storage.home import home
from tokenmill.storage.local import LocalFolder
from tokenmill.storage.remote import is_url


@dataclass(frozen=True)
class ExportDestination:
    """A folder for every split, or one named file in it."""

    format: ExportFormat
    folder: Path
    stem: str | None = None  # of the one file that was named
    suffix: str = ""
    bucket: Bucket | None = None  # where the files go from `folder`, which is then temporary

    @classmethod
    def of(
        cls, out: Location, format: ExportFormat, storage_options: StorageOptions, *, prefix: bool
    ) -> "ExportDestination":
        if not isinstance(out, str | os.PathLike) or not os.fspath(out):
            raise TokenmillError(f"An export goes to a path or a URL, not {out!r}.")
        if is_url(out := os.fspath(out).removeprefix("file://")):
            return cls._in_bucket(out, format, storage_options, prefix=prefix)
        path = Path(out).expanduser().absolute()
        for folder in (path.resolve(), *path.resolve().parents):
            if os.access(folder, os.R_OK) and folder.is_dir() and is_cache(os.listdir(folder)):
                raise TokenmillError(
                    f"{option('out')} is, or lies inside, the cache at {folder}. Name a path "
                    "outside it."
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

    @classmethod
    def _in_bucket(
        cls, url: str, format: ExportFormat, storage_options: StorageOptions, *, prefix: bool
    ) -> "ExportDestination":
        local = home() / "exports" / checksum(url.encode())
        name = url.partition("://")[2].partition("/")[2].rpartition("/")[2]
        named = cls.of(f"{local}/{name}", format, None, prefix=prefix)
        bucket = Bucket(url.rpartition("/")[0] if named.stem else url, storage_options)
        bucket.scratch().close()  # refuses one that can only be read
        if is_cache(bucket.entries()):
            raise TokenmillError(
                f"{option('out')} is, or lies in, the cache at {bucket.location}. Name another."
            )
        return replace(named, folder=local, bucket=bucket)

    def upload(self, paths: list[Path], replaced: list[str]) -> list[str]:
        """Move the finished files to the bucket, in their order, and return their URLs."""
        assert self.bucket
        self.bucket.delete(replaced)  # all go first, so that old and new never pair up
        names = [path.relative_to(self.folder).as_posix() for path in paths]
        for path, name in zip(paths, names, strict=True):
            self.bucket.upload(path, name)
        shutil.rmtree(self.folder)
        return list(map(self.bucket.locate, names))

    def names(
        self, split: str, number: int, count: int, *, main: bool, masked: bool
    ) -> dict[str, str]:
        """The names of a file, under "", and of its companions, under their suffixes."""
        companions = ["", *self.format.companions]
        if masked and self.format.loss_mask:
            companions.append(self.format.loss_mask)
        return {
            companion: self._name(split, f"{number:05}", f"{count:05}", main, companion)
            for companion in companions
        }

    def replaced(
        self,
        splits: Iterable[str],
        tokenizer: Mapping[str, bytes],
        read_in_place: set[str],
        *,
        overwrite: bool,
    ) -> list[str]:
        """The files that are in the way. The same tokenizer is not: splits may share it."""
        folder = self.bucket or LocalFolder(self.folder)
        names = [name for split in splits for name in self._existing(folder, split)]
        for name in names:
            if resolved(folder, name) in read_in_place:
                raise TokenmillError(
                    f"The cache reads {folder.locate(name)} in place, so an export may not replace "
                    f"it. Choose another {option('out')}."
                )
        there = [TOKENIZER + name for name in _entries(folder, TOKENIZER)] if tokenizer else []
        there = [name for name in there if not os.path.isdir(folder.locate(name))]
        if any(folder.read(name) != tokenizer.get(name.removeprefix(TOKENIZER)) for name in there):
            names += there
        if names and not overwrite:
            more = f", with {len(names) - 1:,} more" if len(names) > 1 else ""
            raise TokenmillError(
                f"{folder.locate(min(names))} is already there{more}. Pass "
                f"{option('overwrite', True)} to replace {'them' if more else 'it'}, or choose "
                f"another {option('out')}."
            )
        return names

    def _existing(self, folder: Folder, split: str) -> list[str]:
        """The files of an earlier export of this split, however many there were."""
        found = set()
        for companion in {"", *self.format.companions, self.format.loss_mask or ""}:
            for main in (True, False):
                parent, slash, name = self._name(split, "\0", "\0", main, companion).rpartition("/")
                pattern = re.compile("[0-9]{5,}".join(map(re.escape, name.split("\0"))))
                found |= {
                    parent + slash + n for n in filter(pattern.fullmatch, _entries(folder, parent))
                }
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


def _entries(folder: Folder, parent: str) -> list[str]:
    try:
        return (folder.child(parent.rstrip("/")) if parent else folder).entries()
    except NotADirectoryError:
        return []


def staging_folder(folder: Path, label: str, key: str) -> Path:
    """The hidden folder of an export to `folder`. One left by other settings is removed.

    `label` tells this export from others nearby, and `key` stands for its settings.
    """
    prefix = f".tokenmill-{label}-"
    # A new folder is staged beside its place, so that it arrives by one rename.
    staging = (folder if folder.is_dir() else folder.parent) / f"{prefix}{key}"
    for left in [p for at in (folder, folder.parent) for p in at.glob(f"{glob.escape(prefix)}*")]:
        if left.name == staging.name:
            staging = left
        else:
            _discard(left)
    return staging


def run_export(
    units: list[ExportUnit],
    folder: Path,
    tokenizer: Mapping[str, bytes],
    replaced: Callable[[], list[str]],
    options: JobOptions,
) -> list[Path] | None:
    """Write the files and move them into `folder`, in place of those that `replaced` lists."""
    if (options.share or 0) >= len(units):  # and the others may have published the files by now
        return None
    output = _ExportOutput(Path(units[0].folder.location), folder, replaced, options.in_array)

    def work() -> list[Path]:
        units[0].reader.verify()  # a copy of damaged tokens would hide the damage
        records = job.run("Exporting", _ExportPass(units[0].folder), units)
        _check_boundaries(units, records, output.staging)
        return output.finish([name for record in records for name in record.sizes], tokenizer)

    workers = min(len(units), options.workers_to_copy(sum(unit.size for unit in units)))
    with Job(options, most_workers=workers) as job:
        return job.publish(output, work)
    return None


@dataclass(frozen=True)
class _ExportPass(Pass[ExportUnit, ExportRecord]):
    """Writes each file into the hidden folder, whose name stands for the export's settings."""

    staging: Folder

    @property
    def log(self) -> CommitLog:
        return CommitLog(self.staging)

    def identity(self, unit: ExportUnit) -> object:
        return os.fsencode(unit.names[""])

    def size(self, unit: ExportUnit) -> int:
        return unit.size

    def write(self, unit: ExportUnit) -> ExportRecord:
        unit.format.write(unit)
        return unit.record

    def read(self, key: str) -> ExportRecord | None:
        if record := self.log.read(key, ExportRecord):
            with suppress(FileNotFoundError):
                sizes = {name: os.path.getsize(self.staging.locate(name)) for name in record.sizes}
                return record if sizes == record.sizes else None
        return None


@dataclass
class _ExportOutput(Output[list[Path]]):
    """The files of an export. They record no settings, so finished ones are never reused."""

    staging: Path
    folder: Path
    replaced: Callable[[], list[str]]  # lists the files that are in the way, or refuses
    in_array: bool

    def claim(self) -> None:
        self.replaced()

    def recover(self, error: Exception) -> None:
        if isinstance(error, OSError) and not self.in_array:
            _discard(self.staging)  # a full disk gets its space back

    def finish(self, names: list[str], tokenizer: Mapping[str, bytes]) -> list[Path]:
        with suppress(FileNotFoundError):
            self.staging = _take(self.staging)
        if not all((self.staging / name).exists() for name in names):
            if self.in_array:
                raise LeftToOtherShares
            raise TokenmillError(f"Another export to {self.folder} has taken this one's place.")
        for name, data in tokenizer.items():
            LocalFolder(self.staging).write(TOKENIZER + name, data)
        names = [TOKENIZER + name for name in tokenizer] + names
        _move_files(self.staging, self.folder, names, self.replaced())
        return [self.folder / name for name in names]


def _check_boundaries(units: list[ExportUnit], records: list[ExportRecord], staging: Path) -> None:
    """Refuse an end token inside a document. In a file with no index it would cut it in two."""
    count = sum(record.inner_end_tokens for record in records)
    if count and units[0].add_eos is not False:
        _discard(staging)
        raise TokenmillError(
            f"The end token {units[0].eos_id} also occurs inside documents ({count:,} in all), "
            "and this format cannot tell that from a document's end. The megatron, datatrove and "
            "parquet formats can. To write the tokens as they are, pass "
            f"{option('add_eos', False)}."
        )


def _move_files(staging: Path, folder: Path, names: list[str], replaced: list[str]) -> None:
    shutil.rmtree(staging / UNFINISHED)
    if not folder.exists():
        staging.rename(folder)
        return
    for name in replaced:  # all go first, so that old and new never pair up
        (folder / name).unlink()
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (staging / name).replace(folder / name)
    shutil.rmtree(staging)


def _discard(staging: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(_take(staging))


def _take(staging: Path) -> Path:
    """Rename the folder, so that another export that uses it fails and never ends up short."""
    return staging.rename(f"{staging}-{os.urandom(4).hex()}")
