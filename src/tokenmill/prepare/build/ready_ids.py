"""The vocabulary of ids that come with no tokenizer."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from tokenmill.prepare.jobs.executors.base import Executor
from tokenmill.prepare.sources.records import Bad, ReadOptions
from tokenmill.prepare.sources.units import Unit
from tokenmill.tokenization.vocabulary import MOST_IDS


def largest_id(units: Sequence[Unit], options: ReadOptions, executor: Executor) -> int:
    """The largest id in the sources, which are read once more to find it."""
    return max(executor.run(partial(_largest_ids, options), units), default=0)


def _largest_ids(options: ReadOptions, unit: Unit) -> Iterator[int]:
    for block in unit.blocks(options):
        rows = [r for r in block.records().values if r is not None and not isinstance(r, Bad)]
        tops = (int(np.max(row)) for row in rows if len(row))
        yield max((top for top in tops if 0 <= top < MOST_IDS), default=0)
