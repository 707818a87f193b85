"""What every objective provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.load.batching.rows import Rows
from tokenmill.load.packing.packer import Packing
from tokenmill.tokenization.vocabulary import Vocabulary

IGNORED = -100

Batch: TypeAlias = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What an objective may depend on."""

    packing: Packing
    layout: str
    seed: int
    vocabulary: Vocabulary
    word_starts: Callable[[], NDArray[np.bool_]]  # loads the tokenizer


class Labeller(ABC):
    """An objective that is ready for one run."""

    isolated: bool  # each piece attends only to itself
    bidirectional = False
    token_types = False

    @abstractmethod
    def label(self, rows: Rows, inputs: Ints, labels: Ints) -> Batch:
        """Fill in the inputs and the unshifted labels. Returns any further arrays of the batch."""


class Objective(ABC):
    """What a model learns to predict, with its options."""

    @abstractmethod
    def _prepare(self, setting: Setting) -> Labeller:
        """Refuses a setting in which the batches would be wrong."""
