"""A seeded sample of a source's texts, taken in one pass and in bounded memory."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import xxhash

from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.prepare.cleaning.drops import count_drops, usable_records
from tokenmill.prepare.cleaning.pipeline import Cleaning
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.records import ReadOptions
from tokenmill.prepare.sources.units import FileRange

_LONGEST = 100_000  # characters taken from one document, so that none fills the sample
_ENTRY_BYTES = 16  # charged for each text, so that very short ones cannot fill memory


def read_texts(
    files: Sequence[SourceFile], options: ReadOptions, cleaning: Cleaning, dropped: Counter[str]
) -> Iterator[str]:
    """Every usable text. The other records are counted in `dropped`."""
    for file in files:
        first = 1
        for block in cleaning.blocks(FileRange(file, 0, None, file.size).blocks(options), options):
            texts, _, _, drops, *_ = usable_records([block], first)
            if not options.skip and (bad := next((drop for drop in drops if drop.problem), None)):
                raise TokenmillError(
                    f"{file.location}, {block.noun} {bad.record}: {bad.problem}. Repair it, or "
                    f"pass {option('on_error', 'skip')} to leave out bad records."
                )
            dropped.update(count_drops(drops))
            yield from texts
            first += block.count


def sample_texts(texts: Iterable[str], *, size: int, seed: int) -> list[str]:
    """The distinct texts with the lowest hashes, up to about `size` bytes, in that order.

    So the sample depends neither on the order of the texts nor on the files that hold them.
    """
    heap: list[int] = []  # negated, to have the highest on top
    kept: dict[int, bytes] = {}
    total, limit = 0, 2**64
    for text in texts:
        data = text[:_LONGEST].encode()
        key = xxhash.xxh3_64_intdigest(data, seed % 2**64)
        if key >= limit or key in kept:
            continue
        heapq.heappush(heap, -key)
        kept[key] = data
        total += len(data) + _ENTRY_BYTES
        while total > size and len(heap) > 2:
            limit = -heapq.heappop(heap)
            total -= len(kept.pop(limit)) + _ENTRY_BYTES
    return [kept.pop(key).decode() for key in sorted(kept)]
