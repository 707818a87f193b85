"""One piece a row. A long document goes on in further rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.cache.index import Index, IndexBlock, Running
from tokenmill.load.packing.packer import BasePacking, Corpus, Packer, Pieces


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
        """How many ids each has around its text. The rest of a document may lack them."""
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
