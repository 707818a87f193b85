"""`Classifier`: a model's score or label for each document."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.cache.attributes.reader import stored_attributes
from tokenmill.cache.dataset import Dataset
from tokenmill.errors import TokenmillError, naming, whole_number
from tokenmill.option_names import option, option_name
from tokenmill.prepare.annotate.annotator import AnnotationInputs, BuiltInAnnotator, DocumentBatch
from tokenmill.prepare.annotate.summary import Results, part_of
from tokenmill.prepare.annotators.classifier.fasttext import LABEL_PREFIX, FastTextModel
from tokenmill.prepare.annotators.classifier.files import ModelFiles
from tokenmill.prepare.annotators.classifier.linear import SETTINGS, LinearModel
from tokenmill.prepare.annotators.classifier.model import Model
from tokenmill.prepare.annotators.classifier.transformer import TransformerModel
from tokenmill.storage.folder import Location, StorageOptions
from tokenmill.storage.locations import open_folder

_NAME = "classifier"
_VERSION = 1  # raise it with any change to a score, so that no older work is reused
_NEURAL_SLOWNESS = 64  # the smallest unit is then about a minute's work for a core
_LISTED_LABELS = 5


class Classifier(BuiltInAnnotator):
    """Scores each document with a model, as the attribute `classifier` or under a name of yours.

    A Hugging Face model runs on the GPUs that are there, with one worker for each. No pickle is
    loaded, and no code from a model's repository is run.

    A Hugging Face model's only output goes through a sigmoid, unless the model is set up for
    regression. A fastText model's labels are stored without their prefix. A document gets null if
    the model has no answer for it.

    Args:
        model: A Hugging Face sequence classifier or regressor, as `OWNER/NAME[@REVISION]` or a
            folder; a fastText model, as a file or `OWNER/NAME/FILE`; or a folder or URL from
            `train_classifier`.
        label: Store this label's probability. By default the likeliest label is stored, or the
            value of a model that has only one output.
        max_tokens: Score only the first so many tokens of a text. By default as many as the
            model takes. A fastText model always reads the whole text.
    """

    kind = "Classifier"
    names = (_NAME,)

    def __init__(
        self, model: Location, *, label: str | None = None, max_tokens: int | None = None
    ) -> None:
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            raise TokenmillError(f"A model is named by a path or a Hub name, not {model!r:.60}.")
        if not isinstance(label, str | None):
            raise TokenmillError(f"{option_name('label')} must be a string, not {label!r}.")
        if max_tokens is not None:
            max_tokens = whole_number("max_tokens", max_tokens, least=1)
        self._model, self._label, self._max_tokens = os.fspath(model), label, max_tokens

    def __repr__(self) -> str:
        return f"Classifier({self._model!r})"

    def opened(self, inputs: AnnotationInputs) -> BuiltInAnnotator:
        shown = open_folder(self._model).location if "://" in self._model else self._model
        with naming(f"The model {shown}"):
            model = _open_model(self._model, self._max_tokens, inputs.storage_options)
            for split in inputs.splits:
                model.check(split)
            scoring = _Scoring(model, _column(model, self._label))
        name = inputs.stored_name(_NAME)
        for split in inputs.annotated:
            other = stored_attributes(split.part)[name.lower()].stored.model
            if other and other != scoring.model_record:
                raise TokenmillError(
                    f"{split.location} has {name!r} from the model {other}, and this is "
                    f"{scoring.model_record}, so their scores could not be compared. Use the same "
                    f"model, another name, or {option('overwrite', True)} to score every member."
                )
        return scoring


def _open_model(name: str, max_tokens: int | None, storage_options: StorageOptions) -> Model:
    folder = open_folder(name, storage_options)
    if "://" in name or os.path.isfile(folder.locate(SETTINGS)):
        if folder.read(SETTINGS) is None:
            raise TokenmillError(
                "Only a folder from `train_classifier` can be read from a URL, and there is none "
                "at this one. Download any other model first."
            )
        model = LinearModel.read(folder)
        model.max_tokens = max_tokens or model.max_tokens
        return model
    found = ModelFiles.find(name)
    if found.path.is_dir():
        return TransformerModel(found, max_tokens)
    if max_tokens is not None:
        raise TokenmillError(f"fastText reads the whole text. Leave out {option('max_tokens')}.")
    return FastTextModel(found)


def _column(model: Model, label: str | None) -> int | None:
    """The number of the output to store, or None for the likeliest label."""
    label = model.default_label if label is None else label
    if label is None and model.gives_probabilities:
        return None
    for spelling in [] if label is None else [label, label.removeprefix(LABEL_PREFIX)]:
        if spelling in model.labels:
            return model.labels.index(spelling)
    problem = "It gives several numbers" if label is None else f"It has no label {label!r}"
    listed = ", ".join(map(repr, model.labels[:30])) + (", ..." if len(model.labels) > 30 else "")
    raise TokenmillError(f"{problem}. Pass one of these as {option('label')}: {listed}.")


class _Scoring(BuiltInAnnotator):
    """A `Classifier` whose model has been found and checked."""

    kind, names = Classifier.kind, Classifier.names

    def __init__(self, model: Model, column: int | None) -> None:
        self._model, self._column = model, column
        self.model_record = model.digest
        if column is not None and len(model.labels) > 1:
            self.model_record += f" label={model.labels[column]}"
        if model.max_tokens is not None:
            self.model_record += f" max_tokens={model.max_tokens}"
        if model.is_neural:
            self.uses_gpus, self.slowness = True, _NEURAL_SLOWNESS

    def identity(self, splits: Sequence[Dataset]) -> Any:
        return [_VERSION, self.model_record]

    def compile(self, sample: DocumentBatch) -> None:
        self._model.compile(sample)

    def table(self, batch: DocumentBatch) -> pa.Table:
        if self._column is None:
            return pa.table({_NAME: pa.array(self._model.likeliest(batch), pa.string())})
        scores = self._model.scores(batch)[:, self._column]
        return pa.table({_NAME: pa.array(scores, mask=np.isnan(scores))})

    def summary(self, results: Results) -> str:
        lines = []
        for split in results.splits:
            if split.location not in lines:
                lines.append(split.location)
            describe = _commonest_labels if self._column is None else _range_of_scores
            lines += (f"  {split.split}: {each}" for each in describe(results, split))
        if self._column is None:
            what = "the likeliest label"
        elif self._model.gives_probabilities:
            what = f"the probability of {self._model.labels[self._column]!r}"
        else:
            what = "the value"
        lines.append(f"{results.in_sql(_NAME)} is {what}, from the model {self._model.digest}.")
        if limit := self._model.max_tokens:
            lines.append(f"A text of more than {limit:,} of its tokens was truncated to that many.")
        return "\n".join(lines)


def _range_of_scores(results: Results, split: Dataset) -> list[str]:
    count, total, least, most = 0, 0.0, np.inf, -np.inf
    for block in results.blocks(split, [_NAME]):
        scores = np.asarray(block[_NAME].drop_null(), np.float64)
        count, total = count + len(scores), total + scores.sum()
        least, most = scores.min(initial=least), scores.max(initial=most)
    line = f"scored {part_of(count, split.num_documents, 'documents')}"
    return [f"{line}: from {least:.3g} to {most:.3g}, mean {total / count:.3g}" if count else line]


def _commonest_labels(results: Results, split: Dataset) -> list[str]:
    counts = Counter[str]()
    for block in results.blocks(split, [_NAME]):
        found = block[_NAME].drop_null().value_counts().to_pylist()
        counts.update({each["values"]: each["counts"] for each in found})
    return [
        f"{label}: {part_of(count, split.num_documents, 'documents')}"
        for label, count in counts.most_common(_LISTED_LABELS)
    ]
