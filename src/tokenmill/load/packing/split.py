"""One piece a row. A long document goes on in further rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.cache.index import Index
from tokenmill.load.packing.packer import BasePacking, Corpus, Packer, Pieces


@dataclass(frozen=True)
class SplitDocuments(BasePacking):
    """The packing `"split"`."""

    def _pack(self, corpus: Corpus, seq_len: int) -> Packer:
        return _SplitPacker(corpus, seq_len)


class _SplitPacker(Packer):
    def __init__(self, corpus: Corpus, seq_len: int) -> None:
        super().__init__(corpus, seq_len)
        self.before, self.after = corpus.encoder_template()
        self._text = self._room()

    @cached_property
    def _index(self) -> Index:
        return self._corpus.index(f"split-{self.seq_len}", self._plan)

    @property
    def num_tokens(self) -> int:
        further_rows = self.num_rows - self.store.num_documents
        return self.store.num_tokens + further_rows * (self.seq_len - self._text)

    def pieces(self, rows: Ints) -> Pieces:
        first_rows = self._index.columns["first_rows"]
        document = first_rows.searchsorted(rows, side="right") - 1
        part = rows - first_rows[document]
        begin, end = self.store.spans(document)
        # The first piece has the document's own CLS, and the last its own SEP.
        text = begin + len(self.before) + part * self._text
        offset = np.where(part > 0, text, begin)
        continues = text + self._text + len(self.after) < end
        return Pieces(
            row=np.arange(len(rows)),
            document=document,
            start=offset - begin,
            length=np.where(continues, text + self._text, end) - offset,
            offset=offset,
            continues=continues,
            opens=part > 0 if self.before else None,
            closes=continues if self.after else None,
        )

    def rows_of(self, document: int) -> Ints:
        begin, end = self._span(document)
        first = int(self._index.columns["first_rows"][document])
        return np.arange(first, first + self._rows_for(np.array([end - begin]))[0])

    def _rows_for(self, lengths: Ints) -> Ints:
        return np.asarray(1 + -(-np.maximum(lengths - self.seq_len, 0) // self._text))

    def _plan(self, start: int, stop: int, totals: Mapping[str, int]) -> Index:
        rows = self._rows_for(np.diff(self.store.bounds(start, stop)))
        return Index(
            {"first_rows": totals["rows"] + np.cumsum(rows) - rows},
            {"rows": int(rows.sum()), "cut": int(np.count_nonzero(rows > 1))},
        )
