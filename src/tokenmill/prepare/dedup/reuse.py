"""Whether an output that was made without regard to the held-out splits may still be reused."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenmill.cache.dataset import Dataset
from tokenmill.cache.parts.part import Part
from tokenmill.cache.stored.manifest import find_manifest
from tokenmill.prepare.dedup.items import TokenWindows, WholeDocuments
from tokenmill.prepare.dedup.passes import SHORTEST_PASSAGE
from tokenmill.prepare.dedup.repeats import RepeatSearch
from tokenmill.prepare.jobs.job import Job
from tokenmill.prepare.jobs.options import JobOptions
from tokenmill.prepare.jobs.spill import SpillFolder
from tokenmill.storage.folder import Folder, Location
from tokenmill.storage.home import home, remembered
from tokenmill.storage.local import make_folder

_CHECKED_AT_ONCE = 2**22


def needs_no_holding_out(
    out: Folder,
    split: str,
    held_out: Sequence[Dataset],
    options: JobOptions,
    *,
    memory: int,
    spill_dir: Location | None,
) -> bool:
    """Whether a folder has such an output, and that happens to hold no held-out text."""
    manifest = find_manifest(out)
    if manifest is None or split not in manifest.splits:
        return False
    if manifest.settings.get("command") != "dedup" or "held_out_splits" in manifest.settings:
        return False
    stored = Dataset.of(Part(out, manifest, split))
    kinds: list[WholeDocuments | TokenWindows] = [WholeDocuments(stored.vocabulary.dtype)]
    if width := manifest.settings.get("min_span"):
        kinds.append(TokenWindows(max(width, SHORTEST_PASSAGE)))

    def holds_any(job: Job, items: WholeDocuments | TokenWindows, spill: Path) -> bool:
        found = RepeatSearch(items, stored, held_out, SpillFolder(spill), memory).run(job)
        count = items.count(stored)
        return any(
            found.within(start, min(start + _CHECKED_AT_ONCE, count)).held_out.any()
            for start in range(0, count, _CHECKED_AT_ONCE)
        )

    def search() -> str:
        make_folder(parent := Path(spill_dir or home()))
        here = replace(options, executor="local", ray_address=None, share=None, shares=None)
        with (
            Job(here, most_workers=-(-stored.num_tokens // 2**22)) as job,
            TemporaryDirectory(prefix="tokenmill-spill-", dir=parent) as folder,
        ):
            found = any(holds_any(job, each, Path(folder, str(n))) for n, each in enumerate(kinds))
        return str(found)

    key = "-".join([manifest.checksum, *(each.fingerprint[:8] for each in held_out)])
    return remembered("holds-held-out-text", key, search) == "False"
