"""From records to documents: tokenize or check ids, and account for each record that is dropped."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenmill.cache.documents import Documents
from tokenmill.prepare.cleaning.pipeline import Cutoff
from tokenmill.prepare.cleaning.step import dropped_from
from tokenmill.prepare.sources.records import Bad, Block
from tokenmill.tokenization.encoder import Encoder
from tokenmill.tokenization.tokenizer import Tokenizer
from tokenmill.tokenization.vocabulary import Vocabulary

BAD = "bad record"


class Drop(NamedTuple):
    record: int
    reason: str
    problem: str | None = None  # what is wrong with a bad record


class Converted(NamedTuple):
    documents: Documents
    held_out: NDArray[np.bool_]  # for each document: does it go to the validation split?
    drops: list[Drop]  # in source order


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """The settings that decide what a record becomes."""

    vocabulary: Vocabulary
    tokenizer: Tokenizer | None
    ids: bool = False
    allow_special: bool = False
    line_ends: bool = False
    validation_fraction: float = 0.0
    cutoff: Cutoff | None = None


class Converter:
    def __init__(self, conversion: Conversion, *, reference: bool, parallel: bool) -> None:
        self._conversion = conversion
        self._encoder = None
        if conversion.tokenizer and not conversion.ids:
            self._encoder = Encoder(
                conversion.tokenizer,
                allow_special=conversion.allow_special,
                reference=reference,
                parallel=parallel,
            )

    def convert(self, blocks: Sequence[Block], first_record: int = 0) -> Converted:
        """Convert some blocks, numbering their records from `first_record`."""
        values, numbers, drops = self._usable(blocks, first_record)
        origins = np.array(numbers, np.int64)
        if self._encoder:
            encoded = self._encoder.encode(values, line_ends=self._conversion.line_ends)
            documents = Documents(
                tokens=encoded.tokens,
                lengths=encoded.lengths,
                origins=origins,
                line_ends=encoded.line_ends,
            )
        else:
            documents = self._wrap(values, origins)
        vocabulary = self._conversion.vocabulary
        own_tokens = documents.lengths - len(vocabulary.before) - len(vocabulary.after)
        kept = own_tokens > 0
        drops += [Drop(record, "no tokens") for record in origins[~kept].tolist()]
        if cutoff := self._conversion.cutoff:
            cut = ~cutoff.keeps(values, own_tokens)
            drops += [Drop(record, cutoff.identity) for record in origins[cut].tolist()]
            kept &= ~cut
        return Converted(
            documents.where(kept), self._held_out(values)[kept], sorted(drops, key=itemgetter(0))
        )

    def _usable(
        self, blocks: Sequence[Block], first: int
    ) -> tuple[list[Any], list[int], list[Drop]]:
        values, numbers, drops = [], [], []
        for block in blocks:
            records = block.records()
            for number, found in zip(records.numbers, records.values, strict=True):
                value = self._checked_ids(found) if self._conversion.ids else found
                if isinstance(value, Bad):
                    drops.append(Drop(first + number, BAD, value.problem))
                elif value is None or not len(value) or (type(value) is str and value.isspace()):
                    drops.append(Drop(first + number, "empty"))
                else:
                    values.append(value)
                    numbers.append(first + number)
            drops += [Drop(first + number, reason) for number, reason in dropped_from(records)]
            drops += [Drop(first, "not text, in an archive")] * records.passed_over
            first += block.count
        return values, numbers, drops

    def _checked_ids(self, value: Any) -> Any:
        if value is None or isinstance(value, Bad) or not len(value):
            return value
        ids, size = np.asarray(value), self._conversion.vocabulary.size
        if ids.min() >= 0 and ids.max() < size:
            return ids.astype(self._conversion.vocabulary.dtype)
        wrong = next(int(i) for i in value if not 0 <= i < size)
        return Bad(
            f"id {wrong} is outside the vocabulary, whose ids are 0 to {size - 1}; "
            "check --tokenizer or --vocab-size"
        )

    def _wrap(self, rows: list[Any], origins: Any) -> Documents:
        vocabulary = self._conversion.vocabulary
        before, after = (
            np.array(ids, vocabulary.dtype) for ids in (vocabulary.before, vocabulary.after)
        )
        parts = [part for row in rows for part in (before, row, after)]
        return Documents(
            tokens=np.concatenate([before[:0], *parts]),
            lengths=np.array([len(row) for row in rows], np.int64) + len(before) + len(after),
            origins=origins,
        )

    def _held_out(self, values: list[Any]) -> NDArray[np.bool_]:
        """Chosen by a hash of the text, so that copies of a document land on one side."""
        if not (fraction := self._conversion.validation_fraction):
            return np.zeros(len(values), bool)
        contents = (
            v.astype("<u4").tobytes() if self._conversion.ids else v.encode() for v in values
        )
        hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, contents), np.uint64, len(values))
        return hashes < np.uint64(int(fraction * 2**64))
