"""What `Classifier` needs of any kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from tokenmill.cache.dataset import Dataset
from tokenmill.prepare.annotate.annotator import DocumentBatch
from tokenmill.prepare.annotators.classifier.ngrams import Floats


class Model(ABC):
    """A model whose files have been found and checked. Each worker gets a copy."""

    digest: str  # of the files that decide its scores
    labels: Sequence[str]  # one for each output
    default_label: str | None = None  # None stands for the likeliest
    gives_probabilities = True  # a regressor gives values
    max_tokens: int | None = None  # it reads no further into a text
    is_neural = False  # slow, and faster on a GPU

    def check(self, split: Dataset) -> None:
        """Refuse a cache that it cannot score."""
        _ = split.tokenizer

    def compile(self, sample: DocumentBatch) -> None:
        """Call the kernels that `scores` needs, without loading anything large."""
        _ = sample.utf8

    @abstractmethod
    def scores(self, batch: DocumentBatch) -> Floats:
        """A row for each document, and a column for each label. NaN where it has no answer."""

    def likeliest(self, batch: DocumentBatch) -> list[str | None]:
        """Each document's likeliest label."""
        scores = self.scores(batch)
        best = np.where(np.isnan(scores).any(axis=1), -1, scores.argmax(axis=1))
        return [None if number < 0 else self.labels[number] for number in best.tolist()]


def sigmoid(outputs: Floats) -> Floats:
    with np.errstate(over="ignore"):
        probabilities: Floats = 1 / (1 + np.exp(-outputs))
    return probabilities


def softmax(outputs: Floats) -> Floats:
    powers = np.exp(outputs - outputs.max(axis=1, keepdims=True))
    shares: Floats = powers / powers.sum(axis=1, keepdims=True)
    return shares
