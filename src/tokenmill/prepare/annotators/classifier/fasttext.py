"""A supervised fastText model, run by its own library."""

from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from tokenmill.errors import TokenmillError, naming, require
from tokenmill.prepare.annotate.annotator import DocumentBatch
from tokenmill.prepare.annotators.classifier.files import ModelFiles
from tokenmill.prepare.annotators.classifier.model import Model
from tokenmill.prepare.annotators.classifier.ngrams import Floats

LABEL_PREFIX = "__label__"
_MAGIC = (793712314).to_bytes(4, "little")
# By digest. A model can take gigabytes, and forked workers find here the one that they inherit.
_LOADED: WeakValueDictionary[str, Any] = WeakValueDictionary()


class FastTextModel(Model):
    def __init__(self, found: ModelFiles) -> None:
        self._files, self.digest = found, found.digest
        self._loaded = _LOADED[found.digest] = _load(found.path)
        self._columns = {label: number for number, label in enumerate(self._loaded.labels)}
        self.labels = [label.removeprefix(LABEL_PREFIX) for label in self._columns]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_loaded"}

    def scores(self, batch: DocumentBatch) -> Floats:
        scores = np.zeros((len(batch), len(self.labels)))  # it leaves out very unlikely labels
        for row, (labels, probabilities) in zip(scores, self._predict(batch, -1), strict=True):
            row[[self._columns[label] for label in labels]] = probabilities
            if not labels:
                row[:] = np.nan
        return scores

    def likeliest(self, batch: DocumentBatch) -> list[str | None]:
        """Much faster than all the scores, for a model of many languages."""
        found = self._predict(batch, 1)
        return [labels[0].removeprefix(LABEL_PREFIX) if labels else None for labels, _ in found]

    def _predict(self, batch: DocumentBatch, most: int) -> list[tuple[Any, Any]]:
        """The library reads one line, so line breaks become spaces."""
        return [self._loaded.predict(text.replace("\n", " "), most) for text in batch.texts]

    @cached_property
    def _loaded(self) -> Any:
        with naming(f"The model {self._files.name}"):
            inherited = _LOADED.get(self.digest)
            return _load(self._files.here()) if inherited is None else inherited


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise TokenmillError(
                "The file is not a fastText model. To use another kind of model, name its folder."
            )
    library = require(
        "fasttext", extra="fasttext", package="fasttext-community", purpose="A fastText model"
    )
    try:
        loaded = library.load_model(str(path))
        loaded.predict("")  # word vectors cannot
    except (ValueError, RuntimeError) as error:
        raise TokenmillError(f"fastText cannot classify with it: {error}") from None
    return loaded
