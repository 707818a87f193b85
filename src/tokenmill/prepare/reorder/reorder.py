"""`reorder`: a cache with its documents, or rows, sorted by a key.

It is a sample sort, which reads the input only from front to back and holds one shard at a time.
A sample of the keys says where each new shard begins. Each span of the input is then a run of the
partitioned sort, and each new shard is a partition.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias, Unpack

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenmill.cache.cache import Cache, CacheSource, open_dataset
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.documents import ATTRIBUTES, Documents
from tokenmill.cache.stored.commits import CommitRecord
from tokenmill.errors import TokenmillError, one_of, whole_number
from tokenmill.option_names import option
from tokenmill.prepare.jobs.options import JobKeywords, JobOptions, job_function
from tokenmill.prepare.jobs.partitioned_sort import PartitionedSort, Records, Run
from tokenmill.prepare.jobs.reading import read_with_attributes
from tokenmill.prepare.jobs.rewriting import RewriteJob, ShardContent, copies, rewrite
from tokenmill.prepare.jobs.spill import remaking_lost_spill
from tokenmill.prepare.reorder.scores import KEYS, DocumentScorer, counted_id, make_scorer
from tokenmill.randomness import hashes, key_for
from tokenmill.storage.folder import Location, StorageOptions
from tokenmill.storage.locations import open_folder

# The score and the document's number. NumPy orders complex numbers by one part, then the other.
Keys: TypeAlias = NDArray[np.complex128]

_SAMPLES_IN_A_SHARD = 128


@job_function
def reorder(
    cache: CacheSource,
    out: Location,
    *,
    by: Literal["random", "length", "characters", "unigram", "count", "position"],
    descending: bool = False,
    seed: int | None = None,
    token: Any = None,  # text; a number is refused later, with advice
    token_id: int | None = None,
    seq_len: int | None = None,
    split: str | None = None,
    attributes_dir: Location | None = None,
    where: str | None = None,
    spill_dir: Location | None = None,
    overwrite: bool = False,
    shard_tokens: int | None = None,
    storage_options: StorageOptions = None,
    **job: Unpack[JobKeywords],
) -> Cache:
    """Write a cache with one split's documents sorted, and return that split.

    Equal keys keep their order. A loader with `shuffle=False` reads the result as a curriculum.
    A finished output is reused, and an unfinished one is continued.

    Args:
        cache: The cache, view or union to read, as for `open_cache`. It is never changed.
        out: The new cache's folder or URL.
        by: The key: `random`, `length` in tokens, `characters`, `unigram` (the mean log-probability
            of a document's tokens, by their counts in the split), the `count` of one token, or
            `position` in the split, which reverses it with `descending`.
        descending: Put the largest key first.
        seed: For `random`. By default 0.
        token: For `count`: the token's text.
        token_id: For `count`: the token's id, in place of its text.
        seq_len: First cut each split's stream of tokens into documents of this length, so that
            rows are ordered. Each has its first piece's origin, and a short last row stays last.
        split: The split to sort. By default the `Cache`'s own, or `train`, or the only one.
        spill_dir: A local folder for one more copy of the split. By default `out`, or if that is
            a URL, the user's cache directory.
        attributes_dir: A folder with more of the cache's attributes, which are copied too.
        where: An SQL condition. Only the documents that meet it are read, in every split.
        overwrite: Replace an output that differs or is damaged.
        shard_tokens: About how many tokens a shard has. It changes no batch.
        storage_options: fsspec's options for both caches.
        **job: `workers`, `executor`, `ray_address`, `share`, `shares` and `progress`.
    """
    options = JobOptions(overwrite=overwrite, **job)
    if options.in_array:
        raise TokenmillError(
            "reorder samples the keys of the whole split in one process, so it cannot run as a job "
            f"array. Leave out {option('share')} and {option('shares')}, or use "
            f"{option('executor', 'ray')}."
        )
    one_of("by", by, KEYS)
    if by == "random":
        seed = whole_number("seed", 0 if seed is None else seed, least=0)
    elif seed is not None:
        raise TokenmillError(f"{option('seed')} is only for {option('by', 'random')}.")
    source = open_dataset(cache, split, storage_options, attributes_dir, where).without_erased
    if by == "count":
        token_id = counted_id(source, token, token_id)
    elif token is not None or token_id is not None:
        raise TokenmillError(
            f"{option('token')} and {option('token_id')} are only for {option('by', 'count')}."
        )
    vocabulary = source.vocabulary
    if by == "characters" and not source.tokenizer_files:
        raise TokenmillError(
            f"The cache has no tokenizer to count characters with. Use {option('by', 'length')}."
        )
    if seq_len is not None:
        seq_len = whole_number("seq_len", seq_len, least=1)
        if by == "length":
            raise TokenmillError(
                f"With {option('seq_len')}, all rows are equally long. Use "
                f"{option('by', 'characters')}."
            )
        vocabulary = msgspec.structs.replace(vocabulary, before=(), after=())

    def work(rewriting: RewriteJob) -> tuple[list[CommitRecord], Mapping[str, int]]:
        scorer = make_scorer(rewriting, source, by, seed, token_id)
        sort = _DocumentSort(source, seq_len, scorer, bool(descending), rewriting.shard_tokens)
        splits = {source: sort.run(rewriting), **copies(rewriting.other_splits, seq_len)}
        return rewriting.write("Writing", splits), {}

    return rewrite(
        source,
        open_folder(out, storage_options),
        lambda rewriting: remaking_lost_spill(partial(work, rewriting)),
        options,
        settings={
            "command": "reorder",
            "by": by,
            "descending": bool(descending) or None,
            "seed": seed,
            "token_id": token_id,
            "seq_len": seq_len,
        },
        vocabulary=vocabulary,
        named_split=split is not None,
        shard_tokens=shard_tokens,
        spill_dir=spill_dir,
    )


@dataclass(frozen=True)
class _DocumentSort:
    source: Dataset
    seq_len: int | None
    scorer: DocumentScorer
    descending: bool
    shard_tokens: int

    def run(self, rewriting: RewriteJob) -> ShardContent:
        """Spill the sorted spans, and return the function that merges them into a shard."""
        spans = rewriting.spans(self.source)
        sort = PartitionedSort(
            folder=rewriting.spill / "sort",
            runs=len(spans),
            partitions=len(spans),
            empty=Records([np.empty(0, np.complex128)], self._no_documents()),
        )
        if not sort.is_spilled():
            samples = rewriting.job.map("Scoring", self._sample, spans, rewriting.size)
            keys = np.sort(np.concatenate([sample for _, sample in samples]))
            first_keys = keys[np.arange(1, len(spans)) * len(keys) // len(spans)]
            # Consecutive runs may be joined. If they lie far apart in the input, they have few
            # documents for any one shard, even where the input is sorted already.
            stride = math.isqrt(len(spans))
            runs = [span for first in range(stride) for span in spans[first::stride]]
            make_run = partial(self._sorted_run, runs, first_keys)
            size = rewriting.size(range(self.source.num_tokens))
            sort.spill_runs(rewriting.job, "Sorting", make_run, size)
        return partial(self._shard, sort)

    def _sample(self, span: range) -> Keys:
        """The keys at random tokens, so that the shards get equal numbers of tokens."""
        documents, keys = self._read(span)
        count = -(-len(documents.tokens) * _SAMPLES_IN_A_SHARD // self.shard_tokens)
        draws = hashes(key_for(span.start, "reorder samples"), np.arange(count))
        offsets = (draws % np.uint64(max(len(documents.tokens), 1))).view(np.int64)
        return keys[np.cumsum(documents.lengths).searchsorted(offsets, side="right")]

    def _sorted_run(self, spans: Sequence[range], first_keys: Keys, run: int) -> Run:
        documents, keys = self._read(spans[run])
        records = Records([keys], documents).take(np.argsort(keys.real, kind="stable"))
        return Run(records, records.arrays[0].searchsorted(first_keys))

    def _shard(self, sort: PartitionedSort, span: range, _: Counter[str]) -> Iterator[Documents]:
        """The documents of the shard that takes the place of a span."""
        records = sort.read(span.start // self.shard_tokens)
        records = records.take(np.argsort(records.arrays[0], kind="stable"))
        if records.documents:
            yield records.documents

    def _read(self, span: range) -> tuple[Documents, Keys]:
        """The documents that begin in a span, and their keys."""
        batch = next(read_with_attributes(self.source, span, self.seq_len, len(span)), None)
        if batch is None:
            return self._no_documents(), np.empty(0, np.complex128)
        keys = np.empty(len(batch.documents), np.complex128)
        keys.real = -self.scorer(batch) if self.descending else self.scorer(batch)
        keys.imag = batch.first + np.arange(len(keys))
        if self.seq_len:  # anywhere but last, a short row would shift all the rows after it
            keys.real[batch.documents.lengths < self.seq_len] = np.inf
        return batch.documents, keys

    def _no_documents(self) -> Documents:
        columns = list(self.source.columns)
        if self.source.attributes.stored_names:
            columns.append(ATTRIBUTES)
        return Documents.empty(self.source.vocabulary.dtype, columns)
