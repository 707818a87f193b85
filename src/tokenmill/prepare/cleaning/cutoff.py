"""Dropping the documents that a tokenizer compresses badly."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.prepare.cleaning.step import has_text
from tokenmill.prepare.sources.records import Block, ReadOptions, Records
from tokenmill.tokenization.encoder import Encoder
from tokenmill.tokenization.loading import load_tokenizer
from tokenmill.tokenization.tokenizer import Tokenizer

CUTOFF = "tokens-per-character"


@dataclass(frozen=True)
class Cutoff:
    """Drops a document unless it has fewer tokens than `ratio` times its characters."""

    ratio: float

    @property
    def identity(self) -> str:
        return f"{CUTOFF}:{self.ratio}"

    def keeps(self, texts: list[str], tokens: Ints) -> NDArray[np.bool_]:
        # Dividing is exact where the two sides are equal; multiplying by the ratio is not.
        return tokens / np.fromiter(map(len, texts), np.int64, len(texts)) < self.ratio


@dataclass(frozen=True)
class CutoffStep:
    """A cutoff with a tokenizer of its own. It counts whole documents, with CLS and SEP."""

    identity: str
    cutoff: Cutoff
    tokenizer: Tokenizer
    # An encoder is slow to make and serves one thread. One from before a fork may be in mid-call.
    _idle: dict[int, Encoder] = field(default_factory=dict, init=False, compare=False)
    reads_fields = False

    @classmethod
    def of(cls, cutoff: Cutoff, name: str) -> "CutoffStep":
        """A cache knows the tokenizer by its content, as a folder may move or be trained again."""
        tokenizer = load_tokenizer(name)
        digest = xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode(tokenizer.files, order="sorted"))
        return cls(f"{cutoff.identity}:{digest}", cutoff, tokenizer)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": {}}

    def blocks(self, blocks: Iterable[Block], options: ReadOptions) -> Iterator[Block]:
        return (replace(block, content=partial(self._records, block)) for block in blocks)

    def _records(self, block: Block) -> Records:
        records = block.records()
        judged = np.fromiter(map(has_text, records.values), bool, len(records.values))
        kept = ~judged  # empty and bad records pass, to be counted as what they are
        texts = list(filter(has_text, records.values))
        encoder = self._idle.pop(os.getpid(), None) or Encoder(
            self.tokenizer, allow_special=True, reference=True
        )
        kept[judged] = self.cutoff.keeps(texts, encoder.encode(texts).lengths)
        self._idle[os.getpid()] = encoder
        dropped = [(number, self.identity) for number in compress(records.numbers, ~kept)]
        return records.with_rows(list(compress(records.rows(), kept)), dropped)
