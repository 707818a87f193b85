"""`reorder`: a cache with its documents, or rows, sorted by a key.

It is a sample sort, which reads the input only from front to back and holds one shard at a time.
A sample of the keys says where each new shard begins. Each stretch of the input is sorted and
spilled as a slice for each shard, and each shard merges its slices.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Literal, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenmill.cache.documents import Documents
from tokenmill.cache.reader import Cache, reader_of
from tokenmill.cache.receipts import Receipt
from tokenmill.errors import TokenmillError, one_of, whole_number
from tokenmill.prepare.jobs.progress import Advance
from tokenmill.prepare.rewrite.inputs import open_input, other_splits
from tokenmill.prepare.rewrite.job import rewrite
from tokenmill.prepare.rewrite.reading import Reader
from tokenmill.prepare.rewrite.scores import KEYS, Scorer, counted_id, make_scorer
from tokenmill.prepare.rewrite.spill import Spill
from tokenmill.prepare.rewrite.workshop import Output, Workshop, copied
from tokenmill.randomness import hashes, key_for
from tokenmill.storage.folder import Location, StorageOptions

# The score and the document's number. NumPy orders complex numbers by one part, then the other.
Keys: TypeAlias = NDArray[np.complex128]

_SAMPLES_IN_A_SHARD = 128


def reorder(
    cache: Cache | Location,
    out: Location,
    *,
    by: Literal["random", "length", "characters", "unigram", "count"],
    descending: bool = False,
    seed: int | None = None,
    token: str | None = None,
    token_id: int | None = None,
    seq_len: int | None = None,
    split: str | None = None,
    spill_dir: Location | None = None,
    overwrite: bool = False,
    shard_tokens: int | None = None,
    workers: int | None = None,
    storage_options: StorageOptions = None,
    progress: bool = True,
) -> Cache:
    """Write a cache with one split's documents sorted, and return that split.

    Equal keys keep their order. A loader with `shuffle=False` reads the result as a curriculum.
    A finished output is reused, and an unfinished one is continued.

    Args:
        cache: The cache to read, or its folder or URL. It is never changed.
        out: The new cache's folder or URL.
        by: The key: `random`, `length` in tokens, `characters`, `unigram` (the mean log-probability
            of a document's tokens, by their counts in the split) or the `count` of one token.
        descending: Put the largest key first.
        seed: For `random`. By default 0.
        token: For `count`: the token's text.
        token_id: For `count`: the token's id, in place of its text.
        seq_len: First cut each split's stream of tokens into documents of this length, so that
            rows are ordered. Each has its first piece's origin, and a short last row stays last.
        split: The split to sort. By default the `Cache`'s own, or `train`, or the only one.
        spill_dir: A local folder for one more copy of the split. By default `out`, or if that is
            a URL, the user's cache directory.
        overwrite: Replace an output that differs or is damaged.
        shard_tokens: About how many tokens a shard has. It changes no batch.
        workers: How many processes to use. By default, one for each usable core.
        storage_options: fsspec's options for both caches.
        progress: Show progress on standard error.
    """
    one_of("by", by, KEYS)
    if by == "random":
        seed = whole_number("seed", 0 if seed is None else seed, least=0)
    elif seed is not None:
        raise TokenmillError("--seed is only for --by random.")
    source = open_input(cache, split, storage_options)
    if by == "count":
        token_id = counted_id(source, token, token_id)
    elif token is not None or token_id is not None:
        raise TokenmillError("--token and --token-id are only for --by count.")
    vocabulary = reader_of(source).vocabulary
    if by == "characters" and not reader_of(source).tokenizer_files:
        raise TokenmillError(
            "The cache has no tokenizer to count characters with. Use --by length."
        )
    if seq_len is not None:
        seq_len = whole_number("seq_len", seq_len, least=1)
        if by == "length":
            raise TokenmillError("With --seq-len, all rows are equally long. Use --by characters.")
        vocabulary = msgspec.structs.replace(vocabulary, before=(), after=())

    def work(shop: Workshop) -> tuple[list[Receipt], Mapping[str, int]]:
        sorter = _Sorter(
            cache=source,
            seq_len=seq_len,
            scorer=make_scorer(shop, source, by, seed, token_id),
            descending=bool(descending),
            spill=shop.spill,
            shard_tokens=shop.shard_tokens,
        )
        sorter.deal(shop)
        others = [copied(other, seq_len) for other in other_splits(source)]
        receipts = shop.write("Writing", shop.draft, [Output(source, sorter.merge), *others])
        return receipts, reader_of(source).manifest.dropped

    return rewrite(
        source,
        out,
        work,
        settings={
            "command": "reorder",
            "by": by,
            "descending": bool(descending) or None,
            "seed": seed,
            "token_id": token_id,
            "seq_len": seq_len,
        },
        vocabulary=vocabulary,
        overwrite=overwrite,
        shard_tokens=shard_tokens,
        workers=workers,
        spill_dir=spill_dir,
        storage_options=storage_options,
        progress=progress,
    )


@dataclass(frozen=True, kw_only=True)
class _Sorter:
    cache: Cache
    seq_len: int | None
    scorer: Scorer
    descending: bool
    spill: Spill
    shard_tokens: int

    def deal(self, shop: Workshop) -> None:
        """Spill each stretch of the input that is not spilled yet."""
        starts, present = range(0, self.cache.num_tokens, self.shard_tokens), self.spill.names()
        if not (missing := [start for start in starts if str(start) not in present]):
            return
        total = self.cache.num_tokens * reader_of(self.cache).vocabulary.dtype.itemsize
        samples = []
        with shop.progress("Scoring", total) as progress:
            for sample in shop.map(self._sample, starts):
                samples.append(sample)
                progress.update(Advance("all", total * len(samples) // len(starts)))
        keys = np.sort(np.concatenate(samples))
        firsts = keys[np.arange(1, len(starts)) * len(keys) // len(starts)]
        with shop.progress("Sorting", total) as progress:
            kept = len(starts) - len(missing)
            for done, _ in enumerate(shop.map(partial(self._spill, firsts), missing), kept + 1):
                shares = (total * count // len(starts) for count in (done, 0, kept))
                progress.update(Advance("all", *shares))

    def merge(self, start: int, _: int, __: Counter[str]) -> Iterator[Documents]:
        """The documents of the shard that takes the place of the stretch at `start`."""
        manifest = reader_of(self.cache).manifest
        types = [np.complex128, *Documents.array_types(manifest.vocabulary.dtype, manifest.columns)]
        slices = [
            self.spill.read(str(stretch), start // self.shard_tokens * len(types), types)
            for stretch in range(0, self.cache.num_tokens, self.shard_tokens)
        ]
        keys = np.concatenate([each[0] for each in slices])
        documents = Documents.concatenate(
            [Documents.from_arrays(each[1:], manifest.columns) for each in slices]
        )
        del slices
        if len(documents):
            yield documents.take(np.argsort(keys, kind="stable"))

    def _sample(self, start: int) -> Keys:
        """The keys at random tokens, so that the shards get equal shares of tokens."""
        documents, keys = self._read(start)
        count = -(-len(documents.tokens) * _SAMPLES_IN_A_SHARD // self.shard_tokens)
        draws = hashes(key_for(start, "reorder samples"), np.arange(count))
        offsets = (draws % np.uint64(max(len(documents.tokens), 1))).view(np.int64)
        return keys[np.cumsum(documents.lengths).searchsorted(offsets, side="right")]

    def _spill(self, firsts: Keys, start: int) -> None:
        documents, keys = self._read(start)
        order = np.argsort(keys.real, kind="stable")
        documents, keys = documents.take(order), keys[order]
        columns = reader_of(self.cache).manifest.columns
        arrays: list[NDArray[Any]] = []
        for low, high in pairwise([0, *keys.searchsorted(firsts), len(keys)]):
            arrays += [keys[low:high], *documents[low:high].arrays(columns)]
        self.spill.write(str(start), arrays)

    def _read(self, start: int) -> tuple[Documents, Keys]:
        batch = Reader(self.cache, self.seq_len).batch(start, start + self.shard_tokens)
        if batch is None:
            manifest = reader_of(self.cache).manifest
            nothing = Documents.empty(manifest.vocabulary.dtype, manifest.columns)
            return nothing, np.empty(0, np.complex128)
        keys = np.empty(len(batch.documents), np.complex128)
        keys.real = -self.scorer(batch) if self.descending else self.scorer(batch)
        keys.imag = batch.first + np.arange(len(keys))
        if self.seq_len:  # anywhere but last, a short row would shift all the rows after it
            keys.real[batch.documents.lengths < self.seq_len] = np.inf
        return batch.documents, keys
