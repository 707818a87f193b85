"""Decoding as a table of each token's bytes, which is checked against the tokenizer's library."""

from base64 import b64decode, b64encode
from functools import cached_property, lru_cache
from itertools import pairwise, product
from typing import NamedTuple, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints, Tokens, bounds_of
from tokenmill.tokenization.tokenizer import Tokenizer
from tokenmill.tokenization.vocabulary import Vocabulary

_PROBED_STARTS = 200
HEAD_BYTES = 16
# A decoder's `pieces`, `dropped`, `_joins` and `_opens`.
_Findings: TypeAlias = tuple[list[bytes], str, bytes, bytes]


class PieceTable(NamedTuple):
    """Each id's bytes, laid out for a compiled loop."""

    heads: NDArray[np.uint64]  # a row of the first `HEAD_BYTES` of each, which is all of most
    sizes: NDArray[np.uint32]
    pieces: NDArray[np.uint8]  # all of them, one after another
    offsets: Ints  # where each starts in `pieces`, and then the end


class Decoder:
    """Each id's bytes, its piece, and where joining them gives what the library decodes.

    Most libraries only join their tokens' pieces, and some then drop a first space. That is tested
    on the whole vocabulary. A text with a token that behaves otherwise is left to the library.
    """

    pieces: list[bytes]
    dropped: str  # from the start of a text
    _joins: NDArray[np.bool_]
    _opens: NDArray[np.bool_]

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._vocabulary = tokenizer, tokenizer.vocabulary
        found = b64decode(tokenizer.remembered("decoders", self._probe))
        self.pieces, self.dropped, *flags = msgspec.msgpack.decode(found, type=_Findings)
        self._joins, self._opens = (np.frombuffer(each, bool) for each in flags)

    def decode(self, ids: list[int]) -> str:
        """What the library decodes. It loads on the first call, which most texts never need."""
        return self._tokenizer.backend.decode(ids)

    def _probe(self) -> str:
        """Test the vocabulary against the library, and return the `_Findings` as text."""
        pieces, special = dict(self._tokenizer.backend.pieces()), set(self._vocabulary.special_ids)
        self.pieces = [pieces.get(id_, b"") for id_ in range(self._vocabulary.size)]
        self._joins = np.zeros(self._vocabulary.size, bool)  # ids whose text is their piece
        self._joins[[id_ for id_ in pieces.keys() - special if pieces[id_]]] = True
        self._opens = np.ones(self._vocabulary.size, bool)  # even at the start of a text
        whole = [id_ for id_ in np.flatnonzero(self._joins).tolist() if _is_text(pieces[id_])]
        dropped = self._dropped_prefix(whole) if whole else None
        if whole and dropped is None:
            dropped = self._learn_pieces(whole)
        self.dropped = dropped or ""
        if dropped is None:
            self._joins[:] = False
        else:
            self._admit(special, whole)
        found = self.pieces, self.dropped, self._joins.tobytes(), self._opens.tobytes()
        return b64encode(msgspec.msgpack.encode(found)).decode()

    @cached_property
    def table(self) -> PieceTable:
        heads = np.array(self.pieces, f"S{HEAD_BYTES}").view("<u8").reshape(len(self.pieces), -1)
        sizes = np.fromiter(map(len, self.pieces), np.uint32, len(self.pieces))
        pieces = np.frombuffer(b"".join(self.pieces), np.uint8)
        return PieceTable(heads, sizes, pieces, bounds_of(sizes))

    def needs_library(self, tokens: Tokens, starts: Ints, ends: Ints) -> NDArray[np.bool_]:
        """For some ranges of tokens, whether their text may differ from their joined pieces."""
        found: NDArray[np.bool_] = (starts < ends) & ~self._opens[tokens.take(starts, mode="clip")]
        if not self._joins.all():
            unusual = np.flatnonzero(~self._joins[tokens])
            found |= unusual.searchsorted(starts) < unusual.searchsorted(ends)
        return found

    def text_spans(self, tokens: Tokens, lengths: Ints, *, exact: bool) -> tuple[Ints, Ints]:
        """Where each document starts and ends, without the special tokens around it.

        If `exact`, those are just the vocabulary's `before` and `after`. Otherwise a begin or an
        end token is also taken for one where the vocabulary lists none.
        """
        ids, bounds = self._vocabulary, bounds_of(lengths)
        starts, ends = bounds[:-1].copy(), bounds[1:].copy()
        for id_ in ids.before if exact else ids.before or [ids.bos_id]:
            starts += (starts < ends) & (tokens.take(starts, mode="clip") == id_)
        for id_ in reversed(ids.after if exact else ids.after or [ids.eos_id]):
            ends -= (starts < ends) & (tokens.take(ends - 1, mode="clip") == id_)
        return starts, ends

    def _dropped_prefix(self, whole: list[int], *more: list[int]) -> str | None:
        """What the library drops from the start of the joined bytes, if it does nothing else."""
        opening = np.array(whole)[self._opens[whole]].tolist()
        blank = [id_ for id_ in opening if self.pieces[id_].isspace()][:_PROBED_STARTS]
        firsts = blank + opening[:: len(opening) // _PROBED_STARTS + 1]
        rows = [opening[:1] + row for row in (whole, *more)]
        rows += ([a, a, b] for a, b in pairwise(firsts))
        joined, decoded = list(map(self._text, rows)), list(map(self.decode, rows))
        fits = (p for p in ("", " ") if [text.removeprefix(p) for text in joined] == decoded)
        return next(fits, None)

    def _learn_pieces(self, whole: list[int]) -> str | None:
        """Try again with what each id adds to a text. WordPiece has no space before a comma."""
        for id_ in whole:
            self._learn(id_, whole[0])
            self._opens[id_] = self.decode([id_]) == self._text([id_]).removeprefix(" ")
        letters = [id_ for id_ in whole if len(self.pieces[id_].strip()) == 1][:_PROBED_STARTS]
        pairs = [id_ for pair in product(letters, repeat=2) for id_ in pair]
        return self._dropped_prefix(whole, pairs) if self._opens[whole].any() else None

    def _admit(self, special: set[int], whole: list[int]) -> None:
        """Let in the special ids that join like any other, as those of conversations do."""
        by_spacing = {self.pieces[id_].startswith(b" "): id_ for id_ in whole}
        first = next(id_ for id_ in whole if self._opens[id_])
        for id_ in special:
            self._learn(id_, first)
            rows = [[*row, b] for b in by_spacing.values() for row in ([id_], [first, id_, id_])]
            self._joins[id_] = bool(self.pieces[id_]) and all(
                self.decode(row) == self._text(row).removeprefix(self.dropped) for row in rows
            )

    def _learn(self, id_: int, before: int) -> None:
        self.pieces[id_] = self.decode([before, id_]).removeprefix(self.decode([before])).encode()

    def _text(self, ids: list[int]) -> str:
        return b"".join([self.pieces[id_] for id_ in ids]).decode()


def _is_text(piece: bytes) -> bool:
    return piece.decode(errors="ignore").encode() == piece


def decoder_for(tokenizer: Tokenizer) -> Decoder:
    """A tokenizer's decoder, which a process makes once."""
    return _decoder(tuple(tokenizer.files.items()), tokenizer.vocabulary)


@lru_cache(2)
def _decoder(files: tuple[tuple[str, bytes], ...], vocabulary: Vocabulary) -> Decoder:
    return Decoder(Tokenizer(dict(files), vocabulary))
