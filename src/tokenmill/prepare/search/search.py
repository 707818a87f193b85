"""`search`: every place where a cache's text has a phrase."""

from collections.abc import Generator, Sequence
from contextlib import closing
from functools import lru_cache, partial
from itertools import chain, islice
from typing import NamedTuple, Self, Unpack

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.cache.cache import Cache, CacheSource, open_dataset, open_splits
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.documents import Documents
from tokenmill.errors import TokenmillError, whole_number
from tokenmill.prepare.cleaning.transforms import TRANSFORMS
from tokenmill.prepare.jobs.executors.base import emit
from tokenmill.prepare.jobs.job import Job
from tokenmill.prepare.jobs.options import JobOptions, WorkerKeywords, job_function
from tokenmill.prepare.jobs.progress import ProgressEvent
from tokenmill.prepare.jobs.reading import read_in_blocks
from tokenmill.prepare.search.matching import PhraseMatcher
from tokenmill.storage.folder import StorageOptions
from tokenmill.tokenization.backends.backend import Engine
from tokenmill.tokenization.decoder import decoder_for
from tokenmill.tokenization.tokenizer import Tokenizer
from tokenmill.tokenization.vocabulary import Vocabulary

_UNIT_TOKENS = 2**24
_TOKENS_FOR_A_WORKER = 2**27  # one process searches fewer before another has started

_matcher = lru_cache(2)(PhraseMatcher)


class _Place(NamedTuple):
    document: int
    start: int
    length: int


class Hit(_Place):
    """A place where a phrase is: within the ids `cache[document][start : start + length]`.

    It unpacks as those three numbers.

    Attributes:
        document (int): Its number in its split, even if a view was searched.
        start (int): The first token that holds some of the phrase.
        length (int): How many tokens do.
        split (str | None): The split that it was found in.
        cache (str | None): That split's fingerprint, by which `Exclude` knows whose number it is.
    """

    split: str | None = None
    cache: str | None = None

    def __new__(
        cls,
        document: int,
        start: int,
        length: int,
        *,
        split: str | None = None,
        cache: str | None = None,
    ) -> Self:
        hit = super().__new__(cls, document, start, length)
        hit.split, hit.cache = split, cache
        return hit

    def __repr__(self) -> str:
        return f"{super().__repr__().removesuffix(')')}, split={self.split!r})"


@job_function
def search(
    cache: CacheSource,
    phrase: str | bytes,
    *,
    limit: int | None = None,
    split: str | None = None,
    storage_options: StorageOptions = None,
    progress: bool = False,
    **job: Unpack[WorkerKeywords],
) -> list[Hit]:
    """Find a phrase in the decoded text, wherever the token boundaries fall. It needs no index.

    Each hit has a `split`, a `document`, and the `start` and `length` of the tokens that hold the
    phrase, which `Loader.find` takes. Hits are in the cache's order, with those of `train` first,
    and may overlap. No hit spans two documents. Special tokens inside a document match as they are
    spelled, and those around it are no part of its text.

    Args:
        cache: An open cache, view or union, for that split; or paths, URLs or globs, for all
            their splits. Several are searched as their union.
        phrase: The text, or its UTF-8 bytes. Case and spacing count, if the tokenizer keeps them.
        limit: Stop after this many hits.
        split: The one split to search.
        storage_options: fsspec's options for a URL.
        progress: Show progress on standard error.
        **job: `workers`, `executor` and `ray_address`.
    """
    options, wanted = JobOptions(progress=progress, **job), _as_bytes(phrase)
    limit = limit if limit is None else whole_number("limit", limit, least=1)
    readers = [each.without_erased for each in _splits_to_search(cache, split, storage_options)]
    forms, refusal = [wanted], None
    for steps in _cleanings(readers):
        more, problem = _forms(_as_cleaned(wanted, steps), readers[0].tokenizer)
        forms, refusal = list(dict.fromkeys([*forms, *more])), refusal or problem
    most = options.workers or sum(reader.num_tokens for reader in readers) // _TOKENS_FOR_A_WORKER
    hits: list[Hit] = []
    with Job(options, most_workers=most, preload=__name__) as running:
        for reader in readers:
            room = None if limit is None else limit - len(hits)
            with closing(_in_order(running, reader, forms, room)) as found:
                hits += islice(found, room)
    if refusal and not hits:
        raise TokenmillError(refusal)
    return hits


def _splits_to_search(
    cache: CacheSource, split: str | None, storage_options: StorageOptions
) -> list[Dataset]:
    """Paths stand for all their splits, with `train` first. An open cache stands for its own."""
    members = cache if isinstance(cache, list | tuple) else [cache]
    if split is not None or not members or any(isinstance(each, Cache) for each in members):
        return [open_dataset(cache, split, storage_options)]
    names = {each.split for each in open_splits(cache, storage_options)}
    ordered = sorted(names, key=lambda name: (name != "train", name))
    return [open_dataset(cache, name, storage_options) for name in ordered]


def _cleanings(readers: Sequence[Dataset]) -> list[tuple[str, ...]]:
    """Each distinct list of cleaning steps that the documents were built with."""
    parts = (part for reader in readers for part in reader.parts)
    return sorted({steps for part in parts for steps in part.manifest.cleanings()})


def _as_bytes(phrase: object) -> bytes:
    if not isinstance(phrase, str | bytes) or not phrase:
        raise TokenmillError(f"The phrase must be a string that is not empty, not {phrase!r:.60}.")
    try:
        return phrase if isinstance(phrase, bytes) else phrase.encode()
    except UnicodeEncodeError:
        raise TokenmillError(
            f"The phrase {phrase!r:.60} is not valid Unicode. Give it in UTF-8."
        ) from None


def _as_cleaned(phrase: bytes, steps: Sequence[str]) -> bytes:
    """What the build's transforms, such as `lowercase`, would leave of the phrase."""
    try:
        given = phrase.decode()
    except UnicodeDecodeError:
        return phrase
    text = f"0{given}0"  # the phrase's edges are not those of a line
    for step in steps:
        text = TRANSFORMS.get(step.partition(":")[0], str)(text)
    text = text[1:-1]
    if not text or 2 * sum(map(str.isalnum, text)) < sum(map(str.isalnum, given)):
        raise TokenmillError(
            f"This cache's cleaning turns {given!r:.200} into {text!r:.200}, so the cache cannot "
            "show which documents had the phrase. Search for a part that the cleaning keeps."
        )
    return text.encode()


def _forms(phrase: bytes, tokenizer: Tokenizer) -> tuple[list[bytes], str | None]:
    """The phrase, and what the tokenizer makes of it, such as "jane doe" of "Jane Doe".

    If the tokenizer cannot spell it, finding nothing proves nothing. The message then says so.
    """
    try:
        text = phrase.decode()
    except UnicodeDecodeError:  # it starts or ends inside a character
        return [phrase], None
    vocabulary, inner = tokenizer.vocabulary, text.strip(" ")
    (ids,) = _engine(tuple(tokenizer.files.items()), vocabulary)([inner])
    kept = tokenizer.decode(ids).strip(" ")
    unknown = ids[ids == vocabulary.unk_id][:1]
    has_unknown = len(unknown) > 0
    if kept == inner or (has_unknown and tokenizer.decode(unknown).strip() in inner):
        return [phrase], None
    if has_unknown or not kept:
        return [phrase], (
            f"This cache's tokenizer turns {inner!r:.200} into {kept!r:.200}, so the cache cannot "
            "show which documents had the phrase. Search for a part that the tokenizer keeps, or "
            "search a cache of the same files that is built with the tokenizer `bytes`."
        )
    return [phrase, text.replace(inner, kept).encode()], None


@lru_cache(1)
def _engine(files: tuple[tuple[str, bytes], ...], vocabulary: Vocabulary) -> Engine:
    """It takes longer to load than a small cache does to search."""
    backend = Tokenizer(dict(files), vocabulary).backend
    return backend.reference_engine(frozenset(vocabulary.special_ids), parallel=False)


def _in_order(
    job: Job, reader: Dataset, forms: Sequence[bytes], limit: int | None
) -> Generator[Hit, None, None]:
    tokens, itemsize = range(reader.num_tokens), reader.vocabulary.dtype.itemsize
    spans = [tokens[start : start + _UNIT_TOKENS] for start in tokens[::_UNIT_TOKENS]]
    has_copies = reader.distinct_documents < reader.num_documents
    function = partial(_search_span, reader, forms, None if has_copies else limit)
    waiting, due, latest = dict[int, Ints](), 0, (-1, -1)
    for number, found in job.map("Searching", function, spans, lambda s: len(s) * itemsize):
        waiting[number] = found
        while due in waiting:
            rows, due = waiting.pop(due), due + 1
            documents = reader.store.numbers(rows[:, 0]).tolist()
            for document, (place, start, length) in zip(documents, rows.tolist(), strict=True):
                if document > latest[0] or place == latest[1]:  # or it is a view's further copy
                    latest = document, place
                    cache = reader.whole.fingerprint
                    yield Hit(document, start, length, split=reader.split, cache=cache)


def _search_span(reader: Dataset, forms: Sequence[bytes], limit: int | None, span: range) -> Ints:
    """A row for each hit, with its document's place in the view."""
    matchers = [
        _matcher(decoder_for(reader.tokenizer), form, known_ends=reader.parts.has_known_ends)
        for form in forms
    ]
    found, count = [np.empty((0, 3), np.int64)], 0
    for documents, first, _ in read_in_blocks(reader, span):
        rows = _find_any(matchers, documents)
        hits = np.fromiter(chain.from_iterable(rows), np.int64).reshape(-1, 3)
        hits[:, 0] += first
        found.append(hits)
        emit(ProgressEvent(documents.tokens.nbytes, len(documents.tokens)))
        if limit is not None and (count := count + len(hits)) >= limit:
            break
    return np.concatenate(found)


def _find_any(
    matchers: Sequence[PhraseMatcher], documents: Documents
) -> list[tuple[int, int, int]]:
    """The hits of all the forms, in order. Where two forms start in one token, the first counts."""
    hits = list(matchers[0].find(documents))
    for matcher in matchers[1:]:
        taken = {hit[:2] for hit in hits}
        hits += [hit for hit in matcher.find(documents) if hit[:2] not in taken]
        hits.sort()
    return hits
