"""Masked-token prediction.

Each token gets a score: a hash of the seed, its row's position in the run, and its column. The
tokens with the lowest scores are chosen.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.errors import TokenmillError, share, whole_number
from tokenmill.load.batching.objective import IGNORED, Batch, Labeller, Objective, Setting
from tokenmill.load.batching.rows import Rows
from tokenmill.load.packing.best_fit import BestFit
from tokenmill.load.packing.sentence_pairs import SentencePairs
from tokenmill.load.packing.windows import Windows
from tokenmill.randomness import Hashes, below, hashes, key_for, mix, threshold

_NEVER = np.uint64(2**64 - 1)


@dataclass(frozen=True, kw_only=True)
class MaskedLM(Objective):
    """Hide some tokens of each row, and predict them. The choice is new in each epoch.

    Special tokens and padding are never chosen, and every row with text has a target.

    Args:
        probability: The chance that a token is chosen.
        mask_share: The share of chosen tokens that become the mask token.
        random_share: The share that become a random ordinary token. The rest keep their id.
        exact_count: Choose exactly `round(probability * length)` tokens of each row, where the
            length leaves out padding.
        whole_words: Choose all the tokens of a word together.
        return_chosen: Add `chosen`, a boolean array of the chosen positions, to each batch.
        isolate_documents: Keep the documents of a row from attending to each other. By default
            those of `best_fit` rows are isolated, and `concat` rows are unbroken.
        mask_id: The id to use as the mask token, in place of the tokenizer's.
    """

    probability: float = 0.15
    mask_share: float = 0.8
    random_share: float = 0.1
    exact_count: bool = False
    whole_words: bool = False
    return_chosen: bool = False
    isolate_documents: bool | None = None
    mask_id: int | None = None

    def __post_init__(self) -> None:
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

    def _prepare(self, setting: Setting) -> Labeller:
        if setting.layout == "shifted":
            raise TokenmillError(
                'layout="shifted" holds next-token targets, which MaskedLM has none of. '
                'Use layout="transformers" or "varlen".'
            )
        if isinstance(setting.packing, Windows):
            raise TokenmillError(
                "Windows score each token from the text before it, which MaskedLM does not do. "
                'Use CausalLM(), or packing="concat".'
            )
        if self.isolate_documents and isinstance(setting.packing, SentencePairs):
            raise TokenmillError(
                "The two segments of a sentence pair come from one document and must attend to "
                "each other. Leave out isolate_documents."
            )
        return _Masker(self, setting)


class _Masker(Labeller):
    bidirectional = True

    def __init__(self, options: MaskedLM, setting: Setting) -> None:
        ids = setting.vocabulary
        mask_id = ids.mask_id if options.mask_id is None else options.mask_id
        if mask_id is None:
            raise TokenmillError(
                "MaskedLM needs a mask token, and this data's tokenizer has none. Use an "
                "encoder's tokenizer, such as BERT's, or name a spare id: MaskedLM(mask_id=...)."
            )
        named = ids.bos_id, ids.eos_id, ids.pad_id, ids.cls_id, ids.sep_id, ids.unk_id, mask_id
        special = {*ids.special_ids, *ids.before, *ids.after, *named}
        self._special = np.isin(np.arange(ids.size), [i for i in special if i is not None])
        self._ordinary = np.flatnonzero(~self._special)
        self._word_starts = setting.word_starts() if options.whole_words else None
        self._mask_id = mask_id
        self._options = options
        self._choice_key = key_for(setting.seed, "mask choice")
        self._action_key = key_for(setting.seed, "mask action")
        self.token_types = isinstance(setting.packing, SentencePairs)
        by_default = isinstance(setting.packing, BestFit)
        asked = options.isolate_documents
        self.isolated = by_default if asked is None else asked

    def label(self, rows: Rows, inputs: Ints, labels: Ints) -> Batch:
        inputs[:] = rows.tokens
        chosen = self._choose(rows, inputs)
        places = np.flatnonzero(chosen)
        originals = inputs.ravel()[places]
        labels.fill(IGNORED)
        labels.ravel()[places] = originals
        inputs.ravel()[places] = self._replace(rows, places, originals)
        return {"chosen": chosen} if self._options.return_chosen else {}

    def _choose(self, rows: Rows, ids: Ints) -> NDArray[np.bool_]:
        columns = np.arange(ids.shape[1])
        barred = self._special.take(ids)
        if rows.filled.min() < len(columns):
            barred |= columns >= rows.filled[:, None]
        scores = hashes(hashes(self._choice_key, rows.positions)[:, None], columns)
        if self._word_starts is not None:
            starts = self._word_starts.take(ids)
            starts[:, 1:] |= barred[:, :-1]
            starts.ravel()[rows.segment_starts] = True
            firsts = np.flatnonzero(starts)
            lengths = np.diff(firsts, append=ids.size)
            scores = np.repeat(scores.ravel()[firsts], lengths).reshape(ids.shape)
        scores[barred] = _NEVER
        highest = np.minimum(self._highest_chosen(scores, rows.filled), _NEVER - np.uint64(1))
        return scores <= highest[:, None]

    def _highest_chosen(self, scores: Hashes, filled: Ints) -> Hashes:
        probability = self._options.probability
        if not self._options.exact_count:
            return np.asarray(np.maximum(scores.min(axis=1), threshold(probability)))
        counts = np.maximum(np.rint(probability * filled).astype(np.int64), 1)
        return np.asarray(np.sort(scores, axis=1)[np.arange(len(scores)), counts - 1])

    def _replace(self, rows: Rows, places: Ints, originals: Ints) -> Ints:
        row = places // rows.tokens.shape[1]
        column = places - row * rows.tokens.shape[1]
        action = hashes(hashes(self._action_key, rows.positions)[row], column)
        masked = action < threshold(self._options.mask_share)
        changed = action < threshold(self._options.mask_share + self._options.random_share)
        ids = np.where(masked, self._mask_id, originals)
        random = np.flatnonzero(changed & ~masked)
        ids[random] = self._ordinary[below(mix(action[random]), len(self._ordinary))]
        return ids
