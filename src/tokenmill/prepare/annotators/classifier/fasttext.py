"""A supervised fastText model, run by its own library."""

import os
import struct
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
_HEADER = struct.Struct("<i4xi24xi32xi")  # the magic number, dimensions, kind of model and labels
_MAGIC, _SUPERVISED = 793712314, 3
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
    _check_file(path)
    library = require(
        "fasttext", extra="fasttext", package="fasttext-community", purpose="A fastText model"
    )
    try:
        return library.load_model(str(path))
    except (ValueError, RuntimeError) as error:
        raise TokenmillError(f"fastText cannot read it: {error}") from None


def _check_file(path: Path) -> None:
    """Refuse a file that is cut short, on which the library would crash or give wrong scores."""
    with path.open("rb") as file:
        header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
        magic, width, kind, labels = _HEADER.unpack(header)
        if magic != _MAGIC:
            raise TokenmillError(
                "The file is not a fastText model. To use another kind of model, name its folder."
            )
        size = file.seek(0, os.SEEK_END)

        def ends_with(shape: bytes, floats: int) -> bool:
            file.seek(max(size - 4 * max(floats, 0) - len(shape), 0))
            return floats > 0 and file.read(len(shape)) == shape

        # The output matrix comes last. If that is quantized, the centroids of it or its norms do.
        is_whole = (
            ends_with(struct.pack("<2q", labels, width), labels * width)
            or ends_with(struct.pack("<4i", width, (width + 1) // 2, 2, 2 - width % 2), 256 * width)
            or ends_with(struct.pack("<4i", 1, 1, 1, 1), 256)
        )
    if kind != _SUPERVISED and size >= _HEADER.size:
        raise TokenmillError("It holds word vectors. Name a supervised model, which has labels.")
    if not is_whole:
        raise TokenmillError("The file is cut short or damaged. Copy it again.")
