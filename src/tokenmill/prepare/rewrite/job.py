"""What the rewrites share: their identity, their spill's place, and how they start and finish."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenmill.cache.draft import Draft
from tokenmill.cache.manifest import Manifest, checksum, to_json
from tokenmill.cache.origins import Origin
from tokenmill.cache.plan import Plan
from tokenmill.cache.reader import Cache, reader_of
from tokenmill.cache.receipts import Receipt
from tokenmill.errors import TokenmillError, whole_number
from tokenmill.prepare.jobs.executors.base import worker_count
from tokenmill.prepare.jobs.executors.choice import start_executor
from tokenmill.prepare.rewrite.inputs import refuse_damaged, refuse_inside
from tokenmill.prepare.rewrite.spill import FORMAT, Spill
from tokenmill.prepare.rewrite.workshop import Workshop
from tokenmill.storage.folder import UNFINISHED, Folder, Location, StorageOptions
from tokenmill.storage.home import home
from tokenmill.storage.local import LocalFolder
from tokenmill.storage.locations import open_folder
from tokenmill.tokenization.vocabulary import Vocabulary

_OWN_SPILL = f"{UNFINISHED}/spill"
_MOST_SHARDS = 2**14  # in a reorder, each shard reads a slice of every other


def rewrite(
    cache: Cache,
    out: Location,
    work: Callable[[Workshop], tuple[list[Receipt], Mapping[str, int]]],
    *,
    settings: Mapping[str, Any],
    vocabulary: Vocabulary,
    also_read: Sequence[Cache] = (),
    overwrite: bool,
    shard_tokens: int | None,
    workers: int | None,
    spill_dir: Location | None,
    storage_options: StorageOptions,
    progress: bool,
) -> Cache:
    """Unless `out` is there already, make it from the receipts and drops that `work` returns."""
    source, folder = reader_of(cache), open_folder(out, storage_options)
    spill = _spill_for(folder, spill_dir)
    inputs = {reader_of(each).folder.location: each for each in (cache, *also_read)}
    for each in inputs.values():
        refuse_inside(folder.location, each, "--out")
        refuse_inside(str(spill.path), each, "--spill-dir")
    total = sum(split.tokens for split in source.manifest.splits.values())
    tokens_in_shard = _shard_tokens(shard_tokens, total)
    workers = worker_count(workers)
    identity = {
        **settings,
        "split": cache.split,
        "shard_tokens": shard_tokens and tokens_in_shard,
        "input_settings": source.manifest.settings,
        "input_fingerprints": {name: s.fingerprint for name, s in source.manifest.splits.items()},
        "input_checksum": source.manifest.checksum,  # also covers its origins and drops
    }
    plan = Plan.of(
        identity, vocabulary, source.tokenizer_files, line_ends=source.manifest.line_ends
    )
    draft = Draft(folder, plan)

    def make(_: bool) -> Manifest:
        for each in inputs.values():
            refuse_damaged(each)
        _move_in(draft, spill)
        tasks = -(-cache.num_tokens // min(tokens_in_shard, 2**22))
        modules = ("tokenmill.prepare.rewrite.workshop",)
        with start_executor("local", workers=workers, tasks=tasks, preload=modules) as executor:
            shop = Workshop(
                draft=draft,
                spill=spill.only(checksum(to_json([FORMAT, plan]))),
                executor=executor,
                shard_tokens=tokens_in_shard,
                show=progress,
            )
            receipts, dropped = work(shop)
        bad = [
            (source.sources.number(Origin(record.file, record.record)), record.problem)
            for record in source.manifest.skipped
        ]
        return draft.finish(
            [*receipts, Receipt(key="inherited", shards={}, bad=bad)],
            source.tokenizer_files,
            sources=source.sources,
            dropped=dropped,
        )

    manifest = draft.make(make, overwrite=overwrite)
    spill.clear()
    folder.delete([])  # and with that, the folder that held the spill
    return Cache(folder, manifest, cache.split)


def _shard_tokens(given: int | None, total: int) -> int:
    least = -(-total // _MOST_SHARDS)
    if given is None:
        return max(min(total // 256, 2**26), 2**23, least)
    return whole_number("shard_tokens", given, least=least)


def _spill_for(out: Folder, spill_dir: Location | None) -> Spill:
    """The spill's place follows from the command alone, so that a rerun finds and removes it."""
    if spill_dir is None and isinstance(out, LocalFolder):
        return Spill(Path(out.locate(_OWN_SPILL)))
    parent = open_folder(home() if spill_dir is None else spill_dir)
    if not isinstance(parent, LocalFolder):
        raise TokenmillError(
            f"--spill-dir must be a folder on this machine, not {parent.location}."
        )
    return Spill(Path(parent.location, f"tokenmill-spill-{checksum(os.fsencode(out.location))}"))


def _move_in(draft: Draft, spill: Spill) -> None:
    """Remove the spill of an interrupted run that had another --spill-dir."""
    earlier = {_spill_for(draft.folder, None)}
    if noted := draft.recall("spill", str):
        earlier.add(_spill_for(draft.folder, noted))
    for other in earlier - {spill}:
        other.clear()
    draft.note("spill", str(spill.path.parent))
    try:
        spill.path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TokenmillError(
            f"Cannot spill to {spill.path}: {error}. Pass another --spill-dir."
        ) from None
