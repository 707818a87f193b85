"""A phrase among tokens, wherever their boundaries fall.

The tokens are not decoded to be searched. The shift-and algorithm runs on whole ids: bit j of a
state says that j bytes of the phrase have been seen, and a table for each id advances it. Only the
documents that pass are decoded, and the hits come from their text.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.arrays import Ints, Tokens, bounds_of
from tokenmill.cache.documents import Documents
from tokenmill.tokenization.decoder import Decoder

_FOLLOWED = 31  # bytes of the phrase; a state of 64 bits has room for a token of as many again


class PhraseMatcher:
    def __init__(self, decoder: Decoder, phrase: bytes, *, known_ends: bool) -> None:
        self._decoder, self._phrase, self._known_ends = decoder, phrase, known_ends
        self._pieces = pieces = _binary_array(decoder.pieces)
        # Too many tokens end in whitespace for it to be a good start.
        part = (phrase.lstrip() or phrase)[:_FOLLOWED]
        self._whole = 1 << len(part)
        self._lengths = np.minimum(_numbers(pc.binary_length(pieces)), _FOLLOWED + 1)
        # The state after each id, if the phrase starts in it.
        self._after = _bit(pc.match_substring(pieces, part), len(part))
        # The states that each id goes on from.
        self._follows = np.zeros(len(pieces), np.int64)
        for seen in range(1, len(part)):
            rest = part[seen:]
            prefixes = _binary_array([rest[:stop] for stop in range(1, len(rest))])
            fits = pc.or_(pc.starts_with(pieces, rest), pc.is_in(pieces, prefixes))
            self._follows |= _bit(fits, seen)
            self._after |= _bit(pc.ends_with(pieces, part[:seen]), seen)
        self._opens = self._after != 0

    def find(self, documents: Documents) -> Iterator[tuple[int, int, int]]:
        """Each hit's document in the batch, and its first token in that document, and length."""
        tokens, bounds = documents.tokens, np.cumsum(documents.lengths)
        starts, ends = self._decoder.text_spans(tokens, documents.lengths, exact=self._known_ends)
        by_library = self._decoder.needs_library(tokens, starts, ends)
        possible = by_library.copy()
        possible[bounds.searchsorted(self._last_tokens(tokens), "right")] = True
        for n in np.flatnonzero(possible).tolist():
            scan = self._in_decoded if by_library[n] else self._in_joined
            lead = int(starts[n] - bounds[n] + documents.lengths[n])
            for first, stop in scan(tokens[starts[n] : ends[n]]):
                yield n, lead + first, stop - first

    def _last_tokens(self, tokens: Tokens) -> Ints:
        """The tokens in which the followed part of the phrase ends."""
        places = np.flatnonzero(self._opens.take(tokens))
        states, found = self._after.take(tokens.take(places)), [places[:0]]
        while len(places):
            found.append(places[states >= self._whole])
            places = places[: places.searchsorted(len(tokens) - 1)] + 1
            ids = tokens.take(places)
            states = states[: len(places)] & self._follows.take(ids)
            going = np.flatnonzero(states != 0)
            places, states = places[going], states[going] << self._lengths.take(ids[going])
        return np.concatenate(found)

    def _in_joined(self, tokens: Tokens) -> Iterator[tuple[int, int]]:
        buffers = [None, pa.py_buffer(np.ascontiguousarray(tokens))]
        ids = pa.Array.from_buffers(pa.from_numpy_dtype(tokens.dtype), len(tokens), buffers)
        _, bounds, joined = self._pieces.take(ids).buffers()
        offsets = np.frombuffer(bounds, np.int64, len(tokens) + 1)
        data, dropped = bytes(joined or b""), self._decoder.dropped.encode()
        places = np.fromiter(self._places(data, len(dropped) * data.startswith(dropped)), np.int64)
        firsts = offsets.searchsorted(places, "right") - 1
        stops = offsets.searchsorted(places + len(self._phrase))
        return zip(firsts.tolist(), stops.tolist(), strict=True)

    def _in_decoded(self, tokens: Tokens) -> Iterator[tuple[int, int]]:
        """A library tells no offsets, so they are found by decoding longer and shorter prefixes."""
        ids = tokens.tolist()
        places = list(self._places(self._decoder.decode(ids).encode(), 0))
        pieces = [self._decoder.pieces[id_] for id_ in ids] if places else []
        cuts = [n for n, piece in enumerate(pieces) if not n or not b"\x80" <= piece < b"\xc0"]
        cuts.append(len(ids))  # each starts a character, or a prefix would decode as another text
        size = cache(lambda stop: len(self._decoder.decode(ids[:stop]).encode()))
        for place in places:
            first = bisect_right(cuts, place, key=size) - 1
            yield cuts[first], cuts[bisect_left(cuts, place + len(self._phrase), first, key=size)]

    def _places(self, text: bytes, start: int) -> Iterator[int]:
        while (start := text.find(self._phrase, start)) >= 0:
            yield start
            start += 1


def _binary_array(values: Sequence[bytes]) -> pa.Array:
    """`pa.array` would first import pandas, which takes each worker longer than its decoder."""
    offsets = bounds_of(np.fromiter(map(len, values), np.int64, len(values)))
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(values))]
    return pa.Array.from_buffers(pa.large_binary(), len(values), buffers)


def _numbers(array: pa.Array) -> Ints:
    """Arrow's own conversions would import pandas."""
    return np.frombuffer(array.cast(pa.int64()).buffers()[1], np.int64, len(array))


def _bit(where: pa.Array, number: int) -> Ints:
    return _numbers(where) << number
