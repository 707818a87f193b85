"""`RepeatedLines`: the lines that recur across a corpus, as spans."""

import copy
import shlex
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from tokenmill.arrays import Ints
from tokenmill.cache.attributes.conversion import plain_array
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.stored.commits import key_of
from tokenmill.errors import TokenmillError, checks_keywords, whole_number
from tokenmill.prepare.annotate.annotator import (
    AnnotationInputs,
    AnnotationJob,
    Annotations,
    BuiltInAnnotator,
    DocumentBatch,
    StagedFile,
    place_of,
)
from tokenmill.prepare.annotate.summary import Results, part_of
from tokenmill.prepare.annotators.duplicates.similarity import has_prompts
from tokenmill.prepare.annotators.lines.counting import LineCounts, Lines
from tokenmill.prepare.annotators.lines.keys import LENGTH_BITS, first_equal, long_lines
from tokenmill.prepare.annotators.quality.quality import lost_by
from tokenmill.prepare.jobs.spill import FORMAT, Arrays, SpillFolder

_NAME = "repeated_lines"
_RUN_FILES = 6  # staged files, of about 2 MB each
_TABLE_DOCUMENTS = 2**13


class RepeatedLines(BuiltInAnnotator):
    """Marks the lines that recur across the corpus, such as menus and footers.

    It adds `repeated_lines`, a list of `[start, end, score]` over each document's characters. The
    score is the number of times that the line occurs. All the splits and caches that are annotated
    together are counted as one. In a union, members that have the attribute keep it, and their
    lines count as earlier ones.

    Lines end at line feeds, and are compared by 128-bit hashes, without the ASCII whitespace around
    them. Memory does not grow with the corpus, but the work needs up to about 90 bytes of disk for
    each line.

    Args:
        max_count: Mark every occurrence of the lines that occur more often than this. By default,
            all of a line's occurrences but the first are marked.
        min_length: Never mark a line of fewer characters, not counting the whitespace around it.
    """

    names = (_NAME,)
    kind = "RepeatedLines"

    @checks_keywords
    def __init__(self, *, max_count: int | None = None, min_length: int = 20) -> None:
        if max_count is not None:
            max_count = whole_number("max_count", max_count, least=1)
        self._max_count = max_count
        self._min_length = whole_number("min_length", min_length, least=1)
        self._old: Sequence[Dataset] = []  # members of a union that have their spans
        self._found: dict[Dataset, Ints] = {}  # spares the summary reading the spans

    def opened(self, inputs: AnnotationInputs) -> Self:
        for split in inputs.splits:
            if has_prompts(split):
                raise TokenmillError(
                    f"{split.location} holds conversations or prompts, whose lines cannot be "
                    "removed. RepeatedLines is for plain text."
                )
        opened = copy.copy(self)
        opened._old = inputs.annotated
        opened._found = {}
        return opened

    def identity(self, splits: Sequence[Dataset]) -> Any:
        old = [(each.part.manifest.checksum, each.fingerprint) for each in self._old]
        return [self._max_count, self._min_length, old]

    def reads(self, splits: Sequence[Dataset]) -> Sequence[Dataset]:
        return [*self._old, *splits]

    def __getstate__(self) -> dict[str, Any]:
        """Workers need none of the other caches."""
        return vars(self) | {"_old": [], "_found": {}}

    def compile(self, sample: DocumentBatch) -> None:
        long_lines(sample.utf8.data, sample.utf8.bounds, self._min_length)
        first_equal(np.empty(0, np.uint64), np.empty(0, np.uint64))

    def table(self, batch: DocumentBatch) -> pa.Table:
        _check_texts(batch)
        keys, (texts, extents) = long_lines(batch.utf8.data, batch.utf8.bounds, self._min_length)
        return Lines(keys[0], keys[1], batch.first + texts, extents).table()

    def finish(self, run: AnnotationJob) -> Annotations:
        runs = {split: _in_runs(run.staged[split]) for split in [*self._old, *run.splits]}
        every = [files for own in runs.values() for files in own]
        spill = run.spill.only(key_of([FORMAT, [[file.name for file in own] for own in every]]))
        counts, marked = LineCounts(every, spill), spill / "marked"
        size = sum(split.num_tokens * split.vocabulary.dtype.itemsize for split in runs)
        counts.count(run.job, size)
        old = sum(len(runs[split]) for split in self._old)
        marked.fill(run.job, "Marking", partial(self._marked, counts, old), len(every) - old, size)

        annotations, first = {}, 0
        for split in run.splits:
            annotations[split] = self._counting(split, _tables(marked, first, runs[split]))
            first += len(runs[split])
        return annotations

    def _marked(self, counts: LineCounts, old_runs: int, number: int) -> Arrays:
        """The document of each marked line in one of the new runs, and the line's span."""
        lines, totals, is_first = counts.of_run(old_runs + number)
        marked = np.flatnonzero(~is_first if self._max_count is None else totals > self._max_count)
        spans = np.stack([*lines.ranges(marked), totals[marked]], axis=1)
        return [lines.documents[marked], spans.ravel()]

    def _counting(self, split: Dataset, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        self._found[split] = np.zeros(2, np.int64)
        for table in tables:
            self._found[split] += _count_spans(table)
            yield table

    def summary(self, results: Results) -> str:
        lines = []
        for split in results.splits:
            if split not in self._found:  # an earlier call made them
                blocks = results.blocks(split, [_NAME])
                self._found[split] = sum(map(_count_spans, blocks), np.zeros(2, np.int64))
            documents, spans = self._found[split].tolist()
            if split.location not in lines:
                lines.append(split.location)
            found = part_of(documents, split.num_documents, "documents")
            lines.append(f"  {split.split}: repeated lines: {spans:,} in {found}")
        step = f"remove-spans:{results.stored_name(_NAME)}"
        advice = f"To remove them, build from the cache with `--clean {shlex.quote(step)}`"
        return "\n".join([*lines, advice])


def _check_texts(batch: DocumentBatch) -> None:
    data, bounds, split = batch.utf8.data, batch.utf8.bounds, batch.split
    if (sizes := np.diff(bounds)).max() >= 2**LENGTH_BITS:
        place = place_of(split, batch.first, int(sizes.argmax()))
        raise TokenmillError(f"{place} holds over 2 GB of text. Annotate a view without it.")
    # The tokenizer is asked only in doubt, since loading its encoder is slow.
    is_in_doubt = batch.first == 0 and ord("\n") not in data[: bounds[-1]]
    if is_in_doubt and "line breaks" in lost_by(split.tokenizer):
        raise TokenmillError(
            f"The tokenizer of {split.location} loses line breaks, so RepeatedLines finds no lines "
            "there. Build a cache with one that keeps them, such as `bytes`."
        )


def _count_spans(table: pa.Table) -> Ints:
    """The documents that have spans, and the spans."""
    sizes = [np.diff(np.from_dlpack(chunk.offsets)) for chunk in table[_NAME].chunks]
    return np.array([sum(map(np.count_nonzero, sizes)), sum(map(np.sum, sizes))], np.int64)


def _in_runs(files: Sequence[StagedFile]) -> list[Sequence[StagedFile]]:
    return [files[start : start + _RUN_FILES] for start in range(0, len(files), _RUN_FILES)]


def _tables(
    marked: SpillFolder, first_run: int, runs: Sequence[Sequence[StagedFile]]
) -> Iterator[pa.Table]:
    """A list of spans for each document of a split."""
    for number, files in enumerate(runs, first_run):
        documents, numbers = marked.read(str(number), 0, [np.int64, np.int64])
        stop = files[-1].first + files[-1].documents
        for start in range(files[0].first, stop, _TABLE_DOCUMENTS):
            edges = np.arange(start, min(start + _TABLE_DOCUMENTS, stop) + 1)
            bounds = documents.searchsorted(edges)
            own = plain_array(numbers[3 * bounds[0] : 3 * bounds[-1]], int)
            spans = _lists(np.arange(0, len(own) + 1, 3), own)
            yield pa.table([_lists(bounds - bounds[0], spans)], names=[_NAME])


def _lists(bounds: Ints, items: pa.Array) -> pa.Array:
    """`ListArray.from_arrays` would first import pandas."""
    buffers = [None, pa.py_buffer(bounds.astype(np.int32))]
    return pa.Array.from_buffers(pa.list_(items.type), len(bounds) - 1, buffers, children=[items])
