"""An import that leaves the tokens in their files, and writes only what describes them.

The files are read once. The scan writes each shard's document ends and checksums as it goes, and
the second pass only commits those. It reads a shard again if the scan has not written it.
"""

import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill.cache.cache import Cache, open_caches
from tokenmill.cache.documents import Documents
from tokenmill.cache.parts.in_place import (
    TokenRange,
    read_ranges,
    resolved,
    write_token_folder,
    wrong_sizes,
)
from tokenmill.cache.stored.commits import CommitLog, CommitRecord, key_of
from tokenmill.cache.stored.format import MANIFEST, TOKEN_RANGES
from tokenmill.cache.stored.manifest import DamagedCache, Manifest, checksum, find_manifest, to_json
from tokenmill.cache.stored.shards import Shard
from tokenmill.cache.stored.spec import CacheSpec
from tokenmill.cache.writing.shard_writer import ShardWriter
from tokenmill.convert.import_shards import ImportUnit, ShardImporter, as_stored
from tokenmill.convert.inputs import TokenInput, refusal
from tokenmill.convert.scanning import ScannedShard
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.prepare.jobs.job import Job
from tokenmill.prepare.sources.files import SourceFile, storable
from tokenmill.storage.folder import UNFINISHED, Folder, Location, StorageOptions
from tokenmill.storage.locations import open_folder
from tokenmill.storage.remote import display
from tokenmill.tokenization.vocabulary import Vocabulary

_SAMPLE = 2**16  # tokens, from which the cache's type is guessed


def relocate_tokens(
    cache: Cache | Location, to: Location, *, storage_options: StorageOptions = None
) -> None:
    """Tell a cache that was imported in place where its token files are now.

    This checks their sizes, and reads check their content. Open the cache again afterwards.

    Args:
        cache: A cache, or its path or URL.
        to: The folder or URL that holds the files, in the same subfolders as before.
        storage_options: fsspec's options for URLs.
    """
    part, *others = open_caches(cache, storage_options)
    if others:
        raise TokenmillError("Each cache has its own token files. Relocate one at a time.")
    if not part.manifest.in_place:
        raise TokenmillError(
            f"The cache at {part.location} holds its own tokens, so it can be moved as it is."
        )
    folder = open_folder(to, storage_options or part.folder.storage_options)
    if problem := _why_not_stored(os.fspath(to)) or _why_not_kept(part.folder, folder):
        raise TokenmillError(f"Cannot read tokens from {folder.location}: {problem}.")
    for file, problem in wrong_sizes(folder, read_ranges(part.folder, part.manifest)).items():
        raise TokenmillError(
            f"{file} {problem}. Check {option('to')}: it takes the place of the innermost folder "
            "that held all the token files."
        )
    write_token_folder(part.folder, folder)


@dataclass(frozen=True)
class TokenLayout:
    """Where an import's tokens lie."""

    folder: Folder  # the innermost that holds all their files
    ranges: bytes  # as they are stored

    @classmethod
    def of(cls, inputs: Sequence[TokenInput], cache: Folder) -> "TokenLayout":
        """Refuse files that a cache cannot point to, or that writing it could delete."""
        files = [file for source in inputs for file in source.files]
        for file in files:
            folders = (open_folder(posixpath.dirname(at)) for at in (file.address, file.target))
            problems = [_why_not_stored(file.address), *(_why_not_kept(cache, f) for f in folders)]
            for problem in filter(None, problems):
                raise refusal(file, problem)
        root = _common_folder(files)

        def name(file: SourceFile) -> str:
            return file.address.removeprefix("file://")[len(root) :].lstrip("/")

        ranges: dict[str, list[TokenRange]] = {}
        for source in inputs:
            for array, first, stop, _ in source.ranges:
                if first < stop:
                    held = TokenRange(
                        file=name(array.file),
                        size=array.file.size,
                        dtype=array.dtype.str,
                        offset=array.offset + first * array.dtype.itemsize,
                        tokens=stop - first,
                        mask=name(source.mask) if source.mask else None,
                    )
                    ranges.setdefault(source.split, []).append(held)
        return cls(open_folder(root, cache.storage_options), to_json(ranges))


def _why_not_stored(location: str) -> str | None:
    """Why a cache cannot store a location, if it cannot."""
    if "://" in location and display(location) != location:
        return (
            "its URL holds a credential or a query, which a cache never stores. Give credentials "
            f"as {option('storage_options')}"
        )
    if storable(location) != location:
        return "its path is not UTF-8, so a cache cannot store it. Rename it"
    return None


def _why_not_kept(cache: Folder, folder: Folder) -> str | None:
    """Why the files of a folder would be at risk from writing a cache, if they would."""
    inner, outer = (resolved(each, "").rstrip("/") + "/" for each in (folder, cache))
    if inner.startswith(outer):
        return (
            f"it lies inside the cache's folder, {cache.location}, whose files an import may "
            "replace. Keep the two apart, or put the cache in a folder below the token files"
        )
    return None


def _common_folder(files: Sequence[SourceFile]) -> str:
    addresses = [file.address.removeprefix("file://") for file in files]
    stores = ["/".join(each.split("/")[:3]) if "://" in each else "" for each in addresses]
    for file, store in zip(files, stores, strict=True):
        if store != stores[0]:
            raise refusal(
                file,
                f"{files[0].location} is elsewhere, and tokens in place must all lie on one disk "
                "or in one bucket. Import each into a cache of its own, and open those as a union",
            )
    folders = [posixpath.dirname(each[len(stores[0]) :]) for each in addresses]
    return stores[0] + posixpath.commonpath(folders)


@dataclass(frozen=True)
class ScanWriter:
    """Writes each shard while the scan reads it, and leaves a record for the second pass."""

    cache: Folder
    token_type: np.dtype[Any]  # if the cache turns out to have another, the records are not found
    eos_id: int | None

    @classmethod
    def start(
        cls, cache: Folder, inputs: Sequence[TokenInput], known: Vocabulary, *, sized: bool
    ) -> "ScanWriter | None":
        """Return None if the folder holds a finished cache or other files, which stay untouched."""
        entries = cache.entries()
        if MANIFEST in entries or (entries and UNFINISHED not in entries):
            return None
        size = known.size
        if not sized:
            size = max(size, int(inputs[0].ranges[0].array.read(0, _SAMPLE).max(initial=0)) + 1)
        CommitLog(cache).write("scanning", True)  # which marks the folder as an unfinished cache
        return cls(cache, Vocabulary(size=size).dtype, known.eos_id)

    def __call__(
        self, source: TokenInput, shard: ScannedShard, blocks: Iterator[Documents]
    ) -> None:
        with ShardWriter(self.cache, source.split, self.token_type, in_place=True) as writer:
            for documents in blocks:
                writer.add(as_stored(documents, self.token_type, self.eos_id))
            if written := writer.commit():
                CommitLog(self.cache).write(self.key(source, shard), written)

    def key(self, source: TokenInput, shard: ScannedShard) -> str:
        types = [source.ranges[0].array.dtype.str, self.token_type.str]
        return key_of(["scanned", source.split, shard.digest, types, self.eos_id])


@dataclass(frozen=True, kw_only=True)
class InPlaceImporter(ShardImporter):
    """The second pass of an import in place."""

    in_place = True

    layout: TokenLayout

    def make(self, job: Job, units: list[ImportUnit], tokenizer: Mapping[str, bytes]) -> Manifest:
        cache = self.writer.folder
        if self._has_only_moved(units):
            write_token_folder(cache, self.layout.folder)
        manifest = super().make(job, units, tokenizer)
        write_token_folder(cache, self.layout.folder)
        return manifest

    def _has_only_moved(self, units: list[ImportUnit]) -> bool:
        """Whether the folder holds this very cache, which may look for its files elsewhere."""
        try:
            stored = find_manifest(self.writer.folder)
            if stored is None or self.writer.spec.differences(CacheSpec.from_manifest(stored)):
                return False
            return not self._changes(units, stored)
        except DamagedCache:  # which the writer reports, or replaces
            return False

    def _finish(self, commits: list[CommitRecord], tokenizer: Mapping[str, bytes]) -> Manifest:
        # An earlier cache keeps its own for now, since it is put back if this one is refused.
        write_token_folder(self.writer.folder, self.layout.folder, replace=False)
        return self.writer.finish(commits, tokenizer, token_ranges=self.layout.ranges)

    def _changes(self, units: list[ImportUnit], manifest: Manifest) -> list[str]:
        found = super()._changes(units, manifest)
        if not found and manifest.files.get(TOKEN_RANGES) != checksum(self.layout.ranges):
            return ["the tokens have other places in their files"]
        return found

    def _write_shard(self, unit: ImportUnit) -> dict[str, Shard]:
        source, shard = unit
        ids = self.writer.spec.vocabulary
        key = ScanWriter(self.writer.folder, ids.dtype, ids.eos_id).key(source, shard)
        if written := self.log.read(key, Shard):
            self.log.discard(key)  # if the shard's files are lost, the next run must write them
            return {source.split: written}
        return super()._write_shard(unit)
