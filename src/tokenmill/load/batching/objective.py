"""`Objective`: the base of what a model learns to predict."""

from abc import ABC, abstractmethod
from typing import Any, TypeAlias

from tokenmill.load.batching.rows import RowContext, Rows

Batch: TypeAlias = dict[str, Any]


class Objective(ABC):
    """What a model learns to predict. Subclass it, and write `__call__`.

    Attributes:
        isolate_documents (bool): Whether each piece of a row is a segment of its own. Otherwise a
            row's whole text is one. True by default.
        bidirectional (bool): Whether the model attends both ways, and so needs an
            `attention_mask`, and predicts each label at its own place. False by default.
    """

    isolate_documents: bool | None = True
    bidirectional = False

    @abstractmethod
    def __call__(self, rows: Rows) -> Batch:
        """Return `input_ids`, unshifted `labels` with -100 for no target, and any other arrays.

        If those two have the shape of `rows.tokens`, the layout adds positions and boundaries.
        Otherwise the batch is exactly what this returns, with a row of each array for each row.
        """

    def _check(self, context: RowContext) -> None:
        """Refuse a run whose batches would be wrong."""
        return

    def packed_length(self, seq_len: int) -> int:
        """The tokens to pack in a row, so that the model's input has `seq_len`."""
        return seq_len

    def _isolates(self, context: RowContext) -> bool:
        return bool(self.isolate_documents)
