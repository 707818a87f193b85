"""From what a user names, such as a condition or hits, to the documents that are to be erased."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import xxhash

from tokenmill.arrays import Ints, starts_of
from tokenmill.cache.cache import Cache, open_dataset
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.parts.store import TokenStore
from tokenmill.cache.views.formulas import Formula
from tokenmill.cache.views.steps import Select
from tokenmill.cache.views.view_index import BLOCK_DOCUMENTS
from tokenmill.errors import TokenmillError, message_of
from tokenmill.option_names import option
from tokenmill.prepare.jobs.job import Job
from tokenmill.prepare.jobs.reading import BATCH_TOKENS

# For each split of a cache or a union, the ascending numbers of some documents.
Chosen: TypeAlias = dict[Dataset, Ints]


def named_documents(
    documents: Any, splits: Sequence[Dataset], main: Dataset, *, only_main: bool
) -> Chosen:
    """The documents that the user has named. Bare numbers are those of the `main` split."""
    found: dict[Dataset, list[Ints]] = {split: [] for split in splits}
    if isinstance(documents, str):
        for split in [main] if only_main else splits:
            found[split] += _meeting(documents, split, is_main=split is main)
    elif isinstance(documents, Cache):
        view = open_dataset(documents)
        if not any(split.parts.overlaps(view.parts) for split in splits):
            raise TokenmillError(f"{documents!r} holds no document of {main.location}.")
        for split in splits:
            found[split].append(split.parts.renumbered(documents.documents, view.parts))
    elif isinstance(documents, Iterable) and not isinstance(documents, Mapping | bytes):
        for fingerprint, numbers in _by_cache(documents).items():
            owners = [(each, each.parts.named(fingerprint or main.fingerprint)) for each in splits]
            if not (owners := [(each, parts) for each, parts in owners if parts]):
                raise TokenmillError(
                    f"The hits are of another cache than {main.location}, and each cache numbers "
                    "its own documents. Search this one."
                )
            split, parts = next((each for each in owners if each[0] is main), owners[0])
            assert parts
            checked = Select.of(numbers, parts.num_documents).numbers
            found[split].append(split.parts.renumbered(checked, parts))
    else:
        raise TokenmillError(
            "erase takes a condition, a list of documents' numbers, hits or a view, "
            f"not {documents!r:.80}."
        )
    return {split: not_yet_erased(split, numbers) for split, numbers in found.items()}


def not_yet_erased(split: Dataset, numbers: Iterable[Ints]) -> Ints:
    return np.setdiff1d(np.concatenate([split.parts.erased, *numbers]), split.parts.erased)


def _meeting(condition: str, split: Dataset, *, is_main: bool) -> Iterator[Ints]:
    """The documents that meet a condition. A view would leave an index, and so a trace of it."""
    try:
        formula = Formula(condition, split.attributes, "BOOLEAN")
    except TokenmillError as error:
        if is_main:
            raise
        raise TokenmillError(
            f"{message_of(error)} A condition is for every split. To choose by it in one, pass "
            f"{option('split')}."
        ) from None
    for start in range(0, split.num_documents, BLOCK_DOCUMENTS):
        numbers = np.arange(start, min(start + BLOCK_DOCUMENTS, split.num_documents))
        counts = (~split.parts.is_erased(numbers)).astype(np.int64)
        yield numbers[formula.evaluate(counts, start, null=False)]


def _by_cache(documents: Iterable[Any]) -> dict[str | None, Any]:
    """Numbers and hits, by the fingerprint of the split that each hit was found in."""
    if hasattr(documents, "__array__"):
        return {None: documents}
    numbers: dict[str | None, list[Any]] = {}
    for each in documents:
        if getattr(each, "source", None) is not None:
            raise TokenmillError(
                f"This piece is of the source {each.source!r}, and erase cannot tell whether that "
                "reads this cache. If it does, pass the piece's `document`."
            )
        numbers.setdefault(getattr(each, "cache", None), []).append(getattr(each, "document", each))
    return numbers


def with_copies(job: Job, chosen: Chosen) -> Chosen:
    """The same, with every document of any split that has the same tokens as one of them."""
    hashed = [_hashed(split.open_store(), numbers) for split, numbers in chosen.items()]
    lengths, hashes = (np.unique(np.concatenate(each)) for each in zip(*hashed, strict=True))
    if not len(lengths):
        return chosen
    units = [
        (split, range(start, min(start + BLOCK_DOCUMENTS, split.num_documents)))
        for split in chosen
        for start in range(0, split.num_documents, BLOCK_DOCUMENTS)
    ]
    found = {split: [numbers] for split, numbers in chosen.items()}
    search = partial(_copies_within, lengths, hashes)
    for number, copies in job.map("Finding copies", search, units, lambda unit: 8 * len(unit[1])):
        found[units[number][0]].append(copies)
    return {split: not_yet_erased(split, numbers) for split, numbers in found.items()}


def _copies_within(lengths: Ints, hashes: Any, unit: tuple[Dataset, range]) -> Ints:
    """Only a document of the same length can be a copy, so few tokens are read."""
    store, block = unit[0].open_store(), unit[1]
    own_lengths = np.diff(store.bounds(block.start, block.stop))
    numbers = block.start + np.flatnonzero(np.isin(own_lengths, lengths))
    return numbers[np.isin(_hashed(store, numbers)[1], hashes)]


def _hashed(store: TokenStore, numbers: Ints) -> tuple[Ints, Any]:
    """The length of each document, and a hash of its tokens."""
    if not len(numbers):
        return numbers, np.empty(0, "S16")
    starts, ends = store.spans(numbers)
    lengths, hashes = ends - starts, list[bytes]()
    edges = np.flatnonzero(np.diff(starts_of(lengths) // BATCH_TOKENS)) + 1
    for own_starts, own_lengths in zip(
        *(np.split(a, edges) for a in (starts, lengths)), strict=True
    ):
        tokens, places = np.empty(own_lengths.sum(), np.uint32), starts_of(own_lengths)
        store.copy(own_starts, own_lengths, tokens, places)
        hashes += [xxhash.xxh3_128_digest(each.data) for each in np.split(tokens, places[1:])]
    return lengths, np.array(hashes, "S16")
