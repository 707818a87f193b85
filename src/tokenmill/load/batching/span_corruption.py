"""T5's objective: spans of the input are replaced by sentinels, and the decoder writes them out.

As in T5, a row's length decides how many tokens and spans are corrupted. The kept tokens and the
corrupted ones are each cut at random into that many spans, which take turns, kept first.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill.arrays import Ints, ranges
from tokenmill.errors import TokenmillError, share
from tokenmill.load.batching.objective import Batch, Objective
from tokenmill.load.batching.rows import IGNORED, RowContext, Rows
from tokenmill.load.packing.concat import Windows
from tokenmill.load.packing.infilling import FillInTheMiddle
from tokenmill.load.packing.sentence_pairs import SentencePairs
from tokenmill.load.packing.sentinels import check_sentinel, sentinel_ids
from tokenmill.option_names import option
from tokenmill.randomness import Hashes, hashes


@dataclass(frozen=True, kw_only=True)
class SpanCorruption(Objective):
    """Replace spans of each row by sentinels, for a decoder to predict. They are new in each epoch.

    `seq_len` is the length of the encoder's input, so rows are packed longer: 568 tokens for 512.
    A state does not load under options that change that length. With a loss mask or a transform,
    unscored tokens get the label -100, and `decoder_input_ids` let the decoder still read them.

    Args:
        noise_density: The share of a row's tokens that are corrupted.
        mean_span_length: The mean length of a corrupted span.
        sentinels: The tokens or ids that stand for a row's first span, its second and so on. By
            default they are the tokenizer's `<extra_id_0>`, `<extra_id_1>` and so on. T5's 100
            are enough for a `seq_len` of about 1,800.
    """

    noise_density: float = 0.15
    mean_span_length: float = 3.0
    sentinels: Sequence[str | int] | None = None
    isolate_documents = False
    bidirectional = True

    def __post_init__(self) -> None:
        if share("noise_density", self.noise_density) in (0, 1):
            raise TokenmillError("noise_density must be above 0 and below 1.")
        length: Any = self.mean_span_length
        if length is True or not isinstance(length, int | float) or not 1 <= length < math.inf:
            raise TokenmillError(f"mean_span_length must be a number of 1 or more, not {length!r}.")
        if (given := self.sentinels) is not None:
            if isinstance(given, str) or not isinstance(given, Sequence | np.ndarray):
                raise TokenmillError(f"sentinels must be a list of tokens or ids, not {given!r}.")
            for sentinel in given:
                check_sentinel("A sentinel", sentinel)
            object.__setattr__(self, "sentinels", tuple(given))

    def __call__(self, rows: Rows) -> Batch:
        context, tokens, filled = rows.context, rows.tokens, rows.lengths
        sentinels, label_len = context.cached(self, self._prepare)
        noise, spans = self._counts(filled)
        keys, most = rows.seeds("span corruption"), len(sentinels)
        kept = _random_lengths(keys, filled - noise, spans, most, context.seq_len - 1)
        dropped = _random_lengths(~keys, noise, spans, most, label_len)
        marked = np.arange(most) < spans[:, None]
        ends = (kept + dropped).cumsum(axis=1) + np.arange(len(tokens))[:, None] * context.seq_len
        starts = ends - dropped

        # A sentinel overwrites one more token: the one after a kept span, or before a dropped one.
        inputs = _Sequences(starts - kept, kept + marked, filled > 0, context.input_len)
        labels = _Sequences(starts - 1, dropped + marked, filled > 0, label_len)
        input_marks, label_marks = (inputs.firsts + kept)[marked], labels.firsts[marked]
        ids, end = np.broadcast_to(sentinels, marked.shape)[marked], context.vocabulary.eos_id
        batch = {
            "input_ids": inputs.ids(rows, input_marks, ids, end, context.pad_id),
            "attention_mask": inputs.mask(rows),
            "labels": labels.ids(rows, label_marks, ids, end, IGNORED),
        }

        # A sentinel belongs to its span's first token, and the end token to the row's last.
        places, added = labels.places, np.concatenate([label_marks, labels.ends])
        places[label_marks], places[labels.ends] = starts[marked], ends[filled > 0, -1] - 1
        rows.set_label_origins(places.reshape(-1, label_len), added)
        if rows.may_be_unscored:
            # A model that shifts the labels itself would feed padding in place of unscored ones.
            fed = np.roll(batch["labels"], 1, axis=1)
            fed[:, 0] = IGNORED
            batch["decoder_input_ids"] = np.where(fed == IGNORED, context.pad_id, fed)
            batch["labels"].ravel()[~rows.scored.take(places, mode="clip")] = IGNORED
        return batch

    def packed_length(self, seq_len: int) -> int:
        def input_length(length: int) -> int:
            noise, spans = self._counts(np.array(length))
            return int(length - noise + spans + 1)

        lengths = range(math.ceil((seq_len + 1) / (1 - self.noise_density)) + 2)
        if (longest := bisect_right(lengths, seq_len, key=input_length) - 1) < 2:
            raise TokenmillError("SpanCorruption needs a seq_len of at least 3.")
        return longest

    def check_context(self, context: RowContext) -> None:
        if context.layout != "transformers":
            raise TokenmillError(
                f'layout="{context.layout}" needs a label at the place of each input, and '
                f"SpanCorruption's labels are a decoder's. Use {option('layout', 'transformers')}."
            )
        for packing in (Windows, SentencePairs, FillInTheMiddle):
            if context.has_packing(packing):
                raise TokenmillError(
                    f"{packing.__name__} makes rows for another objective than SpanCorruption. "
                    f"Use {option('packing', 'concat')} or 'split'."
                )
        if context.vocabulary.eos_id is None:
            raise TokenmillError(
                "SpanCorruption ends inputs and labels with an end token, and this data has none. "
                "Make the cache again with one."
            )
        context.cached(self, self._prepare)

    def _prepare(self, context: RowContext) -> tuple[Ints, int]:
        """The sentinels that a full row uses, and the length of its labels."""
        noise, spans = map(int, self._counts(np.array(context.seq_len)))
        named = self.sentinels
        if named is None:
            named = [f"<extra_id_{number}>" for number in range(spans)]
            if context.vocabulary.kind:
                named = [t for t in named if context.tokenizer.id_of(t) is not None] or named
        if len(named) < spans:
            raise TokenmillError(
                f"With {option('seq_len', context.input_len)}, a row has {spans} spans, and "
                f"SpanCorruption has {len(named)} sentinels. Use a shorter seq_len or a longer "
                "mean_span_length, or list more in sentinels=."
            )
        ids = sentinel_ids(
            "SpanCorruption", named[:spans], context.vocabulary, context.read_tokenizer
        )
        return np.array(ids), noise + spans + 1

    def _counts(self, lengths: Ints) -> tuple[Ints, Ints]:
        """The corrupted tokens and the spans of rows. A row of one token has none."""
        noise = np.rint(lengths * self.noise_density).astype(np.int64)
        noise = np.minimum(np.maximum(noise, 1), np.maximum(lengths - 1, 0))
        spans = np.maximum(np.rint(noise / self.mean_span_length).astype(np.int64), 1)
        return noise, np.minimum(spans, np.minimum(noise, lengths - noise))


class _Sequences:
    """Some ranges of each row's tokens, side by side, then an end token and padding.

    `firsts` and `ends` index the flattened result, and `places` has each entry's source.
    """

    def __init__(self, starts: Ints, lengths: Ints, has_text: Any, width: int) -> None:
        stops, rows = lengths.cumsum(axis=1), np.arange(len(starts)) * width
        used = stops[:, -1]
        self.firsts, self.ends = stops - lengths + rows[:, None], (rows + used)[has_text]
        real, self._shape = used + has_text, (len(starts), width)
        self._padding = ranges(rows + real, width - real)
        starts, lengths = np.column_stack([starts, rows]), np.column_stack([lengths, width - used])
        self.places = ranges(starts.ravel(), lengths.ravel())

    def ids(self, rows: Rows, marks: Ints, sentinels: Ints, end: Any, padding: int) -> Ints:
        ids = rows.tokens.take(self.places, mode="clip", out=self._new_array(rows))
        ids[marks], ids[self.ends], ids[self._padding] = sentinels, end, padding
        return ids.reshape(self._shape)

    def mask(self, rows: Rows) -> Ints:
        mask = self._new_array(rows)
        mask[:], mask[self._padding] = 1, 0
        return mask.reshape(self._shape)

    def _new_array(self, rows: Rows) -> Ints:
        size = len(self.places)
        fits = size <= rows.tokens.size  # a row of two or three tokens is shorter than its inputs
        return rows.new_array().ravel()[:size] if fits else np.empty(size, np.int64)


def _random_lengths(keys: Hashes, totals: Ints, counts: Ints, most: int, longest: int) -> Ints:
    """Split each total at random into `counts` positive lengths, padded with zeros to `most`.

    Every gap between two tokens gets a random rank, and the lowest are cut. `longest` bounds the
    totals, and is the same for all rows, so that a row does not depend on the others.
    """
    edges = np.empty((len(keys), most + 1), np.int64)
    edges[:, 0], edges[:, 1:] = 0, totals[:, None]
    if most > 1:
        low_bits = np.uint32(2 ** longest.bit_length() - 1)  # hold the gap, and break ties
        ranks = hashes(keys[:, None], np.arange(-(-longest // 2))).astype("<u8", copy=False)
        gaps = np.arange(1, 2 * ranks.shape[1] + 1, dtype=np.uint32)
        halves = ranks.view("<u4")
        halves &= ~low_bits
        halves |= gaps
        late = max(totals.min() - 1, 0)  # every row has the gaps before this one
        np.copyto(halves[:, late:], 2**32 - 1, where=gaps[late:] >= totals[:, None])
        halves.partition(most - 2, axis=1)
        lowest = np.sort(halves[:, : most - 1], axis=1) & low_bits
        np.copyto(edges[:, 1:-1], lowest, where=np.arange(1, most) < counts[:, None])
        edges.sort(axis=1)
    return np.diff(edges, axis=1)
