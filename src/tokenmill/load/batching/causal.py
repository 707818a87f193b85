"""Next-token prediction."""

from dataclasses import dataclass

from tokenmill.arrays import Ints
from tokenmill.errors import TokenmillError
from tokenmill.load.batching.objective import IGNORED, Batch, Labeller, Objective, Setting
from tokenmill.load.batching.rows import Rows
from tokenmill.load.packing.sentence_pairs import SentencePairs


@dataclass(frozen=True, kw_only=True)
class CausalLM(Objective):
    """Predict each token from those before it.

    Args:
        isolate_documents: Restart positions with each piece of a row, and score no token from
            another document. False gives GPT-2's unbroken rows.
    """

    isolate_documents: bool = True

    def _prepare(self, setting: Setting) -> Labeller:
        if isinstance(setting.packing, SentencePairs):
            raise TokenmillError(
                "SentencePairs makes an encoder's rows, with token types. "
                "Pass objective=MaskedLM(), or another packing."
            )
        return _NextToken(self.isolate_documents)


class _NextToken(Labeller):
    def __init__(self, isolated: bool) -> None:
        self.isolated = isolated

    def label(self, rows: Rows, inputs: Ints, labels: Ints) -> Batch:
        inputs[:] = rows.tokens
        labels[:] = inputs
        labels.ravel()[rows.unscored] = IGNORED
        return {}
