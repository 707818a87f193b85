"""Taking marked tokens out of documents, and keeping their structure whole."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tokenmill.arrays import Ints, bounds_of, intervals_of, starts_of
from tokenmill.cache.documents import Documents
from tokenmill.prepare.dedup.intervals import Mask, text_in
from tokenmill.prepare.jobs.reading import BATCH_TOKENS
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
        self._spare_split_characters(removed, documents, bounds)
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

    def _spare_split_characters(self, removed: Mask, documents: Documents, bounds: Ints) -> None:
        """A character goes only if all its tokens do."""
        if self.character_starts is None:
            return
        continues = (~self.character_starts)[documents.tokens]  # `take` would widen every id
        continues[bounds[:-1]] = False
        # Offsets take 8 bytes a token, so a long document is done in parts, of whole characters.
        cuts = {at + int(continues[at:].argmin()) for at in range(0, len(removed), BATCH_TOKENS)}
        for start, stop in pairwise([*sorted(at for at in cuts if not continues[at]), None]):
            part, marked = continues[start:stop], removed[start:stop]
            members = np.flatnonzero(part | np.append(part[1:], False))
            firsts = np.flatnonzero(~part[members])
            whole = np.logical_and.reduceat(marked[members], firsts)
            marked[members] = np.repeat(whole, np.diff(firsts, append=len(members)))

    def _divide(self, documents: Documents, places: Ints) -> Documents:
        """Start a new document at each place."""
        after, before = self.vocabulary.after, self.vocabulary.before
        seam = np.array(after + before, documents.tokens.dtype)
        documents = documents.with_marks(places)
        documents = documents.insert(places.repeat(len(seam)), np.tile(seam, len(places)))
        cuts = places + len(seam) * np.arange(len(places)) + len(after)
        return documents.recut(np.union1d(np.cumsum(documents.lengths), cuts))
