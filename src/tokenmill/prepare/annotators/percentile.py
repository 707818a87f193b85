"""`Percentile`: each document's place by a score, from 0 to 1, by tokens.

The places are exact, and memory stays level. A sample cuts the scores into ranges of about equally
many documents. The documents are spilled by range, each range is sorted and its tokens are added
up by group, and the places are spilled back into the documents' order. No token is read.
"""

import copy
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.arrays import Ints, bounds_of, starts_of
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.views.formulas import Classes, Formula
from tokenmill.errors import TokenmillError, checks_keywords
from tokenmill.prepare.annotate.annotator import (
    AnnotationInputs,
    AnnotationJob,
    Annotations,
    BuiltInAnnotator,
)
from tokenmill.prepare.annotate.summary import Results, part_of
from tokenmill.prepare.jobs.job import Job
from tokenmill.prepare.jobs.partitioned_sort import PartitionedSort, Records, Run
from tokenmill.prepare.jobs.spill import SpillFolder, SpillLost, remaking_lost_spill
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

    It reads no tokens, and spills 34 bytes a document.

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
            ranking = _Ranking(
                members, key_for(0, "percentile", self.score), run.spill / str(number)
            )
            places = remaking_lost_spill(partial(ranking.spill, run.job))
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

    def scores(self, wanted: NDArray[np.bool_]) -> Floats:
        """NaN stands for a null, and for a document that is not wanted."""
        score = self.scored.score
        scores: Floats = score.evaluate(wanted.astype(np.int64), self.start, math.nan)
        if (np.abs(scores) >= 2**53).any() and not score.gives_floats:
            raise TokenmillError(
                f"{score.label!r} has values of 2^53 or more in size, which cannot be ranked "
                "exactly. Subtract a constant to bring them closer to 0, or rank "
                f"({score.text})::DOUBLE, in which close values count as equal."
            )
        return scores

    def groups(self, wanted: NDArray[np.bool_]) -> Classes:
        by, counts = self.scored.by, wanted.astype(np.int64)
        return by.classes(counts, self.start) if by else Classes([""], counts - 1)


class _Groups(NamedTuple):
    """Each span numbers its groups in its own way. This gives their common numbers."""

    total: int
    numbers: NDArray[np.uint16]  # those of the first span's groups, then of the second's, and so on
    offsets: Ints  # where each span's begin


class _Ranking:
    """The documents that are ranked together, and the steps that rank them."""

    def __init__(self, members: Sequence[_Scored], key: Hashes, folder: SpillFolder) -> None:
        self._key, self._folder, self._spans, first = key, folder, list[_Span](), 0
        for each in members:
            count = each.view.parts.num_documents
            for start in range(0, count, _DOCUMENTS_AT_ONCE):
                stop = min(start + _DOCUMENTS_AT_ONCE, count)
                self._spans.append(_Span(each, start, stop, first + start))
            first += count
        self._firsts = np.array([*(span.first for span in self._spans), first])
        self._bytes = 8 * first  # what a progress bar shows for a pass
        self._sampled_one_in = _DOCUMENTS_AT_ONCE // _SAMPLES_IN_A_RANGE

    def spill(self, job: Job) -> PartitionedSort:
        """Rank the documents. The result has their numbers and places, a partition for a span."""
        samples = self._map(job, "Sampling scores", self._sample, len(self._spans))
        edges = np.sort(np.concatenate(samples))[_SAMPLES_IN_A_RANGE::_SAMPLES_IN_A_RANGE]
        by_score = PartitionedSort(
            folder=self._folder / "scores",
            runs=len(self._spans),
            partitions=len(edges) + 1,
            empty=_empty(np.int64, np.float64, np.uint16, np.uint32),
        )
        places = PartitionedSort(
            folder=self._folder / "places",
            runs=by_score.partitions,
            partitions=len(self._spans),
            empty=_empty(np.int64, np.float32),
        )
        if not places.is_spilled():
            by_score.spill_runs(job, "Sorting", partial(self._cut, edges), self._bytes)
            groups = self._groups(by_score)
            count = partial(self._count, by_score, groups)
            tokens = np.array(self._map(job, "Counting tokens", count, by_score.partitions))
            below, totals = tokens.cumsum(0) - tokens, tokens.sum(0)
            place = partial(self._place, by_score, groups, below, totals)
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

    def _sample(self, number: int) -> NDArray[np.complex128]:
        """The keys of a few of a span's documents."""
        span, documents = self._spans[number], np.arange(*self._firsts[number : number + 2])
        chosen = hashes(self._key, documents) % np.uint64(self._sampled_one_in) == 0
        scores = span.scores(chosen & span.held())
        return self._keys(documents[~np.isnan(scores)], scores[~np.isnan(scores)])

    def _cut(self, edges: NDArray[np.complex128], number: int) -> Run:
        """A span's documents, by range of scores, and within each in their own order."""
        span = self._spans[number]
        scores = span.scores(span.held())
        names, codes = span.groups(~np.isnan(scores))
        listed = np.frombuffer(json.dumps(names).encode(), np.uint8)
        (self._folder / "groups").write(str(number), [listed])
        rows = np.flatnonzero(codes >= 0)
        ranges = edges.searchsorted(self._keys(span.first + rows, scores[rows]))
        rows = rows[np.argsort(ranges.astype(np.min_scalar_type(len(edges))), kind="stable")]
        lengths = np.diff(span.scored.view.parts.open_store().bounds(span.start, span.stop))
        arrays: list[NDArray[Any]] = [scores, codes.astype(np.uint16), lengths.astype(np.uint32)]
        records = Records([span.first + rows, *(each[rows] for each in arrays)])
        return Run(records, starts_of(np.bincount(ranges, minlength=len(edges) + 1))[1:])

    def _groups(self, by_score: PartitionedSort) -> _Groups:
        known, numbers = dict[str, int](), []
        for number, span in enumerate(self._spans):
            try:
                (listed,) = (self._folder / "groups").read(str(number), 0, [np.uint8])
            except SpillLost:
                by_score.clear()  # which makes both again
                raise
            own = [known.setdefault(name, len(known)) for name in json.loads(listed.tobytes())]
            if span.scored.by:
                span.scored.by.check_count(len(known))
            numbers.append(np.array(own, np.uint16))
        offsets = starts_of(np.array([*map(len, numbers)]))
        return _Groups(len(known), np.concatenate(numbers), offsets)

    def _read(self, by_score: PartitionedSort, groups: _Groups, number: int) -> list[NDArray[Any]]:
        """The number, score, group and length of a range's documents, in their own order."""
        documents, scores, codes, lengths = by_score.read(number).arrays
        offsets = groups.offsets.repeat(np.diff(documents.searchsorted(self._firsts)))
        return [documents, scores, groups.numbers[offsets + codes], lengths]

    def _count(self, by_score: PartitionedSort, groups: _Groups, number: int) -> Ints:
        """A range's tokens, by group."""
        *_, own, lengths = self._read(by_score, groups, number)
        tokens = np.zeros(groups.total, np.int64)
        np.add.at(tokens, own, lengths.astype(np.int64))
        return tokens

    def _place(
        self, by_score: PartitionedSort, groups: _Groups, below: Ints, totals: Ints, number: int
    ) -> Run:
        """The places of a range's documents. Each is that of its middle token."""
        documents, scores, own, lengths = self._read(by_score, groups, number)
        order = _ascending(scores, self._ties(documents))
        order = order[np.argsort(own[order], kind="stable")]
        sizes = np.bincount(own, minlength=groups.total)
        bounds = bounds_of(lengths[order])
        earlier = (below[number] - bounds[starts_of(sizes)]).repeat(sizes)
        middles = earlier + (bounds[:-1] + bounds[1:]) / 2
        places = np.empty(len(order), np.float32)
        places[order] = middles / np.maximum(totals, 1).repeat(sizes)
        starts = documents.searchsorted(self._firsts[1:-1])
        return Run(Records([documents, np.minimum(places, _BELOW_ONE)]), starts)

    def _ties(self, documents: Ints) -> Ints:
        return (hashes(self._key, documents) >> np.uint64(64 - _TIE_BITS)).astype(np.int64)

    def _keys(self, documents: Ints, scores: Floats) -> NDArray[np.complex128]:
        """NumPy orders complex numbers by their real parts, and then by the imaginary."""
        return scores + 1j * self._ties(documents)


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
