"""The passes of `dedup`. Removing spans takes three, each of which writes a cache for the next.

1. Drop duplicates, cut the repeats, and join what is left of each document.
2. A join makes new spans, which may repeat too. Cut those, but end the document at each cut.
   That makes no new span, so none is left.
3. Drop the documents that cutting has made equal.

Every step first looks whether its result is there, so a rerun or another task goes on from it.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tokenmill.arrays import Ints, bounds_of
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.documents import LOSS_MASK, Documents
from tokenmill.cache.parts.part import Part
from tokenmill.cache.stored.commits import CommitRecord
from tokenmill.cache.stored.manifest import Manifest
from tokenmill.cache.writing.cache_writer import CacheWriter
from tokenmill.errors import TokenmillError, warn
from tokenmill.option_names import option
from tokenmill.prepare.dedup.cutting import SpanCutter
from tokenmill.prepare.dedup.intervals import Mask
from tokenmill.prepare.dedup.items import TokenWindows, WholeDocuments
from tokenmill.prepare.dedup.joins import NewWindows, Stretches, find_stretches
from tokenmill.prepare.dedup.repeats import Repeats, RepeatSearch, compile_kernels
from tokenmill.prepare.jobs.reading import read_with_attributes
from tokenmill.prepare.jobs.rewriting import RewriteJob, ShardContent, copies
from tokenmill.prepare.jobs.spill import SpillFolder, remaking_lost_spill
from tokenmill.prepare.kernels import compiling
from tokenmill.storage.local import LocalFolder

# About 13 words, which mark a copy of held-out text. Unrelated texts share shorter spans.
SHORTEST_PASSAGE = 16


@dataclass(frozen=True)
class DedupPasses:
    source: Dataset
    against: list[Dataset]  # what the user named, of which every span goes
    held_out_splits: list[Dataset]  # of which only spans as long as a passage go
    min_span: int | None
    memory: int  # bytes for each worker

    def __call__(self, rewriting: RewriteJob) -> tuple[list[CommitRecord], Mapping[str, int]]:
        with compiling(progress=rewriting.job.options.progress):
            compile_kernels(windows=bool(self.min_span))
            if self.min_span:
                self._cutter.compile_kernel()
        return remaking_lost_spill(partial(self._run, rewriting))

    def _run(self, rewriting: RewriteJob) -> tuple[list[CommitRecord], Mapping[str, int]]:
        left = self._without_spans(rewriting, self.min_span) if self.min_span else self.source
        remover = _RepeatRemover(left, self._duplicates(rewriting, left, "documents"))
        commits = rewriting.write("Writing", {left: remover.keep} | copies(rewriting.other_splits))
        self._check_some_left(rewriting, commits)
        return commits, self._dropped_from(left)

    def _dropped_from(self, split: Dataset) -> Mapping[str, int]:
        """What the passes that made a scratch cache have dropped."""
        return {} if split is self.source else split.part.manifest.dropped

    def _without_spans(self, rewriting: RewriteJob, width: int) -> Dataset:
        job, source = rewriting.job, self.source
        duplicates = self._duplicates(rewriting, source, "input-documents")
        searches = [
            RepeatSearch(items, source, held_out, rewriting.spill / f"spans-{n}", self.memory)
            for n, (items, held_out) in enumerate(self._kinds_of_span(width))
        ]
        repeats = [search.run(job) for search in searches]
        joiner = _Joiner(
            _RepeatRemover(source, duplicates, repeats, self._cutter),
            rewriting.spans(source),
            rewriting.spill / "stretches",
            width,
        )
        joined = self._scratch_cache(rewriting, "joined", source, joiner.keep)
        if joined.num_tokens == source.num_tokens:
            for search in searches:
                search.discard_hashes()
            return joined

        repeats = [self._search_joins(rewriting, each, joiner, joined) for each in searches]
        remover = _RepeatRemover(joined, (), repeats, replace(self._cutter, join=False))
        return self._scratch_cache(rewriting, "divided", joined, remover.keep)

    def _kinds_of_span(self, width: int) -> list[tuple[TokenWindows, list[Dataset]]]:
        """Each search's items and held-out text. The first finds the split's own repeats."""
        if self.held_out_splits and width < SHORTEST_PASSAGE:
            passages = TokenWindows(SHORTEST_PASSAGE), self.held_out_splits
            return [(TokenWindows(width), self.against), passages]
        return [(TokenWindows(width), self.against + self.held_out_splits)]

    def _search_joins(
        self, rewriting: RewriteJob, first: RepeatSearch, joiner: "_Joiner", joined: Dataset
    ) -> Repeats:
        """What the first search would find in the joined cache, from only the new windows."""
        new = joiner.new_windows(first.items.width)
        first_copies = first.look_up(rewriting.job, joined, new)
        first.discard_hashes()
        candidates = replace(new, most=2 * new.most, first_copies=first_copies)
        folder = first.folder / "joins"
        search = RepeatSearch(
            first.items, joined, first.held_out, folder, self.memory, candidates=candidates
        )
        return _run_once(rewriting, search)

    def _duplicates(self, rewriting: RewriteJob, split: Dataset, name: str) -> list[Repeats]:
        """The search that finds the duplicates comes first, and that for held-out text last.

        Under another loss mask the same tokens teach something else, but leak just as much.
        """
        held_out, masked = self.against + self.held_out_splits, LOSS_MASK in split.columns
        searches = []
        if masked:
            items = WholeDocuments(self._dtype, with_masks=True)
            folder = rewriting.spill / f"masked-{name}"
            searches.append(RepeatSearch(items, split, [], folder, self.memory))
        if held_out or not masked:
            items, folder = WholeDocuments(self._dtype), rewriting.spill / name
            searches.append(
                RepeatSearch(items, split, held_out, folder, self.memory, every_copy=masked)
            )
        return [_run_once(rewriting, search) for search in searches]

    def _scratch_cache(
        self, rewriting: RewriteJob, name: str, split: Dataset, content: ShardContent
    ) -> Dataset:
        """Write what is left of a split as a cache in the spill."""
        spec = msgspec.structs.replace(rewriting.writer.spec, tokenizer={})
        writer = CacheWriter(LocalFolder((rewriting.spill / name).path), spec)

        def make() -> Manifest:
            commits = replace(rewriting, writer=writer).write("Cutting", {split: content})
            self._check_some_left(rewriting, commits)
            return writer.finish(commits, {}, dropped=self._dropped_from(split))

        manifest = rewriting.job.write_cache(writer, make, scratch=True)
        return Dataset.of(Part(writer.folder, manifest, split.split))

    def _check_some_left(self, rewriting: RewriteJob, commits: list[CommitRecord]) -> None:
        if not any(self.source.split in commit.shards for commit in commits):
            rewriting.spill.clear()
            raise TokenmillError(
                f"Nothing is left of the split {self.source.split!r}: all of it occurs in the "
                f"held-out text. Check that neither {option('against')} nor another split holds "
                f"the training text itself, or raise {option('min_span')}."
            )

    @cached_property
    def _dtype(self) -> np.dtype[Any]:
        """One type for all the caches, so that equal ids hash alike."""
        datasets = self.source, *self.against, *self.held_out_splits
        return max(datasets, key=lambda each: each.vocabulary.size).vocabulary.dtype

    @cached_property
    def _cutter(self) -> SpanCutter:
        vocabulary, starts = self.source.vocabulary, None
        if self.source.tokenizer_files:
            known = self.source.tokenizer.character_starts()
            # Imported ids may go beyond those of a tokenizer that was attached later.
            starts = np.pad(known, (0, max(vocabulary.size - len(known), 0)), constant_values=True)
        else:
            warn(
                "The cache has no tokenizer, so a cut may fall inside a character that takes "
                f"several tokens. To rule that out, make the cache with {option('tokenizer')}."
            )
        return SpanCutter(vocabulary, starts, join=True)


def _run_once(rewriting: RewriteJob, search: RepeatSearch) -> Repeats:
    repeats = search.run(rewriting.job)
    search.discard_hashes()
    return repeats


class _CutBlock(NamedTuple):
    """What is left of some consecutive documents. The masks are over the tokens that they had."""

    documents: Documents
    offset: int  # of their first token in the input
    marked: Mask  # as part of a repeat
    gone: Mask


@dataclass(frozen=True)
class _RepeatRemover:
    """Gives a split's documents without what the searches have found."""

    split: Dataset
    duplicates: Sequence[Repeats]
    spans: Sequence[Repeats] = ()
    cutter: SpanCutter | None = None

    def keep(self, span: range, dropped: Counter[str]) -> Iterator[Documents]:
        if self.cutter:
            for block in self.cut(span, dropped):
                yield block.documents
        else:
            for documents, first, _ in read_with_attributes(self.split, span):
                yield documents.where(self._kept_documents(documents, first, dropped))

    def cut(self, span: range, dropped: Counter[str]) -> Iterator[_CutBlock]:
        assert self.cutter is not None
        for whole, first, offset in read_with_attributes(self.split, span):
            kept = self._kept_documents(whole, first, dropped)
            end = offset + len(whole.tokens)
            repeated, marked = self.spans[0].within(offset, end)
            for search in self.spans[1:]:
                marked |= search.within(offset, end).held_out
            marked |= repeated
            if kept.all():
                documents, gone = self.cutter.cut(whole, marked, repeated, dropped)
            else:
                own = kept.repeat(whole.lengths)
                gone = ~own
                documents, gone[own] = self.cutter.cut(
                    whole.where(kept), marked[own], repeated[own], dropped
                )
            yield _CutBlock(documents, offset, marked, gone)

    def _kept_documents(self, documents: Documents, first: int, dropped: Counter[str]) -> Mask:
        if not self.duplicates:
            return np.ones(len(documents), bool)
        found = [search.within(first, first + len(documents)) for search in self.duplicates]
        held_out = found[-1].held_out
        duplicate = found[0].repeated & ~held_out
        for kind, marked in ("duplicate", duplicate), ("held-out", held_out):
            dropped[f"{kind} documents"] += int(marked.sum())
            dropped[f"tokens in {kind} documents"] += int(documents.lengths[marked].sum())
        return ~(duplicate | held_out)


@dataclass(frozen=True)
class _Joiner:
    """The first cutting, which also spills each shard's stretches for the search of the joins.

    A file starts with the shard's tokens, its number of stretches, and their tokens.
    """

    remover: _RepeatRemover
    spans: Sequence[range]  # of the input, one for each shard
    folder: SpillFolder
    least_length: int

    def keep(self, span: range, dropped: Counter[str]) -> Iterator[Documents]:
        found, written = [np.empty((3, 0), np.int64)], 0
        for documents, offset, marked, gone in self.remover.cut(span, dropped):
            own = find_stretches(marked, gone, self.least_length)
            found.append(
                np.array([own.input_starts + offset, own.joined_starts + written, own.lengths])
            )
            written += len(documents.tokens)
            yield documents
        stretches = Stretches(*np.hstack(found))
        totals = np.array([written, len(stretches.lengths), stretches.lengths.sum()], np.int64)
        self.folder.write(str(span.start), [totals, *stretches])

    def new_windows(self, width: int) -> NewWindows:
        totals = np.array([self._read(shard, 0, 1)[0] for shard in range(len(self.spans))])
        tokens, stretches, their_tokens = totals.sum(axis=0).tolist()
        old_windows = their_tokens - stretches * (width - 1)
        return NewWindows(self._stretches, bounds_of(totals[:, 0]), width, tokens - old_windows)

    def _stretches(self, shard: int) -> Stretches:
        return Stretches(*self._read(shard, 1, 3))

    def _read(self, shard: int, first: int, count: int) -> list[Ints]:
        span = self.spans[shard]
        if not self.folder.has(str(span.start)):  # it was lost
            for _ in self.keep(span, Counter()):
                pass
        return self.folder.read(str(span.start), first, [np.int64] * count)
