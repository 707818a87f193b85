"""The outline of JSON, found without parsing it: how deep it nests and where its elements end."""

from collections.abc import Iterator

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.prepare.sources.content import Stream
from tokenmill.prepare.sources.records import BLOCK_BYTES, Damage

_QUOTE = ord('"')
_IS_MARK = bytes(byte in b'"[]{},' for byte in range(256))
_STEP = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)])


class _Outline:
    """Follows strings and brackets through consecutive pieces of JSON."""

    def __init__(self) -> None:
        self.depth = 0
        self._in_string = False
        self._escaped = False

    def scan(self, piece: bytes) -> tuple[Ints, Ints, Ints]:
        """Each bracket and comma outside strings: its offset, its step, and the depth after it."""
        if self._escaped:
            piece = b"_" + piece[1:]
        piece = piece.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._escaped = piece.endswith(b"\\")
        offsets = np.flatnonzero(np.frombuffer(piece.translate(_IS_MARK), bool))
        marks = np.frombuffer(piece, np.uint8)[offsets]
        quotes = marks == _QUOTE
        outside = ~quotes & (np.logical_xor.accumulate(quotes) == self._in_string)
        steps = _STEP[marks[outside]]
        depths = self.depth + np.cumsum(steps)
        self._in_string ^= bool(np.count_nonzero(quotes) % 2)
        self.depth += int(steps.sum())
        return offsets[outside], steps, depths


def deeper_than(data: bytes, limit: int, rest: int) -> bool:
    """Whether a value nests past the limit, given that all but `rest` bytes are one flat run."""
    # Wherever that run is, the other bytes are among the first and the last `rest`.
    edges = data[:rest] + data[-rest:] if 2 * rest < len(data) else data
    if edges.count(b"[") + edges.count(b"{") <= limit:
        return False
    outline = _Outline()
    return any(
        outline.scan(data[start : start + BLOCK_BYTES])[2].max(initial=0) > limit
        for start in range(0, len(data), BLOCK_BYTES)
    )


def elements(stream: Stream, limit: int, *, array: bool) -> Iterator[bytes | None]:
    """Each element of an array, or each outermost object. None stands for one past the limit."""
    held: list[bytes] = []
    size = 0
    for piece, ends in (_array_pieces if array else _object_pieces)(stream):
        if size <= limit:
            held.append(piece if size else piece.lstrip())
            size += len(held[-1])
            if size > limit:
                held = []
                yield None
        if ends:
            if 0 < size <= limit:
                yield b"".join(held)
            held, size = [], 0
    if size:
        raise EOFError


def _object_pieces(stream: Stream) -> Iterator[tuple[bytes, bool]]:
    outline = _Outline()
    while data := stream.read(BLOCK_BYTES):
        offsets, _, depths = outline.scan(data)
        start = 0
        for end in (offsets[depths <= 0] + 1).tolist():
            yield data[start:end], True
            start = end
        yield data[start:], False


def _array_pieces(stream: Stream) -> Iterator[tuple[bytes, bool]]:
    outline = _Outline()
    while data := stream.read(BLOCK_BYTES):
        offsets, steps, depths = outline.scan(data)
        borders = ((depths == 1) & (steps >= 0)) | (depths == 0)
        start = 0
        for end, step in zip(offsets[borders].tolist(), steps[borders].tolist(), strict=True):
            if step <= 0:
                yield data[start:end], True
            start = end + 1
            if step < 0:
                _expect_end(data[start:], stream)
                return
        yield data[start:], False
    raise EOFError


def _expect_end(data: bytes, stream: Stream) -> None:
    while not data.strip():
        if not (data := stream.read(BLOCK_BYTES)):
            return
    raise Damage("more follows the end of its JSON array. Save one array, or one object a line")
