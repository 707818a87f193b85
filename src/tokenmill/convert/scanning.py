"""An import's first pass: check the input, cut it into shards, and learn what its ids are.

The vocabulary has to be known before a shard is committed, and damage is found before a cache is
replaced. What is learnt of a file is kept in the user's cache directory, so a rerun does not read
it again while it is untouched.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from operator import itemgetter
from typing import TypeAlias

import msgspec
import numpy as np
import xxhash

from tokenmill.arrays import Ints, bounds_of
from tokenmill.cache.documents import ORIGINS, Documents
from tokenmill.cache.stored.manifest import checksum
from tokenmill.convert.inputs import (
    ImportOptions,
    InputPosition,
    RawDocuments,
    TokenInput,
    refusal,
)
from tokenmill.option_names import option
from tokenmill.prepare.jobs.executors.base import emit
from tokenmill.prepare.jobs.memos import SourceMemos
from tokenmill.prepare.jobs.progress import ProgressEvent
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.id_rows import documents_of
from tokenmill.prepare.sources.padding import (
    NO_PADDING,
    EdgeRuns,
    edge_runs,
    padding_advice,
)

_MEMO_VERSION = 4  # raise it when a file that is untouched would be read differently
_LIKELY_IDS = 2**24  # no tokenizer comes near it, but bytes read at the wrong width do
_UNWRITTEN = 1024  # zeros at a file's end, as when it was made larger than what was written


class ScannedShard(msgspec.Struct, kw_only=True):
    """The records that become one shard."""

    start: InputPosition
    stop: InputPosition
    file: str = ""
    digest: str = ""
    largest: int = 0
    opened: bool = True  # every document starts with the template's first ids
    closed: bool = True  # every document ends with its last ids
    has_eos: bool = False
    documents: int = 0
    empty: int = 0  # records that give no document
    padding: int = 0  # tokens that were left out
    lone_eos: int = 0  # documents that are nothing but the end token
    edge_runs: list[EdgeRuns] = []

    @property
    def records(self) -> int:
        return self.stop.records - self.start.records

    @property
    def tokens(self) -> int:
        return self.stop.tokens - self.start.tokens


# Takes all the blocks of a shard's documents. The shard is filled in once it has.
ShardUser: TypeAlias = Callable[[TokenInput, ScannedShard, Iterator[Documents]], None]


def _discard(source: TokenInput, shard: ScannedShard, blocks: Iterator[Documents]) -> None:
    for _ in blocks:
        pass


def _with_progress(blocks: Iterator[Documents]) -> Iterator[Documents]:
    for documents in blocks:
        yield documents
        emit(ProgressEvent(documents.tokens.nbytes))


@dataclass(frozen=True, kw_only=True)
class InputScanner:
    """Reads an input, and describes the shards that it will become."""

    format: str
    options: ImportOptions
    shard_tokens: int
    before: tuple[int, ...]
    after: tuple[int, ...]
    pad_id: int | None
    vocab_size: int | None  # None if the ids are to decide it

    def scan(self, source: TokenInput, use: ShardUser = _discard) -> list[ScannedShard]:
        """An input's shards. `use` gets the documents of each that has to be read."""
        memos, shards, start = self.memos(source), [], InputPosition()
        while shard := memos.read(start.records, ScannedShard):
            shards.append(shard)
            start = shard.stop
        for runs in self.cut(source, start):
            shards.append(shard := ScannedShard(start=start, stop=start))
            use(source, shard, _with_progress(self.check(runs, shard)))
            memos.write(start.records, shard)
            start = shard.stop
        for file in source.files:
            with file.open():
                file.check_unchanged()
        return shards

    def memos(self, source: TokenInput) -> SourceMemos:
        return SourceMemos(source.files, [_MEMO_VERSION, self, source.end_token])

    def cut(self, source: TokenInput, start: InputPosition) -> Iterator[Iterator[RawDocuments]]:
        """Each shard's runs, from the start of a shard on. The input alone decides the cuts."""

        def keyed(offset: int) -> Iterator[tuple[tuple[str, int], RawDocuments]]:
            for run in source.read(start):
                shards = (bounds_of(run.lengths)[:-1] + offset) // self.shard_tokens
                firsts = np.flatnonzero(np.diff(shards, prepend=-1)).tolist()
                for first, stop in pairwise([*firsts, len(shards)]):
                    yield (run.file.name, int(shards[first])), run[first:stop]
                offset += len(run.tokens)

        for _, group in groupby(keyed(start.tokens), key=itemgetter(0)):
            yield map(itemgetter(1), group)

    def check(self, runs: Iterator[RawDocuments], shard: ScannedShard) -> Iterator[Documents]:
        """Check each run of a shard, and give its documents. This fills in the empty `shard`."""
        hashes = [xxhash.xxh3_128() for _ in range(3)]
        for run in runs:
            shard.file = run.file.name
            shard.largest = max(shard.largest, self._largest(run))
            found, padding = documents_of(run, self.pad_id, self.options.eos_id)
            found = found.with_column(ORIGINS, found.columns[ORIGINS] + shard.records)
            self._check_written(found, run.file)
            shard.edge_runs += edge_runs(found.tokens, found.lengths, self.options.eos_id)
            bounds = bounds_of(found.lengths)
            shard.opened &= _holds(found, bounds[:-1], self.before, spare=1)
            shard.closed &= _holds(found, bounds[1:] - len(self.after), self.after, spare=0)
            if self.options.eos_id is not None and not shard.has_eos:
                shard.has_eos = self.options.eos_id in run.tokens
            short = found.lengths <= 2  # the token may both open and close a document
            edges = found.tokens[np.stack([bounds[:-1][short], bounds[1:][short] - 1])]
            shard.lone_eos += int(np.count_nonzero((edges == self.options.eos_id).all(axis=0)))
            hashes[0].update(np.ascontiguousarray(run.tokens).data)
            hashes[1].update(np.ascontiguousarray(run.lengths).data)
            for column, values in run.columns.items():
                hashes[2].update((values + shard.tokens if column.kind == "marks" else values).data)
            shard.documents += len(found)
            shard.empty += len(run) - len(np.unique(found.columns[ORIGINS]))
            shard.padding += int(padding.sum())
            shard.stop = shard.stop.after(run)
            yield found
        shard.digest = checksum(b"".join(digest.digest() for digest in hashes))

    def _check_written(self, documents: Documents, file: SourceFile) -> None:
        """Refuse a file whose last part was never written."""
        if self.pad_id == NO_PADDING or not len(documents):
            return
        eos_id, last = self.options.eos_id, documents.tokens[-documents.lengths[-1] :]
        if eos_id and len(last) >= _UNWRITTEN and not last[-_UNWRITTEN:].any():
            problem = "it has a long run of zeros in place of an end token, and may be unfinished"
            raise refusal(file, f"{problem}. {padding_advice(0)}")

    def _largest(self, run: RawDocuments) -> int:
        """The largest id of a run. One outside the vocabulary is refused."""
        least, largest = int(run.tokens.min(initial=0)), int(run.tokens.max(initial=0))
        if least < 0:
            raise refusal(run.file, f"it holds the id {least}, so it is damaged or not tokens")
        if self.vocab_size is None and largest >= _LIKELY_IDS:
            raise refusal(
                run.file,
                f"it holds the id {largest:,}, so it is damaged, or its ids have another type. If "
                f"it is right, pass {option('vocab_size')}",
            )
        if self.vocab_size is not None and largest >= self.vocab_size:
            raise refusal(
                run.file,
                f"it holds the id {largest:,}, but the vocabulary's ids are 0 to "
                f"{self.vocab_size - 1:,}. Check {option('tokenizer')}, {option('vocab_size')} "
                f"and, for raw files, {option('dtype')}",
            )
        return largest


def _holds(documents: Documents, places: Ints, ids: tuple[int, ...], *, spare: int) -> bool:
    """Whether every document has these ids at its place, and `spare` other tokens."""
    return bool((documents.lengths >= len(ids) + spare).all()) and all(
        (documents.tokens[places + step] == id_).all() for step, id_ in enumerate(ids)
    )
