"""From a file's stored bytes to its content: decompressed, checked against its name, as UTF-8."""

import bz2
import codecs
import io
import lzma
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, TypeAlias

from isal import igzip

from tokenmill.prepare.sources.names import RANDOM_ACCESS, TEXTUAL, Kind
from tokenmill.prepare.sources.records import BLOCK_BYTES, Damage, ReadOptions

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Stream: TypeAlias = io.BufferedReader

HEAD_BYTES = 4096
_BUFFER_BYTES = 2**16
_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    "parquet": rb"PAR1\x15",
    "arrow": rb"ARROW1\x00\x00|\xff\xff\xff\xff..\x00\x00",
    "zip": rb"PK(\x03\x04|\x05\x06)",
    "tar": rb".{257}ustar(\x0000|  \x00)",
}
_SIGNATURE = re.compile(
    b"|".join(b"(?P<%b>%b)" % (name.encode(), start) for name, start in _SIGNATURES.items()),
    re.DOTALL,
)
_UNMARKED_UTF16 = re.compile(rb"(?P<le>([^\0]\0){8})|(?P<be>(\0[^\0]){8})")
_SUFFIXES = {"gzip": "gz", "zstd": "zst", "bzip2": "bz2", "xz": "xz"}
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "zstd": partial(
        zstd.ZstdDecompressor, options={zstd.DecompressionParameter.window_log_max: 31}
    ),
    "bzip2": bz2.BZ2Decompressor,
    "xz": partial(lzma.LZMADecompressor, memlimit=2**31),
}

# Bytes that the encoding rejects stay invalid in UTF-8, so that only their own record is bad.
codecs.register_error("tokenmill.mark", lambda error: ("\udcff", error.end))


class _Pieces(io.RawIOBase):
    """Pieces of bytes as a file whose reads are short only at the end."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        filled = 0
        while filled < len(buffer):
            if not self._rest:
                piece = next(self._pieces, None)
                if piece is None:
                    break
                self._rest = memoryview(piece)
            size = min(len(self._rest), len(buffer) - filled)
            buffer[filled : filled + size] = self._rest[:size]
            self._rest = self._rest[size:]
            filled += size
        return filled


def _joined(pieces: Iterator[bytes]) -> Stream:
    return io.BufferedReader(_Pieces(pieces), _BUFFER_BYTES)


def buffered(file: IO[bytes] | io.BufferedIOBase) -> Stream:
    """Any file as a stream that `head_of` can look into."""
    return _joined(iter(partial(file.read, _BUFFER_BYTES), b""))


def head_of(stream: Stream) -> bytes:
    return stream.peek(HEAD_BYTES)[:HEAD_BYTES]


def signature_of(stream: Stream) -> str | None:
    """The compression or binary format that the first bytes announce."""
    head = head_of(stream)
    if head.startswith(b"version https://git-lfs"):
        raise Damage("it is a Git LFS pointer, not the data. Fetch that with `git lfs pull`")
    found = _SIGNATURE.match(head)
    return found.lastgroup if found else None


def open_content(stream: Stream, kind: Kind, options: ReadOptions) -> tuple[Stream, str]:
    """The content of a file, and its format."""
    found = signature_of(stream)
    if kind.compression:
        if kind.format in RANDOM_ACCESS:
            raise Damage(f"{kind.format} cannot be read through {kind.compression}. Decompress it")
        if not head_of(stream):
            raise Damage(f"it is empty, which {kind.compression} data never is. Fetch it again")
        if found != kind.compression:
            raise Damage(
                f"its name says {kind.compression}, but it holds {found or 'uncompressed'} data. "
                "Give it the right extension"
            )
        stream = _decompressed(stream, kind.compression)
        found = signature_of(stream)
    # OpenWebText's archives are named only .xz, and stay archives under `--format text`.
    format = "tar" if found == "tar" and kind.format in (None, "text") else kind.format
    if format is None:
        raise Damage("its name does not tell its format. Name that with --format")
    # A TFRecord file starts with a length, which may spell anything.
    if found not in (None, format) and format != "tfrecord":
        choice = f"{format}.{_SUFFIXES[found]}" if found in _SUFFIXES else found
        raise Damage(
            f"it holds {found} data, not {format}. "
            f"Give it the right extension, or pass --format {choice}"
        )
    return (_as_utf8(stream, options) if format in TEXTUAL else stream), format


def _decompressed(stream: Stream, compression: str) -> Stream:
    if compression == "gzip":
        return buffered(igzip.IGzipFile(fileobj=stream))  # type: ignore[no-untyped-call]
    return _joined(_frames(stream, _DECOMPRESSORS[compression]))


def _frames(stream: Stream, new_decompressor: Callable[[], Any]) -> Iterator[bytes]:
    """Every frame's bytes. Python's own files stop in silence at a damaged later frame."""
    data = b""
    while data := data or stream.read(_BUFFER_BYTES):
        if not (data := data.lstrip(b"\0")):  # padding between frames
            continue
        decompressor = new_decompressor()
        while not decompressor.eof:
            if decompressor.needs_input and not (data := data or stream.read(_BUFFER_BYTES)):
                raise EOFError
            yield decompressor.decompress(data, BLOCK_BYTES)
            data = b""
        data = decompressor.unused_data


def _as_utf8(stream: Stream, options: ReadOptions) -> Stream:
    if options.encoding != "utf-8" and not head_of(stream).startswith(codecs.BOM_UTF8):
        pieces = iter(partial(stream.read, _BUFFER_BYTES), b"")
        texts = codecs.iterdecode(pieces, options.encoding, "tokenmill.mark")
        stream = _joined(text.encode(errors="surrogatepass") for text in texts)
    head = head_of(stream)
    if head.startswith(codecs.BOM_UTF8):
        stream.read(len(codecs.BOM_UTF8))
    elif head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        # Never a bad record: past the mark, much UTF-16 passes as UTF-8 that is full of NULs.
        raise Damage("record 1 starts with the mark of UTF-16, not UTF-8. Pass --encoding utf-16")
    elif unmarked := _UNMARKED_UTF16.match(head):
        raise Damage(f"record 1 looks like UTF-16. Pass --encoding utf-16-{unmarked.lastgroup}")
    return stream
