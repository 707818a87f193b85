"""Sort keys: the terms of `by` and `join`, turned into bytes that compare as the documents do.

No term's bytes begin with another value's, so a key is its terms' bytes one after another. The
document's number comes last, which makes every key distinct and keeps equal ones in order.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.cache.dataset import Dataset
from tokenmill.prepare.jobs.reading import NumberedDocuments
from tokenmill.prepare.reorder.scores import DocumentScorer, Scores

# Gives the bytes of an expression for some ascending documents, and whether each one's is null.
Evaluator: TypeAlias = Callable[[Ints], tuple[pa.Array, NDArray[np.bool_]]]

_SIGN = np.uint64(2**63)


class Term(NamedTuple):
    """One of the things that documents are sorted by."""

    text: str  # an SQL expression, or the name of a score
    descending: bool = False
    nulls_first: bool = False
    is_score: bool = False


@dataclass(frozen=True, kw_only=True)
class SortKeys:
    """Gives the keys of one split's documents, or rows."""

    source: Dataset
    terms: Sequence[Term]
    expressions: Mapping[Term, Evaluator]
    scorers: Mapping[str, DocumentScorer]
    grouping: int  # how many of the first terms say which group a document is in
    seq_len: int | None

    @property
    def encoding(self) -> str:
        """A name for the way in which keys are written, so that no spill mixes two."""
        return f"duckdb-{version('duckdb')}" if self.expressions else "scores"

    def __call__(self, batch: NumberedDocuments) -> pa.Table:
        """Each document's `key`. With groups, also its `group`, which the key begins with."""
        owners = numbers = batch.first + np.arange(len(batch.documents))
        if self.seq_len and self.expressions:
            owners = self.source.store.documents_at(numbers * self.seq_len)
        parts, alone = [], np.zeros(len(numbers), bool)
        for place, term in enumerate(self.terms):
            if term.is_score:
                scores = self.scorers[term.text](batch)
                parts.append(_as_bytes(_ordered_bits(-scores if term.descending else scores)))
                continue
            values, is_null = self.expressions[term](owners)
            parts.append(values)
            if place < self.grouping:
                alone |= is_null
        if self.seq_len:  # anywhere but last, a short row would shift all the rows after it
            parts.insert(0, _as_bytes(batch.documents.lengths < self.seq_len))
        keys = _concatenated([*parts, _as_bytes(numbers)])
        if not self.grouping:
            return pa.table({"key": keys})
        import pyarrow.compute as pc

        groups = pc.if_else(alone, keys, _concatenated(parts[: self.grouping]))
        return pa.table({"key": keys, "group": groups})


def quoted(name: str) -> str:
    """An attribute's name as SQL."""
    return '"{}"'.format(name.replace('"', '""'))


def key_order(keys: pa.ChunkedArray) -> Ints:
    """The indices that sort some keys. Equal ones keep their order."""
    import pyarrow.compute as pc  # slow to import, and other commands do without it

    order: Ints = pc.sort_indices(keys).to_numpy().view(np.int64)
    return order


def _ordered_bits(scores: Scores) -> NDArray[np.uint64]:
    """Whole numbers in the order of some floats."""
    bits = (scores + 0.0).view(np.uint64)  # the sum turns -0.0 into 0.0
    return np.where(bits >= _SIGN, ~bits, bits | _SIGN)


def _as_bytes(numbers: NDArray[np.generic]) -> pa.Array:
    """Whole numbers from 0 up, each as eight bytes with the highest first."""
    buffers = np.arange(len(numbers) + 1) * 8, numbers.astype(">u8")
    return pa.Array.from_buffers(
        pa.large_binary(), len(numbers), [None, *map(pa.py_buffer, buffers)]
    )


def _concatenated(parts: Sequence[pa.Array]) -> pa.Array:
    import pyarrow.compute as pc

    return pc.binary_join_element_wise(*parts, pa.scalar(b"", pa.large_binary()))
