"""The packings that give each row one document or a piece of one: "split" and "truncate"."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.cache.index import Index, IndexBlock, Running
from tokenmill.load.packing.packer import BasePacking, Corpus, Packer, Pieces, RowTotals


@dataclass(frozen=True)
class SplitDocuments(BasePacking):
    """The packing `"split"`."""

    def make_packer(self, corpus: Corpus, seq_len: int) -> Packer:
        return _SplitPacker(corpus, seq_len)


class _SplitPacker(Packer):
    def __init__(self, corpus: Corpus, seq_len: int) -> None:
        super().__init__(corpus, seq_len)
        self.before, self.after = corpus.encoder_template()
        self._text = self._room()

    @cached_property
    def _index(self) -> Index:
        return self._corpus.index(f"split-{self.seq_len}", self._plan)

    def pieces(self, rows: Ints) -> Pieces:
        first_rows = self._index.columns["first_rows"]
        document = first_rows.searchsorted(rows, side="right") - 1
        part = rows - first_rows[document]
        begin, end = self.store.spans(document)
        # The first piece has the document's own CLS, and the last its own SEP.
        lead, trail = self._own_ids(document, begin, end)
        text = begin + lead + part * self._text
        offset = np.where(part > 0, text, begin)
        continues = text + self._text + trail < end
        return Pieces(
            row=np.arange(len(rows)),
            document=document,
            start=offset - begin,
            length=np.where(continues, text + self._text, end) - offset,
            offset=offset,
            continues=continues,
            opens=(part > 0) | (lead == 0) if self.before else None,
            closes=continues | (trail == 0) if self.after else None,
        )

    def rows_of(self, document: int) -> Ints:
        first = int(self._index.columns["first_rows"][document])
        return np.arange(first, first + self._rows_for(document, document + 1)[0][0])

    def _own_ids(self, documents: Ints, begin: Ints, end: Ints) -> tuple[Ints | int, Ints | int]:
        """How many special ids each piece has around its text. A remainder may lack them."""
        store = self.store
        if store.whole is store or not self.before:
            return len(self.before), len(self.after)
        first, last = store.whole.spans(store.numbers(documents))
        begin, end = (store.cache_offsets(documents, each) for each in (begin, end))
        return len(self.before) * (begin == first), len(self.after) * (end == last)

    def _rows_for(self, start: int, stop: int) -> tuple[Ints, Ints]:
        """Each document's rows, and its tokens of text."""
        bounds = self.store.bounds(start, stop)
        lead, trail = self._own_ids(np.arange(start, stop), bounds[:-1], bounds[1:])
        text = (np.diff(bounds) - lead - trail).astype(np.int64)
        return np.maximum(-(-text // self._text), 1), text

    def _plan(self, start: int, stop: int) -> IndexBlock:
        rows, text = self._rows_for(start, stop)
        tokens = int(text.sum() + rows.sum() * (self.seq_len - self._text))
        return IndexBlock(
            {"first_rows": Running(np.cumsum(rows) - rows, "rows")},
            {"rows": int(rows.sum()), "tokens": tokens, "cut": int(np.count_nonzero(rows > 1))},
        )


@dataclass(frozen=True)
class Truncate(BasePacking):
    """The packing `"truncate"`."""

    @property
    def packs_pieces(self) -> bool:
        return False

    def make_packer(self, corpus: Corpus, seq_len: int) -> Packer:
        return _TruncatePacker(corpus, seq_len)


class _TruncatePacker(Packer):
    def __init__(self, corpus: Corpus, seq_len: int) -> None:
        super().__init__(corpus, seq_len)
        self.before, self.after = corpus.encoder_template()
        self._kept = len(self.before) + self._room()

    @cached_property
    def _index(self) -> Index:
        return self._corpus.index(f"truncate-{self.seq_len}", self._count)

    @property
    def num_rows(self) -> int:
        return self.store.num_documents

    @property
    def num_tokens(self) -> int:
        return self.store.num_tokens - self.discarded_tokens

    def pieces(self, rows: Ints) -> Pieces:
        begin, end = self.store.spans(rows)
        cut = end - begin > self.seq_len
        return Pieces(
            row=np.arange(len(rows)),
            document=rows,
            start=np.zeros_like(rows),
            length=np.where(cut, self._kept, end - begin),
            offset=begin,
            continues=cut,
            closes=cut if self.after else None,
        )

    def rows_of(self, document: int) -> Ints:
        return np.array([document])

    def totals(self, rows: Ints) -> RowTotals:
        begin, end = self.store.spans(rows)
        totals = super().totals(rows)
        return totals._replace(discarded_tokens=int((end - begin).sum()) - totals.tokens)

    def _count(self, start: int, stop: int) -> IndexBlock:
        excess = np.maximum(np.diff(self.store.bounds(start, stop)) - self.seq_len, 0)
        return IndexBlock(
            {}, {"cut": int(np.count_nonzero(excess)), "discarded": int(excess.sum())}
        )
