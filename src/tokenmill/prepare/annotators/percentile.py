"""`Percentile`: each document's place by a score, from 0 to 1, by tokens.

The places are exact, and memory stays level. A sample cuts the scores into ranges of about equally
many documents. The documents are spilled by range, each range is sorted and its tokens are added
up by group, and the places are spilled back into the documents' order. No token is read.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.arrays import Ints, bounds_of, starts_of
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.views.steps import Classes, Formula
from tokenmill.errors import checks_keywords
from tokenmill.prepare.annotate.annotator import (
    AnnotationInputs,
    AnnotationJob,
    Annotations,
    BuiltInAnnotator,
)
from tokenmill.prepare.annotate.summary import Results, part_of
from tokenmill.prepare.jobs.job import Job
from tokenmill.prepare.jobs.partitioned_sort import PartitionedSort, Records, Run
from tokenmill.prepare.jobs.spill import SpillFolder, remaking_lost_spill
from tokenmill.randomness import Hashes, hashes, key_for

Floats: TypeAlias = NDArray[np.float64]

_DOCUMENTS_AT_ONCE = 2**19  # in a run, and on average in a range of scores
_SAMPLES_IN_A_RANGE = 256
_TIE_BITS = 20  # frozen: of the hash that orders equal scores. After it, the first comes first
_INDEX_BITS = 22  # room for a range of eight times the average
_BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))


class Percentile(BuiltInAnnotator):
    """Gives each document its place by a score: the share of the tokens that score lower.

    It adds `percentile`, from 0 to 1. A hash orders equal scores, so `percentile >= 0.9` is a tenth
    of the tokens. Each split is ranked on its own, over all the members of a union. A document
    whose score or group is null gets null.

    Args:
        score: An attribute, or an SQL expression that gives a number.
        by: An attribute or an SQL expression, such as a topic. Each document is then placed among
            those with the same value.
    """

    names = ("percentile",)
    kind = "Percentile"
    runs_in_arrays = False

    @checks_keywords
    def __init__(self, score: str, *, by: str | None = None) -> None:
        self.score, self.by = score, by
        self._ranked: list[_Scored] = []

    def opened(self, inputs: AnnotationInputs) -> Self:
        """A union's members that keep their percentiles still count for the others' places."""
        opened = copy.copy(self)
        opened._ranked = [self._scored(each) for each in (*inputs.annotated, *inputs.splits)]
        return opened

    def identity(self, splits: Sequence[Dataset]) -> Any:
        return [[view.fingerprint, score.key, by and by.key] for view, score, by in self._ranked]

    def reads(self, splits: Sequence[Dataset]) -> Sequence[Dataset]:
        return []

    def finish(self, run: AnnotationJob) -> Annotations:
        tables: dict[Dataset, Iterator[pa.Table]] = {}
        for number, name in enumerate(dict.fromkeys(split.split for split in run.splits)):
            members = [each for each in self._ranked if each.view.split == name]
            ranking = _Ranking(members, key_for(0, "percentile", self.score))
            places = remaking_lost_spill(partial(ranking.spill, run.job, run.spill / str(number)))
            tables |= {
                each: ranking.tables(each, places) for each in run.splits if each.split == name
            }
        return tables

    def summary(self, results: Results) -> str:
        lines = []
        for reader in results.splits:
            nulls = sum(block.column(0).null_count for block in results.blocks(reader, self.names))
            placed = part_of(reader.num_documents - nulls, reader.num_documents, "documents")
            lines.append(f"{reader.location}, {reader.split}: {placed} have a percentile")
        condition = f"{results.in_sql('percentile')} >= 0.9"
        return "\n".join([*lines, f"The best tenth of the tokens is .where({condition!r})"])

    def _scored(self, view: Dataset) -> "_Scored":
        attributes = view.whole.attributes
        by = None if self.by is None else Formula.of(self.by, attributes, "VARCHAR")
        return _Scored(view, Formula.of(self.score, attributes, "DOUBLE"), by)


class _Scored(NamedTuple):
    """A split or a view of one cache, with the formulas over its attributes."""

    view: Dataset
    score: Formula
    by: Formula | None


@dataclass(frozen=True)
class _Span:
    """Consecutive documents of one cache. `first` counts through all that are ranked together."""

    scored: _Scored
    start: int
    stop: int
    first: int

    def held(self) -> NDArray[np.bool_]:
        view = self.scored.view
        if not view.steps:
            return np.ones(self.stop - self.start, bool)
        return view.open_store().copies(self.start, self.stop) > 0

    def read(self) -> tuple[Ints, Floats, Classes]:
        """The rows that have a score and a group, with those."""
        _, score, by = self.scored
        scores = score.evaluate(self.held().astype(np.int64), self.start, null=math.nan)
        counts = (~np.isnan(scores)).astype(np.int64)
        names, codes = by.classes(counts, self.start) if by else ([""], counts - 1)
        rows = np.flatnonzero(codes >= 0)
        return rows, scores[rows], Classes(names, codes[rows])


class _Ranking:
    """The documents that are ranked together, and the steps that rank them."""

    def __init__(self, members: Sequence[_Scored], key: Hashes) -> None:
        self._key, self._spans, first = key, list[_Span](), 0
        for each in members:
            count = each.view.parts.num_documents
            for start in range(0, count, _DOCUMENTS_AT_ONCE):
                stop = min(start + _DOCUMENTS_AT_ONCE, count)
                self._spans.append(_Span(each, start, stop, first + start))
            first += count
        self._bytes = 8 * first  # what a progress bar shows for a pass
        self._sampled_one_in = _DOCUMENTS_AT_ONCE // _SAMPLES_IN_A_RANGE

    def spill(self, job: Job, folder: SpillFolder) -> PartitionedSort:
        """Rank the documents. The result has their numbers and places, a partition for a span."""
        found = self._map(job, "Sampling scores", self._sample, len(self._spans))
        names = sorted(set(chain.from_iterable(names for names, _ in found)))
        if by := self._spans[0].scored.by:
            by.check_count(len(names))
        sample = np.sort(np.concatenate([sample for _, sample in found]))
        edges = sample[_SAMPLES_IN_A_RANGE::_SAMPLES_IN_A_RANGE]
        by_score = PartitionedSort(
            folder=folder / "scores",
            runs=len(self._spans),
            partitions=len(edges) + 1,
            empty=_empty(np.int64, np.float64, np.uint16, np.uint32),
        )
        places = PartitionedSort(
            folder=folder / "places",
            runs=by_score.partitions,
            partitions=len(self._spans),
            empty=_empty(np.int64, np.float32),
        )
        if not places.is_spilled():
            groups = {name: number for number, name in enumerate(names)}
            by_score.spill_runs(job, "Sorting", partial(self._cut, groups, edges), self._bytes)
            count = partial(_tokens_by_group, by_score, len(groups))
            tokens = np.array(self._map(job, "Counting tokens", count, by_score.partitions))
            place = partial(self._place, by_score, tokens.cumsum(0) - tokens, tokens.sum(0))
            places.spill_runs(job, "Ranking", place, self._bytes)
        by_score.clear()
        return places

    def tables(self, view: Dataset, places: PartitionedSort) -> Iterator[pa.Table]:
        for number, span in enumerate(self._spans):
            if span.scored.view.location == view.location:
                documents, own = places.read(number).arrays
                values = np.full(span.stop - span.start, np.nan, np.float32)
                values[documents - span.first] = own
                yield pa.table({"percentile": pa.array(values[span.held()], from_pandas=True)})

    def _map(self, job: Job, label: str, work: Any, count: int) -> list[Any]:
        found = dict(job.map(label, work, range(count), lambda _: self._bytes // count))
        return [found[number] for number in range(count)]

    def _sample(self, number: int) -> tuple[list[str], NDArray[np.complex128]]:
        """A span's groups, and the keys of a few of its documents."""
        span = self._spans[number]
        rows, scores, (names, _) = span.read()
        chosen = hashes(self._key, span.first + rows) % np.uint64(self._sampled_one_in) == 0
        return names, self._keys(span.first + rows[chosen], scores[chosen])

    def _cut(self, groups: dict[str, int], edges: NDArray[np.complex128], number: int) -> Run:
        """A span's documents, by range of scores, and within each in their own order."""
        span = self._spans[number]
        rows, scores, (names, codes) = span.read()
        documents = span.first + rows
        lengths = np.diff(span.scored.view.parts.open_store().bounds(span.start, span.stop))
        own = np.array([groups[name] for name in names], np.uint16)
        records = Records([documents, scores, own[codes], lengths[rows].astype(np.uint32)])
        ranges = edges.searchsorted(self._keys(documents, scores))
        order = np.argsort(ranges.astype(np.min_scalar_type(len(edges))), kind="stable")
        sizes = np.bincount(ranges, minlength=len(edges) + 1)
        return Run(records.take(order), starts_of(sizes)[1:])

    def _place(self, by_score: PartitionedSort, below: Ints, totals: Ints, number: int) -> Run:
        """The places of one range's documents. Each is that of its middle token."""
        documents, scores, groups, lengths = by_score.read(number).arrays
        order = _ascending(scores, self._ties(documents))
        order = order[np.argsort(groups[order], kind="stable")]
        sizes = np.bincount(groups, minlength=len(totals))
        bounds = bounds_of(lengths[order])
        earlier = (below[number] - bounds[starts_of(sizes)]).repeat(sizes)
        middles = earlier + (bounds[:-1] + bounds[1:]) / 2
        places = np.empty(len(order), np.float32)
        places[order] = middles / np.maximum(totals, 1).repeat(sizes)
        starts = documents.searchsorted([span.first for span in self._spans[1:]])
        return Run(Records([documents, np.minimum(places, _BELOW_ONE)]), starts)

    def _ties(self, documents: Ints) -> Ints:
        return (hashes(self._key, documents) >> np.uint64(64 - _TIE_BITS)).astype(np.int64)

    def _keys(self, documents: Ints, scores: Floats) -> NDArray[np.complex128]:
        """NumPy orders complex numbers by their real parts, and then by the imaginary."""
        return scores + 1j * self._ties(documents)


def _tokens_by_group(by_score: PartitionedSort, groups: int, number: int) -> Ints:
    tokens = np.zeros(groups, np.int64)
    for records in by_score.read_slices(number):
        *_, own, lengths = records.arrays
        np.add.at(tokens, own, lengths.astype(np.int64))
    return tokens


def _ascending(scores: Floats, ties: Ints) -> Ints:
    """As `np.lexsort((ties, scores))`, which takes several times as long."""
    assert len(scores) <= 2**_INDEX_BITS
    order = scores.argsort()
    ascending = scores[order]
    ranks = bounds_of(ascending[1:] != ascending[:-1])[: len(order)]
    keys = ((ranks << _TIE_BITS | ties[order]) << _INDEX_BITS | order).view(np.uint64)
    return (np.sort(keys) & np.uint64(2**_INDEX_BITS - 1)).view(np.int64)


def _empty(*types: type) -> Records:
    return Records([np.empty(0, each) for each in types])
