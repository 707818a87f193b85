"""Next-token prediction."""

from dataclasses import dataclass

from tokenmill.errors import TokenmillError, check_types
from tokenmill.load.batching.objective import Batch, Objective
from tokenmill.load.batching.rows import IGNORED, RowContext, Rows
from tokenmill.load.packing.sentence_pairs import SentencePairs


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
        labels.ravel()[rows._slice.segment_starts] = IGNORED  # nothing comes before them
        return {"input_ids": rows.tokens, "labels": labels}

    def _check(self, context: RowContext) -> None:
        if context.has_packing(SentencePairs):
            raise TokenmillError(
                "SentencePairs makes an encoder's rows, with token types. "
                "Pass objective=MaskedLM(), or another packing."
            )
