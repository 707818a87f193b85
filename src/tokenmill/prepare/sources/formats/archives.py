"""Tar and zip archives, member by member in stored order. Nothing is written to disk."""

import io
import tarfile
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import IO

from tokenmill.errors import TokenmillError
from tokenmill.prepare.sources.content import Stream, buffered, head_of, open_content
from tokenmill.prepare.sources.files import explain
from tokenmill.prepare.sources.names import ARCHIVES, RANDOM_ACCESS, Kind, kind_of, why_not_data
from tokenmill.prepare.sources.records import (
    BLOCK_BYTES,
    Bad,
    Block,
    Damage,
    Place,
    ReadOptions,
    Records,
)
from tokenmill.prepare.sources.splits import split_word
from tokenmill.prepare.sources.units import reader_of
from tokenmill.prepare.sources.values import empty_block

_LEVELS_PER_ARCHIVE = 32  # of `max_depth`: each one holds a decompressor and its buffers


class _Header(tarfile.TarInfo):
    """`tarfile` takes a damaged or missing header for the end, and reads long names whole."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "_Header":
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":  # the real end: a block of zeros
                raise
            raise tarfile.ReadError(f"not a tar header: {error}") from None

    def _proc_member(self, archive: tarfile.TarFile) -> "_Header":
        if self.type in b"LKxgX" and not 0 <= self.size <= BLOCK_BYTES:
            raise tarfile.ReadError("a member's name or attributes are too long")
        return super()._proc_member(archive)  # type: ignore[misc, no-any-return]


def read(stream: Stream, place: Place, options: ReadOptions) -> Iterator[Block]:
    if place.depth * _LEVELS_PER_ARCHIVE >= options.max_depth:
        raise Damage(
            f"archives nest more than {place.depth} deep. "
            f"Raise --max-depth by {_LEVELS_PER_ARCHIVE} for each further level"
        )
    splits = _Splits()
    for name, member in (_zip_members if place.format == "zip" else _tar_members)(stream):
        if member is None or why_not_data(name):
            yield empty_block(options, passed_over=1)
            continue
        kind = _kind_of_member(name, options)
        if not place.any_split:
            splits.check(name, kind)
        try:
            for block in _read_member(member, kind, place, options):
                yield replace(block, noun="record", content=partial(_name_problems, block, name))
        except TokenmillError:
            raise
        except Exception as error:
            raise Damage(f"in its member {name!r}, {explain(error)}") from error


def _kind_of_member(name: str, options: ReadOptions) -> Kind:
    about_members = options.format and kind_of("", options.format).format not in ARCHIVES
    kind = kind_of(name, options.format if about_members else None)
    return kind._replace(format=kind.format or "text")


def _read_member(
    member: IO[bytes], kind: Kind, place: Place, options: ReadOptions
) -> Iterator[Block]:
    stream = buffered(member)
    if kind.format in RANDOM_ACCESS:
        held = io.BytesIO()
        while piece := stream.read(BLOCK_BYTES):
            if held.tell() + held.write(piece) > options.max_document_bytes:
                raise Damage(f"{kind.format} this large cannot be read in an archive. Unpack that")
        held.seek(0)
        stream = io.BufferedReader(held, BLOCK_BYTES)
    stream, format = open_content(stream, kind, options)
    yield from reader_of(format).read(
        stream, replace(place, format=format, depth=place.depth + 1), options
    )


def _name_problems(block: Block, member: str) -> Records:
    records = block.records()
    values = [
        Bad(f"in the member {member!r}, {value.problem}") if isinstance(value, Bad) else value
        for value in records.values
    ]
    return replace(records, values=values)


class _Splits:
    """An archive goes to one split, so one that holds training and held-out data is refused."""

    def __init__(self) -> None:
        self._first: dict[str, str] = {}

    def check(self, name: str, kind: Kind) -> None:
        unnamed = None if kind.format in ("text", *ARCHIVES) else "train"
        if not kind.code and (word := split_word(name) or unnamed):
            self._first.setdefault(word, name)
        if len(self._first) > 1 and "train" in self._first:
            raise Damage(
                f"it mixes splits: {' and '.join(map(repr, self._first.values()))}. "
                "Unpack it to keep them apart, or pass --split all to train on everything"
            )


def _tar_members(stream: Stream) -> Iterator[tuple[str, IO[bytes] | None]]:
    if not head_of(stream):
        raise EOFError
    while head_of(stream):  # archives joined by `cat`
        with tarfile.open(fileobj=_Forward(stream), mode="r:", tarinfo=_Header) as archive:
            while (info := archive.next()) is not None:
                archive.members.clear()  # type: ignore[attr-defined]  # it would keep them all
                if not info.isdir():
                    yield info.name, archive.extractfile(info) if info.isreg() else None
        # Reading the padding also reaches the checksum of any compression.
        while (head := head_of(stream)) and not head[0]:
            stream.read(len(head) - len(head.lstrip(b"\0")))


class _Forward(io.RawIOBase):
    """Lets `tarfile` seek ahead in a stream. Its own stream mode reads past an archive's end."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._position = 0

    def read(self, size: int = -1) -> bytes:
        data = self._stream.read(size)
        self._position += len(data)
        return data

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if offset < self._position:
            raise tarfile.ReadError("a member has a negative size")
        while offset > self._position:
            if not self.read(min(offset - self._position, BLOCK_BYTES)):
                raise EOFError
        return offset


def _zip_members(stream: Stream) -> Iterator[tuple[str, IO[bytes] | None]]:
    with zipfile.ZipFile(stream) as archive:
        for info in archive.infolist():
            if info.flag_bits & 1:
                raise Damage("it is protected by a password. Unpack it first")
            # `zipfile` expands all methods but deflate without a bound.
            if (
                info.compress_type != zipfile.ZIP_DEFLATED
                and info.file_size > 100 * info.compress_size + 2**27
            ):
                raise Damage(f"its member {info.filename!r} expands enormously. Unpack it first")
            if not info.is_dir():
                with archive.open(info) as member:
                    is_link = info.external_attr >> 28 == 0o12
                    yield info.filename.replace("\\", "/"), None if is_link else member
