"""Overlapping rows, for perplexity with a long context at every token."""

from dataclasses import dataclass, replace

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.errors import TokenmillError, whole_number
from tokenmill.load.packing.concat import ConcatPacker
from tokenmill.load.packing.packer import BasePacking, Corpus, Packer, Pieces, TokenSpans
from tokenmill.option_names import option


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
