"""One document a row. What does not fit is discarded, and counted."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.cache.index import Index, IndexBlock
from tokenmill.load.packing.packer import BasePacking, Corpus, Packer, Pieces, RowTotals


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
