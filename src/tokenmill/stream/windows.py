"""A stream as a series of small caches in memory, each packed into rows on its own.

Rows are numbered through the whole run. A window never spans two passes.
"""

from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass

import msgspec
import numpy as np
import xxhash

from tokenmill.cache.documents import Documents
from tokenmill.cache.store import TokenStore
from tokenmill.errors import TokenmillError
from tokenmill.load.ordering.orders import StoredOrder
from tokenmill.load.packing.concat import ConcatPacker
from tokenmill.load.packing.packer import Corpus, Packer
from tokenmill.load.packing.sentence_pairs import SentencePairs
from tokenmill.load.ranks import Ranks
from tokenmill.load.supply import Demand
from tokenmill.randomness import hashes, key_for
from tokenmill.stream.ahead import Check
from tokenmill.stream.lanes import Count, Cursor
from tokenmill.stream.portions import Portion
from tokenmill.stream.source import Source

TRUNCATED = "truncated tokens"
_PORTION_BYTES = 2**20


class Mark(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The start of a window: all that it takes to make it and those after it."""

    row: Count = 0
    epoch: Count = 0
    cursor: Cursor = Cursor()
    # Joined documents go on across windows. The next begins with the last row that this one gave,
    # so that a packer sees the same neighbours as in a cache, and does not give that row again.
    repeats_row: bool = False
    offset: Count = 0  # that row's first token, counted from the cursor
    dropped: dict[str, int] = {}  # before the cursor, in the first pass


@dataclass(frozen=True, kw_only=True)
class Window:
    start: Mark
    stop: Mark
    packer: Packer
    digest: str
    dropped: Counter[str]  # so far, in the first pass
    warnings: dict[str, str]

    @property
    def size(self) -> int:
        return self.stop.row - self.start.row


class Windows:
    def __init__(self, source: Source, demand: Demand, ranks: Ranks | None) -> None:
        """With `ranks`, the windows hold only that rank's share of the source."""
        self._source, self._demand, self._ranks = source, demand, ranks
        self._line_ends = isinstance(demand.packing, SentencePairs)
        if self._line_ends and source.options.ids:
            raise TokenmillError("Ready-made ids have no lines for SentencePairs to cut at.")

    def from_mark(self, mark: Mark, check: Check) -> Generator[Window, None, None]:
        source, demand = self._source, self._demand
        size = min(source.window_tokens // 4, _PORTION_BYTES)
        shuffled = not isinstance(demand.order, StoredOrder)
        while demand.epochs is None or mark.epoch < demand.epochs:
            key = hashes(key_for(demand.seed, "stream files"), np.array([mark.epoch]))
            files = source.one_pass(self._ranks, key if shuffled else None)
            with closing(files.read(mark.cursor, check)) as slices:
                portions = source.portions.of(slices, mark.cursor, size, self._line_ends)
                mark = yield from self._pass(mark, portions)

    def prepare(self) -> None:
        """Refuse now a packing or a tokenizer that cannot work."""
        self._pack([], 0)
        self._source.portions.prepare(self._line_ends)

    def _pack(self, parts: list[Documents], offset: int) -> tuple[Packer, str]:
        """A packer of the documents from a token on, and a hash of them."""
        vocabulary = self._source.portions.conversion.vocabulary
        documents = _joined(parts, offset, vocabulary.dtype)
        corpus = Corpus(
            store=TokenStore.of(documents), vocabulary=vocabulary, has_line_ends=self._line_ends
        )
        digest = xxhash.xxh3_64(documents.tokens.data)
        digest.update(documents.lengths.astype("<i8").data)
        return self._demand.packing._pack(corpus, self._demand.seq_len), digest.hexdigest()

    def _pass(self, mark: Mark, portions: Iterator[Portion]) -> Generator[Window, None, Mark]:
        held: list[Portion] = []
        ended = False
        while not ended:
            window, wanted = None, self._source.window_tokens
            while window is None:
                ended = not _fill(held, portions, mark.offset + wanted)
                window = self._window(mark, held, ended)
                wanted *= 2
            if ended and not window.size and mark.cursor == Cursor():
                raise self._nothing(window.dropped)
            yield window
            mark = window.stop
        return mark

    def _window(self, mark: Mark, held: list[Portion], ended: bool) -> Window | None:
        """Leaves in `held` what the next window needs. None if it takes more to give a row."""
        packer, digest = self._pack([portion.documents for portion in held], mark.offset)
        carries = isinstance(packer, ConcatPacker) and not ended
        rows = packer.num_rows - mark.repeats_row - carries  # the last row is still to be filled
        if rows <= 0 and not ended:
            return None
        dropped = Counter(mark.dropped) + _dropped(held, mark.epoch)
        if mark.epoch == 0 and not isinstance(packer, ConcatPacker):
            dropped += Counter({TRUNCATED: packer.discarded_tokens})
        warnings = {kind: text for p in reversed(held) for kind, text in p.warnings.items()}

        if carries:
            # Under `drop_cls`, a row starts a little after the tokens that it is cut from.
            starts = packer.pieces(np.array([0, packer.num_rows - 2]))
            offset = mark.offset + int(starts.offset[starts.row == 1][0] - starts.offset[0])
            while offset >= len(held[0].documents.tokens):
                offset -= len(held.pop(0).documents.tokens)
            cursor = held[0].start
        else:
            cursor, offset = Cursor() if ended else held[-1].stop, 0
            held.clear()
        stop = Mark(
            row=mark.row + rows,
            epoch=mark.epoch + ended,
            cursor=cursor,
            repeats_row=carries,
            offset=offset,
            dropped=dict(dropped - _dropped(held, mark.epoch)),
        )
        return Window(
            start=mark, stop=stop, packer=packer, digest=digest, dropped=dropped, warnings=warnings
        )

    def _nothing(self, dropped: Counter[str]) -> TokenmillError:
        counts = ", ".join(f"{reason}: {count:,}" for reason, count in dropped.most_common())
        whose = f"Rank {self._ranks.rank}'s share of the source" if self._ranks else "The source"
        return TokenmillError(
            f"{whose} holds no document{f' (left out: {counts})' if counts else ''}. Check the "
            f"files, text_field= and any filters{', or use shard=False' if self._ranks else ''}."
        )


def _fill(held: list[Portion], portions: Iterator[Portion], tokens: int) -> bool:
    """Add portions up to a number of tokens. False if they run out."""
    tokens -= sum(len(portion.documents.tokens) for portion in held)
    while tokens > 0:
        if (portion := next(portions, None)) is None:
            return False
        held.append(portion)
        tokens -= len(portion.documents.tokens)
    return True


def _dropped(held: list[Portion], epoch: int) -> Counter[str]:
    """Only the first pass is counted, since the others leave out the same records."""
    return sum((portion.dropped for portion in held if epoch == 0), Counter())


def _joined(parts: list[Documents], offset: int, dtype: np.dtype[np.unsignedinteger]) -> Documents:
    """The documents from a token on."""
    documents = Documents.concatenate(parts) if parts else Documents.empty(dtype)
    if not offset:
        return documents
    ends = np.cumsum(documents.lengths)
    return documents.recut(np.append(offset, ends[ends > offset]))[1:]
