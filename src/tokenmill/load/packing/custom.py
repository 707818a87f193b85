"""`Packing`: the base of a user's own packing, and the packer that indexes what it returns."""

import inspect
from abc import abstractmethod
from dataclasses import replace
from functools import cached_property

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from tokenmill.arrays import Ints
from tokenmill.cache.index import Index, IndexBlock
from tokenmill.errors import TokenmillError
from tokenmill.load.packing.packer import BasePacking, Corpus, Packer
from tokenmill.load.packing.piece_table import PieceTablePacker

_PROBED_DOCUMENTS = 2**12


class Packing(BasePacking):
    """A way of your own to fill rows. Subclass it, and write `pack`."""

    @abstractmethod
    def pack(self, lengths: Ints, seq_len: int) -> ArrayLike:
        """Return a `(row, document, start, length)` for each piece, as a list or an array.

        It is called for each block of up to 1,048,576 documents, which are numbered from 0 as in
        `lengths`. Rows keep the order of their numbers, and a row's pieces the order given. The
        same arguments must always give the same pieces.
        """

    def make_packer(self, corpus: Corpus, seq_len: int) -> Packer:
        return _CustomPacker(corpus, seq_len, self)


class _CustomPacker(PieceTablePacker):
    def __init__(self, corpus: Corpus, seq_len: int, packing: Packing) -> None:
        super().__init__(corpus, seq_len)
        self._packing = packing

    @cached_property
    def _index(self) -> Index:
        """A stored index is named by the class's code and options, and by a sample of its rows."""
        corpus, name = self._corpus, xxhash.xxh3_128(repr(vars(self._packing)).encode())
        if corpus.index_folder is not None:
            lengths = np.diff(
                self.store.bounds(0, min(self.store.num_documents, _PROBED_DOCUMENTS))
            )
            name.update(sample := self._table(lengths).tobytes())
            if sample != self._table(lengths).tobytes():
                raise self._refusal("gave other pieces when asked again. Seed what it draws")
            try:
                name.update(_source_of(type(self._packing)).encode())
            except OSError:  # it was typed at a prompt, so a change could not be told
                corpus = replace(corpus, index_folder=None)
        label = f"custom-{self.seq_len}-{name.hexdigest()}"
        return corpus.index(label, self._plan, self._block)

    @property
    def rows_digest(self) -> int:
        return self._index.totals["digest"]

    def _table(self, lengths: Ints) -> Ints:
        """The user's pieces, checked, with rows in order and numbered without gaps."""
        made = self._packing.pack(lengths.copy(), self.seq_len)
        listed = list(made) if inspect.isgenerator(made) else made
        try:
            table = np.asarray(listed)
        except ValueError:  # its items differ in length
            table = np.asarray(listed, object)
        if not table.size:
            return np.empty((4, 0), np.int64)
        if table.ndim != 2 or table.shape[1] != 4 or table.dtype.kind not in "iu":
            raise self._refusal(
                "must return a (row, document, start, length) of whole numbers for each piece, "
                f"not {table.dtype} of shape {table.shape}"
            )
        table = table[table[:, 0].argsort(kind="stable")].astype(np.int64)
        row, document, start, length = table.T
        outside = (document < 0) | (document >= len(lengths)) | (start < 0) | (length < 1)
        outside |= start + length > lengths.take(document, mode="clip")
        if outside.any():
            piece = tuple(table[outside][0].tolist())
            raise self._refusal(f"gave the piece {piece}, which is empty or not in its document")
        numbers, dense = np.unique(row, return_inverse=True)
        if (widths := np.bincount(dense, length)).max() > self.seq_len:
            raise self._refusal(
                f"put {widths.max():,.0f} tokens in row {numbers[widths.argmax()]}, and seq_len "
                f"is {self.seq_len:,}"
            )
        return np.stack([dense, document, start, length])

    def _plan(self, first: int, stop: int) -> IndexBlock:
        lengths = np.diff(self.store.bounds(first, stop))
        columns, sums = self._block_of(first, lengths, table := self._table(lengths))
        digest = xxhash.xxh3_64_intdigest(table.tobytes(), first) >> 20  # room to add up
        return IndexBlock(columns, {**sums, "digest": digest})

    def _refusal(self, problem: str) -> TokenmillError:
        return TokenmillError(f"{type(self._packing).__name__}.pack {problem}.")


def _source_of(kind: type) -> str:
    members = (each for base in kind.__mro__ for each in vars(base).values())
    own = (each for each in members if inspect.isfunction(each) and each.__name__[:2] != "__")
    return "".join(inspect.getsource(f) for f in own if f.__module__.split(".")[0] != "tokenmill")
