"""The vocabulary of ids that come with no tokenizer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tokenmill.errors import TokenmillError, whole_number
from tokenmill.prepare.jobs.executors.base import Executor
from tokenmill.prepare.sources.records import Bad, ReadOptions
from tokenmill.prepare.sources.units import Unit
from tokenmill.tokenization.vocabulary import MOST_IDS, Vocabulary


def bare_vocabulary(
    size: int | None, units: Sequence[Unit], options: ReadOptions, executor: Executor
) -> Vocabulary:
    """Without a size, the sources are read once more to find their largest id."""
    if size is None:
        size = max(executor.run(_LargestIds(options), units), default=0) + 1
    if whole_number("vocab_size", size, least=1) > MOST_IDS:
        raise TokenmillError(f"vocab_size must be at most {MOST_IDS:,}, not {size:,}.")
    return Vocabulary(size=int(size))


@dataclass(frozen=True)
class _LargestIds:
    options: ReadOptions

    def __call__(self, unit: Unit) -> Iterator[int]:
        for block in unit.blocks(self.options):
            rows = [r for r in block.records().values if r is not None and not isinstance(r, Bad)]
            tops = (int(np.max(row)) for row in rows if len(row))
            yield max((top for top in tops if 0 <= top < MOST_IDS), default=0)
