"""`dedup`: a cache without its duplicate documents and repeated spans.

Spans take three passes, each of which writes a cache for the next:

1. Drop duplicates, cut the repeats, and join what is left of each document.
2. A join makes new spans, which may repeat too. Cut those, but end the document at each cut.
   That makes no new span, so none is left.
3. Drop the documents that cutting has made equal.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Unpack

import msgspec
import numpy as np

from tokenmill.cache.cache import Cache, open_dataset, open_splits
from tokenmill.cache.cache_writer import CacheWriter
from tokenmill.cache.commits import CommitRecord
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.documents import LOSS_MASK, Documents
from tokenmill.cache.manifest import Manifest, find_manifest
from tokenmill.cache.parts.part import Part
from tokenmill.errors import TokenmillError, counted, warn, whole_number
from tokenmill.option_names import option, option_name
from tokenmill.prepare.dedup.cutting import SpanCutter
from tokenmill.prepare.dedup.hashing import TokenWindows, WholeDocuments
from tokenmill.prepare.dedup.intervals import Mask
from tokenmill.prepare.dedup.reuse import holds_held_out_text
from tokenmill.prepare.dedup.search import MOST_WIDTH, Repeats, RepeatSearch
from tokenmill.prepare.jobs.options import JobKeywords, JobOptions, job_function
from tokenmill.prepare.jobs.reading import read_with_attributes
from tokenmill.prepare.jobs.rewriting import RewriteJob, copies, rewrite
from tokenmill.prepare.sources.splits import split_word
from tokenmill.storage.folder import Folder, Location, StorageOptions
from tokenmill.storage.local import LocalFolder
from tokenmill.storage.locations import open_folder

_SIZE = re.compile(r"(\d+\.?\d*) *(?:([kmgt])(i?))?b?", re.IGNORECASE)
_BLOCK_DOCUMENTS = 2**20
_MEMORY_FOR_A_WORKER = 125 * 10**6  # by default, no worker starts with less
# About 13 words, which mark a copy of held-out text. Unrelated texts share shorter spans.
_SHORTEST_PASSAGE = 16


@job_function
def dedup(
    cache: Cache | Location,
    out: Location,
    *,
    min_span: int | None = None,
    against: Cache | Location | Sequence[Cache | Location] | None = None,
    against_splits: bool | None = None,
    split: str | None = None,
    attributes_dir: Location | None = None,
    where: str | None = None,
    memory: int | str = "1GB",
    spill_dir: Location | None = None,
    overwrite: bool = False,
    shard_tokens: int | None = None,
    storage_options: StorageOptions = None,
    **job: Unpack[JobKeywords],
) -> Cache:
    """Write a cache without one split's duplicate documents, and return that split.

    The first copy stays, but training text gives way to the held-out splits, which are copied. A
    finished output is reused, and an unfinished one is continued.

    Args:
        cache: The cache to read, or its folder or URL. It is never changed.
        out: The new cache's folder or URL.
        min_span: Also cut out each span of at least this many tokens that has occurred before.
            Conversations, and other caches with a loss mask, refuse this.
        against: Evaluation caches. The documents and spans that occur in them are removed too.
            A path stands for all its splits, and a `Cache` for its own.
        against_splits: The same, for the cache's other splits. By default this holds for `train`,
            with spans of at least 16 tokens. False leaves held-out text in it.
        split: The split to clean. By default the `Cache`'s own, or `train`, or the only one.
        memory: What a machine's workers may use for sorting, in bytes or as "4GB". The rest spills.
        spill_dir: A local folder to spill to. By default `out`, or if that is a URL, the user's
            cache directory.
        attributes_dir: A folder with more of the cache's attributes, which are copied too.
        where: An SQL condition. Only the documents that meet it are read, in every split.
        overwrite: Replace an output that differs or is damaged.
        shard_tokens: Tokens read for each shard. It changes no batch.
        storage_options: fsspec's options for all the caches.
        **job: `workers`, `executor`, `ray_address`, `share`, `shares` and `progress`.
    """
    options = JobOptions(overwrite=overwrite, **job)
    if (
        min_span is not None
        and (min_span := whole_number("min_span", min_span, least=1)) > MOST_WIDTH
    ):
        raise TokenmillError(
            f"{option_name('min_span')} can be at most {MOST_WIDTH:,} tokens, not {min_span:,}."
        )
    budget = _bytes(memory)
    processes = options.workers or min(options.processes, max(budget // _MEMORY_FOR_A_WORKER, 1))
    if options.executor == "local":
        options = replace(options, workers=processes)
    source = open_dataset(cache, split, storage_options, attributes_dir, where)
    evaluation = _evaluation_splits(against, source, storage_options)
    if against_splits and not source.other_splits():
        raise TokenmillError(
            f"The cache at {source.location} has no split but {source.split!r}. Leave out "
            f"{option('against_splits', True)}, or name an evaluation cache with "
            f"{option('against')}."
        )
    if min_span:
        _refuse_cutting_conversations(source)
    for each in evaluation:
        _check_short_text(each, source, min_span)
    named = evaluation + (source.other_splits() if against_splits else [])
    held_out = _held_out_splits(source) if against_splits is None else []
    passes = _DedupPasses(source, named, held_out, min_span, budget // processes)
    settings = {
        "command": "dedup",
        "min_span": min_span,
        "against": [each.fingerprint for each in evaluation] or None,
        "against_splits": bool(against_splits) or None,
        "held_out_splits": [each.split for each in held_out] or None,
    }
    folder = open_folder(out, storage_options)
    if held_out and not overwrite and (stored := _unchecked_output(folder, source, settings)):
        if holds_held_out_text(
            stored, held_out, passes.passage, options, memory=passes.memory, spill_dir=spill_dir
        ):
            raise TokenmillError(
                f"{folder.location} already holds this command's output, but its {source.split} "
                f"split has copies of text from {' or '.join(each.split for each in held_out)}. "
                f"Pass {option('overwrite', True)} to replace it, or "
                f"{option('against_splits', False)} to use it as it is."
            )
        settings["held_out_splits"] = None
    return rewrite(
        source,
        folder,
        passes,
        options,
        settings=settings,
        vocabulary=source.vocabulary,
        named_split=split is not None,
        also_read=evaluation,
        shard_tokens=shard_tokens,
        spill_dir=spill_dir,
    )


@dataclass(frozen=True)
class _DedupPasses:
    source: Dataset
    against: list[Dataset]  # what the user named, of which every span goes
    held_out_splits: list[Dataset]  # of which only spans as long as a passage go
    min_span: int | None
    memory: int

    @property
    def held_out(self) -> list[Dataset]:
        return self.against + self.held_out_splits

    @property
    def passage(self) -> int | None:
        return self.min_span and max(self.min_span, _SHORTEST_PASSAGE)

    def __call__(self, rewriting: RewriteJob) -> tuple[list[CommitRecord], Mapping[str, int]]:
        cache = self.source
        if self.min_span:
            cache = self._cut(rewriting, cache, self.min_span, join=True)
            if cache.num_tokens < self.source.num_tokens:
                cache = self._cut(rewriting, cache, self.min_span, join=False)
        remover = _RepeatRemover(cache, self._duplicates(rewriting, cache, "documents"))
        splits = {cache: remover.keep} | copies(rewriting.other_splits)
        commits = self._checked(rewriting, rewriting.write("Writing", splits))
        return commits, cache.manifest.dropped

    def _cut(self, rewriting: RewriteJob, cache: Dataset, width: int, *, join: bool) -> Dataset:
        name = "joined" if join else "divided"
        spec = msgspec.structs.replace(rewriting.writer.spec, tokenizer={})
        writer = CacheWriter(LocalFolder((rewriting.spill / name).path), spec)

        def make() -> Manifest:
            remover = _RepeatRemover(
                cache,
                self._duplicates(rewriting, cache, f"{name}-documents") if join else (),
                self._spans(rewriting, cache, width, name),
                SpanCutter(vocabulary=spec.vocabulary, character_starts=self._starts, join=join),
            )
            commits = replace(rewriting, writer=writer).write("Cutting", {cache: remover.keep})
            return writer.finish(
                self._checked(rewriting, commits), {}, dropped=cache.manifest.dropped
            )

        manifest = rewriting.job.write_cache(writer, make, scratch=True)
        return Dataset.of(Part(writer.folder, manifest, cache.split))

    def _spans(self, rewriting: RewriteJob, cache: Dataset, width: int, name: str) -> list[Repeats]:
        """The first search finds the repeats. Any other only adds held-out text."""
        searches = {f"{name}-spans": (width, self.held_out)}
        if self.held_out_splits and width < _SHORTEST_PASSAGE:
            searches = {
                f"{name}-spans": (width, self.against),
                f"{name}-passages": (_SHORTEST_PASSAGE, self.held_out_splits),
            }
        return [
            RepeatSearch(TokenWindows(self._dtype, size), cache, held_out, self.memory).run(
                rewriting.job, rewriting.spill / folder
            )
            for folder, (size, held_out) in searches.items()
        ]

    def _duplicates(self, rewriting: RewriteJob, cache: Dataset, name: str) -> list[Repeats]:
        """The search that finds the duplicates comes first, and that for held-out text last.

        Under another loss mask the same tokens teach something else, but leak just as much.
        """
        masked, searches = LOSS_MASK in cache.columns, {}
        if masked:
            items = WholeDocuments(self._dtype, with_masks=True)
            searches[f"masked-{name}"] = RepeatSearch(items, cache, [], self.memory)
        if self.held_out or not masked:
            items = WholeDocuments(self._dtype)
            searches[name] = RepeatSearch(
                items, cache, self.held_out, self.memory, every_copy=masked
            )
        return [each.run(rewriting.job, rewriting.spill / name) for name, each in searches.items()]

    def _checked(self, rewriting: RewriteJob, commits: list[CommitRecord]) -> list[CommitRecord]:
        if not any(self.source.split in commit.shards for commit in commits):
            rewriting.spill.clear()
            raise TokenmillError(
                f"Nothing is left of the split {self.source.split!r}: all of it occurs in the "
                f"held-out text. Check that neither {option('against')} nor another split holds "
                f"the training text itself, or raise {option('min_span')}."
            )
        return commits

    @cached_property
    def _dtype(self) -> np.dtype[np.uint16] | np.dtype[np.uint32]:
        """One type for all the caches, so that equal ids hash alike."""
        widest = max((self.source, *self.held_out), key=lambda cache: cache.vocabulary.size)
        return widest.vocabulary.dtype

    @cached_property
    def _starts(self) -> Mask | None:
        if self.source.tokenizer_files:
            return self.source.tokenizer.character_starts()
        warn(
            "The cache has no tokenizer, so a cut may fall inside a character that takes several "
            f"tokens. To rule that out, make the cache with {option('tokenizer')}."
        )
        return None


@dataclass(frozen=True)
class _RepeatRemover:
    cache: Dataset
    duplicates: Sequence[Repeats]
    spans: Sequence[Repeats] = ()
    cutter: SpanCutter | None = None

    def keep(self, span: range, dropped: Counter[str]) -> Iterator[Documents]:
        for whole, first, offset in read_with_attributes(self.cache, span):
            kept = np.ones(len(whole), bool)
            if self.duplicates:
                each = [search.within(first, first + len(whole)) for search in self.duplicates]
                held_out = each[-1][1]
                found = each[0][0] & ~held_out if len(each) > 1 else each[0][0], held_out
                for kind, marked in zip(("duplicate", "held-out"), found, strict=True):
                    dropped[f"{kind} documents"] += int(marked.sum())
                    dropped[f"tokens in {kind} documents"] += int(whole.lengths[marked].sum())
                    kept &= ~marked
            documents = whole.where(kept)
            if self.spans and self.cutter:
                own = slice(None) if kept.all() else kept.repeat(whole.lengths)
                end = offset + len(whole.tokens)
                repeated, held_out = self.spans[0].within(offset, end)
                for search in self.spans[1:]:
                    held_out |= search.within(offset, end)[1]
                documents = self.cutter.cut(documents, repeated[own], held_out[own], dropped)
            yield documents


def _evaluation_splits(
    against: Cache | Location | Sequence[Cache | Location] | None,
    source: Dataset,
    storage_options: StorageOptions,
) -> list[Dataset]:
    splits = open_splits(against, storage_options)
    for cache in splits:
        digests = {each.vocabulary.digest for each in (source, cache)} - {None}
        if len(digests) > 1:
            raise TokenmillError(
                f"The cache at {cache.location} has another tokenizer, so its ids cannot be "
                f"compared. Build it with {option('tokenizer', text=repr(source.location))}."
            )
    # SpillFolder files are numbered in this order, which a rerun must find again.
    return sorted(splits, key=lambda cache: cache.fingerprint)


def _held_out_splits(source: Dataset) -> list[Dataset]:
    """The splits whose text training must not hold. No other kind of split gives way to any."""
    if split_word(source.split) != "train":
        return []
    return [other for other in source.other_splits() if split_word(other.split) != "train"]


def _refuse_cutting_conversations(source: Dataset) -> None:
    if LOSS_MASK in source.columns or "messages_field" in source.manifest.history()[-1]:
        raise TokenmillError(
            f"The cache at {source.location} holds conversations or a loss mask, and "
            f"{option('min_span')} would cut the headers, prompts and end tokens that its "
            "documents share. Leave it out to drop whole duplicates, and find similar ones with "
            "tokenmill.NearDuplicates."
        )


def _unchecked_output(
    folder: Folder, source: Dataset, settings: Mapping[str, Any]
) -> Dataset | None:
    """The folder's finished output of this command, if it was not checked for held-out text."""
    if (manifest := find_manifest(folder)) is None:
        return None
    wanted = {**settings, "split": source.split, "input_checksum": source.manifest.checksum}
    wanted["held_out_splits"] = None
    if any(manifest.settings.get(name) != value for name, value in wanted.items()):
        return None
    return Dataset.of(Part(folder, manifest, source.split))


def _check_short_text(evaluation: Dataset, source: Dataset, min_span: int | None) -> None:
    """Without `min_span` the span is a whole document, and half a usual one counts as short."""
    span = min_span or source.num_tokens // max(2 * source.num_documents, 1)
    short, passages, total = 0, 0, evaluation.num_documents
    around = len(evaluation.vocabulary.before) + len(evaluation.vocabulary.after)
    for start in range(0, total, _BLOCK_DOCUMENTS):
        bounds = evaluation.store.bounds(start, min(start + _BLOCK_DOCUMENTS, total))
        lengths = np.diff(bounds) - around
        short += int((lengths < span).sum())
        passages += int(((lengths < span) & (lengths >= _SHORTEST_PASSAGE)).sum())
    than = f"the span of {span:,} tokens" if min_span else "half a usual training document"
    finding = (
        f"Of {counted(total, 'evaluation document')}, {short:,} are shorter than {than}, and are "
        f"found only where they are a whole document (in the {evaluation.split} split of "
        f"{evaluation.location}). To find them inside documents, use tokenmill.Contamination, or "
        "`tokenmill annotate CACHE contamination SETS`."
    )
    if min_span and passages > total // 2:  # the search would miss most of what it is for
        raise TokenmillError(f"{finding} Or lower {option('min_span')}.")
    if short > (0 if min_span else total // 2):
        warn(finding)


def _bytes(memory: int | str) -> int:
    if not isinstance(memory, str):
        return whole_number("memory", memory, least=1)
    if not (match := _SIZE.fullmatch(memory.strip())):
        raise TokenmillError(
            f"{option_name('memory')} must be a size such as 500MB or 4GB, not {memory!r}."
        )
    number, prefix, binary = match.groups()
    power = " kmgt".index((prefix or " ").lower())
    return int(float(number) * (1024 if binary else 1000) ** power)
