"""Whole batches of documents as text."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise, product

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.arrays import Ints, Tokens, bounds_of
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.documents import Documents
from tokenmill.tokenization.tokenizer import Tokenizer
from tokenmill.tokenization.vocabulary import Vocabulary

_PROBED_STARTS = 200
_BLOCK = 2**18  # tokens


class BatchDecoder:
    """Gives what the tokenizer's library decodes, without the special tokens around a document.

    Most decoders only join their tokens' bytes, and some then drop a first space. That is done here
    for a whole batch at once, if it equals the library on the whole vocabulary. A document with a
    token that behaves otherwise is left to the library.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.decode, self._vocabulary = tokenizer.backend.decode, tokenizer.vocabulary
        pieces, special = dict(tokenizer.backend.pieces()), set(self._vocabulary.special_ids)
        self._pieces = [pieces.get(id_, b"") for id_ in range(self._vocabulary.size)]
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
        self.pieces = binary_array(self._pieces)

    def texts(self, documents: Documents) -> list[str]:
        tokens = documents.tokens
        starts, ends = self.text_spans(documents)
        edges = np.stack([starts, ends], 1).ravel()
        joined, at = bytearray(), np.zeros(len(edges), np.int64)
        for first in range(0, len(tokens), _BLOCK):  # an offset takes more room than its token
            pieces, offsets = self.joined(tokens[first : first + _BLOCK])
            own = slice(*edges.searchsorted([first, first + _BLOCK], "right"))
            at[own] = len(joined) + offsets[edges[own] - first]
            joined += pieces[: offsets[-1]]
        data, spans = memoryview(joined), at.reshape(-1, 2).tolist()
        texts = [str(data[a:b], "utf-8", "replace").removeprefix(self.dropped) for a, b in spans]
        for n in np.flatnonzero(self.needs_library(tokens, starts, ends)):
            texts[n] = self.decode(tokens[starts[n] : ends[n]].tolist())
        return texts

    def joined(self, tokens: Tokens) -> tuple[memoryview, Ints]:
        """The tokens' pieces one after another, and where each starts, with the end."""
        buffers = [None, pa.py_buffer(np.ascontiguousarray(tokens))]
        indices = pa.Array.from_buffers(pa.from_numpy_dtype(tokens.dtype), len(tokens), buffers)
        _, offsets, data = self.pieces.take(indices).buffers()
        return memoryview(data or b""), np.frombuffer(offsets, np.int64, len(tokens) + 1)

    def needs_library(self, tokens: Tokens, starts: Ints, ends: Ints) -> NDArray[np.bool_]:
        """For some ranges of tokens, whether their text may differ from their joined pieces."""
        found: NDArray[np.bool_] = (starts < ends) & ~self._opens[tokens.take(starts, mode="clip")]
        if not self._joins.all():
            unusual = np.flatnonzero(~self._joins[tokens])
            found |= unusual.searchsorted(starts) < unusual.searchsorted(ends)
        return found

    def text_spans(self, documents: Documents) -> tuple[Ints, Ints]:
        """Where each document's own tokens start and end in the batch."""
        ids, bounds = self._vocabulary, bounds_of(documents.lengths)
        starts, ends = bounds[:-1].copy(), bounds[1:].copy()
        for id_ in ids.before or [ids.bos_id]:
            starts += (starts < ends) & (documents.tokens.take(starts, mode="clip") == id_)
        for id_ in reversed(ids.after or [ids.eos_id]):
            ends -= (starts < ends) & (documents.tokens.take(ends - 1, mode="clip") == id_)
        return starts, ends

    def _dropped_prefix(self, whole: list[int], *more: list[int]) -> str | None:
        """What the library drops from the start of the joined bytes, if it does nothing else."""
        opening = np.array(whole)[self._opens[whole]].tolist()
        blank = [id_ for id_ in opening if self._pieces[id_].isspace()][:_PROBED_STARTS]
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
        letters = [id_ for id_ in whole if len(self._pieces[id_].strip()) == 1][:_PROBED_STARTS]
        pairs = [id_ for pair in product(letters, repeat=2) for id_ in pair]
        return self._dropped_prefix(whole, pairs) if self._opens[whole].any() else None

    def _admit(self, special: set[int], whole: list[int]) -> None:
        """Let in the special ids that join like any other, as those of conversations do."""
        by_spacing = {self._pieces[id_].startswith(b" "): id_ for id_ in whole}
        first = next(id_ for id_ in whole if self._opens[id_])
        for id_ in special:
            self._learn(id_, first)
            rows = [[*row, b] for b in by_spacing.values() for row in ([id_], [first, id_, id_])]
            self._joins[id_] = bool(self._pieces[id_]) and all(
                self.decode(row) == self._text(row).removeprefix(self.dropped) for row in rows
            )

    def _learn(self, id_: int, before: int) -> None:
        self._pieces[id_] = self.decode([before, id_]).removeprefix(self.decode([before])).encode()

    def _text(self, ids: list[int]) -> str:
        return b"".join([self._pieces[id_] for id_ in ids]).decode()


def binary_array(values: Sequence[bytes]) -> pa.Array:
    """`pa.array` would first import pandas, which takes each worker longer than its decoder."""
    offsets = bounds_of(np.fromiter(map(len, values), np.int64, len(values)))
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(values))]
    return pa.Array.from_buffers(pa.large_binary(), len(values), buffers)


def _is_text(piece: bytes) -> bool:
    return piece.decode(errors="ignore").encode() == piece


def decoder_for(reader: Dataset) -> BatchDecoder:
    """A cache's decoder, which a process makes once."""
    tokenizer = reader.tokenizer
    return _decoder(tuple(tokenizer.files.items()), tokenizer.vocabulary)


def known_texts(reader: Dataset, documents: Documents) -> list[str]:
    """The documents' texts with a space for each unknown token, whose spelling is no word."""
    decoder, unk_id = decoder_for(reader), reader.vocabulary.unk_id
    texts = decoder.texts(documents)
    if unk_id is not None and len(places := np.flatnonzero(documents.tokens == unk_id)):
        spelling = decoder.decode([unk_id]).strip() or " "
        for number in np.unique(documents.lengths.cumsum().searchsorted(places, "right")):
            texts[number] = texts[number].replace(spelling, " ")
    return texts


@lru_cache(2)
def _decoder(files: tuple[tuple[str, bytes], ...], vocabulary: Vocabulary) -> BatchDecoder:
    return BatchDecoder(Tokenizer(dict(files), vocabulary))
