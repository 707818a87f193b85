"""One epoch's records: a few files are open at once, and take turns giving a slice each."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import xxhash

from tokenmill.errors import TokenmillError
from tokenmill.load.ordering.permutation import permute
from tokenmill.load.run.prefetch import stop_if_cancelled
from tokenmill.load.run.ranks import Ranks
from tokenmill.prepare.sources.records import Block, Records
from tokenmill.prepare.sources.units import FileRange, cut_into_units
from tokenmill.randomness import Hashes, hashes
from tokenmill.stream.frozen import OTHER_FAULTS, EpochCursor, FileCursor, range_bytes, slice_bytes
from tokenmill.stream.inputs import StreamInput


class RecordSlice(NamedTuple):
    """Some of a block's records, so that even a small window draws on several files."""

    block: Block  # its records keep the numbers that they have in the whole block
    part: FileRange
    first: int  # record numbers that the file range takes up before the block


class FileInterleaver:
    """Reads a rank's files for one epoch, in the order that `key` gives, or else as listed.

    Ranks share out the files, or their records if there are too few files.
    """

    def __init__(self, inputs: StreamInput, ranks: Ranks, key: Hashes | None) -> None:
        self._config, self._key = inputs.config, key
        self._files, self._ranks = inputs.files, ranks  # the ranks that share each file
        if len(self._files) >= ranks.world_size:
            self._files, self._ranks = self._files[ranks.rank :: ranks.world_size], Ranks(0, 1)
        self._width = 1 if key is None else min(self._config.open_files, len(self._files))

    def read(self, cursor: EpochCursor) -> Generator[tuple[RecordSlice, EpochCursor], None, None]:
        """Each slice from a cursor on, with the cursor after it."""
        order, opened = self._order(len(self._files), 0), cursor.opened
        if not all(at.file < opened <= len(order) for at in cursor.open_files):
            raise TokenmillError(
                "This is not a loader's state: it names a file that the stream does not have. "
                "Pass what `state_dict()` returned, unchanged."
            )
        turns = deque((at, self._read_file(order[at.file], at)) for at in cursor.open_files)
        try:
            while turns or opened < len(order):
                while len(turns) < self._width and opened < len(order):
                    turns.append((at := FileCursor(opened), self._read_file(order[opened], at)))
                    opened += 1
                _, reader = turns.popleft()
                if found := next(reader, None):
                    turns.append((found[1], reader))
                    yield found[0], EpochCursor(opened, tuple(at for at, _ in turns))
        finally:
            for _, reader in turns:
                reader.close()

    def _read_file(
        self, index: int, start: FileCursor
    ) -> Generator[tuple[RecordSlice, FileCursor], None, None]:
        file, config, (rank, sharing) = self._files[index], self._config, self._ranks
        if not file.in_memory:
            with file.open():  # a reader only looks at the end, after many batches
                file.check_unchanged()
        parts = [FileRange(file, 0, None, file.size)]
        if not config.cleaning.needs_whole_files:
            size = range_bytes(config.window_tokens, self._width)
            parts = [p for unit in cut_into_units([file], size, config.reading) for p in unit.parts]
        order = self._order(len(parts), 1 + index)
        share = Ranks((rank - index) % sharing, sharing)
        size = slice_bytes(config.window_tokens, config.open_files)
        behind = start.slices > 0
        for turn in range(start.range, len(parts)):
            part, digest, marker = parts[order[turn]], 0, 0
            blocks = config.cleaning.blocks(part.blocks(config.reading), config.reading)
            for taken, found in enumerate(_slices(part, blocks, size, share), 1):
                stop_if_cancelled()
                digest = xxhash.xxh32_intdigest(found.block.digest, digest)
                if found.block.other_faults:
                    marker = OTHER_FAULTS
                cursor = FileCursor(start.file, turn, taken, digest + marker)
                if not behind:
                    yield found, cursor
                elif taken == start.slices:
                    comparable = start.digest >= marker  # see `OTHER_FAULTS`
                    behind = comparable and cursor != start
            if behind:
                break
        if behind:
            raise TokenmillError(
                f"{file.location} has changed since the state was saved. Use the files that the "
                "run began with, or a copy, or start without this state."
            )

    def _order(self, count: int, draw: int) -> Sequence[int]:
        """A permutation. Draw 0 orders the files, and draw 1 + i the ranges of file i."""
        if self._key is None or count < 2:
            return range(count)
        key = hashes(self._key, np.array([draw]))
        order: list[int] = permute(np.arange(count), np.array([count]), key).tolist()
        return order


def _slices(
    part: FileRange, blocks: Iterable[Block], size: int, share: Ranks
) -> Iterator[RecordSlice]:
    """Slices of about `size` bytes, with every n-th record if n ranks share the file.

    Nothing is parsed until a slice's records are asked for, so passing over one is cheap.
    """
    first = 0
    for block in blocks:
        records = cache(block.records)
        own = slice((share.rank - first) % share.world_size, None, share.world_size)
        own_size = block.size // share.world_size
        count = max(min(own_size // size, block.count), 1)
        for index in range(count):
            content = partial(_records_of_slice, records, own, index, count)
            yield RecordSlice(replace(block, size=own_size // count, content=content), part, first)
        first += block.count


def _records_of_slice(read: Callable[[], Records], own: slice, index: int, count: int) -> Records:
    records = read()
    held = range(len(records.values))[own]
    held = held[len(held) * index // count : len(held) * (index + 1) // count]
    chosen = slice(held.start, held.stop, held.step)
    values, numbers = records.values[chosen], records.numbers[chosen]
    if index:
        return Records(values, numbers, held_out=records.held_out)
    # The first slice also reports what the block as a whole left out.
    return replace(records, values=values, numbers=numbers, fields=None)
