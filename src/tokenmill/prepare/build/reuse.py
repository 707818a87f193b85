"""Checking whether the sources still give what a finished cache holds."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tokenmill.cache.stored.commits import (
    CommitRecord,
    added_or_removed,
    first_changed,
    read_commits,
)
from tokenmill.cache.stored.manifest import Manifest
from tokenmill.cache.writing.cache_writer import MAY_HAVE_CHANGED
from tokenmill.option_names import option
from tokenmill.prepare.build.inputs import VALIDATION, BuildInput, ShardInput, SizeCap
from tokenmill.prepare.build.tokenizing import UnitTokenizer
from tokenmill.prepare.jobs.job import Job
from tokenmill.prepare.jobs.memos import SourceMemos
from tokenmill.prepare.sources.units import Unit

# A memo's name. Change it when a reader gives other records for the same file.
_UNCHANGED = "unchanged-2"
_FileHash = tuple[Any, ...]  # as in `ShardInput.runs`, and perhaps with the shards that it gave


@dataclass
class SourceComparison:
    """Compares a build's sources with the hashes in a finished cache's commit records."""

    tokenizer: UnitTokenizer
    inputs: BuildInput
    job: Job
    work_began: bool = False  # and so the manifest is that of a writer that overtook this one

    def changes(self, manifest: Manifest) -> list[str]:
        """What differs. The sources are read again unless they are known to be untouched."""
        if self.inputs.in_memory and self.job.options.overwrite and not self.work_began:
            return [MAY_HAVE_CHANGED]  # comparing would use up a generator
        commits = read_commits(self.tokenizer.writer.folder, manifest)
        if skipping := next((r for r in commits if not self.tokenizer.accepts(r)), None):
            return [
                f"it left out bad records by {option('on_error', 'skip')} (limits: "
                f"{skipping.skipped_under})"
            ]
        if moved := self._moved(commits):
            return [f"the source {moved} is now in another split"]
        if SourceMemos(self.inputs.files, manifest.checksum).read(self._memo, bool):
            return []
        # Under other rules, the same input may or may not have given the same documents.
        redo = any(commit.rules != self.tokenizer.rules for commit in commits)
        stored = [run for commit in commits for run in _runs(commit, with_shards=redo)]
        names = {file.name for file in self.inputs.files}
        capped = any(commit.capped for commit in commits)
        if not capped and (renamed := added_or_removed({run[0] for run in stored}, names)):
            return renamed
        current = self._hash_prefix(commits, redo) if capped else self._hash_all(redo)
        changed = first_changed(stored, current)
        if not changed:
            self.remember(manifest)
        elif redo:
            return [f"{changed[0]}, or an earlier release made other documents of it"]
        return changed

    def remember(self, manifest: Manifest) -> None:
        SourceMemos(self.inputs.files, manifest.checksum).write(self._memo, True)

    @property
    def _memo(self) -> str:
        return f"{_UNCHANGED} {self.tokenizer.rules}"

    def _moved(self, commits: list[CommitRecord]) -> str | None:
        """A file that is now in another split, as an edit of the dataset's card can bring about."""
        splits = {file.name: file.split for file in self.inputs.files}
        held_out = {VALIDATION} if self.tokenizer.held_out_from else set()
        for commit in commits:
            stored = commit.shards.keys() - held_out
            for name, _ in commit.records:
                if name in splits and stored - {splits[name]}:
                    return name
        return None

    def _hash_prefix(self, commits: list[CommitRecord], redo: bool) -> Iterator[_FileHash]:
        """Hash the sources as far as a capped build read them."""
        stored, full = iter(commits), set[str]()
        for unit in self.inputs.units:
            if unit.split in full:
                continue
            before: Counter[str] = Counter()
            for chunk in self.tokenizer.chunks(unit):
                commit = next(stored, None)
                cap = SizeCap(commit.documents) if commit and commit.capped else SizeCap()
                yield from _hash_chunk(self.tokenizer, unit, chunk, before, cap if redo else None)
                if commit is None or commit.capped:
                    full.add(unit.split)
                    break

    def _hash_all(self, redo: bool) -> Iterator[_FileHash]:
        function = partial(_hash_unit, self.tokenizer, SizeCap() if redo else None)
        found = dict(self.job.map("Comparing", function, self.inputs.units, lambda u: u.size))
        return (run for number in sorted(found) for run in found[number])


def _hash_unit(tokenizer: UnitTokenizer, cap: SizeCap | None, unit: Unit) -> list[_FileHash]:
    before: Counter[str] = Counter()
    chunks = tokenizer.chunks(unit)
    return [run for chunk in chunks for run in _hash_chunk(tokenizer, unit, chunk, before, cap)]


def _hash_chunk(
    tokenizer: UnitTokenizer,
    unit: Unit,
    chunk: ShardInput,
    before: Counter[str],
    cap: SizeCap | None,
) -> Sequence[_FileHash]:
    """A chunk's hashes. With a `cap`, it is also tokenized that far, and added to `before`."""
    if cap is None:
        return chunk.runs
    commit = tokenizer.trial(unit, chunk, before, cap)
    before.update(dict(commit.records))
    return _runs(commit, with_shards=True)


def _runs(commit: CommitRecord, *, with_shards: bool) -> list[_FileHash]:
    pairs = zip(commit.records, commit.digests, strict=True)
    runs: list[_FileHash] = [(*records, digest) for records, digest in pairs]
    if not with_shards:
        return runs
    shards = {split: shard.checksums for split, shard in commit.shards.items()}
    return [(*run, shards) for run in runs]
