"""ELECTRA's rows: `CLS A SEP B SEP`, where A and B are neighbouring runs of a document's lines.

The index has, for each row, the offset of A and the lengths of A and B. Under `truncate` it also
has the tokens that a document loses, with its first row.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints, ranges, starts_of
from tokenmill.cache.index import Index, IndexBlock
from tokenmill.errors import TokenmillError, share, switch, whole_number
from tokenmill.load.frozen import SHORTEST_PAIR
from tokenmill.load.packing.packer import BasePacking, Corpus, Packer, Pieces, RowTotals
from tokenmill.option_names import option
from tokenmill.randomness import below, hashes, key_for, threshold
from tokenmill.tokenization.vocabulary import Vocabulary

_BLOCK_DOCUMENTS = 2**15  # bounds the line ends in memory; no row depends on it
_LOOK_BACK = 8  # tokens read at a time in search of a word's start; no row depends on it


@dataclass(frozen=True, kw_only=True)
class SentencePairs(BasePacking):
    """Gather a document's lines into two segments a row, as ELECTRA does.

    A row gathers lines until it reaches its target length. The first segment takes the first line
    and those that keep it under half the target. The line that crosses the half goes to either
    segment at random, and the second takes the rest. A line that overflows a row goes on in the
    next row. The cache must hold line ends.

    Args:
        short_probability: How often a row aims at a random length from 5 to `seq_len`.
        single_probability: How often all of a row's lines go to the first segment.
        seed: Decides the cuts, which are the same in every epoch.
        whole_words: Cut an overflowing line where a word starts, unless one word fills the row.
        truncate: Discard the rest of an overflowing line, and count it.
    """

    short_probability: float = 0.05
    single_probability: float = 0.1
    seed: int = 0
    whole_words: bool = False
    truncate: bool = False

    def __post_init__(self) -> None:
        share("short_probability", self.short_probability)
        share("single_probability", self.single_probability)
        whole_number("seed", self.seed, least=0)
        switch("whole_words", self.whole_words)
        switch("truncate", self.truncate)

    def trimmed_ids(self, vocabulary: Vocabulary) -> tuple[int, int]:
        return len(vocabulary.before), len(vocabulary.after)

    def make_packer(self, corpus: Corpus, seq_len: int) -> Packer:
        return _PairPacker(corpus, seq_len, self)


class _PairPacker(Packer):
    def __init__(self, corpus: Corpus, seq_len: int, options: SentencePairs) -> None:
        super().__init__(corpus, seq_len)
        vocabulary = corpus.vocabulary
        if not corpus.has_line_ends:
            raise TokenmillError(
                "SentencePairs cuts rows at line ends, and this cache holds none. Build it again "
                f"with {option('line_ends', True)}."
            )
        if vocabulary.cls_id is None or vocabulary.sep_id is None:
            raise TokenmillError(
                "SentencePairs needs CLS and SEP tokens, and this cache's tokenizer lacks them. "
                "Build it with an encoder's tokenizer, such as BERT's."
            )
        whole_number("With SentencePairs, seq_len", seq_len, least=SHORTEST_PAIR)
        self.before, self.after = (vocabulary.cls_id,), (vocabulary.sep_id,)
        self._stored_ids = len(vocabulary.before), len(vocabulary.after)
        self._options = options
        if options.whole_words and not (vocabulary.kind and corpus.read_tokenizer):
            raise TokenmillError(
                "SentencePairs cannot tell where words start, since this cache has no tokenizer. "
                "Leave out whole_words."
            )

    @cached_property
    def _word_starts(self) -> NDArray[np.bool_]:
        assert self._corpus.read_tokenizer
        return self._corpus.read_tokenizer().word_starts()

    @cached_property
    def _index(self) -> Index:
        options = self._options
        parts = [self.seq_len, options.short_probability, options.single_probability, options.seed]
        name = "-".join(["pairs", *map(str, parts)])
        if options.whole_words:
            name += "-words"
        if options.truncate:
            name += "-truncate"
        return self._corpus.index(name, self._plan, _BLOCK_DOCUMENTS)

    def pieces(self, rows: Ints) -> Pieces:
        first = self._index.columns["offsets"][rows]
        lengths = np.stack(
            [self._index.columns["a"][rows], self._index.columns["b"][rows]], 1
        ).astype(np.int64)
        row, is_b = np.nonzero(lengths)
        documents = self.store.documents_at(first)
        begin, end = self.store.spans(documents)
        offset, length = first[row] + is_b * lengths[row, 0], lengths[row, is_b]
        return Pieces(
            row=row,
            document=documents[row],
            start=offset - begin[row],
            length=length,
            offset=offset,
            continues=offset + length < end[row],
            opens=is_b == 0,
            closes=np.ones(len(row), bool),
        )

    def rows_of(self, document: int) -> Ints:
        first, stop = self._index.columns["offsets"].searchsorted(self._span(document))
        return np.arange(int(first), int(stop))

    def used(self, rows: Ints) -> Pieces:
        pieces, (before, after) = self.pieces(rows), self._stored_ids
        lead, ends = before * (pieces.start == before), self.store.ends(pieces.document)
        trail = after * (pieces.offset + pieces.length + after == ends)
        return replace(pieces, offset=pieces.offset - lead, length=pieces.length + lead + trail)

    def totals(self, rows: Ints) -> RowTotals:
        pieces, (before, after) = self.pieces(rows), self._stored_ids
        reach = pieces.offset + np.bincount(pieces.row, pieces.length)[pieces.row]
        cut = (pieces.start == before) & (reach < self.store.spans(pieces.document)[1] - after)
        lost = self._index.columns["lost"][rows].sum() if self._options.truncate else 0
        return RowTotals(int(self.widths(pieces).sum()), int(cut.sum()), int(lost))

    def _plan(self, start: int, stop: int) -> IndexBlock:
        bounds = self.store.bounds(start, stop)
        lines = np.append(self.store.line_ends(int(bounds[0]), int(bounds[-1])), bounds[-1])
        cursor, end = bounds[:-1] + self._stored_ids[0], bounds[1:] - self._stored_ids[1]
        found = [np.empty((4, 0), np.int64)]
        # Each turn cuts one row from every document that has text left.
        while (going := cursor < end).any():
            cursor, end = cursor[going], end[going]
            a_end, b_end, following = self._cut(cursor, end, lines)
            found.append(np.stack([cursor, a_end - cursor, b_end - a_end, following - b_end]))
            cursor = following
        rows = np.concatenate(found, axis=1)
        offsets, a, b, skipped = rows[:, np.argsort(rows[0])]
        owners = bounds.searchsorted(offsets, side="right") - 1
        firsts = np.flatnonzero(np.diff(owners, prepend=-1))
        cut = (offsets + a + b < bounds[owners + 1] - self._stored_ids[1])[firsts]
        tokens = int(a.sum() + b.sum() + 2 * len(a) + np.count_nonzero(b))
        columns = {"offsets": offsets, "a": a.astype(np.int32), "b": b.astype(np.int32)}
        sums = {"rows": len(offsets), "tokens": tokens, "cut": int(cut.sum())}
        if self._options.truncate:
            lost = np.bincount(firsts.repeat(np.diff(firsts, append=len(a))), skipped, len(a))
            columns["lost"], sums["discarded"] = lost.astype(np.int64), int(skipped.sum())
        return IndexBlock(columns, sums)

    def _cut(self, start: Ints, end: Ints, lines: Ints) -> tuple[Ints, Ints, Ints]:
        """Where A and B end in the rows that begin at `start`, and where the next rows begin."""
        options = self._options
        keys = hashes(key_for(options.seed, "sentence pairs"), start)
        short, length, single, coin = hashes(keys, np.arange(4)[:, None])
        length = SHORTEST_PAIR + below(length, self.seq_len - SHORTEST_PAIR + 1).astype(np.int64)
        target = np.where(short < threshold(options.short_probability), length, self.seq_len)
        gathered = np.minimum(lines[lines.searchsorted(np.minimum(start + target, end))], end)

        aim = start + (target - 3) // 2
        crossing = lines.searchsorted(np.minimum(aim, end))
        first_line = lines.searchsorted(start, side="right")
        last_line = np.maximum(crossing - (coin < threshold(0.5)), first_line)
        only_a = (single < threshold(options.single_probability)) | (aim > end)
        a_end = np.where(only_a, gathered, lines[last_line])
        a_end = np.minimum(np.minimum(a_end, gathered), start + self.seq_len - 2)
        b_end = np.maximum(np.minimum(gathered, start + self.seq_len - 3), a_end)
        if options.whole_words:
            overflows = b_end < gathered
            b_end[overflows] = self._last_word_start(start[overflows], b_end[overflows])
        return np.minimum(a_end, b_end), b_end, gathered if options.truncate else b_end

    def _last_word_start(self, low: Ints, high: Ints) -> Ints:
        """The last offset above `low` and up to `high` where a word starts, or else `high`."""
        found, stop, left = high.copy(), high + 1, np.arange(len(high))
        while len(left):
            lengths = np.minimum(stop[left] - low[left] - 1, _LOOK_BACK)
            stop[left] -= lengths
            tokens = np.empty(lengths.sum(), self._corpus.vocabulary.dtype)
            self.store.copy(stop[left], lengths, tokens, places := starts_of(lengths))
            starts = ranges(stop[left], lengths) * self._word_starts[tokens]
            last = np.maximum.reduceat(starts, places)
            found[left[last > 0]] = last[last > 0]
            left = left[(last == 0) & (stop[left] > low[left] + 1)]
        return found
