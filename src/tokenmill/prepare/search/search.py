"""`search`: every place where a cache's text has a phrase."""

from collections.abc import Generator
from contextlib import closing
from functools import lru_cache, partial
from itertools import chain, islice
from typing import Literal, NamedTuple

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.cache.reader import Cache, CacheReader, open_reader
from tokenmill.errors import TokenmillError, check_types, warn, whole_number
from tokenmill.prepare.annotate.decoding import decoder_for
from tokenmill.prepare.jobs.executors.base import emit
from tokenmill.prepare.jobs.job import Job
from tokenmill.prepare.jobs.options import JobOptions
from tokenmill.prepare.jobs.progress import ProgressEvent
from tokenmill.prepare.jobs.reading import read_in_blocks
from tokenmill.prepare.keywords import from_keywords
from tokenmill.prepare.search.matching import PhraseMatcher
from tokenmill.storage.folder import Location, StorageOptions

_UNIT_TOKENS = 2**24
_TOKENS_FOR_A_WORKER = 2**27  # one process searches fewer before another has started

_matcher = lru_cache(1)(PhraseMatcher)


class Hit(NamedTuple):
    """A place where a phrase is: within the ids `cache[document][start : start + length]`."""

    document: int
    """Its number in the cache, even if a view was searched."""
    start: int
    length: int


def search(
    cache: Cache | Location,
    phrase: str | bytes,
    *,
    limit: int | None = None,
    split: str | None = None,
    workers: int | None = None,
    executor: Literal["local", "ray"] = "local",
    ray_address: str | None = None,
    storage_options: StorageOptions = None,
    progress: bool = False,
) -> list[Hit]:
    """Find a phrase in the decoded text, wherever the token boundaries fall. It needs no index.

    Each hit has a `document`, and the `start` and `length` of the tokens that hold the phrase,
    which `Loader.find` takes. Hits are in the cache's order, and may overlap.

    Args:
        cache: A cache or a view, or a cache's path or URL.
        phrase: The exact text, with its case and spacing; or its UTF-8 bytes.
        limit: Stop after this many hits.
        split: The split to search, when `cache` is a path or URL.
        workers: How many processes to use. By default one a core, if there is work for them.
        executor: Run on this machine, or on Ray.
        ray_address: The Ray cluster, as for `build`.
        storage_options: fsspec's options for a URL.
        progress: Show progress on standard error.
    """
    check_types(search, locals())
    options, wanted = from_keywords(JobOptions, locals()), _as_bytes(phrase)
    limit = limit if limit is None else whole_number("limit", limit, least=1)
    reader = open_reader(cache, split, storage_options)
    _ = reader.tokenizer  # refuses a cache that has none
    most = workers or reader.num_tokens // _TOKENS_FOR_A_WORKER
    job = Job(options, most_workers=most, preload=__name__)
    with job, closing(_in_order(job, reader, wanted, limit)) as found:
        hits = list(islice(found, limit))
    if not hits and isinstance(phrase, str):
        _warn_if_changed(reader, phrase)
    return hits


def _as_bytes(phrase: object) -> bytes:
    if not isinstance(phrase, str | bytes) or not phrase:
        raise TokenmillError(f"The phrase must be a string that is not empty, not {phrase!r:.60}.")
    try:
        return phrase if isinstance(phrase, bytes) else phrase.encode()
    except UnicodeEncodeError:
        raise TokenmillError(
            f"The phrase {phrase!r:.60} is not valid Unicode. Give it in UTF-8."
        ) from None


def _in_order(
    job: Job, reader: CacheReader, phrase: bytes, limit: int | None
) -> Generator[Hit, None, None]:
    tokens, itemsize = range(reader.num_tokens), reader.vocabulary.dtype.itemsize
    spans = [tokens[start : start + _UNIT_TOKENS] for start in tokens[::_UNIT_TOKENS]]
    has_copies = reader.distinct_documents < reader.num_documents
    function = partial(_search_span, reader, phrase, None if has_copies else limit)
    waiting, due, latest = dict[int, Ints](), 0, (-1, -1)
    for number, found in job.map("Searching", function, spans, lambda s: len(s) * itemsize):
        waiting[number] = found
        while due in waiting:
            rows, due = waiting.pop(due), due + 1
            documents = reader.store.numbers(rows[:, 0]).tolist()
            for document, (place, start, length) in zip(documents, rows.tolist(), strict=True):
                if document > latest[0] or place == latest[1]:  # or it is a view's further copy
                    latest = document, place
                    yield Hit(document, start, length)


def _search_span(reader: CacheReader, phrase: bytes, limit: int | None, span: range) -> Ints:
    """A row for each hit, with its document's place in the view."""
    matcher, found, count = _matcher(decoder_for(reader), phrase), [np.empty((0, 3), np.int64)], 0
    for documents, first, _ in read_in_blocks(reader, span):
        hits = np.fromiter(chain.from_iterable(matcher.find(documents)), np.int64).reshape(-1, 3)
        hits[:, 0] += first
        found.append(hits)
        emit(ProgressEvent(documents.tokens.nbytes, len(documents.tokens)))
        if limit is not None and (count := count + len(hits)) >= limit:
            break
    return np.concatenate(found)


def _warn_if_changed(reader: CacheReader, phrase: str) -> None:
    """Finding nothing must not pass for proof, if the tokenizer would not have kept the phrase."""
    encode = reader.tokenizer.backend.reference_engine(frozenset(), parallel=False)
    kept = reader.tokenizer.decode(encode([phrase])[0])
    if kept.strip() != phrase.strip():
        warn(
            f"This cache's tokenizer turns {phrase!r:.200} into {kept!r:.200}, and only the "
            "decoded text can be searched. Search for that."
        )
