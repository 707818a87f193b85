"""Units of work, cut by the input alone, and the blocks that they hold."""

import importlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from types import ModuleType

from tokenmill.prepare.sources.content import open_content
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.formats import memory
from tokenmill.prepare.sources.names import READERS, TEXTUAL, kind_of
from tokenmill.prepare.sources.records import Block, Place, ReadOptions, Span
from tokenmill.prepare.sources.values import empty_block

_EXPANSION = 4  # what text is assumed to grow by when it is decompressed
_FILE_BYTES = 1024  # what opening a file is worth, so that tiny files are shared out too
_PLANNERS = 16  # files whose heads or footers are fetched at once


@cache
def reader_of(format: str) -> ModuleType:
    """A format's module: it has `read`, and `cut` if ranges of a file can be read alone."""
    return importlib.import_module(f"tokenmill.prepare.sources.formats.{READERS[format]}")


@dataclass(frozen=True, slots=True)
class Part:
    """A whole file, or a range of it in the format's own measure: bytes or row groups."""

    file: SourceFile
    start: int
    stop: int | None
    size: int  # stored bytes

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
        """How many record numbers the file takes up before this part. It reads them all."""
        if not self.start:
            return 0
        return sum(block.count for block in Part(self.file, 0, self.start, 0).blocks(options))

    def _read(self, options: ReadOptions) -> Iterator[tuple[Block, int]]:
        """Each block, and about how many of the part's stored bytes have been read."""
        if self.file.in_memory:
            yield from ((block, 0) for block in memory.read(self.file.items, options))
            return
        kind = kind_of(self.file.name, options.format)
        with self.file.open() as stored:
            if self.start and kind.format:  # the file's head was checked when it was cut
                stream, format = stored, kind.format
            else:
                stream, format = open_content(stored, kind, options)
            first = self.start if format in TEXTUAL else 0
            expanded = 0
            place = Place(format, self.start, self.stop, any_split=self.file.any_split)
            for block in reader_of(format).read(stream, place, options):
                expanded += block.size
                # Row groups lie anywhere in a file, so its position says little about them.
                yield (
                    block,
                    expanded // _EXPANSION if format == "parquet" else stored.tell() - first,
                )
            self.file.check_unchanged()


@dataclass(frozen=True)
class Unit:
    """Parts of one split that are read one after another."""

    parts: tuple[Part, ...]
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


@dataclass
class _Run:
    parts: list[Part]
    weight: int = 0
    bounded: bool = True


def cut_into_units(
    files: Sequence[SourceFile], unit_bytes: int, options: ReadOptions
) -> list[Unit]:
    """Ranges of large files and runs of small ones. Each split keeps its source order."""
    large = [file for file in files if file.size * _EXPANSION > unit_bytes]
    with ThreadPoolExecutor(_PLANNERS) as pool:
        cuts = dict(
            zip(large, pool.map(lambda f: _cut(f, unit_bytes, options), large), strict=True)
        )
    runs: list[_Run] = []
    growing: dict[str, _Run] = {}
    for file in files:
        spans = cuts.get(file) or [_whole(file, options)]
        for span in spans:
            weight = span.size * _EXPANSION if span.expanded is None else span.expanded
            weight += _FILE_BYTES
            alone = file.in_memory or len(spans) > 1
            run = growing.pop(file.split, None)
            if run is None or alone or run.weight + weight > unit_bytes:
                runs.append(run := _Run([]))
            run.parts.append(Part(file, span.start, span.stop, span.size))
            run.weight += weight
            run.bounded &= span.expanded is not None and span.expanded <= 2 * unit_bytes
            if not alone:
                growing[file.split] = run
    return [Unit(tuple(run.parts), run.bounded) for run in runs]


def _whole(file: SourceFile, options: ReadOptions) -> Span:
    kind = kind_of(file.name, options.format)
    plain = not file.in_memory and not kind.compression and kind.format in (*TEXTUAL, "tfrecord")
    return Span(0, None, file.size, file.size if plain else None)


def _cut(file: SourceFile, unit_bytes: int, options: ReadOptions) -> list[Span] | None:
    kind = kind_of(file.name, options.format)
    if kind.compression or not kind.format or (kind.format in TEXTUAL and file.size <= unit_bytes):
        return None
    if not hasattr(reader_of(kind.format), "cut"):
        return None
    with file.open() as stored:
        stream, format = open_content(stored, kind, options)
        if format != kind.format:
            return None
        spans: list[Span] | None = reader_of(format).cut(stream, file.size, unit_bytes, options)
        return spans
