"""Jobs that write a cache from a dataset, as `copy`, `dedup`, `reorder` and `build` do."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from tokenmill.cache.cache import Cache
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.documents import LINE_ENDS, Documents
from tokenmill.cache.other_splits import other_splits_in_view
from tokenmill.cache.parts.part import Part
from tokenmill.cache.stored.commits import CommitRecord, key_of
from tokenmill.cache.stored.manifest import Manifest, checksum
from tokenmill.cache.stored.spec import CacheSpec
from tokenmill.cache.writing.cache_writer import CacheWriter
from tokenmill.cache.writing.lease import lease
from tokenmill.errors import TokenmillError, whole_number
from tokenmill.option_names import option
from tokenmill.prepare.jobs.cluster_keepers import (
    Tables,
    check_all_compared,
    cluster_prefixes,
    with_keepers,
)
from tokenmill.prepare.jobs.executors.base import emit
from tokenmill.prepare.jobs.job import Job, Pass
from tokenmill.prepare.jobs.options import JobOptions
from tokenmill.prepare.jobs.progress import ProgressEvent
from tokenmill.prepare.jobs.reading import read_with_attributes
from tokenmill.prepare.jobs.rewrite_input import RewriteInput
from tokenmill.prepare.jobs.spill import FORMAT, SpillFolder
from tokenmill.storage.folder import UNFINISHED, Folder, Location
from tokenmill.storage.home import home
from tokenmill.storage.local import LocalFolder, make_folder
from tokenmill.storage.locations import open_folder
from tokenmill.tokenization.vocabulary import Vocabulary

_OWN_SPILL = f"{UNFINISHED}/spill"
MOST_SHARDS = 2**14  # a reorder holds a sample of keys from each

# Gives the documents that take the place of a span of a split's tokens, and counts those dropped.
ShardContent: TypeAlias = Callable[[range, Counter[str]], Iterable[Documents]]


class NewText(NamedTuple):
    """What a build from a dataset has of its own, where a copy has its input's."""

    tokenizer_files: Mapping[str, bytes]
    line_ends: bool
    renamed: Mapping[str, str]  # the new names of some attributes
    tokenizer_name: str | None = None


@dataclass(frozen=True)
class RewriteJob:
    """A running job from one cache to another. It writes a shard for each span of the input."""

    job: Job
    writer: CacheWriter
    spill: SpillFolder
    shard_tokens: int
    other_splits: Sequence[Dataset]  # to write too, each under the conditions of a view

    def spans(self, reader: Dataset) -> list[range]:
        tokens = range(reader.num_tokens)
        return [tokens[start : start + self.shard_tokens] for start in tokens[:: self.shard_tokens]]

    def size(self, span: range) -> int:
        return len(span) * self.writer.spec.vocabulary.dtype.itemsize

    def write(self, label: str, splits: Mapping[Dataset, ShardContent]) -> list[CommitRecord]:
        """Write the shards that are not there yet, and return the records of all."""
        work = _ShardPass(self.writer, {reader.split: each for reader, each in splits.items()})
        units = [(reader.split, span) for reader in splits for span in self.spans(reader)]
        return self.job.run(label, work, units)


@dataclass(frozen=True)
class _ShardPass(Pass[tuple[str, range], CommitRecord]):
    """Writes the shard that takes the place of each span of a split."""

    writer: CacheWriter
    contents: Mapping[str, ShardContent]  # by split

    @property
    def log(self) -> CacheWriter:
        return self.writer

    def identity(self, unit: tuple[str, range]) -> object:
        split, span = unit
        return [self._salt, split, span.start, span.stop]

    def size(self, unit: tuple[str, range]) -> int:
        return len(unit[1]) * self.writer.spec.vocabulary.dtype.itemsize

    def write(self, unit: tuple[str, range]) -> CommitRecord:
        split, span = unit
        dropped = Counter[str]()
        blocks = self.contents[split](span, dropped)
        if not self.writer.spec.line_ends:  # one split of a union may have them, and another not
            blocks = (block.without_column(LINE_ENDS) for block in blocks)
        shards = self.writer.write_shard(split, blocks)
        record = CommitRecord(key=self.key(unit), shards=shards, dropped=dict(+dropped))
        emit(ProgressEvent(0, record.tokens))
        return record

    def read(self, key: str) -> CommitRecord | None:
        return self.writer.committed(key)

    @cached_property
    def _salt(self) -> str:
        return key_of(self.writer.spec)


def copies(splits: Iterable[Dataset], seq_len: int | None = None) -> dict[Dataset, ShardContent]:
    return {each: partial(_copy, each, seq_len) for each in splits}


def rewrite(
    source: Dataset,
    folder: Folder,
    work: Callable[[RewriteJob], tuple[list[CommitRecord], Mapping[str, int]]],
    options: JobOptions,
    *,
    settings: Mapping[str, Any],
    vocabulary: Vocabulary,
    named_split: bool,
    allow_missing_attributes: bool = False,
    also_read: Sequence[Dataset] = (),
    shard_tokens: int | None,
    spills: bool = True,
    spill_dir: Location | None = None,
    new_text: NewText | None = None,
) -> Cache | Any:  # `Any` stands for None, as in `build`
    """Write a cache from a dataset, unless it is there already.

    `work` returns its shards' records, and what it has dropped that those do not count. If the
    user has named the split, any other that a view cannot be applied to is left out.
    """
    if spills and spill_dir is None and not isinstance(folder, LocalFolder):
        _refuse_private_spill(options)
    source.require_documents()
    given = RewriteInput(source, other_splits_in_view(source, may_leave_out=named_split))
    spill = _spill_for(folder, spill_dir)
    members = [member for each in (source, *also_read) for member in each.parts.members]
    for member in members:
        _refuse_inside(folder.location, member.folder, option("out"))
        _refuse_inside(str(spill.path), member.folder, option("spill_dir"))
    given.check_attributes(allow_missing=allow_missing_attributes)
    span_tokens = _shard_tokens(shard_tokens, given.most_tokens, tokenizes=bool(new_text))
    is_dedup = settings["command"] == "dedup"
    if is_dedup and not source.with_erased.steps:
        check_all_compared(source)
    # Rows and joined groups are not the documents that were compared, so they have no clusters.
    regroups = settings.get("seq_len") or settings.get("join")
    may_drop = (is_dedup or bool(source.steps or new_text)) and not regroups
    keeps_clusters = may_drop and any(map(cluster_prefixes, given.read.values()))
    text = new_text or NewText(source.tokenizer_files, given.line_ends, {})
    files, line_ends, renamed, tokenizer_name = text
    identity = {
        **settings,
        **given.settings(),
        "shard_tokens": shard_tokens and span_tokens,
        "keeps_clusters": keeps_clusters or None,
    }
    spec = CacheSpec.of(identity, vocabulary, files, line_ends=line_ends)
    writer = CacheWriter(folder, spec, tokenizer_name=tokenizer_name)
    own_spill = spill / key_of([FORMAT, spec])

    def revise(split: str, written: Tables) -> Iterable[Any]:
        tables = written()
        if keeps_clusters:
            cuts = bool(settings.get("min_span"))
            tables = with_keepers(given.read[split], written, is_dedup=is_dedup, cut_repeats=cuts)
        for table in tables:
            yield table.rename_columns([renamed.get(name, name) for name in table.column_names])

    def make() -> Manifest:
        for member in members:
            if not member.verify_checksums:  # a copy of damaged tokens would hide the damage
                member.verify()
        with lease(folder):  # the spill of other runs is removed, so none may be live
            writer.stop_if_overtaken()
            _prepare_spill(writer, spill)
            spill.only(own_spill.path.name)
        commits, dropped = work(RewriteJob(job, writer, own_spill, span_tokens, given.others))
        if given.attributes_digest() != identity["input_attributes"]:
            raise TokenmillError(
                f"The attributes of {source.location} changed while it was read. Run this again."
            )
        commits.append(CommitRecord(key="inherited", shards={}, bad=given.bad_records()))
        return writer.finish(
            commits,
            files,
            sources=source.sources,
            dropped=given.dropped() + Counter(dropped),
            revise=revise,
            ancestry=given.ancestry(renamed),
        )

    manifest = None
    most_workers = -(-source.num_tokens // min(span_tokens, 2**22))
    with Job(options, most_workers=most_workers, several_passes=spills) as job:
        manifest = job.write_cache(writer, make)
    if manifest is None:
        return None
    own_spill.clear()
    with suppress(OSError):  # unless another command has begun to use it
        spill.path.rmdir()
    folder.delete([])  # and with that, the folder that held the spill
    return Cache(Dataset.of(Part(folder, manifest, source.split)))


def _refuse_private_spill(options: JobOptions) -> None:
    """Refuse to spill to the user's cache directory where several machines share the work."""
    if options.executor == "ray":
        raise TokenmillError(
            f"With {option('executor', 'ray')} and a URL as {option('out')}, pass a "
            f"{option('spill_dir')} that every node can reach."
        )
    if options.in_array:
        raise TokenmillError(
            f"In a job array with a URL as {option('out')}, pass a {option('spill_dir')} that "
            "every task can reach."
        )


def _copy(reader: Dataset, seq_len: int | None, span: range, _: object) -> Iterator[Documents]:
    return (block.documents for block in read_with_attributes(reader, span, seq_len))


def _refuse_inside(location: str, source: Folder, flag: str) -> None:
    if isinstance(source, LocalFolder):
        path = Path(location).resolve()
        inside = any(p.exists() and p.samefile(source.location) for p in (path, *path.parents))
    else:
        inside = f"{location}/".startswith(f"{source.location.rstrip('/')}/")
    if inside:
        raise TokenmillError(
            f"{flag} is, or lies inside, the cache at {source.location}, which this command reads "
            "and never changes. Name a folder outside it."
        )


def _shard_tokens(given: int | None, total: int, *, tokenizes: bool) -> int:
    least = -(-total // MOST_SHARDS)
    if given is None:
        # Tokenizing is slow, and a worker would idle while another ends a large shard.
        return max(min(total // 256, 2**26), 2**21 if tokenizes else 2**23, least)
    return whole_number("shard_tokens", given, least=least)


def _spill_for(out: Folder, spill_dir: Location | None) -> SpillFolder:
    """The spill's place follows from the command alone, so that a rerun finds and removes it."""
    if spill_dir is None and isinstance(out, LocalFolder):
        return SpillFolder(Path(out.locate(_OWN_SPILL)))
    parent = open_folder(home() if spill_dir is None else spill_dir)
    if not isinstance(parent, LocalFolder):
        raise TokenmillError(
            f"{option('spill_dir')} must be a folder on this machine, not {parent.location}."
        )
    return SpillFolder(
        Path(parent.location, f"tokenmill-spill-{checksum(os.fsencode(out.location))}")
    )


def _prepare_spill(writer: CacheWriter, spill: SpillFolder) -> None:
    """Remove the spill of an interrupted run that had another --spill-dir."""
    earlier = {_spill_for(writer.folder, None)}
    if noted := writer.read("spill", str):
        earlier.add(_spill_for(writer.folder, noted))
    for other in earlier - {spill}:
        other.clear()
    writer.write("spill", str(spill.path.parent))
    try:
        make_folder(spill.path)
    except OSError as error:
        raise TokenmillError(
            f"Cannot spill to {spill.path}: {error}. Pass another {option('spill_dir')}."
        ) from None
