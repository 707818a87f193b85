"""A loader as the data loader of torchtitan's trainer."""

# ruff: noqa: E402
import copy
from dataclasses import dataclass
from typing import Any

from tokenmill.errors import TokenmillError, require
from tokenmill.integrations._requirements import (
    LoaderOrRecipe,
    Phase,
    as_loader,
    for_evaluation,
    require_shifted,
)
from tokenmill.load.batching.objective import Batch
from tokenmill.load.batching.rows import IGNORED
from tokenmill.load.loader import cursor_of

require("torchtitan.components.data.types", package="'torchtitan>=0.4'", purpose="This adapter")

from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.models.deepseek_v3.mtp import get_mtp_token_counts

from tokenmill.integrations._micro_batches import MicroBatches

__all__ = ["DataLoader"]


class DataLoader(MicroBatches, BaseDataLoader):  # type: ignore[misc]
    """Flat micro-batches of whole rows. Give the trainer `DataLoader.Config(loader=...)`.

    A micro-batch keeps its tokens when a stage changes `seq_len`, so it has fewer, longer rows.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):  # type: ignore[misc]
        """torchtitan's `max_num_documents` and `num_mtp_layers`, and these."""

        loader: LoaderOrRecipe
        """A loader with `layout="shifted"`, or a recipe's path."""
        repeat: bool | None = None
        """Start again at the end. Only torchtitan's validator sets it."""

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **others: Any,
    ) -> None:
        # A copy, since the validator builds a data loader from one config for each validation.
        loader = copy.copy(as_loader(config.loader))
        if config.repeat is not None:
            loader = for_evaluation(loader)
        require_shifted(cursor_of(loader).run, "torchtitan")
        self.max_num_documents, self._config = config.max_num_documents, config
        self._longest, self._tokens = max_context_length, num_tokens_per_microbatch
        super().__init__(loader, (dp_rank, dp_world_size), "torchtitan")

    def __next__(self) -> Any:
        try:
            return super().__next__()
        except StopIteration:
            if not self._config.repeat:
                raise
        self.seek(0)
        return super().__next__()

    def _rows(self, phase: Phase) -> int:
        rows, extra = divmod(self._tokens, phase.seq_len)
        if extra or phase.seq_len > self._longest:
            raise TokenmillError(
                f"From step {phase.steps.start:,} the loader has seq_len={phase.seq_len}. That "
                f"must be at most max_context_length, {self._longest}, and divide "
                f"num_tokens_per_microbatch_per_dp_rank, {self._tokens}."
            )
        return rows

    def _convert(self, batch: Batch) -> Any:
        rows = self._as_rows(batch)
        tokens, labels, positions = (rows[k].ravel() for k in ("tokens", "labels", "position_ids"))
        padding = batch["inputs_segmentation"].ravel() == 0
        if (most := self.max_num_documents) is not None:
            documents = int(((positions == 0) & ~padding).sum())
            if documents > most:
                raise TokenmillError(
                    f"A micro-batch of step {self._loader.step - 1:,} holds {documents} documents, "
                    f"and max_num_documents is {most}. Raise it, or use BestFit(max_pieces=...)."
                )
        layers = self._config.num_mtp_layers
        scored, routed = get_mtp_token_counts(
            target_mask=labels != IGNORED,
            positions=positions,
            padding_mask=padding,
            num_mtp_layers=layers,
        )
        return TokenizedTrainingMicrobatch(
            input=tokens,
            labels=labels,
            positions=positions,
            padding_mask=padding,
            loss_token_counts=scored if layers else scored[0],
            routing_token_counts=routed,
        )
