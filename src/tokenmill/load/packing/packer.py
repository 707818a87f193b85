"""What every packing provides. A piece is a span of one document; a row is a few pieces."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints, Tokens
from tokenmill.cache.index import BlockPlanner, Index, load_index
from tokenmill.cache.parts.store import TokenStore
from tokenmill.errors import TokenmillError
from tokenmill.load.frozen import BLOCK_DOCUMENTS
from tokenmill.load.packing.sentinels import TokenizerReader
from tokenmill.option_names import option
from tokenmill.randomness import Hashes
from tokenmill.tokenization.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True)
class Corpus:
    """The documents to pack."""

    store: TokenStore
    vocabulary: Vocabulary
    read_tokenizer: TokenizerReader | None = None
    has_line_ends: bool = False
    hides_turns: bool = False  # it has conversations with no loss mask to tell their turns by
    index_folder: Path | None = None  # for this corpus alone; None keeps any index in memory
    ranks: int = 1  # how many processes are packing it at once

    def index(
        self,
        name: str,
        plan: BlockPlanner,
        block_documents: int = BLOCK_DOCUMENTS,
        *,
        documents: int | None = None,
    ) -> Index:
        """The index of this name, which must include every setting that `plan` depends on."""
        folder = self.index_folder and self.index_folder / name
        count = self.store.num_documents if documents is None else documents
        return load_index(folder, count, plan, block_documents, ranks=self.ranks)

    def encoder_template(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ids around every row, if documents run from CLS to SEP. Other models need none."""
        ids = self.vocabulary
        is_encoder = ids.cls_id in ids.before and ids.sep_id in ids.after
        return (ids.before, ids.after) if is_encoder else ((), ())


@dataclass(frozen=True, kw_only=True)
class TokenSpans:
    """The tokens of some rows, row by row and left to right. Every row has at least one span."""

    row: Ints  # an index into the rows that were asked for
    offset: Ints  # within the store's stream of tokens
    length: Ints
    continues: NDArray[np.bool_]  # its last document has tokens after it
    opens: NDArray[np.bool_] | None = None  # the packer's `before` ids go in front of it
    closes: NDArray[np.bool_] | None = None  # the packer's `after` ids go behind it
    parts: tuple[Ints, Ints] | None = None  # how many more pieces begin in each, and where


@dataclass(frozen=True, kw_only=True)
class Pieces(TokenSpans):
    """Spans that each lie within one document."""

    document: Ints
    start: Ints  # within the document


@dataclass(frozen=True, kw_only=True)
class Counts:
    """One epoch of a source. Its stored tokens - `discarded_tokens` + `added_tokens` = `tokens`."""

    rows: int
    tokens: int
    """Positions that are not padding."""
    padding: int
    cut_documents: int
    """Documents that no one row holds whole."""
    discarded_tokens: int
    added_tokens: int
    """Extra CLS and SEP tokens, infilling's sentinels, and the overlap of windows."""


class RowTotals(NamedTuple):
    """Sums over some rows. A cut document and its discards count with the row that begins it."""

    tokens: int
    cut_documents: int
    discarded_tokens: int = 0


class Packer(ABC):
    """A corpus cut into numbered rows of one length."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    rearranges = False  # the tokens of each piece that `opens`, by `arrangement`

    def __init__(self, corpus: Corpus, seq_len: int) -> None:
        self._corpus = corpus
        self.store = corpus.store
        self.seq_len = seq_len

    @property
    def num_rows(self) -> int:
        return self._index.totals["rows"]

    @property
    def num_tokens(self) -> int:
        """Positions in all the rows that are not padding."""
        return self._index.totals["tokens"]

    @property
    @abstractmethod
    def _index(self) -> Index:
        """The packing's index, which is built from the documents' lengths on first use."""

    @property
    def cut_documents(self) -> int:
        return self._index.totals["cut"]

    @property
    def rows_digest(self) -> int | None:
        """A hash of all the rows' pieces, where the packing's name does not decide them."""
        return None

    @property
    def discarded_tokens(self) -> int:
        return self._index.totals["discarded"]  # 0 if the index has no such total

    @abstractmethod
    def pieces(self, rows: Ints) -> Pieces:
        """The pieces of documents in the given rows. It is fastest when the rows ascend."""

    @abstractmethod
    def rows_of(self, document: int) -> Ints:
        """The rows that hold a piece of a document, in ascending order."""

    def cache_pieces(self, rows: Ints) -> Pieces:
        """The pieces, with the numbers and the starts that their documents have in the cache."""
        pieces = self.pieces(rows)
        if self.store.whole is self.store:
            return pieces
        document, start = self.store.in_cache(pieces.document, pieces.offset)
        return replace(pieces, document=document, start=start)

    def rows_holding(self, document: int, tokens: range | None = None) -> Ints:
        """The rows that hold a piece of a document of the cache, or any of some of its tokens."""
        near = self.store.covering(document, document + 1)
        own = np.flatnonzero(self.store.numbers(np.arange(near.start, near.stop)) == document)
        found = [self.rows_of(near.start + each) for each in own.tolist()]
        rows: Ints = np.unique(np.concatenate([own[:0], *found]))
        if tokens is None or not len(rows):
            return rows
        pieces = self.cache_pieces(rows)
        held = (pieces.start < tokens.stop) & (pieces.start + pieces.length > tokens.start)
        return np.unique(rows[pieces.row[held & (pieces.document == document)]])

    def used(self, rows: Ints) -> Pieces:
        """The pieces, with any stored ids next to them that the packing leaves out or replaces."""
        return self.pieces(rows)

    def spans(self, rows: Ints, *, isolated: bool) -> TokenSpans:
        """The ranges of tokens to copy: the pieces, which a packer may join where they adjoin."""
        return self.pieces(rows)

    def widths(self, spans: TokenSpans) -> Ints:
        """How many places each span takes in its row, with the ids that go around it."""
        lead = 0 if spans.opens is None else spans.opens * len(self.before)
        trail = 0 if spans.closes is None else spans.closes * len(self.after)
        return spans.length + (lead + trail)

    def context(self, rows: Ints) -> Ints:
        """How many tokens at the start of each row are scored in another row."""
        return np.zeros_like(rows)

    def following(self, spans: TokenSpans, *, isolated: bool) -> Ints:
        """For a span that ends its row, the offset of its last token's target, or -1."""
        continues, closes = spans.continues, spans.closes
        cut = continues if closes is None else continues & ~closes
        return np.where(cut, spans.offset + spans.length, -1)

    def arrangement(
        self,
        tokens: Tokens,
        scored: NDArray[np.bool_] | None,
        places: Ints,
        widths: Ints,
        keys: Hashes,
    ) -> Ints:
        """For each piece at a place in `tokens`, the start and stop of its parts, reordered.

        `scored` is the tokens' loss mask, if any. Each piece has a key for its random draws.
        """
        raise NotImplementedError

    def totals(self, rows: Ints) -> RowTotals:
        pieces = self.pieces(rows)
        cut = (pieces.start == 0) & pieces.continues
        return RowTotals(int(self.widths(pieces).sum()), int(cut.sum()))

    def counts(self) -> Counts:
        return Counts(
            rows=self.num_rows,
            tokens=self.num_tokens,
            padding=self.num_rows * self.seq_len - self.num_tokens,
            cut_documents=self.cut_documents,
            discarded_tokens=self.discarded_tokens,
            added_tokens=self.num_tokens + self.discarded_tokens - self.store.num_tokens,
        )

    def _span(self, document: int) -> tuple[int, int]:
        start, end = self.store.bounds(document, document + 1).tolist()
        return start, end

    def _room(self) -> int:
        """How many tokens of text fit in a row, beside the packer's own ids."""
        added = len(self.before) + len(self.after)
        if self.seq_len <= added:
            raise TokenmillError(
                f"{option('seq_len', self.seq_len)} leaves no room for text beside the {added} "
                f"special tokens of each row. Use a seq_len of at least {added + 1}."
            )
        return self.seq_len - added


class BasePacking(ABC):
    """A way to fill rows, with its options."""

    @property
    def packs_pieces(self) -> bool:
        """Whether it can pack the rest of a document. If not, later stages give it whole ones."""
        return True

    def trimmed_ids(self, vocabulary: Vocabulary) -> tuple[int, int]:
        """How many stored ids it leaves out at the start of each document, and at the end."""
        return 0, 0

    @abstractmethod
    def make_packer(self, corpus: Corpus, seq_len: int) -> Packer: ...
