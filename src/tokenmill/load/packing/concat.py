"""Packings that join all documents and cut rows at even distances: `Concat` and `Windows`."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tokenmill.arrays import Ints, starts_of
from tokenmill.cache.index import Index, IndexBlock
from tokenmill.errors import TokenmillError, check_types, whole_number
from tokenmill.load.packing.packer import BasePacking, Corpus, Packer, Pieces, RowTotals, TokenSpans
from tokenmill.option_names import option
from tokenmill.tokenization.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True)
class Concat(BasePacking):
    """Join the documents and cut a row every `seq_len` tokens. Only the last row is padded.

    Args:
        drop_cls: Leave out the CLS (or BOS) at the start of each document, so that a lone SEP
            divides documents, as in Cramming.
    """

    drop_cls: bool = False

    def __post_init__(self) -> None:
        check_types(Concat, vars(self))

    def trimmed_ids(self, vocabulary: Vocabulary) -> tuple[int, int]:
        return (len(vocabulary.before) if self.drop_cls else 0), 0

    def make_packer(self, corpus: Corpus, seq_len: int) -> Packer:
        return ConcatPacker(
            corpus, seq_len, stride=seq_len, skip=self.trimmed_ids(corpus.vocabulary)[0]
        )


class ConcatPacker(Packer):
    """Rows every `stride` tokens of a stream that lacks the first `skip` of each document.

    A "place" counts tokens of that stream, and an offset counts those of the store.
    """

    def __init__(self, corpus: Corpus, seq_len: int, *, stride: int, skip: int) -> None:
        super().__init__(corpus, seq_len)
        self._stride = stride
        self._skip = skip
        self._places = self.store.num_tokens - self.discarded_tokens

    @cached_property
    def _index(self) -> Index:
        name = f"concat-{self.seq_len}-{self._stride}-{self._skip}"
        return self._corpus.index(name, self._count_cuts)

    @property
    def num_rows(self) -> int:
        if not self._places:
            return 0
        after_first_row = max(self._places - self.seq_len, 0)
        return 1 + -(-after_first_row // self._stride)

    @property
    def num_tokens(self) -> int:
        return self._places + max(self.num_rows - 1, 0) * (self.seq_len - self._stride)

    @property
    def discarded_tokens(self) -> int:
        return self._skip * self.store.num_documents

    def pieces(self, rows: Ints) -> Pieces:
        left, right = self._edges(rows)
        first, count = self._documents_between(left, right)
        row = np.arange(len(rows)).repeat(count)
        document = (first - starts_of(count))[row] + np.arange(len(row))
        begin, end = self.store.spans(document)
        skipped = self._skip * (document + 1)
        offset = np.maximum(begin + self._skip, left[row] + skipped)
        stop = np.minimum(end, right[row] + skipped)
        return Pieces(
            row=row,
            document=document,
            start=offset - begin,
            length=stop - offset,
            offset=offset,
            continues=stop < end,
        )

    def spans(self, rows: Ints, *, isolated: bool) -> TokenSpans:
        """The range of tokens to copy for each row. It is not cut at documents, which is faster."""
        if self._skip:
            return self.pieces(rows)
        left, right = self._edges(rows)
        continues, parts = right < self._places, None
        if isolated:
            count, ends = self.store.ends_within(left, right)
            lasts, closed = count.cumsum() - 1, count > 0
            closed[closed] = ends[lasts[closed]] == right[closed]
            continues, parts = ~closed, (count - closed, np.delete(ends, lasts[closed]))
        row = np.arange(len(rows))
        return TokenSpans(
            row=row, offset=left, length=right - left, continues=continues, parts=parts
        )

    def rows_of(self, document: int) -> Ints:
        begin, end = self._span(document)
        begin, end = begin - self._skip * document, end - self._skip * (document + 1)
        first = max((begin - self.seq_len) // self._stride + 1, 0)
        return np.arange(first, min((end - 1) // self._stride + 1, self.num_rows))

    def following(self, spans: TokenSpans, *, isolated: bool) -> Ints:
        if isolated:
            return super().following(spans, isolated=isolated)
        offsets = spans.offset + spans.length + self._skip * ~spans.continues
        return np.where(offsets < self.store.num_tokens, offsets, -1)

    def used(self, rows: Ints) -> Pieces:
        pieces = self.pieces(rows)
        skipped = self._skip * (pieces.start == self._skip)
        return replace(pieces, offset=pieces.offset - skipped, length=pieces.length + skipped)

    def totals(self, rows: Ints) -> RowTotals:
        pieces = self.pieces(rows)
        # Several windows may hold a document's start, and the last holds the most of it.
        place = pieces.offset - self._skip * (pieces.document + 1)
        last = np.minimum(place // self._stride, self.num_rows - 1)
        begins = (pieces.start == self._skip) & (last == rows[pieces.row])
        cut, discarded = begins & pieces.continues, self._skip * int(begins.sum())
        return RowTotals(int(pieces.length.sum()), int(cut.sum()), discarded)

    def _edges(self, rows: Ints) -> tuple[Ints, Ints]:
        left = rows * self._stride
        return left, np.minimum(left + self.seq_len, self._places)

    def _documents_between(self, left: Ints, right: Ints) -> tuple[Ints, Ints]:
        """The first document of each range of places, and how many the range touches."""
        edges = left.repeat(2)
        edges[1::2] = right - 1
        edges = self._documents_at(edges)
        return edges[::2], edges[1::2] - edges[::2] + 1

    def _documents_at(self, places: Ints) -> Ints:
        documents = self.store.documents_at(places + self._skip)
        # A guess that is too early skips too few tokens, and so leads to a better guess. The error
        # shrinks by about the documents' mean length each time.
        unsure = np.arange(len(places) if self._skip else 0)
        while len(unsure):
            guess = documents[unsure]
            documents[unsure] = self.store.documents_at(places[unsure] + self._skip * (guess + 1))
            unsure = unsure[documents[unsure] != guess]
        return documents

    def _count_cuts(self, start: int, stop: int) -> IndexBlock:
        bounds = self.store.bounds(start, stop) - self._skip * np.arange(start, stop + 1)
        reach = bounds[:-1] // self._stride * self._stride + self.seq_len
        return IndexBlock({}, {"cut": int(np.count_nonzero(bounds[1:] > reach))})


@dataclass(frozen=True, kw_only=True)
class Windows(BasePacking):
    """Join the documents and start a row every `stride` tokens.

    Each token is scored once: where a row overlaps the one before, it is only context.
    """

    stride: int

    def __post_init__(self) -> None:
        whole_number("stride", self.stride, least=1)

    def make_packer(self, corpus: Corpus, seq_len: int) -> Packer:
        if self.stride >= seq_len:
            raise TokenmillError(
                f"Windows must overlap to score every token, so stride={self.stride} must be less "
                f"than {option('seq_len', seq_len)}. For rows that do not overlap, use "
                f"{option('packing', 'concat')}."
            )
        return _WindowPacker(corpus, seq_len, stride=self.stride, skip=0)


class _WindowPacker(ConcatPacker):
    def context(self, rows: Ints) -> Ints:
        return np.where(rows > 0, self.seq_len - self._stride, 0)

    def used(self, rows: Ints) -> Pieces:
        pieces = self.pieces(rows)
        scored_from = (rows * self._stride + self.context(rows))[pieces.row]
        context = (scored_from - pieces.offset).clip(0, pieces.length)
        return replace(pieces, offset=pieces.offset + context, length=pieces.length - context)

    def following(self, spans: TokenSpans, *, isolated: bool) -> Ints:
        return np.full_like(spans.offset, -1)  # the next window scores it
