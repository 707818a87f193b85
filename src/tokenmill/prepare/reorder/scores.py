"""The scores that documents can be sorted by. Sums are of integers, so all machines agree."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints, bounds_of
from tokenmill.cache.dataset import Dataset
from tokenmill.errors import TokenmillError, whole_number
from tokenmill.option_names import option
from tokenmill.prepare.jobs.reading import BATCH_TOKENS, NumberedDocuments
from tokenmill.prepare.jobs.rewriting import RewriteJob
from tokenmill.randomness import hashes, key_for

KEYS = ("random", "length", "characters", "unigram", "count", "position")

Scores: TypeAlias = NDArray[np.float64]

_UNITS_IN_A_NAT = 2**28


@dataclass(frozen=True, kw_only=True)
class DocumentScorer:
    by: str
    seed: int | None
    weights: Ints | None  # what each id adds to its document's score

    def __call__(self, batch: NumberedDocuments) -> Scores:
        lengths = batch.documents.lengths
        numbers = np.arange(batch.first, batch.first + len(lengths))
        if self.by == "position":
            return numbers.astype(np.float64)
        if self.seed is not None:
            return hashes(key_for(self.seed, "reorder"), numbers).astype(np.float64)
        if self.weights is None:
            return lengths.astype(np.float64)
        bounds, sums = bounds_of(lengths), np.empty(len(lengths))
        firsts = np.flatnonzero(np.diff(bounds[:-1] // BATCH_TOKENS, prepend=-1))
        for low, high in pairwise([*firsts, len(lengths)]):
            values = self.weights.take(batch.documents.tokens[bounds[low] : bounds[high]])
            sums[low:high] = np.add.reduceat(values, bounds[low:high] - bounds[low])
        return sums / lengths if self.by == "unigram" else sums


def make_scorer(
    rewriting: RewriteJob, cache: Dataset, by: str, seed: int | None, token_id: int | None
) -> DocumentScorer:
    weights = None
    if by == "unigram":
        weights = _log_probabilities(rewriting, cache)
    elif by == "characters":
        weights = _character_counts(cache)
    elif by == "count":
        weights = (np.arange(cache.vocabulary.size) == token_id).astype(np.int64)
    return DocumentScorer(by=by, seed=seed if by == "random" else None, weights=weights)


def counted_id(cache: Dataset, token: str | None, token_id: int | None) -> int:
    """The id that `--by count` counts."""
    if (token is None) == (token_id is None):
        raise TokenmillError(
            f"{option('by', 'count')} needs either {option('token', text='TEXT')} or "
            f"{option('token_id', text='N')}."
        )
    if token is None:
        return checked_id(cache, "token_id", token_id)
    return id_of_text(cache, token, "token", "token_id")


def checked_id(cache: Dataset, keyword: str, given: object) -> int:
    if (number := whole_number(keyword, given, least=0)) >= cache.vocabulary.size:
        raise TokenmillError(f"There is no id {number}: ids end at {cache.vocabulary.size - 1}.")
    return number


def id_of_text(cache: Dataset, token: object, keyword: str, keyword_for_id: str) -> int:
    """The id of the one token that a keyword's text stands for."""
    if not isinstance(token, str) or not cache.tokenizer_files:
        raise TokenmillError(
            f"{option(keyword)} takes text, and needs a cache that has a tokenizer. Pass "
            f"{option(keyword_for_id, text='N')}."
        )
    from tokenmill.tokenization.encoder import Encoder

    tokenizer, around = cache.tokenizer, cache.vocabulary
    encoded = Encoder(tokenizer, allow_special=True, reference=True).encode([token]).tokens
    ids: list[int] = encoded[len(around.before) : len(encoded) - len(around.after)].tolist()
    # The encoder keeps a document to one end token, so a special token's spelling is looked up.
    ids = [i for i in around.special_ids if tokenizer.decode([i]) == token][:1] or ids
    if len(ids) != 1 or (ids[0] == around.unk_id and tokenizer.decode(ids) != token):
        parts = ", ".join(f"{i} ({tokenizer.decode([i])!r})" for i in ids[:8]) or "no ids"
        raise TokenmillError(
            f"{token!r} is not one token of the cache's tokenizer: it gives {parts}. Name one "
            f"with {option(keyword_for_id, text='N')}."
        )
    return ids[0]


def _log_probabilities(rewriting: RewriteJob, cache: Dataset) -> Ints:
    counts, spans = np.zeros(cache.vocabulary.size, np.int64), rewriting.spans(cache)
    count = partial(_count_tokens, cache)
    for _, found in rewriting.job.map("Counting tokens", count, spans, rewriting.size):
        counts += found
    logs: Scores = np.log(np.maximum(counts, 1) / cache.num_tokens)
    return np.rint(logs * _UNITS_IN_A_NAT).astype(np.int64)


def _count_tokens(cache: Dataset, span: range) -> Ints:
    store, counts = cache.open_store(), np.zeros(cache.vocabulary.size, np.int64)
    for start in span[::BATCH_TOKENS]:
        tokens = store.read(start, min(start + BATCH_TOKENS, span.stop))
        counts += np.bincount(tokens, minlength=len(counts))
    return counts


def _character_counts(cache: Dataset) -> Ints:
    """How many characters begin in each id's text. Special tokens have none."""
    vocabulary = cache.tokenizer.vocabulary  # an attached tokenizer's may exceed the cache's
    counts = np.zeros(vocabulary.size, np.int64)
    pieces = cache.tokenizer.backend.pieces()
    counts[list(pieces)] = [sum(byte >> 6 != 0b10 for byte in piece) for piece in pieces.values()]
    counts[list(vocabulary.special_ids)] = 0
    return counts
