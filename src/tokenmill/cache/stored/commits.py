"""Records of committed work, and the manifest and tables that a list of them adds up to."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, TypeVar

import msgspec

from tokenmill.cache.stored.attribute_index import INDEX, StoredAttribute
from tokenmill.cache.stored.format import (
    IN_PLACE_VERSION,
    MASK,
    RECEIPTS,
    SOURCES,
    TOKEN_RANGES,
    TOKENIZER,
    version_of,
)
from tokenmill.cache.stored.manifest import (
    DamagedCache,
    Manifest,
    SkippedRecord,
    Split,
    checksum,
    read_listed,
    to_json,
)
from tokenmill.cache.stored.origins import SourceTable
from tokenmill.cache.stored.shards import Shard, ShardFile, ShardTable, fingerprint, table_name
from tokenmill.cache.stored.spec import CacheSpec
from tokenmill.option_names import as_flags
from tokenmill.storage.folder import UNFINISHED, Folder

T = TypeVar("T")

LISTED_BAD_RECORDS = 20
_LISTED_NAMES = 50
# A message up to where it could begin to quote a record: at a quote, a bracket or a colon.
_BEFORE_QUOTATION = re.compile(
    r"""(?: \b(?:its|no\ field|no\ value\ of|prompt,)\ '[\w. -]+'  # a field that the user named
          | \bthe\ member\ '[^']+'  # of an archive: a file's name
          | \bhas(?:\ a)?\ '\w+' | \bthe\ '\w+'\ of\ its\ message  # a field of our own
          | \{%\ generation\ %\}
          | \w's\b
          | (?!:\ )[^'"(\[{]
        )*""",
    re.VERBOSE,
)
_ADVICE = re.compile(r"; [a-z ]+ \0[a-z_ ,\0-]*\Z")  # it ends a message, and names an option


def key_of(identity: object) -> str:
    """The key of some work, from a JSON value of everything that decides its output."""
    return checksum(to_json(identity))


@dataclass(frozen=True)
class CommitLog:
    """The records that a job keeps in its output's folder until it finishes, by key."""

    folder: Folder

    def write(self, key: str, record: object) -> None:
        self.folder.write(f"{UNFINISHED}/{key}.json", to_json(record))

    def read(self, key: str, kind: type[T]) -> T | None:
        data = self.folder.read(f"{UNFINISHED}/{key}.json")
        try:
            return msgspec.json.decode(data or b"", type=kind)
        except msgspec.DecodeError:
            return None

    def discard(self, *keys: str) -> None:
        """Delete records, so that the next run does their units again."""
        self.folder.delete(f"{UNFINISHED}/{key}.json" for key in keys)


class CommitRecord(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What one range of input became: at most one shard in each split."""

    key: str  # a checksum of the input, and of every setting that shaped the result
    shards: dict[str, Shard]
    records: list[tuple[str, int]] = []  # runs of (file, records); origins count from the first
    digests: list[str] = []  # a hash of each run's input
    dropped: dict[str, int] = {}
    bad: list[tuple[int, str]] = []  # the first few, as (record, problem)
    skipped_under: str | None = None  # the limits that were in force, if there were bad records
    capped: bool = False  # a cap on the cache's size left some of the input unused
    engine: str | None = None  # what tokenized the input, with its version; for people to read
    unread: list[str] = []  # names of fields beside conversations or ids; for people to read
    rules: int = 0  # the edition of the rules by which its input became documents
    edits: dict[str, dict[str, int]] = {}  # what each cleaning step counted; for people to read

    def __post_init__(self) -> None:
        # Caches are passed on, and a bad record may be the very text that must not be.
        bad = [(record, _without_quotation(problem)) for record, problem in self.bad]
        msgspec.structs.force_setattr(self, "bad", bad)

    @property
    def documents(self) -> int:
        return sum(shard.documents for shard in self.shards.values())

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards.values())

    @property
    def has_attributes(self) -> bool:
        return any(shard.attributes for shard in self.shards.values())

    def files(self, spec: CacheSpec) -> Iterator[ShardFile]:
        for split, shard in self.shards.items():
            table = ShardTable.of(split, [(shard, 0)], spec.vocabulary.dtype)
            yield from table.files(in_place=spec.in_place)


def _without_quotation(problem: str) -> str:
    start = _BEFORE_QUOTATION.findall(problem)[0]
    if start == problem:
        return problem
    advice = _ADVICE.search(problem, len(start))
    return f"{start.rstrip()} …{advice[0] if advice else ''}"


def read_commits(folder: Folder, manifest: Manifest) -> list[CommitRecord]:
    """The commit records of a finished cache."""
    return msgspec.json.decode(read_listed(folder, manifest, RECEIPTS), type=list[CommitRecord])


def readable_commits(folder: Folder, manifest: Manifest) -> list[CommitRecord]:
    """The commit records, for what they tell people. None if they are damaged."""
    try:
        return read_commits(folder, manifest)
    except DamagedCache:  # the cache still loads, and `verify` reports this
        return []


def edit_counts(commits: Iterable[CommitRecord]) -> dict[str, Counter[str]]:
    """What each cleaning step counted as it changed texts, such as the characters removed."""
    counts: dict[str, Counter[str]] = {}
    for commit in commits:
        for step, own in commit.edits.items():
            counts.setdefault(step, Counter()).update(own)
    return counts


def listed_names(names: Iterable[str]) -> list[str]:
    """The first of some fields' names, in a form that can be stored however odd they are."""
    return sorted({name[:60].encode(errors="replace").decode() for name in names})[:_LISTED_NAMES]


def added_or_removed(stored: set[str], current: set[str]) -> list[str]:
    """Phrases for the source files that a cache lacks, and for those that only it has."""
    return [
        f"the source {min(names)}{f' and {len(names) - 1:,} more' * (len(names) > 1)} {what}"
        for names, what in ((current - stored, "is new"), (stored - current, "is gone"))
        if names
    ]


def first_changed(
    stored: Iterable[tuple[Any, ...]], current: Iterable[tuple[Any, ...]]
) -> list[str]:
    """A phrase for the first source that differs, if any. Each item starts with a file's name."""
    for old, new in zip_longest(stored, current):
        if old != new:
            return [f"the source {min(item[0] for item in (old, new) if item)} has changed"]
    return []


def add_up(
    spec: CacheSpec,
    commits: Sequence[CommitRecord],
    tokenizer_files: Mapping[str, bytes],
    inherited: SourceTable | None,
    dropped_before: Mapping[str, int],
    attributes: Sequence[StoredAttribute] = (),
    token_ranges: bytes | None = None,
) -> tuple[Manifest, dict[str, bytes]]:
    """The manifest, and the files that it lists."""
    sources = inherited or SourceTable(run for commit in commits for run in commit.records)
    placed: dict[str, list[tuple[Shard, int]]] = {}
    dropped = Counter(dropped_before)
    skipped: list[SkippedRecord] = []
    first_record = 0
    for commit in commits:
        for split, shard in commit.shards.items():
            placed.setdefault(split, []).append((shard, first_record))
        dropped.update(commit.dropped)
        for record, problem in commit.bad[: LISTED_BAD_RECORDS - len(skipped)]:
            origin = sources.origin(first_record + record)
            skipped.append(
                SkippedRecord(file=origin.file, record=origin.record, problem=as_flags(problem))
            )
        first_record += sum(count for _, count in commit.records)

    files = {TOKENIZER + name: data for name, data in tokenizer_files.items()}
    files |= {SOURCES: sources.encode(), RECEIPTS: to_json(commits)}
    files |= {INDEX: to_json(attributes)} if attributes else {}
    files |= {TOKEN_RANGES: token_ranges} if token_ranges else {}
    splits, loss_mask = {}, False
    most_files = (len(shard.checksums) for shards in placed.values() for shard, _ in shards)
    version = max(map(version_of, most_files), default=1)
    if spec.in_place:
        version = max(version, IN_PLACE_VERSION)
    for split, shards in sorted(placed.items()):
        table = ShardTable.of(split, shards, spec.vocabulary.dtype, version)
        loss_mask |= MASK in table.columns and bool(table.lengths(MASK).any())
        files[table_name(split)] = table.rows.tobytes()
        splits[split] = Split(
            documents=int(table.rows["documents"].sum()),
            tokens=int(table.rows["tokens"].sum()),
            shards=len(shards),
            fingerprint=fingerprint((shard for shard, _ in shards), spec.vocabulary),
        )
    manifest = Manifest(
        version=version,
        settings=spec.settings,
        vocabulary=spec.vocabulary,
        line_ends=spec.line_ends,
        loss_mask=loss_mask,
        in_place=spec.in_place,
        splits=splits,
        dropped=dict(sorted((+dropped).items())),
        skipped=skipped,
        files={name: checksum(data) for name, data in files.items()},
    )
    return manifest.sealed(), files
