"""Cutting files into units of work, by the input alone, and reading a unit's blocks."""

from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import xxhash

from tokenmill.prepare.frozen import (
    BOUNDED_UNITS,
    EXPANSION,
    FILE_BYTES,
    SHORTEST_RANGE,
    TAIL_DIVISOR,
)
from tokenmill.prepare.sources.content import Content, open_content, refuse_failed_download
from tokenmill.prepare.sources.files import SourceFile, expect_end
from tokenmill.prepare.sources.formats import memory
from tokenmill.prepare.sources.names import TEXTUAL, reader_of, type_of
from tokenmill.prepare.sources.records import Block, ReadOptions
from tokenmill.prepare.sources.values import empty_block

_PLANNERS = 16  # files whose heads or footers are fetched at once


@dataclass(frozen=True, slots=True)
class FileRange:
    """A whole file, or a range of its bytes or row groups that can be read alone."""

    file: SourceFile
    start: int
    stop: int | None
    size: int  # stored bytes
    expanded: int | None = None  # decompressed bytes, if known

    def blocks(self, options: ReadOptions) -> Iterator[Block]:
        """At least one block. Their `consumed` adds up to the part's size."""
        held = None  # kept back until it is known whether it is the last
        reported = 0
        for block, position in self._read(options):
            if held:
                yield held
            block.file = self.file.name
            block.consumed = max(min(position, self.size) - reported, 0)
            reported += block.consumed
            held = block
            if block.size > options.max_document_bytes:  # a refusal must not wait for the rest
                yield block
                held = None
        held = held or empty_block(options)
        held.file = self.file.name
        held.consumed += self.size - reported
        yield held

    def records_before(self, options: ReadOptions) -> int:
        """The number of records in the file before this range. It has to read them."""
        if not self.start:
            return 0
        return sum(block.count for block in FileRange(self.file, 0, self.start, 0).blocks(options))

    def _read(self, options: ReadOptions) -> Iterator[tuple[Block, int]]:
        """Each block, with an estimate of the stored bytes that have been read so far."""
        if self.file.in_memory:
            yield from ((block, 0) for block in memory.read(self.file.items, options))
            return
        kind = type_of(self.file.name, options.format)
        with self.file.open() as stored:
            # The head of a file that was cut has been checked already.
            known = self.start and kind.format
            content = Content(stored, known) if known else open_content(stored, kind, options)
            if not self.start:
                refuse_failed_download(content, kind, said_to_be_text=options.format is not None)
            content = content._replace(start=self.start, stop=self.stop)
            if content.format in TEXTUAL and self.stop is not None:
                expect_end(stored, self.stop)
            first = self.start if content.format in TEXTUAL else 0
            expanded = 0
            for block in reader_of(content.format).read(content, options):
                expanded += block.size
                # Row groups lie anywhere in a file, so its position says little about them.
                scattered = content.format == "parquet"
                yield block, expanded // EXPANSION if scattered else stored.tell() - first
            self.file.check_unchanged()


@dataclass(frozen=True)
class Unit:
    """A unit of work: file ranges of one split that are read one after another."""

    parts: tuple[FileRange, ...]
    bounded: bool  # known to hold about `unit_bytes` at most, once decompressed

    @property
    def split(self) -> str:
        return self.parts[0].file.split

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def blocks(self, options: ReadOptions) -> Iterator[Block]:
        for part in self.parts:
            yield from part.blocks(options)


def cut_into_units(
    files: Sequence[SourceFile], unit_bytes: int, options: ReadOptions
) -> list[Unit]:
    """Ranges of large files and runs of small ones. Each split keeps its source order."""
    large = [file for file in files if file.size * EXPANSION > unit_bytes]
    with ThreadPoolExecutor(_PLANNERS) as pool:
        cuts = dict(
            zip(large, pool.map(lambda f: _cut(f, unit_bytes, options), large), strict=True)
        )
    runs: list[list[FileRange]] = []
    growing: dict[str, tuple[list[FileRange], int]] = {}  # each split's last run, and its weight
    for file in files:
        parts = cuts.get(file) or [_whole(file, options)]
        alone = file.in_memory or len(parts) > 1
        for part in parts:
            run, held = growing.pop(file.split, ([], 0))
            if not run or alone or held + _weight(part) > unit_bytes:
                run, held = [], 0
                runs.append(run)
            run.append(part)
            if not alone:
                growing[file.split] = run, held + _weight(part)
    return [_unit(run, unit_bytes) for run in runs]


def regroup_by_name(units: Sequence[Unit], unit_bytes: int) -> list[Unit]:
    """The same ranges, grouped so that adding or removing a file changes only the units near it.

    A run of files that is too large is cut before the one whose name has the smallest hash, and
    so on in each piece. The units are about half as large as those of `cut_into_units`.
    """
    parts = [part for unit in units for part in unit.parts]
    ranges = Counter(part.file.name for part in parts)
    runs: list[list[FileRange]] = []
    growing: dict[str, list[FileRange]] = {}
    for part in parts:
        alone = part.file.in_memory or ranges[part.file.name] > 1
        if alone or part.file.split not in growing:
            runs.append([])
            growing[part.file.split] = runs[-1]
        growing[part.file.split].append(part)
        if alone:
            del growing[part.file.split]
    result = []
    for run in runs:
        weights = np.cumsum([0, *map(_weight, run)])
        names = (part.file.name.encode(errors="backslashreplace") for part in run)
        hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, names), np.uint64)
        pieces = [(0, len(run))]
        while pieces:
            start, stop = pieces.pop()
            if stop - start == 1 or weights[stop] - weights[start] <= unit_bytes:
                result.append(_unit(run[start:stop], unit_bytes))
            else:
                cut = start + 1 + int(hashes[start + 1 : stop].argmin())
                pieces += [(cut, stop), (start, cut)]
    order = {id(part): number for number, part in enumerate(parts)}
    return sorted(result, key=lambda unit: order[id(unit.parts[0])])


def _weight(part: FileRange) -> int:
    return (part.size * EXPANSION if part.expanded is None else part.expanded) + FILE_BYTES


def _unit(parts: Sequence[FileRange], unit_bytes: int) -> Unit:
    most = BOUNDED_UNITS * unit_bytes
    return Unit(tuple(parts), all(p.expanded is not None and p.expanded <= most for p in parts))


def _whole(file: SourceFile, options: ReadOptions) -> FileRange:
    kind = type_of(file.name, options.format)
    plain = not file.in_memory and not kind.compression and kind.format in (*TEXTUAL, "tfrecord")
    return FileRange(file, 0, None, file.size, file.size if plain else None)


def _cut(file: SourceFile, unit_bytes: int, options: ReadOptions) -> list[FileRange]:
    """The ranges of a file. The list is empty if it has to be read whole."""
    kind = type_of(file.name, options.format)
    if kind.compression or not kind.format or (kind.format in TEXTUAL and file.size <= unit_bytes):
        return []
    reader = reader_of(kind.format)
    if not hasattr(reader, "has_lines") and not hasattr(reader, "group_sizes"):
        return []
    with file.open() as stored:
        content = open_content(stored, kind, options)
        if hasattr(reader, "group_sizes"):
            return _group_ranges(file, reader.group_sizes(content, options), unit_bytes)
        plain = content.format == kind.format and options.encoding == "utf-8"
        by_line = plain and reader.has_lines(content, options)
        return _byte_ranges(file, unit_bytes) if by_line else []


def _byte_ranges(file: SourceFile, unit_bytes: int) -> list[FileRange]:
    """Ranges at fixed offsets, so that an edit leaves those before it as they were."""
    step = max(unit_bytes, SHORTEST_RANGE)
    starts = range(0, max(file.size - step // TAIL_DIVISOR, 1), step)
    return [FileRange(file, a, b, b - a, b - a) for a, b in pairwise([*starts, file.size])]


def _group_ranges(file: SourceFile, sizes: list[int], unit_bytes: int) -> list[FileRange]:
    """Runs of row groups. Each is given its share of the file's stored bytes."""
    parts = []
    start = weight = given = 0
    total = max(sum(sizes), 1)
    for stop, size in enumerate(sizes, 1):
        weight += size
        if stop == len(sizes) or weight + sizes[stop] > unit_bytes:
            share = file.size - given if stop == len(sizes) else file.size * weight // total
            parts.append(FileRange(file, start, stop, share, weight))
            start, weight, given = stop, 0, given + share
    return parts
