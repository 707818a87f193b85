"""Tar and zip archives, member by member in stored order. Nothing is written to disk."""

import copy
import io
import itertools
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from io import BufferedReader
from typing import IO, TypeAlias

from tokenmill.errors import TokenmillError
from tokenmill.prepare.frozen import FILE_BYTES
from tokenmill.prepare.sources.content import (
    READ_BYTES,
    Content,
    buffered,
    head_of,
    open_content,
    read_up_to,
)
from tokenmill.prepare.sources.files import explain
from tokenmill.prepare.sources.membership.catalogs import outdates_members
from tokenmill.prepare.sources.membership.census import Census
from tokenmill.prepare.sources.membership.shards import shard_problem
from tokenmill.prepare.sources.names import ARCHIVES, FORMATS, FileType, type_of, why_not_data
from tokenmill.prepare.sources.records import BadFile, BadRecord, Block, ReadOptions, Records
from tokenmill.prepare.sources.splits import EVERYTHING, split_word, unclear_split
from tokenmill.prepare.sources.units import reader_of
from tokenmill.prepare.sources.values import empty_block

_LEVELS_PER_ARCHIVE = 32  # of `max_depth`: each one holds a decompressor and its buffers
_LOOK_AHEAD_BYTES = 2**24  # of members that are held in memory to learn what the archive holds
_MOST_NAMES = 2**15  # that are compared with each other
_KEEP_APART = "Unpack it to keep splits apart, or pass --split all to train on everything"

_Member: TypeAlias = tuple[str, int, IO[bytes] | None]  # name, size and, unless a link, content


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
    about_members = options.format and type_of("", options.format).format not in ARCHIVES
    format = options.format if about_members else None
    members = (_zip_members if content.format == "zip" else _tar_members)(content.stream)
    for name, member in _corpus(members, format, options):
        if member is None:
            yield empty_block(options, passed_over=1)
            continue
        kind = type_of(name, format)
        kind = kind._replace(format=kind.format or "text")
        with _naming(name):
            for block in _read_member(member, kind, content, options):
                yield replace(block, noun="record", content=partial(_name_problems, block, name))


@contextmanager
def _naming(member: str) -> Iterator[None]:
    try:
        yield
    except TokenmillError:
        raise
    except Exception as error:
        raise BadFile(f"in its member {member!r}, {explain(error)}") from error


def _corpus(
    members: Iterator[_Member], format: str | None, options: ReadOptions
) -> Iterator[tuple[str, IO[bytes] | None]]:
    """Each member's name, and its content if a folder's rules make it part of the corpus.

    Those rules look at all files, and a tar can only be read once. So its first members decide,
    and it is refused if the rest would have changed that.
    """
    census = Census(format)
    members = _counted(members, census)
    first: list[_Member] = []
    room = _LOOK_AHEAD_BYTES
    for name, size, file in members:
        if (room := room - FILE_BYTES - (size if file else 0)) < 0:
            first.append((name, size, file))
            break
        with _naming(name):
            first.append((name, size, file and io.BytesIO(file.read())))
    early = copy.deepcopy(census)
    verdicts: dict[FileType, bool] = {}
    splits: dict[str, str] = {}
    names = [name for name, _, file in first if file and _is_read(type_of(name), early)]
    _check_names(names, early, options)
    for index, (name, _, file) in enumerate(itertools.chain(first, members)):
        named = type_of(name)
        if file and named not in verdicts:
            verdicts[named] = _is_read(named, early)
        if not (file and verdicts[named]):
            yield name, None
            continue
        if index >= len(first) and len(names) < _MOST_NAMES:
            names.append(name)
        if options.split != EVERYTHING and not early.is_source_tree:
            _check_split(name, type_of(name, format), splits)
        yield name, file
    _check_names(names, census, options)
    for named, verdict in verdicts.items():
        if _is_read(named, census) != verdict:
            raise BadFile(
                f"its first members and its later ones disagree on whether {census.types[named]!r} "
                "is part of the corpus. Unpack it, or name the members' format with --format"
            )


def _counted(members: Iterator[_Member], census: Census) -> Iterator[_Member]:
    """The members, without the content of those that are never data."""
    for name, size, file in members:
        with _naming(name):
            outdating = file and outdates_members(name, partial(file.read, _LOOK_AHEAD_BYTES))
        if outdating:
            raise BadFile(f"its member {name!r} says which of the others count. Unpack it first")
        if file and not why_not_data(name):
            census.add(name, size)
            yield name, size, file
        else:
            yield name, size, None


def _is_read(named: FileType, census: Census) -> bool:
    # Unlike a folder, an archive in which no name tells a format is read, as text.
    return not census.why_not(named) or not any(each.format for each in census.types)


def _check_names(names: list[str], census: Census, options: ReadOptions) -> None:
    if problem := shard_problem(names, gaps=False):  # other archives may hold the other shards
        raise BadFile(f"{problem}. Unpack it, and remove those that do not belong")
    # Books have all kinds of titles, so most members must be data or say train.
    telling = sum("train" in name.lower() or type_of(name).format != "text" for name in names)
    checked = options.split != EVERYTHING and not census.is_source_tree
    if checked and 3 * telling >= len(names) and (doubt := unclear_split(names)):
        raise BadFile(f"its member {doubt}. {_KEEP_APART}")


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
    unnamed = None if kind.format in (None, "text", *ARCHIVES) else "train"
    if not kind.code and (word := split_word(name) or unnamed):
        first.setdefault(word, name)
    if len(first) > 1 and "train" in first:
        raise BadFile(f"it mixes splits: {' and '.join(map(repr, first.values()))}. {_KEEP_APART}")


def _tar_members(stream: BufferedReader) -> Iterator[_Member]:
    if not head_of(stream):
        raise EOFError
    while head_of(stream):  # archives joined by `cat`
        with tarfile.open(fileobj=stream, mode="r:", tarinfo=_StrictTarInfo) as archive:
            while (info := archive.next()) is not None:
                archive.members.clear()  # type: ignore[attr-defined]  # it would keep them all
                if info.size < 0:
                    raise tarfile.ReadError("a member has a negative size")
                if not info.isdir():
                    yield info.name, info.size, archive.extractfile(info) if info.isreg() else None
        # Reading the padding also reaches the checksum of any compression.
        while (head := head_of(stream)) and not head[0]:
            stream.read(len(head) - len(head.lstrip(b"\0")))


def _zip_members(stream: BufferedReader) -> Iterator[_Member]:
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
                    name = info.filename.replace("\\", "/")
                    yield name, info.file_size, None if is_link else member
