"""Masked-token prediction.

Each token gets a score: a hash of the seed, its row's position in the run, and its column. The
tokens with the lowest scores are chosen.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints, starts_of
from tokenmill.errors import TokenmillError, check_types, share, whole_number
from tokenmill.load.batching.objective import Batch, Objective
from tokenmill.load.batching.rows import IGNORED, RowContext, Rows, left_of
from tokenmill.load.packing.best_fit import BestFit
from tokenmill.load.packing.concat import Windows
from tokenmill.load.packing.custom import Packing
from tokenmill.load.packing.infilling import FillInTheMiddle
from tokenmill.load.packing.sentence_pairs import SentencePairs
from tokenmill.option_names import option
from tokenmill.randomness import Hashes, below, hashes, mix, threshold
from tokenmill.tokenization.vocabulary import Vocabulary

_NEVER = np.uint64(2**64 - 1)


@dataclass(frozen=True, kw_only=True)
class MaskedLM(Objective):
    """Hide some tokens of each row, and predict them. The choice is new in each epoch.

    Padding is never chosen, and every row with text has a target.

    Args:
        probability: The chance that a token is chosen.
        mask_share: The share of chosen tokens that become the mask token.
        random_share: The share that become a random ordinary token. The rest keep their id.
        exact_count: Choose exactly `round(probability * length)` tokens of each row, where the
            length leaves out padding.
        exact_shares: Give each row exactly those shares of its chosen tokens, rounded.
        choose_special: Let special tokens, such as SEP, be chosen like any other.
        whole_words: Choose all the tokens of a word together.
        return_chosen: Add `chosen`, a boolean array of the chosen positions, to each batch.
        isolate_documents: Keep the documents of a row from attending to each other. By default
            those of `best_fit` and custom rows are isolated, and `concat` rows are unbroken.
        mask_id: The id to use as the mask token, in place of the tokenizer's.
    """

    probability: float = 0.15
    mask_share: float = 0.8
    random_share: float = 0.1
    exact_count: bool = False
    exact_shares: bool = False
    choose_special: bool = False
    whole_words: bool = False
    return_chosen: bool = False
    isolate_documents: bool | None = None
    mask_id: int | None = None
    bidirectional = True

    def __post_init__(self) -> None:
        check_types(MaskedLM, vars(self))
        if not share("probability", self.probability):
            raise TokenmillError("probability must be above 0, or there is nothing to predict.")
        total = share("mask_share", self.mask_share) + share("random_share", self.random_share)
        if total > 1 + 1e-9:
            raise TokenmillError(
                f"mask_share={self.mask_share} and random_share={self.random_share} add up to "
                "more than 1. Lower one of them; what is left is the share that keeps its id."
            )
        if self.exact_count and self.whole_words:
            raise TokenmillError(
                "Whole words seldom add up to an exact count. Choose exact_count or whole_words."
            )
        if self.mask_id is not None:
            whole_number("mask_id", self.mask_id, least=0)

    def __call__(self, rows: Rows) -> Batch:
        inputs, labels, chosen = rows.tokens, rows.new_array(), self._choose(rows)
        places = np.flatnonzero(chosen)
        originals = inputs.ravel()[places]
        labels.fill(IGNORED)
        labels.ravel()[places] = originals
        inputs.ravel()[places] = self._replace(rows, places, originals)
        batch: Batch = {"input_ids": inputs, "labels": labels}
        if rows.context.has_packing(SentencePairs):
            batch["token_type_ids"] = _token_types(rows)
        if self.return_chosen:
            batch["chosen"] = chosen
        return batch

    def check_context(self, context: RowContext) -> None:
        if context.has_packing(Windows):
            raise TokenmillError(
                "Windows score each token from the text before it, which MaskedLM does not do. "
                f"Use CausalLM(), or {option('packing', 'concat')}."
            )
        if context.has_packing(FillInTheMiddle):
            raise TokenmillError(
                "FillInTheMiddle orders text for next-token prediction, which MaskedLM does not "
                f"do. Use CausalLM(), or {option('packing', 'best_fit')}."
            )
        if self.isolate_documents and context.has_packing(SentencePairs):
            raise TokenmillError(
                "The two segments of a sentence pair come from one document and must attend to "
                "each other. Leave out isolate_documents."
            )
        if len({isinstance(each, SentencePairs) for each in context.packings}) > 1:
            raise TokenmillError(
                "SentencePairs gives token types, and other packings do not. Use it for every "
                "source, or for none."
            )
        self._mask_id(context.vocabulary)
        if self.whole_words:
            _ = context.word_starts  # so that a tokenizer that shows none is refused now

    def isolates(self, context: RowContext) -> bool:
        if self.isolate_documents is None:
            return context.has_packing(BestFit | Packing)
        return self.isolate_documents

    def _mask_id(self, vocabulary: Vocabulary) -> int:
        mask_id = vocabulary.mask_id if self.mask_id is None else self.mask_id
        if mask_id is None:
            raise TokenmillError(
                "MaskedLM needs a mask token, and this data's tokenizer has none. Use an "
                "encoder's tokenizer, such as BERT's, or name a spare id: MaskedLM(mask_id=...)."
            )
        return mask_id

    def _choose(self, rows: Rows) -> NDArray[np.bool_]:
        context, ids = rows.context, rows.tokens
        special, _ = _kinds_of_ids(context.vocabulary, self._mask_id(context.vocabulary))
        if self.choose_special:
            barred = np.zeros(ids.shape, bool)
        else:
            barred = special.take(ids, mode="clip")
        scores = hashes(rows.seeds("mask choice")[:, None], np.arange(ids.shape[1]))
        if self.whole_words:
            starts = context.word_starts.take(ids, mode="clip")
            starts[:, 1:] |= barred[:, :-1]
            starts.ravel()[rows.segment_starts] = True
            firsts = np.flatnonzero(starts)
            lengths = np.diff(firsts, append=ids.size)
            scores = np.repeat(scores.ravel()[firsts], lengths).reshape(ids.shape)
        barred |= ~rows.scored
        scores[barred] = _NEVER
        highest = np.minimum(self._highest_chosen(rows, scores), _NEVER - np.uint64(1))
        return scores <= highest[:, None]

    def _highest_chosen(self, rows: Rows, scores: Hashes) -> Hashes:
        """For each row, the highest score that is still chosen."""
        if not self.exact_count:
            return np.asarray(np.maximum(scores.min(axis=1), threshold(self.probability)))
        filled = rows.lengths - rows.excluded.sum(axis=1)
        counts = np.maximum(np.rint(self.probability * filled).astype(np.int64), 1)
        return np.asarray(np.sort(scores, axis=1)[np.arange(len(scores)), counts - 1])

    def _replace(self, rows: Rows, places: Ints, originals: Ints) -> Ints:
        context, mask_id = rows.context, self._mask_id(rows.context.vocabulary)
        row = places // rows.tokens.shape[1]
        column = places - row * rows.tokens.shape[1]
        action = hashes(rows.seeds("mask action")[row], column)
        shares = self.mask_share, self.mask_share + self.random_share
        if self.exact_shares:
            counts = np.bincount(row)
            ranks = np.empty_like(row)  # of each action among its row's
            ranks[np.lexsort((action, row))] = np.arange(len(row)) - starts_of(counts)[row]
            masked, changed = (ranks < np.rint(round(each, 12) * counts)[row] for each in shares)
        else:
            masked, changed = (action < threshold(each) for each in shares)
        ids = np.where(masked, mask_id, originals)
        random = np.flatnonzero(changed & ~masked)
        _, ordinary = _kinds_of_ids(context.vocabulary, mask_id)
        ids[random] = ordinary[below(mix(action[random]), len(ordinary))]
        return ids


@lru_cache(maxsize=8)
def _kinds_of_ids(ids: Vocabulary, mask_id: int) -> tuple[NDArray[np.bool_], Ints]:
    """A table of which ids are special, and a list of the other ids.

    The table has one more entry, so that any id past the vocabulary counts as special.
    """
    named = ids.bos_id, ids.eos_id, ids.pad_id, ids.cls_id, ids.sep_id, ids.unk_id, mask_id
    listed = {*ids.special_ids, *ids.before, *ids.after, *named, ids.size}
    special = np.isin(np.arange(ids.size + 1), [i for i in listed if i is not None])
    return special, np.flatnonzero(~special)


def _token_types(rows: Rows) -> Ints:
    """1 in the second piece of each row, and 0 elsewhere."""
    width, lengths = rows.tokens.shape[1], rows.lengths
    row, column = np.divmod(rows.piece_starts, width)
    first_lengths = lengths.copy()
    first_lengths[row[column > 0]] = column[column > 0]
    return (left_of(lengths, width) ^ left_of(first_lengths, width)).astype(np.int64)
