"""Batches of documents as UTF-8 in one array, decoded by a compiled loop with no `str` between."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.arrays import Ints, Tokens, bounds_of
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.documents import Documents
from tokenmill.errors import TokenmillError
from tokenmill.prepare.kernels import Bytes, append_bytes, inline, kernel, put_sixteen_bytes
from tokenmill.tokenization.decoder import HEAD_BYTES, PieceTable, decoder_for

_SPARE_BYTES = 32  # after the last text, so that a kernel can read several bytes at a time
_BLOCK_TOKENS = 2**10
_SPACE = ord(" ")


@dataclass(frozen=True, eq=False)
class Texts:
    """Texts as valid UTF-8. Text n is `data[bounds[n] : bounds[n + 1]]`."""

    data: Bytes
    bounds: Ints

    @staticmethod
    def of(strings: Iterable[str]) -> "Texts":
        return _joined([each.encode(errors="surrogatepass") for each in strings])

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, numbers: slice) -> "Texts":
        start, stop, _ = numbers.indices(len(self))
        return Texts(self.data, self.bounds[start : stop + 1])

    def utf8(self, number: int) -> memoryview:
        return self.data.data[self.bounds[number] : self.bounds[number + 1]]

    def strings(self) -> list[str]:
        return [str(each, "utf-8", "surrogatepass") for each in self._views()]

    def replaced(self, changes: Mapping[int, bytes]) -> "Texts":
        """The texts, with others in place of those of some numbers."""
        if not changes:
            return self
        return _joined([changes.get(number, each) for number, each in enumerate(self._views())])

    def _views(self) -> list[memoryview]:
        data = self.data.data
        return [data[start:stop] for start, stop in pairwise(self.bounds.tolist())]


def decode(reader: Dataset, documents: Documents) -> Texts:
    """What the tokenizer's library decodes, without the special tokens around each document."""
    decoder = decoder_for(reader.tokenizer)
    tokens = np.ascontiguousarray(documents.tokens).view()
    tokens.flags.writeable = False  # as some are already, so that one compiled kernel serves all
    if (highest := int(tokens.max(initial=0))) >= len(decoder.pieces):
        raise TokenmillError(
            f"{reader.location} holds the id {highest:,}, which its tokenizer does not have. "
            "Check the cache with `tokenmill verify`."
        )
    starts, ends = decoder.text_spans(tokens, documents.lengths, exact=reader.parts.has_known_ends)
    table = decoder.table
    data = np.empty(_joined_size(tokens, table.sizes) + _SPARE_BYTES, np.uint8)
    bounds = _join(tokens, starts, ends, table, bool(decoder.dropped), data)
    data[bounds[-1] :] = 0
    texts = Texts(data, bounds)

    changes = {}
    if not _is_utf8(texts):
        for number in range(len(texts)):
            changes[number] = str(texts.utf8(number), "utf-8", "replace").encode()
    for number in np.flatnonzero(decoder.needs_library(tokens, starts, ends)).tolist():
        changes[number] = decoder.decode(tokens[starts[number] : ends[number]].tolist()).encode()
    return texts.replaced(changes)


def without_unknown(reader: Dataset, documents: Documents, texts: Texts) -> Texts:
    """The documents' texts with a space for each unknown token, whose spelling is no word."""
    unk_id = reader.tokenizer.vocabulary.unk_id
    if unk_id is None or not len(places := np.flatnonzero(documents.tokens == unk_id)):
        return texts
    spelling = decoder_for(reader.tokenizer).decode([unk_id]).strip().encode() or b" "
    holders = np.unique(documents.lengths.cumsum().searchsorted(places, "right")).tolist()
    return texts.replaced({n: bytes(texts.utf8(n)).replace(spelling, b" ") for n in holders})


@kernel
def _joined_size(tokens: Tokens, sizes: NDArray[np.uint32]) -> int:
    size = 0
    for place in range(len(tokens)):
        size += sizes[tokens[place]]
    return size


@kernel
def _join(
    tokens: Tokens, starts: Ints, ends: Ints, table: PieceTable, drops_space: bool, out: Bytes
) -> Ints:
    """Copy each document's pieces to `out`, and return the texts' bounds."""
    bounds, places = np.zeros(len(starts) + 1, np.int64), np.empty(_BLOCK_TOKENS, np.int64)
    size = 0
    for document in range(len(starts)):
        first, end = starts[document], ends[document]
        may_drop = drops_space
        while may_drop and first < end:
            start, stop = table.offsets[tokens[first]], table.offsets[tokens[first] + 1]
            if start < stop:
                may_drop = False
                start += table.pieces[start] == _SPACE
            size = append_bytes(out, size, table.pieces[start:stop])
            first += 1
        for start in range(first, end, _BLOCK_TOKENS):
            block = tokens[start : min(start + _BLOCK_TOKENS, end)]
            size = _append_pieces(out, size, block, table, places)
        bounds[document + 1] = size
    return bounds


@inline
def _append_pieces(out: Bytes, size: int, tokens: Tokens, table: PieceTable, places: Ints) -> int:
    """Three simple loops are twice as fast as one, in which each copy would wait for the last."""
    heads, sizes, pieces, offsets = table
    longest = 0
    for n in range(len(tokens)):
        places[n] = size
        size += sizes[tokens[n]]
        longest = max(longest, sizes[tokens[n]])
    for n in range(len(tokens)):  # what goes beyond a piece is overwritten by the next
        put_sixteen_bytes(out, places[n], heads[tokens[n], 0], heads[tokens[n], 1])
    if longest > HEAD_BYTES:
        for n, token in enumerate(tokens):
            if sizes[token] > HEAD_BYTES:
                append_bytes(out, places[n], pieces[offsets[token] : offsets[token + 1]])
    return size


def _is_utf8(texts: Texts) -> bool:
    buffers = [None, pa.py_buffer(texts.bounds), pa.py_buffer(texts.data)]
    try:
        pa.Array.from_buffers(pa.large_string(), len(texts), buffers).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _joined(parts: list[bytes] | list[bytes | memoryview]) -> Texts:
    data = bytearray().join([*parts, bytes(_SPARE_BYTES)])
    lengths = np.fromiter(map(len, parts), np.int64, len(parts))
    return Texts(np.frombuffer(data, np.uint8), bounds_of(lengths))
