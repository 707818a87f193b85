"""Matching files that have no keys to a cache, by their names and their numbers of rows."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from tokenmill.arrays import bounds_of
from tokenmill.cache.attributes.reader import BLOCK_DOCUMENTS
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.stored.format import PADDING
from tokenmill.errors import TokenmillError, counted
from tokenmill.option_names import option
from tokenmill.prepare.annotate.evidence import BuiltSources, is_capped, joins_records
from tokenmill.prepare.annotate.joining import TextMismatch
from tokenmill.prepare.annotate.side_files import SideFile
from tokenmill.prepare.sources.splits import split_word

_EXTENSION = re.compile(r"(\.[a-z_]+)?(\.(gz|gzip|zst|zstd|bz2|xz|lz4|snappy))?$", re.IGNORECASE)
_JOIN_BY_ID = f"Join on a kept field instead, as with {option('on', 'id')}."


class CacheSources:
    """The sources of one cache, and the documents that some of its splits have from each."""

    def __init__(self, splits: Sequence[Dataset]) -> None:
        self._splits, self.reader = splits, splits[0].whole
        self.records = self.reader.sources.records
        self.built = BuiltSources(self.reader)
        self._by_stem: dict[str, list[str]] = {}
        for name in self.records:
            self._by_stem.setdefault(_EXTENSION.sub("", name, count=1), []).append(name)

    def source_of(self, file: SideFile) -> str | None:
        """The source that a file is named after: `x/a/en.signals.json.gz` after `a/en.json.gz`."""
        for stem in _stems(path := file.file.location):
            if found := self._by_stem.get(stem):
                if len(found) > 1:
                    found = [name for name in found if f"/{path}".endswith(f"/{name}")]
                return found[0] if len(found) == 1 else None
        return None

    @cached_property
    def documents(self) -> list[Counter[str]]:
        """For each split, its number of documents from each source that gave any."""
        counts = [Counter[str]() for _ in self._splits]
        names = list(self.records)
        for own, reader in zip(counts, self._splits, strict=True):
            for files, _ in self._origins(reader):
                for file, count in zip(*np.unique(files, return_counts=True), strict=True):
                    own[names[file]] += int(count)
        return counts

    @cached_property
    def in_source_order(self) -> bool:
        last = 0
        for _, origins in self._origins(self._splits[0]):
            if (np.diff(origins, prepend=last) < 0).any():
                return False
            last = origins[-1]
        return True

    @cached_property
    def last_used(self) -> dict[str, int]:
        """For each source, the last of its records that gave a document, from 1."""
        last = np.zeros(len(self.records), np.int64)
        for reader in [self.reader, *self.reader.other_splits()]:
            for files, origins in self._origins(reader):
                np.maximum.at(last, files, origins - self._firsts[files] + 1)
        return dict(zip(self.records, last.tolist(), strict=True))

    @cached_property
    def blank_lines(self) -> int:
        """The sources' lines that were no record at all, and so need no row."""
        manifest = self.reader.part.manifest
        if joins_records(self.reader) or is_capped(self.reader):
            return 0
        dropped = sum(count for reason, count in manifest.dropped.items() if reason != PADDING)
        return int(self._firsts[-1]) - dropped - sum(s.documents for s in manifest.splits.values())

    @cached_property
    def _firsts(self) -> np.ndarray:
        return bounds_of(np.fromiter(self.records.values(), np.int64))

    def _origins(self, reader: Dataset) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Some documents' source files by number, and their records among all the sources'."""
        for start in range(0, reader.num_documents, BLOCK_DOCUMENTS):
            stop = min(start + BLOCK_DOCUMENTS, reader.num_documents)
            origins = reader.store.origins(np.arange(start, stop))
            yield self._firsts.searchsorted(origins, "right") - 1, origins


def sources_of(splits: Sequence[Dataset]) -> list[CacheSources]:
    by_cache: dict[str, list[Dataset]] = {}
    for reader in splits:
        by_cache.setdefault(reader.location, []).append(reader)
    return [CacheSources(own) for own in by_cache.values()]


def _stems(path: str) -> Iterator[str]:
    """What a source may be called without its extension, longest first. No number is left out."""
    *folders, name = path.split("/")
    parts = name.split(".")
    least = 1 + max((n for n, part in enumerate(parts) if part[:1].isdigit()), default=0)
    for start in range(len(folders) + 1):
        for stop in range(len(parts), least - 1, -1):
            yield "/".join([*folders[start:], ".".join(parts[:stop])])


def line_up(files: Sequence[SideFile], caches: Sequence[CacheSources]) -> None:
    """Give each row the `file` and `record` of the same place in its file's source."""
    for file in files:
        found = [(cache, name) for cache in caches if (name := cache.source_of(file))]
        if len(found) != 1:
            raise TokenmillError(
                f"{file.file.location} has no fields 'file' and 'record', and its path does not "
                "end like that of just one of the cache's sources, such as "
                f"{next(iter(caches[0].records))!r}. Add those fields, or name a kept field to "
                f"join with {option('on')}."
            )
        cache, file.source = found[0]
        records = cache.records[file.source]
        if file.rows == records or (file.rows > records and is_capped(cache.reader)):
            file.number_rows(first=1)
        elif not (
            0 < records - file.rows <= cache.blank_lines
            and cache.last_used[file.source] <= file.last_line <= records
        ):
            raise TokenmillError(
                f"{file.file.location} has {counted(file.rows, 'row')}, and its source "
                f"{file.source!r} had {counted(records, 'record')}, so they do not line up. Give "
                f"a row for each record, also for those that the build left out. {_JOIN_BY_ID}"
            )


def check_complete(files: Sequence[SideFile], caches: Sequence[CacheSources]) -> None:
    """Folders of files that are named after sources need as many for each source of a split."""
    names = ((cache.source_of(file) for cache in caches) for file in files)
    given = Counter(next(filter(None, each), None) for each in names)
    if None in given or not all(file.in_folder for file in files):
        return
    for sources in (sources for cache in caches for sources in cache.documents):
        most = max((given[name] for name in sources), default=0)
        if lacking := [name for name in sources if given[name] < most]:
            raise TokenmillError(
                f"The folder of attributes lacks a file for {counted(len(lacking), 'source')}, "
                f"such as {lacking[0]!r}. Complete it. To give those documents nulls on purpose, "
                "name the files or match them with a glob."
            )


def check_split(files: Sequence[SideFile], reader: Dataset) -> None:
    """Each split counts its documents from 0, so only a file's name can show whose they are."""
    for file in files:
        named = split_word(file.file.name)
        if named != reader.split and named in reader.part.manifest.splits:
            raise TokenmillError(
                f"{file.file.location} is named after the {named} split, but its rows would go to "
                f"the {reader.split} split. Give it alone with {option('split', named)}, or "
                "rename it."
            )


def in_document_order(files: list[SideFile], cache: CacheSources) -> list[SideFile]:
    """Files that together have a row for each document of the first split, in that order."""
    documents, rows = cache.documents[0], sum(file.rows for file in files)
    sources = [cache.source_of(file) for file in files]
    advice = (
        "If each file has a row for each record of the source that it is named after, pass "
        f"{option('on', 'file,record')}. Otherwise name keys to join on with {option('on')}, or "
        "give one file in the documents' order."
    )
    if rows != documents.total():
        raise TokenmillError(
            f"The new attributes have {rows:,} rows for {documents.total():,} documents. A build "
            f"leaves out empty, filtered and held-out records. {advice}"
        )
    if any(sources) and not cache.in_source_order:
        raise TokenmillError(
            "The files are named after the cache's sources, but its documents are in another "
            f"order, so the rows could follow either. {advice}"
        )
    if len(files) > 1 and all(sources):
        for file, source in zip(files, sources, strict=True):
            if file.rows != documents[source or ""]:
                raise TokenmillError(
                    f"{file.file.location} has {counted(file.rows, 'row')}, and its source gave "
                    f"{counted(documents[source or ''], 'document')}. {advice}"
                )
        order = {name: number for number, name in enumerate(cache.records)}
        return sorted(files, key=lambda file: order[cache.source_of(file) or ""])
    named = [file.file.name for file in sorted(files, key=lambda file: file.argument)]
    follows_list = named in (sorted(named), [file.file.name for file in files])
    if len(files) > 1 and not (follows_list and _is_by_number(list(documents))):
        raise TokenmillError(
            f"The order of {len(files):,} files without keys is in doubt: they are not named after "
            "the cache's sources, and the names sort in another way than they were given or than "
            f"the build read its sources. {advice}"
        )
    return files


def _is_by_number(names: list[str]) -> bool:
    padded = [re.sub(r"\d+", lambda digits: digits[0].zfill(20), name) for name in names]
    return padded == sorted(padded)


def check_texts(file: SideFile, found: TextMismatch, caches: Sequence[CacheSources]) -> None:
    """Refuse a file whose texts differ from the documents' by more than the build explains."""
    cache = next((each for each in caches if file.source in each.records), caches[0])
    unchanged = cache.built.is_unchanged(file.file, file.source) if file.source else None
    mostly = 2 * found.different > found.compared
    changed = file.source and (cache.built.keeps_texts or (mostly and unchanged is False))
    if not unchanged and (found.moved or changed):
        raise TokenmillError(
            f"{file.file.location} is not as it was when the cache was built, so its rows may "
            f"belong to other documents. The first in doubt is that for {found.first}. Restore "
            f"the file, or build again. {_JOIN_BY_ID}"
        )
