"""A stream as a series of shuffle windows: small caches in memory, each packed on its own.

Rows are numbered through the whole run. A window never spans two epochs.
"""

import os
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass

import numpy as np
import xxhash

from tokenmill.cache.documents import LOSS_MASK, Documents
from tokenmill.cache.parts.store import ShardStore
from tokenmill.cache.stored.format import MASK
from tokenmill.errors import TokenmillError
from tokenmill.load.config import RunConfig
from tokenmill.load.ordering.orders import StoredOrder
from tokenmill.load.packing.concat import ConcatPacker
from tokenmill.load.packing.packer import Corpus, Packer
from tokenmill.load.packing.sentence_pairs import SentencePairs
from tokenmill.load.run.prefetch import Prefetch
from tokenmill.load.run.ranks import Ranks
from tokenmill.load.sampling.masked_sources import refuse_cuts, require_targets
from tokenmill.randomness import hashes, key_for
from tokenmill.stream.frozen import FILE_ORDER, EpochCursor, WindowStart
from tokenmill.stream.inputs import StreamInput
from tokenmill.stream.interleaving import FileInterleaver
from tokenmill.stream.tokenizing import DocumentGroup, tokenize

TRUNCATED = "truncated tokens"


@dataclass(frozen=True, kw_only=True)
class ShuffleWindow:
    """The rows that are shuffled together."""

    start: WindowStart
    stop: WindowStart
    packer: Packer
    digest: str
    dropped: Counter[str]  # so far, in the first epoch
    warnings: dict[str, str]

    @property
    def size(self) -> int:
        return self.stop.row - self.start.row


class WindowBuilder:
    """Makes the shuffle windows of the whole source or, with `ranks`, of that rank's share."""

    def __init__(self, inputs: StreamInput, run: RunConfig, ranks: Ranks | None) -> None:
        self._inputs, self._run, self._ranks = inputs, run, ranks
        self._line_ends = isinstance(run.packing, SentencePairs)

    def check(self) -> None:
        """Refuse, before the loop, a packing or a tokenizer that cannot work."""
        if self._line_ends and self._inputs.config.reading.ids:
            raise TokenmillError("Ready-made ids have no lines for SentencePairs to cut at.")
        if self._line_ends and self._inputs.config.reading.conversations:
            raise TokenmillError("Conversations have no lines for SentencePairs to cut at.")
        self._inputs.converter.load_encoders()
        self.make_packer(
            [self._inputs.converter.convert([], line_ends=self._line_ends).documents], 0
        )

    def prefetched(self, start: WindowStart) -> Generator[ShuffleWindow, None, None]:
        """The windows from `start` on, each made in a thread while the one before is in use."""
        readers: dict[int, Generator[ShuffleWindow, None, None]] = {}

        def window_at(start: WindowStart) -> ShuffleWindow | None:
            # A forked child opens the files again, since it shares its parent's place in them.
            return next(readers.setdefault(os.getpid(), self._windows(start)), None)

        prefetch = Prefetch(window_at, iter(lambda: start, None))
        getpid = os.getpid  # this may be closed at exit, when the module's globals are gone
        try:
            prefetch.start()
            while window := next(prefetch):
                start = window.stop
                prefetch.start()
                yield window
        finally:
            prefetch.close()
            if reader := readers.get(getpid()):
                with suppress(ValueError):  # the thread is stuck in it, and will unwind it
                    reader.close()

    def _windows(self, start: WindowStart) -> Generator[ShuffleWindow, None, None]:
        run = self._run
        shuffled = not isinstance(run.order, StoredOrder)
        while run.epochs is None or start.epoch < run.epochs:
            key = hashes(key_for(run.seed, FILE_ORDER), np.array([start.epoch]))
            ranks = self._ranks or Ranks(0, 1)
            files = FileInterleaver(self._inputs, ranks, key if shuffled else None)
            slices = files.read(start.cursor)
            groups = tokenize(self._inputs, slices, start.cursor, self._line_ends)
            with closing(slices), closing(groups):
                start = yield from self._epoch(start, groups)

    def make_packer(self, parts: list[Documents], offset: int) -> tuple[Packer, str]:
        """A packer of the documents from a token on, and a hash of them."""
        vocabulary, tokenizer = self._inputs.converter.vocabulary, self._inputs.converter.tokenizer
        documents = _joined(parts, offset, vocabulary.dtype)
        reading = self._inputs.config.reading
        corpus = Corpus(
            store=ShardStore.of(documents),
            vocabulary=vocabulary,
            read_tokenizer=(lambda: tokenizer) if tokenizer else None,
            has_line_ends=self._line_ends,
            hides_turns=reading.conversations and reading.loss_on == "all",
        )
        digest = xxhash.xxh3_64(documents.tokens.data)
        digest.update(documents.lengths.astype("<i8").data)
        if LOSS_MASK in documents.columns and not documents.columns[LOSS_MASK].all():
            digest.update(documents.columns[LOSS_MASK].data)
        packer = self._run.packing.make_packer(corpus, self._run.seq_len)
        if packer.rows_digest:
            digest.update(str(packer.rows_digest).encode())
        return packer, digest.hexdigest()

    def _epoch(
        self, start: WindowStart, groups: Iterator[DocumentGroup]
    ) -> Generator[ShuffleWindow, None, WindowStart]:
        held: list[DocumentGroup] = []
        ended = False
        while not ended:
            window, wanted = None, self._inputs.config.window_tokens
            while window is None:
                ended = not _fill(held, groups, start.offset + wanted)
                window = self._window(start, held, ended)
                wanted *= 2
            if ended and not window.size and start.cursor == EpochCursor():
                raise self._no_documents(window.dropped)
            yield window
            start = window.stop
        return start

    def _window(
        self, start: WindowStart, held: list[DocumentGroup], ended: bool
    ) -> ShuffleWindow | None:
        """Pack the `held` groups as a window, and remove those that the next does not need.

        None if they do not fill a row yet.
        """
        packer, digest = self.make_packer([group.documents for group in held], start.offset)
        carries = isinstance(packer, ConcatPacker) and not ended
        # The window before gave a repeated row, and the next will finish a carried one.
        rows = packer.num_rows - int(start.repeats_row) - int(carries)
        if rows <= 0 and not ended:
            return None
        if not self._run.packing_given and packer.store.has(MASK):
            refuse_cuts(packer, "the stream", has_views=False)
        if not start.row:
            require_targets(packer, "the stream's first window")
        dropped = Counter(start.dropped) + _dropped(held, start.epoch)
        if start.epoch == 0 and not isinstance(packer, ConcatPacker):
            dropped += Counter({TRUNCATED: packer.discarded_tokens})
        warnings = {kind: text for g in reversed(held) for kind, text in g.warnings.items()}

        if carries:
            # Under `drop_cls`, a row starts a little after the tokens that it is cut from.
            pieces = packer.pieces(np.array([0, packer.num_rows - 2]))
            offset = start.offset + int(pieces.offset[pieces.row == 1][0] - pieces.offset[0])
            while offset >= len(held[0].documents.tokens):
                offset -= len(held.pop(0).documents.tokens)
            cursor = held[0].start
        else:
            cursor, offset = EpochCursor() if ended else held[-1].stop, 0
            held.clear()
        stop = WindowStart(
            row=start.row + rows,
            epoch=start.epoch + 1 if ended else start.epoch,
            cursor=cursor,
            repeats_row=carries,
            offset=offset,
            dropped=dict(dropped - _dropped(held, start.epoch)),
        )
        return ShuffleWindow(
            start=start, stop=stop, packer=packer, digest=digest, dropped=dropped, warnings=warnings
        )

    def _no_documents(self, dropped: Counter[str]) -> TokenmillError:
        counts = ", ".join(f"{reason}: {count:,}" for reason, count in dropped.most_common())
        whose = f"Rank {self._ranks.rank}'s share of the source" if self._ranks else "The source"
        return TokenmillError(
            f"{whose} holds no document{f' (left out: {counts})' if counts else ''}. Check the "
            f"files, text_field= and any filters{', or use shard=False' if self._ranks else ''}."
        )


def _fill(held: list[DocumentGroup], groups: Iterator[DocumentGroup], tokens: int) -> bool:
    """Add groups up to a number of tokens. False if they run out."""
    tokens -= sum(len(group.documents.tokens) for group in held)
    while tokens > 0:
        if (group := next(groups, None)) is None:
            return False
        held.append(group)
        tokens -= len(group.documents.tokens)
    return True


def _dropped(held: list[DocumentGroup], epoch: int) -> Counter[str]:
    """Count what the groups left out. Later epochs repeat the first, and count nothing."""
    return sum((group.dropped for group in held if epoch == 0), Counter())


def _joined(parts: list[Documents], offset: int, dtype: np.dtype[np.unsignedinteger]) -> Documents:
    """The documents from a token on."""
    documents = Documents.concatenate(parts) if parts else Documents.empty(dtype)
    if not offset:
        return documents
    ends = np.cumsum(documents.lengths)
    return documents.recut(np.append(offset, ends[ends > offset]))[1:]
