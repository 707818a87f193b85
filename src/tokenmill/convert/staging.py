"""An export as a job. Its files stay in a hidden folder until all of them are whole."""

import glob
import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from tokenmill.cache.format import TOKENIZER
from tokenmill.convert.outputs import ExportRecord, ExportUnit
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.prepare.jobs.job import Job, LeftToOtherShares
from tokenmill.prepare.jobs.options import JobOptions
from tokenmill.storage.folder import UNFINISHED
from tokenmill.storage.local import LocalFolder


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
    staging = Path(units[0].folder.location)
    workers = min(len(units), options.workers_to_copy(sum(unit.size for unit in units)))
    with Job(options, most_workers=workers) as job:
        replaced()
        units[0].reader.verify()  # a copy of damaged tokens would hide the damage
        try:
            records = job.run(
                "Exporting", ExportUnit.write, units, lambda unit: unit.size, ExportUnit.committed
            )
            _check_boundaries(units, records, staging)
            names = [name for record in records for name in record.sizes]
            with suppress(FileNotFoundError):
                staging = _take(staging)
            if not all((staging / name).exists() for name in names):
                if options.in_array:
                    raise LeftToOtherShares
                raise TokenmillError(f"Another export to {folder} has taken this one's place.")
            for name, data in tokenizer.items():
                LocalFolder(staging).write(TOKENIZER + name, data)
            names[:0] = [TOKENIZER + name for name in tokenizer]
            _publish(staging, folder, names, replaced())
        except OSError:
            if not options.in_array:
                _discard(staging)  # a full disk gets its space back
            raise
        return [folder / name for name in names]
    return None


def _check_boundaries(units: list[ExportUnit], records: list[ExportRecord], staging: Path) -> None:
    """In files with no index, an end token inside a document would cut it in two."""
    count = sum(record.inner_end_tokens for record in records)
    if count and units[0].add_eos is not False:
        _discard(staging)
        raise TokenmillError(
            f"The end token {units[0].eos_id} also occurs inside documents ({count:,} in all), "
            "and this format cannot tell that from a document's end. The megatron, datatrove and "
            "parquet formats can. To write the tokens as they are, pass "
            f"{option('add_eos', False)}."
        )


def _publish(staging: Path, folder: Path, names: list[str], replaced: list[str]) -> None:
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
