"""A rewrite's workers, and writing shards that survive a kill."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tokenmill.cache.documents import Documents
from tokenmill.cache.draft import Draft
from tokenmill.cache.manifest import checksum, to_json
from tokenmill.cache.reader import Cache
from tokenmill.cache.receipts import Receipt
from tokenmill.cache.writer import ShardWriter
from tokenmill.prepare.jobs.executors.base import Executor
from tokenmill.prepare.jobs.progress import Advance, Progress
from tokenmill.prepare.rewrite.reading import Reader
from tokenmill.prepare.rewrite.spill import Spill

T = TypeVar("T")
# Gives the documents for a stretch of a split's tokens, and counts what it leaves out.
Filler: TypeAlias = Callable[[int, int, Counter[str]], Iterable[Documents]]


class Output(NamedTuple):
    """One split to write: a shard for each `shard_tokens` of `source`."""

    source: Cache
    fill: Filler


@dataclass(frozen=True, kw_only=True)
class Workshop:
    """A rewrite under way."""

    draft: Draft
    spill: Spill
    executor: Executor
    shard_tokens: int
    show: bool

    def progress(self, label: str, total_bytes: int) -> Progress:
        return Progress(label, total_bytes, show=self.show)

    def map(self, function: Callable[[Any], T], tasks: Iterable[Any]) -> Iterator[T]:
        """The function's result for each task, in any order."""
        return self.executor.run(partial(_once, function), tasks)

    def stretches(self, cache: Cache) -> list[tuple[int, int]]:
        starts = range(0, cache.num_tokens, self.shard_tokens)
        return [(start, min(start + self.shard_tokens, cache.num_tokens)) for start in starts]

    def write(self, label: str, draft: Draft, outputs: Sequence[Output]) -> list[Receipt]:
        """Write the shards that the draft does not have yet. Return the receipts of all."""
        salt, width = checksum(to_json(draft.plan)), draft.plan.vocabulary.dtype.itemsize
        tasks = {
            checksum(to_json([salt, output.source.split, start, stop])): (number, start, stop)
            for number, output in enumerate(outputs)
            for start, stop in self.stretches(output.source)
        }
        sizes = {key: (stop - start) * width for key, (_, start, stop) in tasks.items()}
        receipts = {key: receipt for key in tasks if (receipt := draft.receipt(key))}
        missing = [(key, *task) for key, task in tasks.items() if key not in receipts]
        with self.progress(label, sum(sizes.values())) as progress:
            for key in receipts:
                progress.update(Advance(key, sizes[key], 0, sizes[key]))
            for receipt in self.map(partial(_write_shard, draft, outputs), missing):
                receipts[receipt.key] = receipt
                progress.update(Advance(receipt.key, sizes[receipt.key], receipt.tokens))
        return [receipts[key] for key in tasks]


def copied(cache: Cache, seq_len: int | None = None) -> Output:
    return Output(cache, partial(_copy, cache, seq_len))


def _once(function: Callable[[Any], T], task: Any) -> list[T]:
    return [function(task)]


def _write_shard(
    draft: Draft, outputs: Sequence[Output], task: tuple[str, int, int, int]
) -> Receipt:
    key, number, start, stop = task
    split, dropped = outputs[number].source.split, Counter[str]()
    with ShardWriter(draft.folder, split, draft.plan.vocabulary.dtype) as writer:
        for documents in outputs[number].fill(start, stop, dropped):
            writer.add(documents)
        shard = writer.commit()
    receipt = Receipt(key=key, shards={split: shard} if shard else {}, dropped=dict(+dropped))
    draft.commit(receipt)
    return receipt


def _copy(
    cache: Cache, seq_len: int | None, start: int, stop: int, _: Counter[str]
) -> Iterator[Documents]:
    return (batch.documents for batch in Reader(cache, seq_len).batches(start, stop))
