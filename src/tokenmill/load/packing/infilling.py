"""Fill in the middle: pieces whose middle is moved to their end (Bavarian et al. 2022).

The index says which pieces are infilled, so that rows have room for the sentinels and counts are
exact. Where a piece is cut depends on its row's position in the run.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints, Tokens, bounds_of, intervals_of, ranges, starts_of
from tokenmill.cache.index import Index, IndexBlock
from tokenmill.cache.stored.format import MASK
from tokenmill.errors import TokenmillError, share
from tokenmill.load.frozen import INFILLING_DOCUMENTS
from tokenmill.load.packing.best_fit import best_fit_decreasing
from tokenmill.load.packing.packer import BasePacking, Corpus, Packer, Pieces, TokenSpans
from tokenmill.load.packing.piece_table import PieceTablePacker
from tokenmill.load.packing.sentinels import check_sentinel, sentinel_ids
from tokenmill.option_names import option
from tokenmill.randomness import Hashes, below, hashes, key_for, threshold


@dataclass(frozen=True, kw_only=True)
class FillInTheMiddle(BasePacking):
    """Fit whole documents into rows as `BestFit` does, and move the middle of some to their end.

    A long document is cut to the row first, so all three parts of a piece are in view. The cuts
    between the parts are new in each epoch, and no token is lost. Under a loss mask, all three
    lie within one run of scored text, and so within one turn of a conversation. A piece with no
    such run gets its sentinels side by side. In the `shifted` layout, a row's last token has no
    target.

    Args:
        prefix: The sentinel before the prefix: one of the tokenizer's tokens, or an id.
        middle: The sentinel before the middle.
        suffix: The sentinel before the suffix.
        rate: The share of pieces that are infilled. They are the same ones in every epoch, so
            that rows have exactly the room for their sentinels.
        spm_rate: The share of those in the order suffix, prefix, middle. The rest are in the order
            prefix, suffix, middle.
        separator: The token between the files of a document, as given to `reorder`. All three
            parts then lie within one file, and the piece's other files stay as they are.
    """

    prefix: str | int
    middle: str | int
    suffix: str | int
    rate: float = 0.5
    spm_rate: float = 0.5
    separator: str | int | None = None

    def __post_init__(self) -> None:
        for name in ("prefix", "middle", "suffix"):
            check_sentinel(name, getattr(self, name))
        if self.separator is not None:
            check_sentinel("separator", self.separator)
        for name in ("rate", "spm_rate"):  # so that 1 and 1.0 save the same state
            object.__setattr__(self, name, share(name, getattr(self, name)))

    def make_packer(self, corpus: Corpus, seq_len: int) -> Packer:
        return _InfillingPacker(corpus, seq_len, self)


class _InfillingPacker(PieceTablePacker):
    """An infilled piece is read with its three sentinels in front, and then rearranged."""

    _block = INFILLING_DOCUMENTS
    rearranges = True

    def __init__(self, corpus: Corpus, seq_len: int, packing: FillInTheMiddle) -> None:
        super().__init__(corpus, seq_len)
        self._packing, ids = packing, corpus.vocabulary
        if corpus.hides_turns:
            raise TokenmillError(
                "FillInTheMiddle finds a conversation's turns by its loss mask, and conversations "
                f"that are read with {option('loss_on', 'all')} have none. Read them without that, "
                "or give them another packing, as in Source(chat, packing='best_fit')."
            )
        sentinels = [packing.prefix, packing.suffix, packing.middle]
        if packing.separator is not None:
            sentinels.append(packing.separator)
        found = sentinel_ids("FillInTheMiddle", sentinels, ids, corpus.read_tokenizer)
        self.before, self._separators = found[:3], found[3:]
        # Imported ids do not say what is around a document, only what its tokens are.
        self._start = ids.before or (() if ids.bos_id is None else (ids.bos_id,))
        self._end = ids.after or (() if ids.eos_id is None else (ids.eos_id,))
        self._least_text = len(ids.before) + len(ids.after) + 1
        if seq_len < (least := len(self.before) + self._least_text):
            raise TokenmillError(
                f"{option('seq_len', seq_len)} leaves no room for text beside the sentinels of "
                f"FillInTheMiddle. Use a seq_len of at least {least}."
            )

    @cached_property
    def _index(self) -> Index:
        name = f"infilling-{self.seq_len}-{threshold(self._packing.rate)}-{self._least_text}"
        return self._corpus.index(name, self._plan, self._block)

    def pieces(self, rows: Ints) -> Pieces:
        infilled = self._index.columns["infilled"][ranges(*self._entries(rows))]
        return replace(super().pieces(rows), opens=infilled > 0)

    def following(self, spans: TokenSpans, *, isolated: bool) -> Ints:
        return np.full_like(spans.offset, -1)  # either piece may be in another order

    def arrangement(
        self,
        tokens: Tokens,
        scored: NDArray[np.bool_] | None,
        places: Ints,
        widths: Ints,
        keys: Hashes,
    ) -> Ints:
        text, stop = places + len(self.before), places + widths
        end = stop - _matched(tokens, stop - len(self._end), self._end, stop - text)
        start = text + _matched(tokens, text, self._start, end - text)
        draws = hashes(keys[:, None], np.arange(4))
        if (movable := self._movable(tokens, scored)) is not None:
            start, end = _one_run(movable, start, end, draws[:, 3])
        spm = draws[:, 2] < threshold(self._packing.spm_rate)
        cuts = below(draws[:, :2], (end - start + 1).astype(np.uint64)[:, None]).astype(np.int64)
        low, high = start + cuts.min(axis=1), start + cuts.max(axis=1)
        # In suffix-prefix-middle order the prefix comes late, and runs on into the middle.
        early = np.where(spm, start, low)
        parts = [
            (text, start),
            (places, places + 1),
            (start, early),
            (places + 1, places + 2),
            (high, end),
            (places + 2, places + 3),
            (early, high),
            (end, stop),
        ]
        return np.array(parts).transpose(2, 0, 1)

    def _movable(
        self, tokens: Tokens, scored: NDArray[np.bool_] | None
    ) -> NDArray[np.bool_] | None:
        """Which tokens lie inside a file or a scored turn, or None if there are no such bounds."""
        if scored is not None and self.store.has(MASK):
            bounds = [*self._separators, *self._corpus.vocabulary.special_ids]
            return scored & ~np.isin(tokens, bounds)
        return tokens != self._separators[0] if self._separators else None

    def _plan(self, first: int, stop: int) -> IndexBlock:
        lengths, added = np.diff(self.store.bounds(first, stop)), len(self.before)
        most = -(-lengths // (self.seq_len - added))
        document, part = np.arange(len(lengths)).repeat(most), ranges(0 * most, most)
        keys = hashes(hashes(key_for(0, "infilling"), first + np.arange(len(lengths))), lengths)
        infilled = hashes(keys[document], part) < threshold(self._packing.rate)
        room = self.seq_len - added * infilled
        start = starts_of(room)
        start -= start[starts_of(most)][document]
        length = np.minimum(lengths[document] - start, room)
        kept = np.flatnonzero(length > 0)
        infilled &= length >= self._least_text
        widths = (length + added * infilled)[kept]
        items, bins, seats = best_fit_decreasing(widths, self.seq_len, self.seq_len)
        row = items[seats == 0].argsort().argsort()[bins]  # rows follow their longest pieces
        order = np.lexsort((seats, row))
        chosen = kept[items[order]]
        table = np.stack([row[order], document[chosen], start[chosen], length[chosen]])
        columns, sums = self._block_of(first, lengths, table)
        return IndexBlock(
            {**columns, "infilled": infilled[chosen].astype(np.int32)},
            {**sums, "tokens": int(widths.sum())},
        )


def _one_run(
    movable: NDArray[np.bool_], start: Ints, end: Ints, draws: Hashes
) -> tuple[Ints, Ints]:
    """In each range, the run of movable tokens around a random one, or else an empty range."""
    firsts, stops = intervals_of(movable)
    before, firsts = bounds_of(stops - firsts), np.append(firsts, len(movable))

    def count_before(places: Ints) -> Ints:
        run = stops.searchsorted(places, "right")
        return np.asarray(before[run] + np.maximum(places - firsts[run], 0))

    low = count_before(start)
    count = count_before(end) - low
    chosen = low + below(draws, count.astype(np.uint64)).astype(np.int64)
    run = before.searchsorted(chosen, "right") - 1
    first, stop = np.maximum(firsts[run], start), np.minimum(np.append(stops, 0)[run], end)
    return np.where(count > 0, first, start), np.where(count > 0, stop, start)


def _matched(tokens: Tokens, places: Ints, ids: tuple[int, ...], room: Ints) -> Ints:
    """For each place, `len(ids)` if the tokens there are those ids, and otherwise 0."""
    found = tokens.take(places[:, None] + np.arange(len(ids)), mode="clip") == ids
    return np.where(found.all(axis=1) & (room >= len(ids)), len(ids), 0)
