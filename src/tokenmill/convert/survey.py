"""An import's first pass: check the input, cut it into parts, and learn what its ids are.

The vocabulary has to be known before a shard is written, and damage is found before `out` is
touched. What is learnt of a file is kept in the user's cache directory, so a rerun does not read
it again while it is untouched.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, pairwise
from operator import itemgetter
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from tokenmill.arrays import Ints, bounds_of
from tokenmill.cache.format import KEY_VERSION
from tokenmill.cache.manifest import checksum, to_json
from tokenmill.convert.inputs import ImportOptions, Input, Position, Run, refusal
from tokenmill.storage.home import home


class Part(msgspec.Struct, kw_only=True):
    """The records that become one shard."""

    start: Position
    stop: Position
    file: str = ""
    digest: str = ""
    largest: int = 0
    opened: bool = True  # every document starts with the template's first ids
    closed: bool = True  # every document ends with its last ids
    has_eos: bool = False

    @property
    def records(self) -> int:
        return self.stop.records - self.start.records

    @property
    def tokens(self) -> int:
        return self.stop.tokens - self.start.tokens


@dataclass(frozen=True, kw_only=True)
class Survey:
    format: str
    options: ImportOptions
    shard_tokens: int
    before: tuple[int, ...]
    after: tuple[int, ...]
    id_limit: int
    limit_advice: str

    def parts(self, source: Input) -> Iterator[Part]:
        memos, start = self._memos(source), Position()
        while part := _recall(memos, start):
            yield part
            start = part.stop
        for runs in self.cut(source, start):
            part = self.describe(runs, start)
            _remember(memos, part)
            yield part
            start = part.stop
        for file in source.files:
            with file.open():
                file.check_unchanged()

    def forget(self, source: Input) -> None:
        if memos := self._memos(source):
            with suppress(OSError):
                for memo in memos.iterdir():
                    memo.unlink()

    def cut(self, source: Input, start: Position) -> Iterator[Iterator[Run]]:
        """Each part's runs, from the start of a part on. The input alone decides the cuts."""

        def keyed(offset: int) -> Iterator[tuple[tuple[str, int], Run]]:
            for run in source.read(start):
                shards = (bounds_of(run.lengths)[:-1] + offset) // self.shard_tokens
                firsts = np.flatnonzero(np.diff(shards, prepend=-1)).tolist()
                for first, stop in pairwise([*firsts, len(shards)]):
                    yield (run.file.name, int(shards[first])), run[first:stop]
                offset += len(run.tokens)

        for _, group in groupby(keyed(start.tokens), key=itemgetter(0)):
            yield map(itemgetter(1), group)

    def describe(
        self, runs: Iterator[Run], start: Position, use: Callable[[Run], None] = lambda _: None
    ) -> Part:
        """Check each run of a part, and pass it on to `use`."""
        part = Part(start=start, stop=start)
        hashes = [xxhash.xxh3_128() for _ in range(3)]
        for run in runs:
            part.file = run.file.name
            part.largest = max(part.largest, self._largest(run))
            bounds = bounds_of(run.lengths[run.lengths > 0])
            part.opened = part.opened and _holds(run, bounds[:-1], self.before, bounds, spare=1)
            closing = bounds[1:] - len(self.after)
            part.closed = part.closed and _holds(run, closing, self.after, bounds, spare=0)
            if self.options.eos_id is not None and not part.has_eos:
                part.has_eos = self.options.eos_id in run.tokens
            hashes[0].update(np.ascontiguousarray(run.tokens).data)
            hashes[1].update(np.ascontiguousarray(run.lengths).data)
            for column, values in run.columns.items():
                hashes[2].update((values + part.tokens if column.kind == "marks" else values).data)
            part.stop = part.stop.after(run)
            use(run)
        part.digest = checksum(b"".join(digest.digest() for digest in hashes))
        return part

    def _largest(self, run: Run) -> int:
        least, largest = int(run.tokens.min(initial=0)), int(run.tokens.max(initial=0))
        if least < 0:
            raise refusal(run.file, f"it holds the id {least}, so it is damaged or not tokens")
        if largest >= self.id_limit:
            raise refusal(run.file, f"it holds the id {largest:,}, {self.limit_advice}")
        return largest

    def _memos(self, source: Input) -> Path | None:
        if any(file.stamp is None for file in source.files):
            return None
        stamps = [(file.name, ascii(file.location), file.stamp) for file in source.files]
        return home() / "surveys" / checksum(to_json([KEY_VERSION, self, stamps]))


def _holds(run: Run, places: Ints, ids: tuple[int, ...], bounds: Ints, *, spare: int) -> bool:
    """Whether every document has these ids at its place, and `spare` other tokens."""
    return bool((np.diff(bounds) >= len(ids) + spare).all()) and all(
        (run.tokens[places + step] == id_).all() for step, id_ in enumerate(ids)
    )


def _recall(memos: Path | None, start: Position) -> Part | None:
    if memos:
        with suppress(OSError, ValueError):
            return msgspec.json.decode((memos / str(start.records)).read_bytes(), type=Part)
    return None


def _remember(memos: Path | None, part: Part) -> None:
    if memos:
        with suppress(OSError):  # it only saves time
            memos.mkdir(parents=True, exist_ok=True)
            (memos / str(part.start.records)).write_bytes(to_json(part))
