"""Writing a cache: the commit protocol that `build`, `import`, `dedup` and `reorder` share.

A writer publishes its spec, commits shards and a record for each range of input, and writes the
manifest last. The work is deterministic and named by its content, so writers with one spec share
it without a lock, and doing a range twice is harmless.

The published spec is the claim on the folder. A writer with `overwrite` takes it over, and the one
that had it stops. Claiming and finishing hold the folder's lease, so neither is seen half done.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import NamedTuple, TypeAlias

import msgspec

from tokenmill.cache.documents import Documents
from tokenmill.cache.stored.attribute_index import Revision, StoredAttribute, read_own, staged_name
from tokenmill.cache.stored.commits import CommitLog, CommitRecord, add_up, read_commits
from tokenmill.cache.stored.format import (
    ATTACHED_TOKENIZER,
    ERASED,
    MANIFEST,
    RECEIPTS,
    SOURCES,
    TOKEN_FOLDER,
    TOKEN_RANGES,
)
from tokenmill.cache.stored.lineage import write_lineage
from tokenmill.cache.stored.manifest import (
    DamagedCache,
    Manifest,
    find_attached,
    find_manifest,
    to_json,
)
from tokenmill.cache.stored.origins import SourceTable
from tokenmill.cache.stored.shards import Shard
from tokenmill.cache.stored.spec import CacheSpec
from tokenmill.cache.stored.verify import damaged_shards, find_damage, shard_files
from tokenmill.cache.writing.added_attributes import (
    AttributesAtRisk,
    carry_over,
    delete_stale,
    refuse_if_added,
)
from tokenmill.cache.writing.lease import LEASE, lease
from tokenmill.cache.writing.new_lineage import Ancestry, new_lineage
from tokenmill.cache.writing.shard_writer import ShardWriter
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.storage.folder import UNFINISHED, Folder

# A difference after which the documents may still be the same. Only the work can tell.
MAY_HAVE_CHANGED = "the iterable may have changed"

_SPEC = f"{UNFINISHED}/plan.json"
_NOTICE = f"{UNFINISHED}/README"
_OURS = re.compile(
    rf"{re.escape(UNFINISHED)}/.*|[^/]+/(shards\.bin|[0-9a-f]{{32}}\.(ds|ds\.index|origins|lines|pages|mask))"
    r"|erased-[0-9a-f]{32}\.json"
)
_HARMLESS = {".DS_Store", ".gitkeep", "lost+found"}
_REPLACED = "replaced"  # the key under which a rebuild keeps the earlier manifest
# A rebuild that changes only these may give the same documents.
_SAME_DOCUMENTS = {
    "fields",
    "shard_bytes",
    "shard_tokens",
    "reference_engine",
    "input_attributes",
    "function_code",
    "keeps_clusters",
}


# Names how the input differs from that of a finished cache with the same spec.
Changes: TypeAlias = Callable[[Manifest], list[str]]


class Claim(NamedTuple):
    """What a writer has found in its folder."""

    finished: Manifest | None = None  # the cache that it wants, so there is nothing to write
    joined: bool = False  # another process has begun the same cache


@dataclass(frozen=True)
class CacheWriter(CommitLog):
    """Makes the cache in a folder, beside any other processes that make the same one."""

    spec: CacheSpec
    inputs: str = ""  # identifies what is read, to refuse a writer that reads something else
    tokenizer_name: str | None = None  # for the lineage

    def claim(self, changes: Changes, *, overwrite: bool) -> Claim:
        """Find the finished cache that is wanted, or else claim the folder for writing it."""
        first, overwrite = None, overwrite and not _has_erased(self.folder)
        while first is None:
            old, problems = self._compare(changes, overwrite=overwrite)
            if old and not problems:
                self._tidy()
                return Claim(finished=old)
            if _has_erased(self.folder):
                raise self._would_bring_back(problems or [f"it has no {MANIFEST}"])
            if problems and not overwrite:
                raise self._refusal("a cache", problems)
            first = self._publish_spec(old, overwrite)
        return Claim(joined=not first)

    def recover(self, error: Exception, changes: Changes) -> Manifest | None:
        """After the work has failed: the cache that another writer has finished, if any."""
        if isinstance(error, AttributesAtRisk):
            return None
        # Whatever failed, a writer that finishes or takes over may have removed its files.
        if self._rival() or self._finished():
            return self._accept(changes)
        if isinstance(error, TokenmillError):
            with suppress(TokenmillError, OSError):
                self.folder.delete([_SPEC])  # so that the advised command keeps the work
        return None

    def stop_if_overtaken(self) -> None:
        """Raise if another writer has finished the cache or taken the folder over."""
        if find_manifest(self.folder):
            raise TokenmillError(f"Another writer has finished {self.folder.location}.")
        if problems := self._rival():
            raise self._lost(problems)

    def write_shard(self, split: str, blocks: Iterable[Documents]) -> dict[str, Shard]:
        """Store documents as one shard. Return it by its split, or nothing if there were none."""
        with ShardWriter(self.folder, split, self.spec.vocabulary.dtype) as writer:
            for documents in blocks:
                writer.add(documents)
            return {split: shard} if (shard := writer.commit()) else {}

    def committed(self, key: str) -> CommitRecord | None:
        """A record, unless the attributes that it staged are gone."""
        record = self.read(key, CommitRecord)
        staged = [s.attributes for s in record.shards.values() if s.attributes] if record else []
        return record if all(self.folder.read_range(staged_name(s), 0, 1) for s in staged) else None

    def finish(
        self,
        commits: Sequence[CommitRecord],
        tokenizer_files: Mapping[str, bytes],
        *,
        sources: SourceTable | None = None,
        dropped: Mapping[str, int] | None = None,
        revise: Revision | None = None,
        token_ranges: bytes | None = None,
        ancestry: Ancestry | None = None,
    ) -> Manifest:
        """Write the tables and the manifest. A rewrite passes its input's sources and drops."""
        with lease(self.folder):
            attributes = self._write_attributes(commits, sources, revise)
            manifest, files = add_up(
                self.spec,
                commits,
                tokenizer_files,
                sources,
                dropped or {},
                attributes,
                token_ranges,
            )
            if find_manifest(self.folder) != manifest:
                self.stop_if_overtaken()
                self._check_shards(commits)
                self._keep_added(manifest, attributes, files)
                delete_stale(self.folder, manifest, attributes)
                for name, data in files.items():
                    self.folder.write(name, data)
                lineage = new_lineage(manifest, commits, attributes, self.tokenizer_name, ancestry)
                write_lineage(self.folder, manifest, lineage)
                self.folder.write(MANIFEST, manifest.encode(), replace=False)
                if find_manifest(self.folder) != manifest:
                    raise self._refusal("a cache", [f"it has another {MANIFEST}"])
            self._sweep()
        return manifest

    def _keep_added(
        self, manifest: Manifest, own: list[StoredAttribute], files: Mapping[str, bytes]
    ) -> None:
        """Give the earlier cache's added attributes to this one, or else put that cache back."""
        old = self.read(_REPLACED, Manifest)
        try:
            carry_over(self.folder, old, manifest, own)
        except AttributesAtRisk:
            if old and old.tokenizer_files() == manifest.tokenizer_files():
                for name in old.tokenizer_files():
                    self.folder.write(name, files[name])
                self.folder.write(MANIFEST, old.encode(), replace=False)
                with suppress(TokenmillError):  # the earlier cache may have been damaged
                    delete_stale(self.folder, old, read_own(self.folder, old))
                self._sweep()
            self.folder.delete([_SPEC])
            raise

    def _write_attributes(
        self, commits: Sequence[CommitRecord], sources: SourceTable | None, revise: Revision | None
    ) -> list[StoredAttribute]:
        if not any(commit.has_attributes for commit in commits):
            return []
        from tokenmill.cache.attributes.writer import finish_attributes  # imports pyarrow

        self.stop_if_overtaken()
        fields = self.spec.settings.get("fields", {})
        return finish_attributes(self, commits, sources, fields, revise)

    def _compare(self, changes: Changes, *, overwrite: bool) -> tuple[Manifest | None, list[str]]:
        """The folder's manifest if it has one, and why its cache is not the one wanted.

        With `overwrite`, this refuses to make other documents where attributes were added.
        """
        manifest = None
        try:
            manifest = find_manifest(self.folder)
            earlier = manifest or self.read(_REPLACED, Manifest)
            if earlier and (overwrite or not manifest):
                spec = CacheSpec.from_manifest(earlier)
                refuse_if_added(self.folder, _shaping(self.spec).differences(_shaping(spec)))
            if manifest is None:
                return None, []
            problems = self.spec.differences(CacheSpec.from_manifest(manifest))
            if not problems:
                damage = find_damage(self.folder, manifest, thorough=overwrite)
                problems = [f"{name} {what}" for name, what in damage.items()][:5]
            if not problems:
                problems = changes(manifest)
                if overwrite and problems != [MAY_HAVE_CHANGED]:
                    refuse_if_added(self.folder, problems)
            return manifest, problems
        except DamagedCache:
            if not overwrite:
                raise
            return manifest, ["it is damaged"]

    def _finished(self) -> Manifest | None:
        with suppress(DamagedCache):
            return find_manifest(self.folder)
        return None

    def _accept(self, changes: Changes) -> Manifest:
        """The cache that another writer has finished meanwhile, if it is the one wanted."""
        with lease(self.folder):
            self._sweep()  # of what this writer has added since
            if problems := self._rival():
                raise self._lost(problems) from None
        try:
            manifest, problems = self._compare(changes, overwrite=False)
        except TokenmillError:
            manifest, problems = None, []
        if problems or not manifest:
            raise self._lost(problems or ["the two could not be compared"]) from None
        return manifest

    def _publish_spec(self, old: Manifest | None, overwrite: bool) -> bool | None:
        """Publish the spec in place of the cache `old`, and return whether this writer is first.

        Return None if another cache has been finished there meanwhile.
        """
        entries = set(self.folder.entries()) - _HARMLESS
        if entries and UNFINISHED not in entries and not {RECEIPTS, SOURCES} <= entries:
            raise TokenmillError(
                f"{self.folder.location} holds files that are not a tokenmill cache, such as "
                f"{min(entries)!r}. Choose a new or empty folder for {option('out')}."
            )
        if old and old.vocabulary == self.spec.vocabulary:  # its sound shards need not be redone
            with suppress(DamagedCache, FileNotFoundError):
                for commit in self._whole(read_commits(self.folder, old), thorough=True):
                    if not commit.capped:
                        self.write(commit.key, commit)
        with lease(self.folder):
            if self._finished() not in (None, old):
                self._sweep()
                return None
            if (problems := self._rival()) and not overwrite:
                raise self._refusal("an unfinished cache", problems)
            notice = b"This cache is unfinished. Run its command again to go on.\n"
            self.folder.write(_NOTICE, notice, replace=False)
            first = self.folder.write(_SPEC, self._own_claim, replace=bool(problems))
            if old:
                self.write(_REPLACED, old)
            if old or (overwrite and RECEIPTS in entries):  # a damaged manifest goes too
                self.folder.delete([MANIFEST, *(old.tokenizer_files() if old else ())])
            return first

    @property
    def _own_claim(self) -> bytes:
        return to_json([self.spec, self.inputs])

    def _rival(self) -> list[str]:
        """How this writer differs from the one that has the claim, if another has."""
        if (stored := self.folder.read(_SPEC)) in (None, self._own_claim):
            return []
        with suppress(msgspec.DecodeError):
            spec, _ = msgspec.json.decode(stored or b"", type=tuple[CacheSpec, str])
            return self.spec.differences(spec) or ["the source files differ"]
        return [f"{_SPEC} cannot be read"]

    def _check_shards(self, commits: Sequence[CommitRecord]) -> None:
        if len(whole := self._whole(commits, thorough=False)) < len(commits):
            lost = {commit.key for commit in commits} - {commit.key for commit in whole}
            self.discard(*lost)
            raise TokenmillError(
                f"Some shards of {self.folder.location} were removed or cut short while it was "
                "unfinished. Run the same command again to redo them."
            )

    def _whole(self, commits: Sequence[CommitRecord], *, thorough: bool) -> list[CommitRecord]:
        files = [list(commit.files(self.spec)) for commit in commits]
        damage = damaged_shards(self.folder, (f for each in files for f in each), thorough=thorough)
        return [
            commit
            for commit, each in zip(commits, files, strict=True)
            if not any(file.name in damage for file in each)
        ]

    def _tidy(self) -> None:
        with suppress(OSError, TokenmillError):  # a read-only cache is still finished
            if self._unused():
                with lease(self.folder):
                    self._sweep()

    def _sweep(self) -> None:
        """Delete the unused files. Only the holder of the lease may."""
        with suppress(OSError, TokenmillError):
            self.folder.delete(self._unused() - {LEASE})

    def _unused(self) -> set[str]:
        """If the cache is finished, those of tokenmill's files that it does not use."""
        manifest = self._finished()
        return unused_files(self.folder, manifest) if manifest else set()

    def _refusal(self, what: str, problems: list[str]) -> TokenmillError:
        return TokenmillError(
            f"{self.folder.location} already holds {what} that does not match this command: "
            f"{'; '.join(problems)}. Pass {option('overwrite', True)} to replace it, or choose "
            f"another {option('out')}."
        )

    def _would_bring_back(self, problems: list[str]) -> TokenmillError:
        return TokenmillError(
            f"Documents were erased from {self.folder.location}, and making it again could bring "
            f"them back, so not even {option('overwrite', True)} replaces it. It does not match "
            f"this command: {'; '.join(problems)}. Take those documents out of the input, and "
            f"then choose another {option('out')} or delete the folder."
        )

    def _lost(self, problems: list[str]) -> TokenmillError:
        return TokenmillError(
            f"Another command wrote to {self.folder.location} at the same time, and has taken it "
            f"over. From that command to this one: {'; '.join(problems)}. Give each its own "
            f"{option('out')}, or run them one after the other."
        )


def unused_files(folder: Folder, manifest: Manifest) -> set[str]:
    """Those of tokenmill's files in a cache that its manifest does not use."""
    files = shard_files(folder, manifest, manifest.splits)
    used = {*manifest.files, *(file.name for file in files)}
    present, ours = folder.sizes().keys(), {TOKEN_RANGES}
    if not manifest.in_place:
        ours.add(TOKEN_FOLDER)
    attached = find_attached(folder) if ATTACHED_TOKENIZER in present else None
    if attached and attached.manifest != manifest.checksum:  # it was an earlier cache's
        ours |= {ATTACHED_TOKENIZER, *attached.files}
    return {name for name in present - used if name in ours or _OURS.fullmatch(name)}


def _has_erased(folder: Folder) -> bool:
    """Whether documents were erased from a cache. This holds even if its manifest is lost."""
    return any(fnmatch(name, ERASED.format("*")) for name in folder.entries())


def _shaping(spec: CacheSpec) -> CacheSpec:
    """The spec without the settings that change no document."""
    settings = {name: value for name, value in spec.settings.items() if name not in _SAME_DOCUMENTS}
    return msgspec.structs.replace(spec, settings=settings)
