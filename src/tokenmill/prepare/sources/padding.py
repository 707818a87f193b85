"""Ready-made ids that a tokenizer has padded, and the `attention_mask` that shows where."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints

MASK = "attention_mask"
_IDS = "input_ids"


@dataclass(frozen=True)
class PaddedIds:
    """A record's ids without its padding, how many tokens that was, and which are scored."""

    ids: Ints
    padding: int
    scored: NDArray[np.bool_] | None = None  # None if all are

    def __len__(self) -> int:
        return len(self.ids) + self.padding


def mask_name(ids_name: str, beside: Collection[Any] = ()) -> str | None:
    """The name that some ids' mask would have, given the fields beside them.

    `decoder_input_ids` has `decoder_attention_mask`. A plain `attention_mask` belongs to
    `input_ids` if the record has those, so it is never applied to `labels`.
    """
    if _IDS in (name := ids_name.lower()):
        return name.replace(_IDS, MASK)
    return None if _IDS in beside else MASK


def attended(mask: Any, tokens: int) -> NDArray[np.bool_] | None:
    """Which tokens are not padding. None unless the mask has a whole number from 0 for each."""
    try:
        values = np.atleast_1d(mask)
    except ValueError:  # lists of unequal lists
        return None
    if values.shape != (tokens,) or values.dtype.kind not in "biuf":
        return None
    # Some packers number the sequences of a row from 1. Additive masks mean the opposite.
    valid = values.min(initial=0) >= 0 and (values.dtype.kind != "f" or not (values % 1).any())
    return values.astype(bool) if valid else None
