"""Whether the sources still give what a finished cache holds."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tokenmill.cache.cache_writer import MAY_HAVE_CHANGED
from tokenmill.cache.commits import CommitRecord, added_or_removed, first_changed, read_commits
from tokenmill.cache.manifest import Manifest
from tokenmill.option_names import option
from tokenmill.prepare.build.chunks import ShardInput
from tokenmill.prepare.build.inputs import VALIDATION, BuildInput, SizeCap
from tokenmill.prepare.build.tokenizing import UnitTokenizer
from tokenmill.prepare.jobs.job import Job
from tokenmill.prepare.jobs.memos import SourceMemos
from tokenmill.prepare.sources.units import Unit

# Renamed when a reader gives other records for the same file, so old caches are compared again.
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
        for units in self._groupings(commits):
            current = self._prefix(commits, units, redo) if capped else self._hash_all(units, redo)
            if not (changed := first_changed(stored, current)):
                self.remember(manifest)
                break
        if changed and redo:
            return [f"{changed[0]}, or an earlier release made other documents of it"]
        return changed

    def remember(self, manifest: Manifest) -> None:
        SourceMemos(self.inputs.files, manifest.checksum).write(self._memo, True)

    @property
    def _memo(self) -> str:
        return f"{_UNCHANGED} {self.tokenizer.rules}" if self.tokenizer.rules else _UNCHANGED

    def _moved(self, commits: list[CommitRecord]) -> str | None:
        """A dataset's card can give a file to another split without touching it."""
        splits = {file.name: file.split for file in self.inputs.files}
        held_out = {VALIDATION} if self.tokenizer.held_out_from else set()
        for commit in commits:
            stored = commit.shards.keys() - held_out
            for name, _ in commit.records:
                if name in splits and stored - {splits[name]}:
                    return name
        return None

    def _groupings(self, commits: list[CommitRecord]) -> list[list[Unit]]:
        """The units that the cache may have been built from. Each begins a commit record."""
        units, older = self.inputs.units, self.inputs.greedy_units
        if units == older:
            return [units]
        firsts = {commit.records[0][0] for commit in commits}
        inner = {name for commit in commits for name, _ in commit.records} - firsts
        fitting = (e for e in (units, older) if not inner & {u.parts[0].file.name for u in e})
        return list(fitting) or [units]

    def _prefix(
        self, commits: list[CommitRecord], units: list[Unit], redo: bool
    ) -> Iterator[_FileHash]:
        """Read as far as the capped build did: what follows has no bearing on it."""
        stored, full = iter(commits), set[str]()
        for unit in (unit for unit in units if unit.split not in full):
            before: Counter[str] = Counter()
            for chunk in self.tokenizer.chunks(unit):
                commit = next(stored, None)
                cap = SizeCap(commit.documents) if commit and commit.capped else SizeCap()
                yield from _hash_chunk(self.tokenizer, unit, chunk, before, cap if redo else None)
                if commit is None or commit.capped:
                    full.add(unit.split)
                    break

    def _hash_all(self, units: list[Unit], redo: bool) -> Iterator[_FileHash]:
        function = partial(_hash_unit, self.tokenizer, SizeCap() if redo else None)
        found = dict(self.job.map("Comparing", function, units, lambda unit: unit.size))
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
    """With a `cap`, the chunk is also tokenized that far. Its records are added to `before`."""
    if cap is None:
        return chunk.runs
    commit = tokenizer.trial(unit, chunk, before, cap)
    before.update(dict(commit.records))
    return _runs(commit, with_shards=True)


def _runs(commit: CommitRecord, *, with_shards: bool) -> list[_FileHash]:
    shards = [{split: shard.checksums for split, shard in commit.shards.items()}]
    runs = zip(commit.records, commit.digests, strict=True)
    return [(*records, digest, *(shards if with_shards else ())) for records, digest in runs]
