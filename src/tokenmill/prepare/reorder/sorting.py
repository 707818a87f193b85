"""The sort of one split.

It is a sample sort, which reads the input only from front to back and holds one shard at a time.
A sample of the keys says where each new shard begins. Each span of the input is then a run of the
partitioned sort, and each new shard is a partition. If files are joined, each shard's first key is
moved back to where a joined document begins, so that shards can be joined apart.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
import pyarrow as pa

from tokenmill.cache.documents import ATTRIBUTES, AttributeValues, Column, Documents
from tokenmill.prepare.jobs.partitioned_sort import PartitionedSort, Records, Run
from tokenmill.prepare.jobs.reading import read_in_blocks, read_with_attributes
from tokenmill.prepare.jobs.rewriting import RewriteJob, ShardContent
from tokenmill.prepare.reorder.joining import Joiner
from tokenmill.prepare.reorder.keys import SortKeys, key_order
from tokenmill.randomness import hashes, key_for

_SAMPLES_IN_A_SHARD = 128
_KEYS = Column("keys", "document", "u1", is_table=True)


@dataclass(frozen=True)
class DocumentSort:
    keys: SortKeys
    joiner: Joiner | None
    shard_tokens: int

    def run(self, rewriting: RewriteJob) -> ShardContent:
        """Spill the sorted spans, and return the function that merges them into a shard."""
        source = self.keys.source
        spans = rewriting.spans(source)
        sort = self._sort(rewriting, "sort", len(spans), self._no_documents())
        if not sort.is_spilled():
            first_keys = self._first_keys(rewriting, spans)
            # Consecutive runs may be joined. If they lie far apart in the input, they have few
            # documents for any one shard, even where the input is sorted already.
            stride = math.isqrt(len(spans))
            runs = [span for first in range(stride) for span in spans[first::stride]]
            make_run = partial(self._sorted_run, runs, first_keys)
            size = rewriting.size(range(source.num_tokens))
            sort.spill_runs(rewriting.job, "Sorting", make_run, size)
        return partial(self._shard, sort)

    def _sort(
        self, rewriting: RewriteJob, name: str, spans: int, empty: Documents
    ) -> PartitionedSort:
        folder = rewriting.spill / f"{name}-{self.keys.source.split}-{self.keys.encoding}"
        return PartitionedSort(folder=folder, runs=spans, partitions=spans, empty=_records(empty))

    def _first_keys(self, rewriting: RewriteJob, spans: Sequence[range]) -> list[pa.Array]:
        """The least key of each shard but the first."""
        if len(spans) == 1:
            return []
        samples = rewriting.job.map("Scoring", self._sample, spans, rewriting.size)
        keys = pa.concat_tables(sample for _, sample in samples if sample)
        chosen = np.arange(1, len(spans)) * len(keys) // len(spans)
        firsts = keys.take(key_order(keys["key"])[chosen])
        if self.joiner:
            return [self._between_documents(rewriting, spans, firsts, self.joiner)]
        return list(firsts["key"].chunks)

    def _sample(self, span: range) -> pa.Table | None:
        """The keys at random tokens, so that the shards get equal numbers of tokens."""
        if not (documents := self._read(span, attributes=False)):
            return None
        count = -(-len(documents.tokens) * _SAMPLES_IN_A_SHARD // self.shard_tokens)
        draws = hashes(key_for(span.start, "reorder samples"), np.arange(count))
        offsets = (draws % np.uint64(len(documents.tokens))).view(np.int64)
        return _keys(documents).take(documents.lengths.cumsum().searchsorted(offsets, "right"))

    def _between_documents(
        self, rewriting: RewriteJob, spans: Sequence[range], firsts: pa.Table, joiner: Joiner
    ) -> pa.Array:
        """For each shard's first file, the key of the first file of its joined document.

        Where a group is cut depends on all its earlier files. So the keys of these few groups are
        sorted first, without their tokens, and gone through in order.
        """
        sort = self._sort(rewriting, "groups", len(spans), Documents.empty(np.uint8, [_KEYS]))
        size = rewriting.size(range(self.keys.source.num_tokens))
        sort.spill_runs(rewriting.job, "Grouping", partial(self._group_run, spans, firsts), size)
        found, last = list[bytes](), firsts[:0]  # the files of the document that is still open
        for partition in range(len(spans)):
            if not (files := _sorted(sort.read(partition).documents)):
                found.append(found[-1] if found else b"")
                continue
            keys = pa.concat_tables([last, _keys(files)])
            starts = joiner.first_files(keys)
            found.append(keys["key"][starts[starts <= len(last)][-1]].as_py())
            last = keys[starts[-1] :]
        return pa.array(found[1:], pa.large_binary())

    def _group_run(self, spans: Sequence[range], firsts: pa.Table, run: int) -> Run:
        import pyarrow.compute as pc

        files = Documents.empty(np.uint8, [_KEYS])
        if documents := self._read(spans[run], attributes=False):
            keys = _keys(documents)
            keys = keys.filter(pc.is_in(keys["group"], firsts["group"]))
            files = Documents(files.tokens, np.zeros(len(keys), np.int64))
            files = files.with_column(_KEYS, AttributeValues(keys))
        return _run(files, firsts["key"].chunks)

    def _sorted_run(self, spans: Sequence[range], first_keys: list[pa.Array], run: int) -> Run:
        return _run(self._read(spans[run], attributes=True) or self._no_documents(), first_keys)

    def _shard(
        self, sort: PartitionedSort, span: range, dropped: Counter[str]
    ) -> Iterator[Documents]:
        """The documents of the shard that takes the place of a span."""
        if documents := _sorted(sort.read(span.start // self.shard_tokens).documents):
            keys, documents = _keys(documents), documents.without_column(_KEYS)
            yield from self.joiner.join(documents, keys, dropped) if self.joiner else [documents]

    def _read(self, span: range, *, attributes: bool) -> Documents | None:
        """The documents that begin in a span, with their keys."""
        read = read_with_attributes if attributes else read_in_blocks
        batch = next(read(self.keys.source, span, self.keys.seq_len, len(span)), None)
        if batch is None:
            return None
        keys = self.keys(batch)
        if self.joiner:
            keys = self.joiner.measured(batch.documents, keys)
        return batch.documents.with_column(_KEYS, AttributeValues(keys))

    def _no_documents(self) -> Documents:
        source = self.keys.source
        columns = [*source.columns, _KEYS]
        if source.attributes.stored_names:
            columns.append(ATTRIBUTES)
        return Documents.empty(source.vocabulary.dtype, columns)


def _keys(documents: Documents) -> pa.Table:
    return cast(AttributeValues, documents.columns[_KEYS]).table


def _records(documents: Documents) -> Records:
    return Records([documents.lengths], documents)


def _sorted(documents: Documents | None) -> Documents | None:
    return documents.take(key_order(_keys(documents)["key"])) if documents else None


def _run(documents: Documents, first_keys: Sequence[pa.Array]) -> Run:
    """Some documents in order, and where each shard's begin among them."""
    count = sum(map(len, first_keys))
    if not documents:
        return Run(_records(documents), np.zeros(count, np.int64))
    order = key_order(pa.chunked_array([*first_keys, *_keys(documents)["key"].chunks]))
    starts = np.flatnonzero(order < count) - np.arange(count)
    return Run(_records(documents.take(order[order >= count] - count)), starts)
