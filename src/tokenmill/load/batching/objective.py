"""`Objective`, the base of what a model learns to predict, and the default one, `CausalLM`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, TypeAlias

from tokenmill.errors import TokenmillError, check_types
from tokenmill.load.batching.rows import IGNORED, RowContext, Rows
from tokenmill.load.packing.sentence_pairs import SentencePairs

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

    def check_context(self, context: RowContext) -> None:
        """Raise if batches would be wrong with these settings. It runs as the loader is made."""
        return

    def isolates(self, context: RowContext) -> bool:
        """Whether documents are isolated under these settings. By default, `isolate_documents`."""
        return bool(self.isolate_documents)

    def packed_length(self, seq_len: int) -> int:
        """How many tokens to pack in a row, so that the model's input has `seq_len`."""
        return seq_len


@dataclass(frozen=True, kw_only=True)
class CausalLM(Objective):
    """Predict each token from those before it.

    Args:
        isolate_documents: Restart positions with each piece of a row, and score no token from
            another document. False gives GPT-2's unbroken rows.
    """

    isolate_documents: bool = True

    def __post_init__(self) -> None:
        check_types(CausalLM, vars(self))

    def __call__(self, rows: Rows) -> Batch:
        labels = rows.labels()
        labels.ravel()[rows.segment_starts] = IGNORED  # nothing comes before them
        return {"input_ids": rows.tokens, "labels": labels}

    def check_context(self, context: RowContext) -> None:
        if context.has_packing(SentencePairs):
            raise TokenmillError(
                "SentencePairs makes an encoder's rows, with token types. "
                "Pass objective=MaskedLM(), or another packing."
            )
