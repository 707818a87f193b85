"""Taking marked tokens out of documents, and keeping their structure whole."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from tokenmill.arrays import Ints, Tokens, bounds_of, intervals_of, starts_of
from tokenmill.cache.documents import Documents
from tokenmill.prepare.dedup.intervals import Mask, text_in
from tokenmill.prepare.kernels import inline, kernel
from tokenmill.tokenization.vocabulary import Vocabulary

REPEATED_TOKENS = "tokens in repeated spans"
HELD_OUT_TOKENS = "tokens in held-out spans"


@dataclass(frozen=True)
class SpanCutter:
    vocabulary: Vocabulary
    character_starts: Mask | None  # by id; None if the ids have no tokenizer
    join: bool  # whether the text on both sides of a cut stays one document

    def cut(
        self, documents: Documents, marked: Mask, repeated: Mask, dropped: Counter[str]
    ) -> tuple[Documents, Mask]:
        """The documents without their marked tokens, and which of their tokens are gone.

        Marked tokens that are not `repeated` count as held out.
        """
        removed = marked.copy()
        if not removed.any():
            return documents, removed
        bounds = bounds_of(documents.lengths)
        text = text_in(documents.tokens, bounds, self.vocabulary)
        self._keep_characters_whole(removed, documents.tokens, bounds)
        dropped[REPEATED_TOKENS] += int(np.count_nonzero(removed & repeated))
        dropped[HELD_OUT_TOKENS] += int(np.count_nonzero(removed & ~repeated))

        result = documents.without_tokens(removed).clip_marks(head=len(self.vocabulary.before))
        lengths = result.lengths
        has_text = np.logical_or.reduceat(text & ~removed, bounds[:-1])
        emptied = (lengths < documents.lengths) & ~has_text
        dropped["emptied documents"] += int(emptied.sum())
        dropped["tokens around emptied documents"] += int(lengths[emptied].sum())
        if not self.join:
            starts, ends = intervals_of(removed)
            inner = bounds.searchsorted(starts) == bounds.searchsorted(ends, side="right")
            between_text = text[starts[inner] - 1] & text[ends[inner]]
            places = (starts - starts_of(ends - starts))[inner][between_text]
            dropped["joins that would repeat"] += len(places)
            places -= bounds_of(lengths * emptied)[np.cumsum(lengths).searchsorted(places)]
            result = self._divide(result.where(~emptied), places)
        else:
            result = result.where(~emptied)
        if emptied.any():
            removed |= emptied.repeat(documents.lengths)
        return result, removed

    def compile_kernel(self) -> None:
        tokens = np.empty(0, self.vocabulary.dtype)
        self._keep_characters_whole(np.empty(0, bool), tokens, np.zeros(1, np.int64))

    def _keep_characters_whole(self, removed: Mask, tokens: Tokens, bounds: Ints) -> None:
        if self.character_starts is not None:
            edges = intervals_of(removed).T.ravel()
            _spare_split_characters(removed, edges, tokens, bounds, self.character_starts)

    def _divide(self, documents: Documents, places: Ints) -> Documents:
        """Start a new document at each place."""
        after, before = self.vocabulary.after, self.vocabulary.before
        seam = np.array(after + before, documents.tokens.dtype)
        documents = documents.with_marks(places)
        documents = documents.insert(places.repeat(len(seam)), np.tile(seam, len(places)))
        cuts = places + len(seam) * np.arange(len(places)) + len(after)
        return documents.recut(np.union1d(np.cumsum(documents.lengths), cuts))


@kernel
def _spare_split_characters(
    removed: Mask, edges: Ints, tokens: Tokens, bounds: Ints, starts: Mask
) -> None:
    """Keep every token of a character if any stays. `starts` says which ids begin one.

    `edges` has the start and the end of each run of removed tokens in turn.
    """
    for number in range(0, len(edges), 2):
        start, stop = edges[number], edges[number + 1]
        while start < stop and _is_inside_character(start, tokens, bounds, starts):
            removed[start] = False
            start += 1
        while start < stop and _is_inside_character(stop, tokens, bounds, starts):
            stop -= 1
            removed[stop] = False


@inline
def _is_inside_character(at: int, tokens: Tokens, bounds: Ints, starts: Mask) -> bool:
    if at == len(tokens) or starts[tokens[at]]:
        return False
    return bool(bounds[np.searchsorted(bounds, at)] != at)
