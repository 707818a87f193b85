"""`reorder`: a cache with its documents, or rows, sorted by a key.

It is a sample sort, which reads the input only from front to back and holds one shard at a time.
A sample of the keys says where each new shard begins. Each span of the input is sorted and
spilled as a slice for each shard, and each shard merges its slices.

That is a slice for every pair of shards. With many shards, spans are therefore cut only into bands
of shards. One more pass joins each band's slices from a group of spans, and cuts those by shard.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Literal, TypeAlias, Unpack

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenmill.cache.cache import Cache, open_dataset
from tokenmill.cache.commits import CommitRecord
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.documents import ATTRIBUTES, Column, Documents
from tokenmill.errors import TokenmillError, one_of, whole_number
from tokenmill.option_names import option
from tokenmill.prepare.jobs.options import JobKeywords, JobOptions, job_function
from tokenmill.prepare.jobs.reading import read_with_attributes
from tokenmill.prepare.jobs.rewriting import RewriteJob, copies, rewrite
from tokenmill.prepare.jobs.spill import SpillFolder
from tokenmill.prepare.reorder.scores import KEYS, DocumentScorer, counted_id, make_scorer
from tokenmill.randomness import hashes, key_for
from tokenmill.storage.folder import Location, StorageOptions
from tokenmill.storage.locations import open_folder

# The score and the document's number. NumPy orders complex numbers by one part, then the other.
Keys: TypeAlias = NDArray[np.complex128]

_SAMPLES_IN_A_SHARD = 128
_MANY_SHARDS = 256


@job_function
def reorder(
    cache: Cache | Location,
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
        cache: The cache to read, or its folder or URL. It is never changed.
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
    one_of("by", by, KEYS)
    if by == "random":
        seed = whole_number("seed", 0 if seed is None else seed, least=0)
    elif seed is not None:
        raise TokenmillError(f"{option('seed')} is only for {option('by', 'random')}.")
    source = open_dataset(cache, split, storage_options, attributes_dir, where)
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
        sorter = _SampleSort(
            cache=source,
            columns=(*source.columns, *[ATTRIBUTES] * bool(source.attributes.stored_names)),
            seq_len=seq_len,
            scorer=make_scorer(rewriting, source, by, seed, token_id),
            descending=bool(descending),
            spill=rewriting.spill,
            shard_tokens=rewriting.shard_tokens,
        )
        sorter.partition(rewriting)
        splits = {source: sorter.merge, **copies(rewriting.other_splits, seq_len)}
        return rewriting.write("Writing", splits), source.manifest.dropped

    return rewrite(
        source,
        open_folder(out, storage_options),
        work,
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


@dataclass(frozen=True, kw_only=True)
class _SampleSort:
    cache: Dataset
    columns: tuple[Column, ...]
    seq_len: int | None
    scorer: DocumentScorer
    descending: bool
    spill: SpillFolder
    shard_tokens: int

    @property
    def _shards(self) -> int:
        return -(-self.cache.num_tokens // self.shard_tokens)

    @property
    def _band(self) -> int:
        """The shards in a band, and the number of groups of spans."""
        return math.isqrt(self._shards) if self._shards > _MANY_SHARDS else 1

    def partition(self, rewriting: RewriteJob) -> None:
        """Sort and spill whatever is not spilled yet."""
        spans, job, band = rewriting.spans(self.cache), rewriting.job, self._band
        by_span = {str(span.start) for span in spans}
        parts = [(group, first) for first in range(0, len(spans), band) for group in range(band)]
        if self.spill.names() >= (by_span if band == 1 else set(map(_name, parts))):
            return
        samples = job.map("Scoring", self._sample, spans, rewriting.size)
        keys = np.sort(np.concatenate([sample for _, sample in samples]))
        firsts = keys[np.arange(1, len(spans)) * len(keys) // len(spans)]
        spill = partial(self._spill_span, firsts[band - 1 :: band])
        job.run("Sorting", spill, spans, rewriting.size, lambda s: self._spilled(str(s.start)))
        if band > 1:
            size = rewriting.size(range(self.cache.num_tokens)) // len(parts)
            spill_part = partial(self._spill_part, firsts)
            job.run(
                "Regrouping", spill_part, parts, lambda _: size, lambda p: self._spilled(_name(p))
            )
            self.spill.delete(by_span)

    def _spilled(self, name: str) -> bool | None:
        return (self.spill.path / name).exists() or None

    def merge(self, span: range, _: Counter[str]) -> Iterator[Documents]:
        """The documents of the shard that takes the place of a span."""
        shard, band = span.start // self.shard_tokens, self._band
        if band == 1:
            documents, _keys = self._merged(map(str, self._starts), shard)
        else:
            names = (_name((group, shard - shard % band)) for group in range(band))
            documents, _keys = self._merged(names, shard % band)
        if len(documents):
            yield documents

    @property
    def _starts(self) -> range:
        return range(0, self.cache.num_tokens, self.shard_tokens)

    def _merged(self, names: Iterable[str], index: int) -> tuple[Documents, Keys]:
        """One slice of each of some spill files, in order."""
        dtype = self.cache.manifest.vocabulary.dtype
        types = [np.complex128, *Documents.array_types(dtype, self.columns)]
        slices = [self.spill.read(name, index * len(types), types) for name in names]
        keys = np.concatenate([each[0] for each in slices])
        documents = Documents.concatenate(
            [Documents.from_arrays(each[1:], self.columns) for each in slices]
        )
        del slices
        order = np.argsort(keys, kind="stable")
        return documents.take(order) if len(order) else documents, keys[order]

    def _sample(self, span: range) -> Keys:
        """The keys at random tokens, so that the shards get equal shares of tokens."""
        documents, keys = self._read(span)
        count = -(-len(documents.tokens) * _SAMPLES_IN_A_SHARD // self.shard_tokens)
        draws = hashes(key_for(span.start, "reorder samples"), np.arange(count))
        offsets = (draws % np.uint64(max(len(documents.tokens), 1))).view(np.int64)
        return keys[np.cumsum(documents.lengths).searchsorted(offsets, side="right")]

    def _spill_span(self, firsts: Keys, span: range) -> None:
        documents, keys = self._read(span)
        order = np.argsort(keys.real, kind="stable")
        documents, keys = documents.take(order), keys[order]
        self._spill(str(span.start), documents, keys, firsts)

    def _spill_part(self, firsts: Keys, part: tuple[int, int]) -> None:
        """A group's spans lie far apart, so that a sorted input also gives small parts."""
        (group, first), band = part, self._band
        documents, keys = self._merged(map(str, self._starts[group::band]), first // band)
        self._spill(_name(part), documents, keys, firsts[first : first + band - 1])

    def _spill(self, name: str, documents: Documents, keys: Keys, firsts: Keys) -> None:
        arrays: list[NDArray[Any]] = []
        for low, high in pairwise([0, *keys.searchsorted(firsts), len(keys)]):
            arrays += [keys[low:high], *documents[low:high].arrays(self.columns)]
        self.spill.write(name, arrays)

    def _read(self, span: range) -> tuple[Documents, Keys]:
        batch = next(read_with_attributes(self.cache, span, self.seq_len, len(span)), None)
        if batch is None:
            manifest = self.cache.manifest
            nothing = Documents.empty(manifest.vocabulary.dtype, self.columns)
            return nothing, np.empty(0, np.complex128)
        keys = np.empty(len(batch.documents), np.complex128)
        keys.real = -self.scorer(batch) if self.descending else self.scorer(batch)
        keys.imag = batch.first + np.arange(len(keys))
        if self.seq_len:  # anywhere but last, a short row would shift all the rows after it
            keys.real[batch.documents.lengths < self.seq_len] = np.inf
        return batch.documents, keys


def _name(part: tuple[int, int]) -> str:
    return "group-{}-from-{}".format(*part)
