"""Whether an output that was made without regard to the held-out splits may still be reused."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenmill.cache.dataset import Dataset
from tokenmill.prepare.dedup.hashing import TokenWindows, WholeDocuments
from tokenmill.prepare.dedup.search import RepeatSearch
from tokenmill.prepare.jobs.job import Job
from tokenmill.prepare.jobs.options import JobOptions
from tokenmill.prepare.jobs.spill import SpillFolder
from tokenmill.storage.folder import Location
from tokenmill.storage.home import home
from tokenmill.storage.local import make_folder


def holds_held_out_text(
    stored: Dataset,
    held_out: Sequence[Dataset],
    width: int | None,
    options: JobOptions,
    *,
    memory: int,
    spill_dir: Location | None,
) -> bool:
    """Whether it has a held-out document, or a held-out span of `width` tokens."""
    memo = home() / "without-held-out-text" / stored.manifest.checksum
    if memo.exists():
        return False
    dtype = stored.vocabulary.dtype
    kinds: list[WholeDocuments | TokenWindows] = [WholeDocuments(dtype)]
    if width:
        kinds.append(TokenWindows(dtype, width))
    make_folder(parent := Path(spill_dir or home()))
    here = replace(options, executor="local", ray_address=None)
    with (
        Job(here, most_workers=-(-stored.num_tokens // 2**22)) as job,
        TemporaryDirectory(prefix="tokenmill-spill-", dir=parent) as folder,
    ):
        for number, items in enumerate(kinds):
            search = RepeatSearch(items, stored, held_out, memory)
            if search.run(job, SpillFolder(Path(folder, str(number)))).any_held_out():
                return True
    with suppress(OSError):
        make_folder(memo.parent)
        memo.touch()
    return False
