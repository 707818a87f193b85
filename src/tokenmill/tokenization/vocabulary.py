"""What a cache knows about its ids without loading a tokenizer."""

import msgspec
import numpy as np

MOST_IDS = 2**31  # the `shifted` layout holds ids as int32


class Vocabulary(msgspec.Struct, frozen=True, kw_only=True):
    """The part of the manifest that describes the ids. Imported ids may have only a size."""

    size: int  # one more than the largest id
    kind: str | None = None  # the library that reads the stored tokenizer; None without one
    digest: str | None = None  # of the table from id to token
    before: tuple[int, ...] = ()  # ids at the start of every document
    after: tuple[int, ...] = ()  # ids at the end of every document
    bos_id: int | None = None
    eos_id: int | None = None
    pad_id: int | None = None
    cls_id: int | None = None
    sep_id: int | None = None
    mask_id: int | None = None
    unk_id: int | None = None
    special_ids: tuple[int, ...] = ()

    @property
    def padding(self) -> int:
        """The id that pads rows: the tokenizer's own, or else its end token, or else 0."""
        return next(token for token in (self.pad_id, self.eos_id, 0) if token is not None)

    @property
    def dtype(self) -> np.dtype[np.uint16] | np.dtype[np.uint32]:
        return np.dtype("<u2") if self.size <= 2**16 else np.dtype("<u4")
