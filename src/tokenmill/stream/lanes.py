"""One pass over the files: a few are open at once, and take turns giving a slice each."""

from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Annotated, TypeAlias

import msgspec
import numpy as np
import xxhash

from tokenmill.arrays import Ints
from tokenmill.errors import TokenmillError
from tokenmill.load.ordering.permutation import permute
from tokenmill.load.ranks import Ranks
from tokenmill.prepare.cleaning.pipeline import Cleaning
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.records import ReadOptions
from tokenmill.prepare.sources.units import Part, cut_into_units
from tokenmill.randomness import Hashes, hashes
from tokenmill.stream.ahead import Check
from tokenmill.stream.slices import Slice, slices

Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]

_FILES, _PARTS = np.arange(2)[:, None]
_SMALLEST_PART = 2**14


class Lane(msgspec.Struct, frozen=True, array_like=True):
    """How far an open file has been read."""

    file: Count  # its turn in this pass
    part: Count = 0  # the same, among the file's parts
    slices: Count = 0  # taken from that part
    digest: Count = 0  # of their blocks


class Cursor(msgspec.Struct, frozen=True, array_like=True):
    """A place in a pass. The first lane gives the next slice."""

    opened: Count = 0
    lanes: tuple[Lane, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Pass:
    files: Sequence[SourceFile]
    options: ReadOptions
    cleaning: Cleaning
    share: Ranks  # of the records of each file
    window_tokens: int
    open_files: int
    key: Hashes | None  # None keeps the source's order

    def read(self, cursor: Cursor, check: Check) -> Generator[tuple[Slice, Cursor], None, None]:
        """Each slice from a cursor on, with the cursor after it."""
        order = self._order(len(self.files), _FILES)
        opened = cursor.opened
        if not all(lane.file < opened <= len(order) for lane in cursor.lanes):
            raise TokenmillError(
                "This is not a loader's state: it names a file that the stream does not have. "
                "Pass what `state_dict()` returned, unchanged."
            )
        lanes = deque((lane, self._file(order[lane.file], lane, check)) for lane in cursor.lanes)
        try:
            while lanes or opened < len(order):
                while len(lanes) < self._width and opened < len(order):
                    lanes.append((lane := Lane(opened), self._file(order[opened], lane, check)))
                    opened += 1
                _, reader = lanes.popleft()
                if found := next(reader, None):
                    lanes.append((found[1], reader))
                    yield found[0], Cursor(opened, tuple(lane for lane, _ in lanes))
        finally:
            for _, reader in lanes:
                reader.close()

    @property
    def _width(self) -> int:
        return 1 if self.key is None else min(self.open_files, len(self.files))

    def _file(
        self, index: int, start: Lane, check: Check
    ) -> Generator[tuple[Slice, Lane], None, None]:
        file = self.files[index]
        if not file.in_memory:
            with file.open():  # a reader only looks at the end, after many batches
                file.check_unchanged()
        parts = self._parts(file)
        order = self._order(len(parts), _PARTS + index)
        share = Ranks((self.share.rank - index) % self.share.world_size, self.share.world_size)
        size = max(self.window_tokens // self.open_files, 1)
        behind = start.slices > 0
        for turn in range(start.part, len(parts)):
            part, digest = parts[order[turn]], 0
            blocks = self.cleaning.blocks(part.blocks(self.options), self.options)
            for taken, found in enumerate(slices(part, blocks, size, share), 1):
                check()
                digest = xxhash.xxh32_intdigest(found.block.digest(), digest)
                lane = Lane(start.file, turn, taken, digest)
                if not behind:
                    yield found, lane
                elif taken == start.slices:
                    behind = lane != start
            if behind:
                break
        if behind:
            raise TokenmillError(
                f"{file.location} has changed since the state was saved. Use the files that the "
                "run began with, or a copy, or start without this state."
            )

    def _parts(self, file: SourceFile) -> list[Part]:
        """Few files are cut into small parts, so that a window still draws on many places."""
        if self.cleaning.needs_whole_files:
            return [Part(file, 0, None, file.size)]
        size = max(self.window_tokens // 2 * self._width, _SMALLEST_PART)
        return [part for unit in cut_into_units([file], size, self.options) for part in unit.parts]

    def _order(self, count: int, purpose: Ints) -> Sequence[int]:
        if self.key is None or count < 2:
            return range(count)
        order: list[int] = permute(
            np.arange(count), np.array([count]), hashes(self.key, purpose)
        ).tolist()
        return order
