"""The kinds of cleaning step: editing or dropping one record, joining several, and a cutoff."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress, groupby
from operator import attrgetter
from typing import Any, NamedTuple, TypeGuard

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.prepare.sources.records import BadRecord, Block, ReadOptions, Records, Row, Value
from tokenmill.tokenization.encoder import Encoder
from tokenmill.tokenization.loading import load_tokenizer
from tokenmill.tokenization.tokenizer import Tokenizer

CUTOFF = "tokens-per-character"
CHANGED, REMOVED = "records changed", "characters removed"
WITH_FIELD = "records with the field"


class Dropped(NamedTuple):
    """A record is dropped for another reason than the step's name."""

    reason: str


class Edited(NamedTuple):
    """A step's result, with counts of its own for `info`."""

    text: str | Dropped | None
    counts: Iterable[tuple[str, str, int]]  # a step, what is counted, and how many


def has_text(value: Value) -> TypeGuard[str]:
    return isinstance(value, str) and bool(value) and not value.isspace()


@dataclass(frozen=True)
class RecordStep:
    """Applies a function to each text, once a block's records are asked for. None drops it."""

    identity: str  # stored among the cache's settings, and given as the reason for a drop
    function: Callable[..., str | Dropped | Edited | BadRecord | None]
    reads_fields: bool = False  # the function also takes the record's fields and the options
    code: str | None = None  # a hash of the user's own function
    fields: tuple[str, ...] = ()  # those that it is known to read
    changes_text: bool = True

    def blocks(self, blocks: Iterable[Block], options: ReadOptions) -> Iterator[Block]:
        return (replace(b, content=partial(self._records, b, options)) for b in blocks)

    def _records(self, block: Block, options: ReadOptions) -> Records:
        records = block.records()
        kept: list[Row] = []
        dropped, edits = [], list(records.edits)
        for number, value, fields in records.rows():
            if not has_text(value):  # empty and bad records pass, to be counted as what they are
                kept.append((number, value, fields))
                continue
            extra = (fields or {}, options) if self.reads_fields else ()
            result = self.function(value, *extra)
            if isinstance(result, Edited):
                edits += [(number, *count) for count in result.counts]
                result = result.text
            elif isinstance(result, str) and result != value:
                edits += [(number, *count) for count in size_change(self.identity, value, result)]
            if result is None or isinstance(result, Dropped):
                dropped.append((number, result.reason if result else self.identity))
            elif isinstance(result, str) and not has_text(result):
                dropped.append((number, f"empty after {self.identity}"))
            else:
                kept.append((number, result, fields))
        return replace(records.with_rows(kept, dropped), edits=edits)


def size_change(step: str, old: str, new: str) -> list[tuple[str, str, int]]:
    """The counts for a text that a step has changed."""
    counts = [(step, CHANGED, 1)]
    if shrinkage := len(old) - len(new):
        counts.append((step, REMOVED if shrinkage > 0 else "characters added", abs(shrinkage)))
    return counts


def within_length(least: int, most: float, text: str) -> str | None:
    return text if least <= len(text) <= most else None


def number_or_nan(value: Any) -> float:
    """A value as a float, or else NaN, which meets no comparison."""
    with suppress(TypeError, ValueError, OverflowError):
        return float(value)
    return math.nan


class _OpenBlock:
    """A block with the groups that start in it. The last may still grow from later blocks."""

    def __init__(self, block: Block, records: Records) -> None:
        self.records = records.with_rows([])  # its text is in the groups
        self.block = replace(block, content=self.records)
        self.rows: list[Row] = []
        self.groups: dict[int, list[str]] = {}  # by their first record's number
        self.digest = xxhash.xxh3_128(block.digest)

    def finish(self) -> Block:
        kept = [
            (number, "\n".join(self.groups[number]) if number in self.groups else value, fields)
            for number, value, fields in self.rows
        ]
        # Where the groups start depends on everything before them in the file.
        self.digest.update(repr(list(self.groups)).encode())
        content = self.records.with_rows(kept)
        return replace(self.block, digest=self.digest.digest(), content=content)


@dataclass
class JoinStep:
    """Makes one record of every `size` that have text, with the number and fields of the first.

    Groups are counted from the start of a file, so each file must be read whole and in order.
    Under `validation_key` a group also ends where the side changes, so that no record leaks.
    """

    identity: str
    size: int
    reads_fields = False
    fields = ()
    changes_text = True

    def blocks(self, blocks: Iterable[Block], options: ReadOptions) -> Iterator[Block]:
        for _, own in groupby(blocks, attrgetter("file")):
            yield from self._file(own)

    def _file(self, blocks: Iterable[Block]) -> Iterator[Block]:
        waiting: list[_OpenBlock] = []  # from the block in which the open group starts
        group: list[str] = []
        held_out = False  # the open group's side
        for block in blocks:
            if waiting:
                waiting[0].digest.update(block.digest)
                waiting[0].block.other_faults |= block.other_faults
            records = block.records()
            current = _OpenBlock(block, records)
            for number, value, fields in records.rows():
                if not has_text(value):
                    current.rows.append((number, value, fields))
                elif 0 < len(group) < self.size and held_out == (number in records.held_out):
                    group.append(value)
                else:
                    group = current.groups[number] = [value]
                    current.rows.append((number, None, fields))
                    held_out = number in records.held_out
            waiting.append(current)
            is_open = 0 < len(group) < self.size
            if not is_open or current.groups:
                ready = len(waiting) - is_open
                yield from (done.finish() for done in waiting[:ready])
                del waiting[:ready]
        yield from (done.finish() for done in waiting)


@dataclass(frozen=True)
class Cutoff:
    """Drops a document unless it has fewer tokens than `ratio` times its characters."""

    ratio: float

    @property
    def identity(self) -> str:
        return f"{CUTOFF}:{self.ratio}"

    def keeps(self, texts: Sequence[str], tokens: Ints) -> NDArray[np.bool_]:
        # Dividing is exact where the two sides are equal; multiplying by the ratio is not.
        return tokens / np.fromiter(map(len, texts), np.int64, len(texts)) < self.ratio


@dataclass(frozen=True)
class CutoffStep:
    """A cutoff with a tokenizer of its own. It counts whole documents, with CLS and SEP."""

    identity: str
    cutoff: Cutoff
    tokenizer: Tokenizer
    # An encoder is slow to make and serves one thread. One from before a fork may be in mid-call.
    _idle: dict[int, Encoder] = field(default_factory=dict, init=False, compare=False)
    reads_fields = False
    fields = ()
    changes_text = False

    @classmethod
    def of(cls, cutoff: Cutoff, name: str) -> "CutoffStep":
        """Load the tokenizer. The step's identity holds a hash of its files, not its name."""
        tokenizer = load_tokenizer(name)
        digest = xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode(tokenizer.files, order="sorted"))
        return cls(f"{cutoff.identity}:{digest}", cutoff, tokenizer)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": {}}

    def blocks(self, blocks: Iterable[Block], options: ReadOptions) -> Iterator[Block]:
        return (replace(block, content=partial(self._records, block)) for block in blocks)

    def _records(self, block: Block) -> Records:
        records = block.records()
        judged = np.fromiter(map(has_text, records.values), bool, len(records.values))
        kept = ~judged  # empty and bad records pass, to be counted as what they are
        texts = list(filter(has_text, records.values))
        encoder = self._idle.pop(os.getpid(), None) or Encoder(
            self.tokenizer, allow_special=True, reference=True
        )
        kept[judged] = self.cutoff.keeps(texts, encoder.encode(texts).lengths)
        self._idle[os.getpid()] = encoder
        dropped = [(number, self.identity) for number in compress(records.numbers, ~kept)]
        return records.with_rows(list(compress(records.rows(), kept)), dropped)
