"""Tar and zip archives, member by member in stored order. Nothing is written to disk."""

import copy
import io
import itertools
import posixpath
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from io import BufferedReader
from typing import IO

from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.prepare.frozen import FILE_BYTES
from tokenmill.prepare.sources.content import (
    READ_BYTES,
    Content,
    buffered,
    head_of,
    open_content,
    read_up_to,
    refuse_failed_download,
)
from tokenmill.prepare.sources.files import explain
from tokenmill.prepare.sources.formats.samples import Member, as_samples, has_samples, with_sidecar
from tokenmill.prepare.sources.membership.catalogs import outdates_members
from tokenmill.prepare.sources.membership.census import Census, lost_data, twins
from tokenmill.prepare.sources.membership.shards import may_be_empty, mixed_sets
from tokenmill.prepare.sources.names import (
    ARCHIVES,
    FORMATS,
    FileType,
    parse_format,
    reader_of,
    type_of,
    why_not_data,
)
from tokenmill.prepare.sources.records import BadFile, BadRecord, Block, ReadOptions, Records
from tokenmill.prepare.sources.splits import EVERYTHING, held_out_texts, split_word, unclear_split
from tokenmill.prepare.sources.values import empty_block

_LEVELS_PER_ARCHIVE = 32  # of `max_depth`: each one holds a decompressor and its buffers
_LOOK_AHEAD_BYTES = 2**24  # of members that are held in memory to learn what the archive holds
_MOST_NAMES = 2**15  # that are compared with each other
_KEEP_APART = (
    f"Unpack it to keep splits apart, or pass {option('split', 'all')} to train on everything"
)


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
            f"archives nest more than {content.depth} deep. Raise {option('max_depth')} by "
            f"{_LEVELS_PER_ARCHIVE} for each further level"
        )
    about_members = options.format and type_of("", options.format).format not in ARCHIVES
    format = options.format if about_members else None
    members = (_zip_members if content.format == "zip" else _tar_members)(content.stream)
    census = Census(format)
    for name, _, member, sidecar in _corpus(members, census, format, options):
        if member is None:
            yield empty_block(options, passed_over=1)
            continue
        kind = type_of(name, format)
        kind = kind._replace(format=kind.format or "text")
        # Among many scraped texts or captions, one that reads like an error page is one of them.
        is_text = format is not None or (census.has_many_texts and options.documents == "file")
        with _naming(name):
            for block in _read_member(member, kind, content, options, said_to_be_text=is_text):
                if sidecar is not None and options.with_fields:
                    block = with_sidecar(block, sidecar, options)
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
    members: Iterator[Member], census: Census, format: str | None, options: ReadOptions
) -> Iterator[Member]:
    """Each member, with its content only if a folder's rules make it part of the corpus.

    Those rules look at all files, and a tar can only be read once. So its first members decide,
    and it is refused if the rest would have changed that.
    """
    members = _counted(members, census)
    first: list[Member] = []
    room = _LOOK_AHEAD_BYTES
    for member in members:
        if (room := room - FILE_BYTES - (member.size if member.file else 0)) < 0:
            first.append(member)
            break
        with _naming(member.name):
            first.append(member._replace(file=member.file and io.BytesIO(member.file.read())))
    early = copy.deepcopy(census)
    verdicts: dict[FileType, bool] = {}
    splits: dict[str, str] = {}
    names = [each.name for each in first if each.file and _is_read(type_of(each.name), early)]
    members = itertools.chain(first, members)
    if (format is None or parse_format(format).format == "text") and has_samples(first):
        members = as_samples(members, options)
        names = [name for name in names if not name.lower().endswith(".json")]
    _check_names(names, early, options)
    sizes: dict[str, int] = {}
    reasons: dict[str, str] = {}
    empty: dict[str, str] = {}  # the first data file with no bytes in each folder
    finished: set[str] = set()
    for member in members:
        name, named = member.name, type_of(member.name)
        if posixpath.basename(name) == "_SUCCESS":
            finished.add(posixpath.dirname(name))
        if member.file and named not in verdicts:
            verdicts[named] = _is_read(named, early)
        held_out = split_word(name) not in (None, "train")  # those get room of their own
        if member.file and len(sizes) < _MOST_NAMES * (2 if held_out else 1):
            sizes[name] = member.size
            reasons |= {} if verdicts[named] else {name: str(early.why_not(named))}
        if not (member.file and verdicts[named]):
            yield member._replace(file=None)
            continue
        if options.split != EVERYTHING and not early.is_source_tree:
            _check_split(name, type_of(name, format), splits)
        if not member.size and not may_be_empty(name, format if named.format else format or "text"):
            empty.setdefault(posixpath.dirname(name), name)
        yield member
    if unfinished := empty.keys() - finished:
        raise BadFile(
            f"its member {empty[min(unfinished)]!r} is empty, as a failed download or export "
            "leaves it. Fetch it again. If it really has no records, unpack the others"
        )
    _check_names([name for name in sizes if name not in reasons], census, options)
    if problem := lost_data(sizes, reasons):
        raise BadFile(f"among its members, {problem}. Unpack it, and choose what to read")
    for named, verdict in verdicts.items():
        if _is_read(named, census) != verdict:
            raise BadFile(
                "its first members and its later ones disagree on whether "
                f"{census.types[named]!r} is part of the corpus. Unpack it, or name the members' "
                f"format with {option('format')}"
            )


def _counted(members: Iterator[Member], census: Census) -> Iterator[Member]:
    """The archive's members. Those that are never data come without their content."""
    for name, size, file, _ in members:
        with _naming(name):
            outdating = file and outdates_members(name, partial(file.read, _LOOK_AHEAD_BYTES))
        if outdating:
            raise BadFile(f"its member {name!r} says which of the others count. Unpack it first")
        if file and not why_not_data(name):
            census.add(name, size)
            yield Member(name, size, file)
        else:
            yield Member(name, size, None)


def _is_read(named: FileType, census: Census) -> bool:
    # Unlike a folder, an archive in which no name tells a format is read, as text.
    return not census.why_not(named) or not any(each.format for each in census.types)


def _check_names(names: list[str], census: Census, options: ReadOptions) -> None:
    if problem := mixed_sets(names):  # gaps are no fault: other archives may hold the other shards
        raise BadFile(f"{problem}. Unpack it, and remove those that do not belong")
    if pair := twins(names):
        raise BadFile(
            f"its members {pair[0]!r} and {pair[1]!r} are named like copies of the same data. "
            "Unpack it, and choose one kind with a glob"
        )
    # Books have all kinds of titles, so most members must be data or say train.
    telling = sum("train" in name.lower() or type_of(name).format != "text" for name in names)
    checked = options.split != EVERYTHING and not census.is_source_tree
    if checked and 3 * telling >= len(names) and (doubt := unclear_split(names)):
        raise BadFile(f"its member {doubt}. {_KEEP_APART}")
    texts = [name for name in names if type_of(name).format == "text"]
    held_out = held_out_texts(texts, source_tree=census.is_source_tree)
    trained = (n for n in names if n not in held_out and split_word(n) in (None, "train"))
    if options.split != EVERYTHING and held_out and any(trained):
        raise BadFile(f"its member {min(held_out)!r} is named as held-out data. {_KEEP_APART}")


def _read_member(
    member: IO[bytes],
    kind: FileType,
    content: Content,
    options: ReadOptions,
    *,
    said_to_be_text: bool,
) -> Iterator[Block]:
    stream = buffered(member)
    if kind.format and FORMATS[kind.format].seeks:
        held = read_up_to(stream, options.max_document_bytes + 1)
        if len(held) > options.max_document_bytes:
            raise BadFile(f"{kind.format} this large cannot be read in an archive. Unpack that")
        stream = BufferedReader(io.BytesIO(held), READ_BYTES)
    inner = open_content(stream, kind, options)._replace(depth=content.depth + 1)
    refuse_failed_download(inner, kind, said_to_be_text=said_to_be_text)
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


def _tar_members(stream: BufferedReader) -> Iterator[Member]:
    if not head_of(stream):
        raise EOFError
    while head_of(stream):  # archives joined by `cat`
        with tarfile.open(fileobj=stream, mode="r:", tarinfo=_StrictTarInfo) as archive:
            while (info := archive.next()) is not None:
                archive.members.clear()  # type: ignore[attr-defined]  # it would keep them all
                if info.size < 0:
                    raise tarfile.ReadError("a member has a negative size")
                if not info.isdir():
                    file = archive.extractfile(info) if info.isreg() else None
                    yield Member(info.name, info.size, file)
        # Reading the padding also reaches the checksum of any compression.
        while (head := head_of(stream)) and not head[0]:
            stream.read(len(head) - len(head.lstrip(b"\0")))


def _zip_members(stream: BufferedReader) -> Iterator[Member]:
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
                    yield Member(name, info.file_size, None if is_link else member)
