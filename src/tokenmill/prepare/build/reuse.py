"""Checking whether the sources still give what a finished cache holds."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from tokenmill.cache.stored.commits import (
    CommitRecord,
    added_or_removed,
    first_changed,
    read_commits,
)
from tokenmill.cache.stored.manifest import Manifest
from tokenmill.cache.writing.cache_writer import MAY_HAVE_CHANGED, OTHER_RULES
from tokenmill.option_names import option
from tokenmill.prepare.build.inputs import VALIDATION, BuildInput
from tokenmill.prepare.build.tokenizing import UnitTokenizer
from tokenmill.prepare.jobs.job import Job
from tokenmill.prepare.jobs.memos import SourceMemos
from tokenmill.prepare.sources.units import Unit

# A memo's name. Change it when a reader gives other records for the same file.
_UNCHANGED = "unchanged"
_FileHash = tuple[str, int, str]  # as in `ShardInput.runs`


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
        if any(commit.rules != self.tokenizer.rules for commit in commits):
            return [OTHER_RULES]
        if SourceMemos(self.inputs.files, manifest.checksum).read(_UNCHANGED, bool):
            return []
        stored = [
            (file, count, digest)
            for commit in commits
            for (file, count), digest in zip(commit.records, commit.digests, strict=True)
        ]
        names = {file.name for file in self.inputs.files}
        capped = any(commit.capped for commit in commits)
        if not capped and (renamed := added_or_removed({run[0] for run in stored}, names)):
            return renamed
        changed = first_changed(stored, self._hash_prefix(commits) if capped else self._hash_all())
        if not changed:
            self.remember(manifest)
        return changed

    def remember(self, manifest: Manifest) -> None:
        SourceMemos(self.inputs.files, manifest.checksum).write(_UNCHANGED, True)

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

    def _hash_prefix(self, commits: list[CommitRecord]) -> Iterator[_FileHash]:
        """Hash the sources as far as a capped build read them."""
        stored, full = iter(commits), set[str]()
        for unit in self.inputs.units:
            if unit.split in full:
                continue
            for chunk in self.tokenizer.chunks(unit):
                yield from chunk.runs
                commit = next(stored, None)
                if commit is None or commit.capped:
                    full.add(unit.split)
                    break

    def _hash_all(self) -> Iterator[_FileHash]:
        function = partial(_hash_unit, self.tokenizer)
        found = dict(self.job.map("Comparing", function, self.inputs.units, lambda u: u.size))
        return (run for number in sorted(found) for run in found[number])


def _hash_unit(tokenizer: UnitTokenizer, unit: Unit) -> list[_FileHash]:
    return [run for chunk in tokenizer.chunks(unit) for run in chunk.runs]
