"""The model that `train_classifier` makes, and its folder. It scores token ids, with no decoding.

classifier.json    its settings, its bias and the checksum of its weights; written last
weights.npy        float32, with a row for each id and bucket, and a column for each output
"""

import io
from typing import Annotated, Literal, TypeAlias

import msgspec
import numpy as np

from tokenmill.arrays import Ints, Tokens
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.stored.manifest import checksum
from tokenmill.errors import TokenmillError
from tokenmill.prepare.annotate.annotator import DocumentBatch
from tokenmill.prepare.annotators.classifier.model import Model, sigmoid, softmax
from tokenmill.prepare.annotators.classifier.ngrams import (
    Floats,
    Hashing,
    Weights,
    mean_rows,
    text_spans,
)
from tokenmill.storage.folder import Folder
from tokenmill.tokenization.agreement import Signature, are_equal, signature
from tokenmill.tokenization.vocabulary import Vocabulary

SETTINGS, WEIGHTS = "classifier.json", "weights.npy"
# True or false has one output for its two labels.
Kind: TypeAlias = Literal["boolean", "number", "class"]


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """All of a linear model but its weights."""

    version: Literal[1] = 1
    expression: str  # that it learnt
    kind: Kind
    labels: list[str]
    vocabulary: tuple[Annotated[int, msgspec.Meta(ge=1)], str | None, int | None]  # a `Signature`
    order: Annotated[int, msgspec.Meta(ge=1, le=8)]
    bits: Annotated[int, msgspec.Meta(ge=1, le=30)]
    max_tokens: Annotated[int, msgspec.Meta(ge=1)] | None
    bias: list[float]
    weights_checksum: str = ""

    @property
    def hashing(self) -> Hashing:
        return Hashing(self.vocabulary[0], self.order, self.bits)


class LinearModel(Model):
    def __init__(self, settings: Settings, weights: Weights) -> None:
        self.settings, self._weights = settings, weights
        weights.flags.writeable = False  # so that workers share one copy
        self.digest = checksum(msgspec.json.encode(settings))
        self.labels, self.max_tokens = settings.labels, settings.max_tokens
        self.default_label = None if settings.kind == "class" else settings.labels[-1]
        self.gives_probabilities = settings.kind != "number"

    @classmethod
    def read(cls, folder: Folder) -> "LinearModel":
        try:
            settings = msgspec.json.decode(folder.read(SETTINGS) or b"", type=Settings)
            data = folder.read(WEIGHTS) or b""
            if checksum(data) != settings.weights_checksum:
                raise ValueError(f"{WEIGHTS} does not match its checksum")
            weights = np.load(io.BytesIO(data), allow_pickle=False)
            outputs = len(settings.labels) - (settings.kind == "boolean")
            wanted = (settings.hashing.rows, outputs), np.float32, outputs
            if (weights.shape, weights.dtype, len(settings.bias)) != wanted:
                raise ValueError(f"{WEIGHTS} does not fit {SETTINGS}")
        except (msgspec.DecodeError, ValueError) as error:
            raise TokenmillError(
                f"It is damaged, or a newer tokenmill made it: {error}. Copy it or train it again."
            ) from None
        return cls(settings, weights)

    def write(self, folder: Folder) -> None:
        np.save(file := io.BytesIO(), self._weights)
        data = file.getvalue()
        settings = msgspec.structs.replace(self.settings, weights_checksum=checksum(data))
        folder.delete([SETTINGS])
        folder.write(WEIGHTS, data)
        folder.write(SETTINGS, msgspec.json.format(msgspec.json.encode(settings)))
        folder.delete([])  # removes what is temporary

    def check(self, split: Dataset) -> None:
        ours, theirs = self.settings.vocabulary, vocabulary_of(split)
        if not are_equal(ours, theirs):
            raise TokenmillError(
                f"It was trained on another vocabulary than that of {split.location} (of "
                f"{ours[0]:,} and {theirs[0]:,} ids), so the same ids are other tokens. Train it "
                "on a cache that has the same tokenizer."
            )

    def compile(self, sample: DocumentBatch) -> None:
        self.scores(sample)

    def scores(self, batch: DocumentBatch) -> Floats:
        return self.scores_of(batch.tokens, batch.lengths, batch.split.vocabulary)

    def scores_of(self, tokens: Tokens, lengths: Ints, vocabulary: Vocabulary) -> Floats:
        settings = self.settings
        starts, ends = text_spans(tokens, lengths, vocabulary, self.max_tokens)
        outputs = mean_rows(tokens, starts, ends, settings.hashing, self._weights)
        outputs += np.array(settings.bias)
        if settings.kind == "boolean":
            return sigmoid(np.hstack([-outputs, outputs]))
        return softmax(outputs) if settings.kind == "class" else outputs


def vocabulary_of(split: Dataset) -> Signature:
    """A cache whose tokenizer was attached later has that tokenizer's vocabulary."""
    is_attached = split.vocabulary.kind and not split.vocabulary.digest
    return signature(split.tokenizer.vocabulary if is_attached else split.vocabulary)
