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
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import msgspec
import numpy as np

from tokenmill.cache.documents import Documents
from tokenmill.cache.draft import Draft
from tokenmill.cache.manifest import Manifest, read_manifest
from tokenmill.cache.reader import Cache, reader_of
from tokenmill.cache.receipts import Receipt
from tokenmill.errors import TokenmillError, warn, whole_number
from tokenmill.prepare.jobs.executors.base import usable_cores, worker_count
from tokenmill.prepare.rewrite.cutting import Cutter
from tokenmill.prepare.rewrite.hashing import WholeDocuments, Windows
from tokenmill.prepare.rewrite.inputs import open_input, other_splits
from tokenmill.prepare.rewrite.intervals import Mask
from tokenmill.prepare.rewrite.job import rewrite
from tokenmill.prepare.rewrite.reading import Reader
from tokenmill.prepare.rewrite.search import MOST_WIDTH, Found, Search
from tokenmill.prepare.rewrite.workshop import Output, Workshop, copied
from tokenmill.storage.folder import Location, StorageOptions
from tokenmill.storage.local import LocalFolder
from tokenmill.storage.locations import open_folder

_SIZE = re.compile(r"(\d+\.?\d*) *(?:([kmgt])(i?))?b?", re.IGNORECASE)
_MEMORY_FOR_A_WORKER = 125 * 10**6  # by default, no worker starts with less


def dedup(
    cache: Cache | Location,
    out: Location,
    *,
    min_span: int | None = None,
    against: Cache | Location | Sequence[Cache | Location] | None = None,
    against_splits: bool = False,
    split: str | None = None,
    memory: int | str = "1GB",
    spill_dir: Location | None = None,
    overwrite: bool = False,
    shard_tokens: int | None = None,
    workers: int | None = None,
    storage_options: StorageOptions = None,
    progress: bool = True,
) -> Cache:
    """Write a cache without one split's duplicate documents, and return that split.

    The first copy stays, and the other splits are copied as they are. A finished output is
    reused, and an unfinished one is continued.

    Args:
        cache: The cache to read, or its folder or URL. It is never changed.
        out: The new cache's folder or URL.
        min_span: Also cut out each span of at least this many tokens that has occurred before.
        against: Evaluation caches. The documents and spans that occur in them are removed too.
            A path stands for all its splits, and a `Cache` for its own.
        against_splits: The same, for the cache's other splits.
        split: The split to clean. By default the `Cache`'s own, or `train`, or the only one.
        memory: What all the workers may use for sorting, in bytes or as "4GB". The rest spills.
        spill_dir: A local folder to spill to. By default `out`, or if that is a URL, the user's
            cache directory.
        overwrite: Replace an output that differs or is damaged.
        shard_tokens: Tokens read for each shard. It changes no batch.
        workers: How many processes to use. By default one a core, as far as `memory` goes.
        storage_options: fsspec's options for all the caches.
        progress: Show progress on standard error.
    """
    if (
        min_span is not None
        and (min_span := whole_number("min_span", min_span, least=1)) > MOST_WIDTH
    ):
        raise TokenmillError(f"min_span can be at most {MOST_WIDTH:,} tokens, not {min_span:,}.")
    budget = _bytes(memory)
    if workers is None:
        workers = min(usable_cores(), max(budget // _MEMORY_FOR_A_WORKER, 1))
    source = open_input(cache, split, storage_options)
    evaluation = _evaluation_splits(against, source, storage_options)
    if against_splits and len(source.splits) == 1:
        raise TokenmillError(
            f"The cache at {reader_of(source).folder.location} has no split but {source.split!r}. "
            "Leave out --against-splits, or name an evaluation cache with --against."
        )
    held_out = evaluation + (other_splits(source) if against_splits else [])
    return rewrite(
        source,
        out,
        _Passes(source, held_out, min_span, budget // worker_count(workers)),
        settings={
            "command": "dedup",
            "min_span": min_span,
            "against": [each.fingerprint for each in evaluation] or None,
            "against_splits": bool(against_splits) or None,
        },
        vocabulary=reader_of(source).vocabulary,
        also_read=evaluation,
        overwrite=overwrite,
        shard_tokens=shard_tokens,
        workers=workers,
        spill_dir=spill_dir,
        storage_options=storage_options,
        progress=progress,
    )


@dataclass(frozen=True)
class _Passes:
    source: Cache
    held_out: list[Cache]
    min_span: int | None
    memory: int

    def __call__(self, shop: Workshop) -> tuple[list[Receipt], Mapping[str, int]]:
        cache = self.source
        if self.min_span:
            cache = self._cut(shop, cache, self.min_span, join=True)
            if cache.num_tokens < self.source.num_tokens:
                cache = self._cut(shop, cache, self.min_span, join=False)
        remover = _Remover(cache, self._duplicates(cache).run(shop, "documents"))
        outputs = [Output(cache, remover), *map(copied, other_splits(self.source))]
        receipts = self._checked(shop, shop.write("Writing", shop.draft, outputs))
        return receipts, reader_of(cache).manifest.dropped

    def _cut(self, shop: Workshop, cache: Cache, width: int, *, join: bool) -> Cache:
        name = "joined" if join else "divided"
        plan = msgspec.structs.replace(shop.draft.plan, tokenizer={})
        draft = Draft(LocalFolder((shop.spill / name).path), plan)

        def make(_: bool) -> Manifest:
            search = Search(Windows(self._dtype, width), cache, self.held_out, self.memory)
            remover = _Remover(
                cache,
                self._duplicates(cache).run(shop, f"{name}-documents") if join else None,
                search.run(shop, f"{name}-spans"),
                Cutter(vocabulary=plan.vocabulary, character_starts=self._starts, join=join),
            )
            receipts = self._checked(shop, shop.write("Cutting", draft, [Output(cache, remover)]))
            return draft.finish(receipts, {}, dropped=reader_of(cache).manifest.dropped)

        return Cache(draft.folder, draft.make(make, overwrite=True), cache.split)

    def _duplicates(self, cache: Cache) -> Search:
        return Search(WholeDocuments(self._dtype), cache, self.held_out, self.memory)

    def _checked(self, shop: Workshop, receipts: list[Receipt]) -> list[Receipt]:
        if not any(self.source.split in receipt.shards for receipt in receipts):
            shop.spill.clear()
            raise TokenmillError(
                f"Nothing is left of the split {self.source.split!r}: all of it occurs in the "
                "held-out text. Check that --against does not name the training text itself, "
                "or raise --min-span."
            )
        return receipts

    @cached_property
    def _dtype(self) -> np.dtype[np.uint16] | np.dtype[np.uint32]:
        """One type for all the caches, so that equal ids hash alike."""
        widest = max((self.source, *self.held_out), key=lambda cache: cache.vocab_size)
        return reader_of(widest).vocabulary.dtype

    @cached_property
    def _starts(self) -> Mask | None:
        if reader_of(self.source).tokenizer_files:
            return reader_of(self.source).tokenizer.character_starts()
        warn(
            "The cache has no tokenizer, so a cut may fall inside a character that takes several "
            "tokens. To rule that out, make the cache with --tokenizer."
        )
        return None


@dataclass(frozen=True)
class _Remover:
    cache: Cache
    duplicates: Found | None
    spans: Found | None = None
    cutter: Cutter | None = None

    def __call__(self, start: int, stop: int, dropped: Counter[str]) -> Iterator[Documents]:
        for whole, first, offset in Reader(self.cache).batches(start, stop):
            kept = np.ones(len(whole), bool)
            if self.duplicates:
                found = self.duplicates.within(first, first + len(whole))
                for kind, marked in zip(("duplicate", "held-out"), found, strict=True):
                    dropped[f"{kind} documents"] += int(marked.sum())
                    dropped[f"tokens in {kind} documents"] += int(whole.lengths[marked].sum())
                    kept &= ~marked
            documents = whole.where(kept)
            if self.spans and self.cutter:
                own = slice(None) if kept.all() else kept.repeat(whole.lengths)
                repeated, held_out = self.spans.within(offset, offset + len(whole.tokens))
                documents = self.cutter.cut(documents, repeated[own], held_out[own], dropped)
            yield documents


def _evaluation_splits(
    against: Cache | Location | Sequence[Cache | Location] | None,
    source: Cache,
    storage_options: StorageOptions,
) -> list[Cache]:
    splits = []
    several = isinstance(against, Sequence) and not isinstance(against, str)
    for each in cast(Sequence[Cache | Location | None], against if several else [against]):
        if isinstance(each, Cache):
            splits.append(each)
        elif each is not None:
            folder = open_folder(each, storage_options)
            manifest = read_manifest(folder)
            splits += [Cache(folder, manifest, name) for name in manifest.splits]
    for cache in splits:
        digests = {reader_of(each).vocabulary.digest for each in (source, cache)} - {None}
        if len(digests) > 1:
            raise TokenmillError(
                f"The cache at {reader_of(cache).folder.location} has another tokenizer, so its "
                "ids cannot be compared. Build it with "
                f"--tokenizer {reader_of(source).folder.location}."
            )
    # Spill files are numbered in this order, which a rerun must find again.
    return sorted(splits, key=lambda cache: cache.fingerprint)


def _bytes(memory: int | str) -> int:
    if not isinstance(memory, str):
        return whole_number("memory", memory, least=1)
    if not (match := _SIZE.fullmatch(memory.strip())):
        raise TokenmillError(f"memory must be a size such as 500MB or 4GB, not {memory!r}.")
    number, prefix, binary = match.groups()
    power = " kmgt".index((prefix or " ").lower())
    return int(float(number) * (1024 if binary else 1000) ** power)
