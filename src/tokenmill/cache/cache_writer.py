"""Writing a cache: the commit protocol that `build`, `import`, `dedup` and `reorder` share.

A writer publishes its spec, commits shards and a record for each range of input, and writes the
manifest last. The work is deterministic and named by its content, so writers with one spec need
no lock, and doing a range twice is harmless.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import msgspec

from tokenmill.cache.commits import CommitLog, CommitRecord, add_up, read_commits
from tokenmill.cache.documents import Documents
from tokenmill.cache.format import MANIFEST, RECEIPTS, SOURCES
from tokenmill.cache.manifest import DamagedCache, Manifest, find_manifest, to_json
from tokenmill.cache.origins import SourceTable
from tokenmill.cache.shards import Shard
from tokenmill.cache.spec import CacheSpec
from tokenmill.cache.verify import damaged_shards, find_damage, shard_files
from tokenmill.cache.writer import ShardWriter
from tokenmill.errors import TokenmillError
from tokenmill.storage.folder import UNFINISHED, Folder

_SPEC = f"{UNFINISHED}/plan.json"
_NOTICE = f"{UNFINISHED}/README"
_OURS = re.compile(
    rf"{re.escape(UNFINISHED)}/.*|[^/]+/(shards\.bin|[0-9a-f]{{32}}\.(ds|ds\.index|origins|lines|pages|mask))"
)
_HARMLESS = {".DS_Store", ".gitkeep", "lost+found"}


@dataclass(frozen=True)
class CacheWriter(CommitLog):
    """Makes the cache in a folder, beside any other processes that make the same one."""

    spec: CacheSpec
    inputs: str = ""  # identifies what is read, to refuse a writer that reads something else

    def make(
        self,
        work: Callable[[bool], Manifest],
        *,
        overwrite: bool,
        changes: Callable[[Manifest], list[str]] = lambda _: [],
    ) -> Manifest:
        """Reuse the finished cache if it is the one wanted. Otherwise call `work`.

        `work` is told whether this is the spec's first writer, and ends by calling `finish`.
        `changes` names how the input differs from that of a finished cache with the same spec.
        """
        with _explaining_failures(self.folder):
            while (manifest := self._reusable(overwrite, changes)) is None:
                with self._unless_overtaken():
                    first = self._claim(overwrite)
                    self.stop_if_overtaken()
                    try:
                        return work(first)
                    except TokenmillError:
                        # Without the spec, the command that the error advises keeps the work.
                        with suppress(TokenmillError, OSError):
                            self.folder.delete([_SPEC])
                        raise
            return manifest

    def stop_if_overtaken(self) -> None:
        """For `work` to call now and then, in case another writer gets there first."""
        if find_manifest(self.folder):
            raise TokenmillError(f"Another writer has finished {self.folder.location}.")

    def write_shard(self, split: str, blocks: Iterable[Documents]) -> dict[str, Shard]:
        """Store documents as one shard. Return it by its split, or nothing if there were none."""
        with ShardWriter(self.folder, split, self.spec.vocabulary.dtype) as writer:
            for documents in blocks:
                writer.add(documents)
            return {split: shard} if (shard := writer.commit()) else {}

    def commit(self, record: CommitRecord) -> None:
        self.write(record.key, record)

    def committed(self, key: str) -> CommitRecord | None:
        return self.read(key, CommitRecord)

    def finish(
        self,
        commits: Sequence[CommitRecord],
        tokenizer_files: Mapping[str, bytes],
        *,
        sources: SourceTable | None = None,
        dropped: Mapping[str, int] | None = None,
    ) -> Manifest:
        """Write the tables and the manifest. A rewrite passes its input's sources and drops."""
        manifest, files = add_up(self.spec, commits, tokenizer_files, sources, dropped or {})
        if find_manifest(self.folder) is None:
            self._check_shards(commits)
            for name, data in files.items():
                self.folder.write(name, data)
            self.folder.write(MANIFEST, manifest.encode(), replace=False)
        if find_manifest(self.folder) != manifest:
            raise self._refusal("a cache", ["another writer finished it from other input"])
        self._sweep(manifest)
        return manifest

    def _reusable(
        self, overwrite: bool, changes: Callable[[Manifest], list[str]]
    ) -> Manifest | None:
        manifest = None
        try:
            if (manifest := find_manifest(self.folder)) is None:
                return None
            problems = self.spec.differences(CacheSpec.from_manifest(manifest))
            if not problems:
                damage = find_damage(self.folder, manifest, thorough=overwrite)
                problems = [f"{name} {what}" for name, what in damage.items()][:5]
            if not (problems := problems or changes(manifest)):
                self._sweep(manifest)
                return manifest
            if not overwrite:
                raise self._refusal("a cache", problems)
        except DamagedCache:
            if not overwrite:
                raise
        self._reopen(manifest)
        return None

    def _claim(self, overwrite: bool) -> bool:
        """Publish the spec. Return whether this writer is the first to do so."""
        entries = set(self.folder.entries()) - _HARMLESS
        if entries and UNFINISHED not in entries and not {RECEIPTS, SOURCES} <= entries:
            raise TokenmillError(
                f"{self.folder.location} holds files that are not a tokenmill cache, such as "
                f"{min(entries)!r}. Choose a new or empty folder for --out."
            )
        self._mark_unfinished()
        mine = to_json([self.spec, self.inputs])
        if self.folder.write(_SPEC, mine, replace=False):
            return True
        if (stored := self.folder.read(_SPEC) or mine) == mine:
            return False
        if not overwrite:
            spec, _ = msgspec.json.decode(stored, type=tuple[CacheSpec, str])
            problems = self.spec.differences(spec) or ["the source files differ"]
            raise self._refusal("an unfinished cache", problems)
        return self.folder.write(_SPEC, mine)

    def _mark_unfinished(self) -> None:
        notice = b"This cache is unfinished. Run its command again to go on.\n"
        self.folder.write(_NOTICE, notice, replace=False)

    @contextmanager
    def _unless_overtaken(self) -> Iterator[None]:
        """The writer that finishes sweeps the others' scratch files away, which fails them."""
        try:
            yield
        except (TokenmillError, OSError):
            if find_manifest(self.folder) is None:
                raise

    def _check_shards(self, commits: Sequence[CommitRecord]) -> None:
        if len(whole := self._whole(commits, thorough=False)) < len(commits):
            lost = {commit.key for commit in commits} - {commit.key for commit in whole}
            self.folder.delete(f"{UNFINISHED}/{key}.json" for key in lost)
            raise TokenmillError(
                f"Some shards of {self.folder.location} were removed or cut short while it was "
                "unfinished. Run the same command again to redo them."
            )

    def _whole(self, commits: Sequence[CommitRecord], *, thorough: bool) -> list[CommitRecord]:
        files = [list(commit.files(self.spec.vocabulary.dtype)) for commit in commits]
        damage = damaged_shards(self.folder, (f for each in files for f in each), thorough=thorough)
        return [
            commit
            for commit, each in zip(commits, files, strict=True)
            if not any(file.name in damage for file in each)
        ]

    def _reopen(self, manifest: Manifest | None) -> None:
        """Make a finished cache unfinished, with commit records for the shards that are sound."""
        self._mark_unfinished()
        if manifest is None:
            return self.folder.delete([MANIFEST])
        with suppress(DamagedCache, FileNotFoundError):
            if manifest.vocabulary == self.spec.vocabulary:
                for commit in self._whole(read_commits(self.folder, manifest), thorough=True):
                    if not commit.capped:
                        self.commit(commit)
        if find_manifest(self.folder) == manifest:  # else another writer has replaced it
            self.folder.delete([MANIFEST, *manifest.tokenizer_files()])
        return None

    def _sweep(self, manifest: Manifest) -> None:
        """Delete tokenmill's files that the finished cache does not use, and no others."""
        files = shard_files(self.folder, manifest, manifest.splits)
        used = {*manifest.files, *(file.name for file in files)}
        with suppress(OSError, TokenmillError):  # a read-only cache is still finished
            names = self.folder.sizes().keys() - used
            self.folder.delete(name for name in names if _OURS.fullmatch(name))

    def _refusal(self, what: str, problems: list[str]) -> TokenmillError:
        return TokenmillError(
            f"{self.folder.location} already holds {what} that does not match this command: "
            f"{'; '.join(problems)}. Pass --overwrite to replace it, or choose another --out."
        )


@contextmanager
def _explaining_failures(folder: Folder) -> Iterator[None]:
    """Turn a full disk, a missing permission and the like into advice."""
    try:
        yield
    except OSError as error:
        raise TokenmillError(
            f"Cannot write the cache at {folder.location}: {error}. Put that right and run the "
            "same command again: finished work is kept."
        ) from error
