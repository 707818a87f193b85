"""From a file's stored bytes to its content: decompressed, checked against its name, as UTF-8."""

import bz2
import codecs
import io
import lzma
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from io import BufferedReader
from typing import IO, Any, NamedTuple

from isal import igzip

from tokenmill.option_names import option
from tokenmill.prepare.frozen import HEAD_BYTES
from tokenmill.prepare.sources.names import COMPRESSION_SUFFIXES, FORMATS, TEXTUAL, FileType
from tokenmill.prepare.sources.records import BadFile, ReadOptions

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

READ_BYTES = 2**20  # asked of a stream at once, wherever that changes no result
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
_WEB_PAGE = re.compile(
    rb"""(\xef\xbb\xbf)?(\s|<\?xml[^>]*>|<!--.*?-->)*+
    (<!doctype\s+html|<(html|head)[\s>]|<meta\s+http-equiv|<error>\s*<code>
    |(40[134]:?\ (not\ found|forbidden|unauthorized)|(entry|repository)\ not\ found
      |invalid\ username\ or\ password\.)\s*\Z)""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_UNMARKED_UTF16 = re.compile(rb"(?P<le>([^\0]\0){8})|(?P<be>(\0[^\0]){8})")
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "zstd": partial(
        zstd.ZstdDecompressor, options={zstd.DecompressionParameter.window_log_max: 31}
    ),
    "bzip2": bz2.BZ2Decompressor,
    "xz": partial(lzma.LZMADecompressor, memlimit=2**31),
}

# Bytes that the encoding rejects stay invalid in UTF-8, so that only their own record is bad.
codecs.register_error("tokenmill.mark", lambda error: ("\udcff", error.end))


class Content(NamedTuple):
    """An open file, decompressed and ready for the reader of its format."""

    stream: BufferedReader
    format: str
    start: int = 0  # of the range to read, in bytes or row groups
    stop: int | None = None
    depth: int = 0  # archives around it


class IteratorFile(io.RawIOBase):
    """An iterator of bytes as a file. Reads are short only at the end, and seeks only go ahead."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = filter(None, pieces)
        self._rest = memoryview(b"")
        self._position = 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def readinto(self, buffer: Any) -> int:
        filled = 0
        while filled < len(buffer) and (rest := self._rest or memoryview(next(self._pieces, b""))):
            size = min(len(rest), len(buffer) - filled)
            buffer[filled : filled + size], self._rest = rest[:size], rest[size:]
            filled += size
        self._position += filled
        return filled

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        while offset != self._position:
            if offset < self._position or not self.read(min(offset - self._position, READ_BYTES)):
                raise EOFError
        return offset


def _joined(pieces: Iterator[bytes]) -> BufferedReader:
    return BufferedReader(IteratorFile(pieces), _BUFFER_BYTES)


def buffered(file: IO[bytes] | io.BufferedIOBase) -> BufferedReader:
    """Any file as a buffered stream, whose start `head_of` can peek at."""
    return _joined(iter(partial(file.read, _BUFFER_BYTES), b""))


def read_up_to(stream: BufferedReader, size: int) -> bytes:
    """Like `stream.read(size)`, but a size that a damaged file claims is never allocated."""
    data = io.BytesIO()
    while data.write(stream.read(min(size - data.tell(), _BUFFER_BYTES))):
        pass
    return data.getvalue()


def read_exactly(stream: BufferedReader, size: int) -> bytes:
    if len(data := stream.read(size) if size <= READ_BYTES else read_up_to(stream, size)) < size:
        raise EOFError
    return data


def head_of(stream: BufferedReader) -> bytes:
    return stream.peek(HEAD_BYTES)[:HEAD_BYTES]


def signature_of(stream: BufferedReader) -> str | None:
    """The compression or binary format that the first bytes announce."""
    head = head_of(stream)
    if head.startswith(b"version https://git-lfs"):
        raise BadFile("it is a Git LFS pointer, not the data. Fetch that with `git lfs pull`")
    found = _SIGNATURE.match(head)
    return found.lastgroup if found else None


def open_content(stream: BufferedReader, kind: FileType, options: ReadOptions) -> Content:
    """Decompress a file, check it against its name, and convert text to UTF-8."""
    found = signature_of(stream)
    if kind.format and FORMATS[kind.format].seeks and found in COMPRESSION_SUFFIXES:
        raise BadFile(f"{kind.format} cannot be read through {found}. Decompress it")
    # Parquet and Arrow compress their own pages, and may be named after that codec.
    if kind.compression and not (found and found == kind.format):
        if not head_of(stream):
            raise BadFile(f"it is empty, which {kind.compression} data never is. Fetch it again")
        if found != kind.compression:
            raise BadFile(
                f"its name says {kind.compression}, but it holds {found or 'uncompressed'} data. "
                "Give it the right extension"
            )
        stream = _joined(_frames(stream, kind.compression))
        found = signature_of(stream)
    # OpenWebText's archives are named only .xz, and stay archives under `--format text`.
    format = "tar" if found == "tar" and kind.format in (None, "text") else kind.format
    if format is None:
        raise BadFile(f"its name does not tell its format. Name that with {option('format')}")
    # A TFRecord file starts with a length, which may spell anything.
    if found and format not in (found, "tfrecord"):
        choice = found if found in FORMATS else f"{format}.{COMPRESSION_SUFFIXES[found]}"
        raise BadFile(
            f"it holds {found} data, not {format}. Give it the right extension, or pass "
            f"{option('format', choice)}"
        )
    return Content(_as_utf8(stream, options) if format in TEXTUAL else stream, format)


def refuse_web_page(stream: BufferedReader, advice: str = "") -> None:
    """Refuse a web page or an error message that was saved under a data file's name."""
    if _WEB_PAGE.match(head_of(stream)):
        raise BadFile(
            "it is a web page or a server's error message, such as a failed download leaves. "
            f"Fetch it again{advice}"
        )


def refuse_failed_download(content: Content, kind: FileType, *, said_to_be_text: bool) -> None:
    """Refuse a file of a text format that starts like a web page, or with only NUL bytes."""
    if content.format not in TEXTUAL or kind.code or (content.format == "text" and said_to_be_text):
        return
    advice = ""
    if content.format == "text":
        advice = f". If that is the text, pass {option('format', 'text')}"
    refuse_web_page(content.stream, advice)
    if (head := head_of(content.stream)) and not any(head):
        raise BadFile(
            f"it starts with only NUL bytes, as a failed download may. Fetch it again{advice}"
        )


def _frames(stream: BufferedReader, compression: str) -> Iterator[bytes]:
    """Decompress every frame. Python's own readers stop silently at a damaged later one."""
    if compression == "gzip":
        file = igzip.IGzipFile(fileobj=stream)  # type: ignore[no-untyped-call]
        yield from iter(partial(file.read, _BUFFER_BYTES), b"")
        return
    data = b""
    while data := data or stream.read(_BUFFER_BYTES):
        if not (data := data.lstrip(b"\0")):  # padding between frames
            continue
        decompressor = _DECOMPRESSORS[compression]()
        while not decompressor.eof:
            if decompressor.needs_input and not (data := data or stream.read(_BUFFER_BYTES)):
                raise EOFError
            yield decompressor.decompress(data, READ_BYTES)
            data = b""
        data = decompressor.unused_data


def _as_utf8(stream: BufferedReader, options: ReadOptions) -> BufferedReader:
    if options.encoding != "utf-8" and not head_of(stream).startswith(codecs.BOM_UTF8):
        pieces = iter(partial(stream.read, _BUFFER_BYTES), b"")
        texts = codecs.iterdecode(pieces, options.encoding, "tokenmill.mark")
        stream = _joined(text.encode(errors="surrogatepass") for text in texts)
    head = head_of(stream)
    if head.startswith(codecs.BOM_UTF8):
        stream.read(len(codecs.BOM_UTF8))
    elif head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        # Never a bad record: past the mark, much UTF-16 passes as UTF-8 that is full of NULs.
        raise BadFile(
            "record 1 starts with the mark of UTF-16, not UTF-8. Pass "
            f"{option('encoding', 'utf-16')}"
        )
    elif unmarked := _UNMARKED_UTF16.match(head):
        encoding = f"utf-16-{unmarked.lastgroup}"
        raise BadFile(f"record 1 looks like UTF-16. Pass {option('encoding', encoding)}")
    return stream
