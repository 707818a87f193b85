"""Whole batches of documents as text."""

from functools import lru_cache
from itertools import pairwise

import numpy as np
import pyarrow as pa

from tokenmill.arrays import Ints, bounds_of
from tokenmill.cache.documents import Documents
from tokenmill.cache.reader import CacheReader
from tokenmill.tokenization.tokenizer import Tokenizer
from tokenmill.tokenization.vocabulary import Vocabulary

_PROBED_STARTS = 200


class BatchDecoder:
    """Gives what the tokenizer's library decodes, without the special tokens around a document.

    Most decoders only join their tokens' bytes, and some then drop a first space. That is done here
    for a whole batch at once, if it equals the library on the whole vocabulary.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend, self._vocabulary = tokenizer.backend, tokenizer.vocabulary
        pieces = dict(self._backend.pieces())
        special = set(self._vocabulary.special_ids)
        self._pieces = [pieces.get(id_, b"") for id_ in range(self._vocabulary.size)]
        self._table = pa.array(self._pieces, pa.large_binary())
        self._ordinary = np.zeros(self._vocabulary.size, bool)
        self._ordinary[list(pieces.keys() - special)] = True
        self._dropped = self._dropped_prefix()

    def texts(self, documents: Documents) -> list[str]:
        tokens = documents.tokens
        starts, ends = self.text_spans(documents)
        if self._dropped is None or not len(tokens):
            return [
                self._backend.decode(tokens[a:b].tolist())
                for a, b in zip(starts, ends, strict=True)
            ]
        _, offsets, data = self._table.take(tokens).buffers()
        at, view = np.frombuffer(offsets, np.int64), memoryview(data or b"")
        spans = zip(at[starts].tolist(), at[ends].tolist(), strict=True)
        texts = [str(view[a:b], "utf-8", "replace").removeprefix(self._dropped) for a, b in spans]
        unusual = np.flatnonzero(~self._ordinary.take(tokens))
        for n in np.flatnonzero(unusual.searchsorted(starts) < unusual.searchsorted(ends)):
            texts[n] = self._backend.decode(tokens[starts[n] : ends[n]].tolist())
        return texts

    def text_spans(self, documents: Documents) -> tuple[Ints, Ints]:
        """Where each document's own tokens start and end in the batch."""
        ids, bounds = self._vocabulary, bounds_of(documents.lengths)
        starts, ends = bounds[:-1].copy(), bounds[1:].copy()
        for id_ in ids.before or [ids.bos_id]:
            starts += (starts < ends) & (documents.tokens.take(starts, mode="clip") == id_)
        for id_ in reversed(ids.after or [ids.eos_id]):
            ends -= (starts < ends) & (documents.tokens.take(ends - 1, mode="clip") == id_)
        return starts, ends

    def _dropped_prefix(self) -> str | None:
        """What the library drops from the start of the joined bytes, if it does nothing else."""
        ordinary = np.flatnonzero(self._ordinary).tolist()
        whole = [id_ for id_ in ordinary if _is_text(self._pieces[id_])]
        blank = [id_ for id_ in whole if self._pieces[id_].isspace()][:_PROBED_STARTS]
        firsts = blank + whole[:: len(whole) // _PROBED_STARTS + 1]
        rows = [whole, *([a, a, b] for a, b in pairwise(firsts))]
        joined = [b"".join(self._pieces[id_] for id_ in row).decode() for row in rows]
        decoded = [self._backend.decode(row) for row in rows]
        fits = (p for p in ("", " ") if [text.removeprefix(p) for text in joined] == decoded)
        return next(fits, None)


def _is_text(piece: bytes) -> bool:
    return piece.decode(errors="ignore").encode() == piece


def decoder_for(reader: CacheReader) -> BatchDecoder:
    """A cache's decoder, which a process makes once."""
    tokenizer = reader.tokenizer
    return _decoder(tuple(tokenizer.files.items()), tokenizer.vocabulary)


@lru_cache(2)
def _decoder(files: tuple[tuple[str, bytes], ...], vocabulary: Vocabulary) -> BatchDecoder:
    return BatchDecoder(Tokenizer(dict(files), vocabulary))
