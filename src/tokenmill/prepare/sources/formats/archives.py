"""Tar and zip archives, member by member in stored order. Nothing is written to disk."""

import io
import tarfile
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from io import BufferedReader
from typing import IO

from tokenmill.errors import TokenmillError
from tokenmill.prepare.sources.content import (
    READ_BYTES,
    Content,
    buffered,
    head_of,
    open_content,
    read_up_to,
)
from tokenmill.prepare.sources.files import explain
from tokenmill.prepare.sources.names import ARCHIVES, FORMATS, FileType, type_of, why_not_data
from tokenmill.prepare.sources.records import BadFile, BadRecord, Block, ReadOptions, Records
from tokenmill.prepare.sources.splits import EVERYTHING, split_word
from tokenmill.prepare.sources.units import reader_of
from tokenmill.prepare.sources.values import empty_block

_LEVELS_PER_ARCHIVE = 32  # of `max_depth`: each one holds a decompressor and its buffers


class _StrictTarInfo(tarfile.TarInfo):
    """A header that refuses damage, which `tarfile` takes for the end, and overlong names."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "_StrictTarInfo":
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":  # the real end: a block of zeros
                raise
            raise tarfile.ReadError(f"not a tar header: {error}") from None

    def _proc_member(self, archive: tarfile.TarFile) -> "_StrictTarInfo":
        if self.type in b"LKxgX" and not 0 <= self.size <= READ_BYTES:
            raise tarfile.ReadError("a member's name or attributes are too long")
        return super()._proc_member(archive)  # type: ignore[misc, no-any-return]


def read(content: Content, options: ReadOptions) -> Iterator[Block]:
    if content.depth * _LEVELS_PER_ARCHIVE >= options.max_depth:
        raise BadFile(
            f"archives nest more than {content.depth} deep. "
            f"Raise --max-depth by {_LEVELS_PER_ARCHIVE} for each further level"
        )
    splits: dict[str, str] = {}
    for name, member in (_zip_members if content.format == "zip" else _tar_members)(content.stream):
        if member is None or why_not_data(name):
            yield empty_block(options, passed_over=1)
            continue
        kind = _type_of_member(name, options)
        if options.split != EVERYTHING:
            _check_split(name, kind, splits)
        try:
            for block in _read_member(member, kind, content, options):
                yield replace(block, noun="record", content=partial(_name_problems, block, name))
        except TokenmillError:
            raise
        except Exception as error:
            raise BadFile(f"in its member {name!r}, {explain(error)}") from error


def _type_of_member(name: str, options: ReadOptions) -> FileType:
    about_members = options.format and type_of("", options.format).format not in ARCHIVES
    kind = type_of(name, options.format if about_members else None)
    return kind._replace(format=kind.format or "text")


def _read_member(
    member: IO[bytes], kind: FileType, content: Content, options: ReadOptions
) -> Iterator[Block]:
    stream = buffered(member)
    if kind.format and FORMATS[kind.format].seeks:
        held = read_up_to(stream, options.max_document_bytes + 1)
        if len(held) > options.max_document_bytes:
            raise BadFile(f"{kind.format} this large cannot be read in an archive. Unpack that")
        stream = BufferedReader(io.BytesIO(held), READ_BYTES)
    inner = open_content(stream, kind, options)._replace(depth=content.depth + 1)
    yield from reader_of(inner.format).read(inner, options)


def _name_problems(block: Block, member: str) -> Records:
    records = block.records()
    values = [
        BadRecord(f"in the member {member!r}, {value.problem}")
        if isinstance(value, BadRecord)
        else value
        for value in records.values
    ]
    return replace(records, values=values)


def _check_split(name: str, kind: FileType, first: dict[str, str]) -> None:
    """Refuse an archive that mixes splits. `first` holds the first member of each so far."""
    unnamed = None if kind.format in ("text", *ARCHIVES) else "train"
    if not kind.code and (word := split_word(name) or unnamed):
        first.setdefault(word, name)
    if len(first) > 1 and "train" in first:
        raise BadFile(
            f"it mixes splits: {' and '.join(map(repr, first.values()))}. "
            "Unpack it to keep them apart, or pass --split all to train on everything"
        )


def _tar_members(stream: BufferedReader) -> Iterator[tuple[str, IO[bytes] | None]]:
    if not head_of(stream):
        raise EOFError
    while head_of(stream):  # archives joined by `cat`
        with tarfile.open(fileobj=stream, mode="r:", tarinfo=_StrictTarInfo) as archive:
            while (info := archive.next()) is not None:
                archive.members.clear()  # type: ignore[attr-defined]  # it would keep them all
                if info.size < 0:
                    raise tarfile.ReadError("a member has a negative size")
                if not info.isdir():
                    yield info.name, archive.extractfile(info) if info.isreg() else None
        # Reading the padding also reaches the checksum of any compression.
        while (head := head_of(stream)) and not head[0]:
            stream.read(len(head) - len(head.lstrip(b"\0")))


def _zip_members(stream: BufferedReader) -> Iterator[tuple[str, IO[bytes] | None]]:
    with zipfile.ZipFile(stream) as archive:
        for info in archive.infolist():
            if info.flag_bits & 1:
                raise BadFile("it is protected by a password. Unpack it first")
            # `zipfile` expands all methods but deflate without a bound.
            if (
                info.compress_type != zipfile.ZIP_DEFLATED
                and info.file_size > 100 * info.compress_size + 2**27
            ):
                raise BadFile(f"its member {info.filename!r} expands enormously. Unpack it first")
            if not info.is_dir():
                with archive.open(info) as member:
                    is_link = info.external_attr >> 28 == 0o12
                    yield info.filename.replace("\\", "/"), None if is_link else member
