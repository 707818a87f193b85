"""Packers that list every piece in their index.

The index has each piece's `document`, `start` and `length`, row after row, and for each row:

    piece_ends     where its pieces end
    cut, lost      the cut documents and the discarded tokens that are counted with it
"""

import numpy as np

from tokenmill.arrays import Ints, ranges, starts_of
from tokenmill.cache.index import IndexBlock, Running
from tokenmill.load.frozen import BLOCK_DOCUMENTS
from tokenmill.load.packing.packer import Packer, Pieces, RowTotals


class PieceTablePacker(Packer):
    """A subclass plans the pieces of each block of documents."""

    _block = BLOCK_DOCUMENTS

    def pieces(self, rows: Ints) -> Pieces:
        columns = self._index.columns
        low, count = self._entries(rows)
        chosen = ranges(low, count)
        document, start, length = (columns[c][chosen] for c in ("document", "start", "length"))
        begin, end = self.store.spans(document)
        return Pieces(
            row=np.arange(len(rows)).repeat(count),
            document=document,
            start=start,
            length=length,
            offset=begin + start,
            continues=begin + start + length < end,
        )

    def rows_of(self, document: int) -> Ints:
        columns, block = self._index.columns, document // self._block
        low, high = [0, *columns["block_ends"][:].tolist()][block : block + 2]
        found = low + np.flatnonzero(columns["document"][low:high] == document)
        return np.unique(columns["piece_ends"].searchsorted(found, side="right"))

    def totals(self, rows: Ints) -> RowTotals:
        cut, lost = (int(self._index.columns[name][rows].sum()) for name in ("cut", "lost"))
        return RowTotals(int(self.widths(self.pieces(rows)).sum()), cut, lost)

    def _entries(self, rows: Ints) -> tuple[Ints, Ints]:
        """Where each row's pieces start in the index, and how many it has."""
        ends = self._index.columns["piece_ends"]
        low = np.where(rows > 0, ends[rows - 1], 0)
        return low, ends[rows] - low

    def _block_of(self, first: int, lengths: Ints, table: Ints) -> IndexBlock:
        """One block of the index, from its pieces' rows, documents, starts and lengths."""
        row, document, start, length = table
        counts = np.bincount(row)
        # Each piece covers what it reaches beyond all the pieces that start before it.
        low = starts_of(lengths)[document] + start
        order = low.argsort(kind="stable")
        reach = np.maximum.accumulate((low + length)[order])
        covered = reach - np.maximum(low[order], np.append(0, reach)[:-1])
        lost = lengths - np.bincount(document[order], covered, len(lengths)).astype(np.int64)
        cut = np.ones(len(lengths), np.int64)
        cut[document[length == lengths[document]]] = 0
        first_rows = np.zeros_like(lengths)  # a document is counted with the row that begins it
        first_rows[document[order][::-1]] = row[order][::-1]
        columns: dict[str, Ints | Running] = {
            "document": first + document,
            "start": start,
            "length": length,
            "piece_ends": Running(counts.cumsum(), "pieces"),
            "block_ends": Running(np.array([len(row)]), "pieces"),
            "cut": np.bincount(first_rows, cut, len(counts))[: len(counts)].astype(np.int64),
            "lost": np.bincount(first_rows, lost, len(counts))[: len(counts)].astype(np.int64),
        }
        sums = {"tokens": length.sum(), "cut": cut.sum(), "discarded": lost.sum()}
        return IndexBlock(columns, {"rows": len(counts), "pieces": len(row)} | sums)
