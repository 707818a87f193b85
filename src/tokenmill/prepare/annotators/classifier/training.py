"""`train_classifier`: from a view and an expression to a linear model's folder."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.cache.cache import CacheSource, open_dataset
from tokenmill.cache.dataset import Dataset
from tokenmill.errors import TokenmillError, checks_keywords, whole_number
from tokenmill.option_names import option
from tokenmill.prepare.annotate.annotator import without_copies
from tokenmill.prepare.annotators.classifier.examples import Examples, draw_examples, read_documents
from tokenmill.prepare.annotators.classifier.fitting import Fitter
from tokenmill.prepare.annotators.classifier.linear import (
    SETTINGS,
    WEIGHTS,
    LinearModel,
    Settings,
    vocabulary_of,
)
from tokenmill.prepare.annotators.classifier.ngrams import Floats, Hashing
from tokenmill.prepare.annotators.classifier.spellings import spellings_of
from tokenmill.prepare.jobs.options import JobOptions
from tokenmill.randomness import key_for, mix
from tokenmill.storage.folder import UNFINISHED, Folder, Location, StorageOptions
from tokenmill.storage.locations import open_folder

_LEAST_TEXTS = 20
_ASIDE_EVERY = 10  # one text in so many is held out, and another chooses the settings
_NGRAM_BITS = 40  # of ids in the longest n-gram: two of a large vocabulary, and four bytes
_LEAST_BITS, _MOST_BITS, _ALL_WEIGHTS_BITS = 16, 20, 24


@dataclass(frozen=True, kw_only=True)
class ClassifierReport:
    """What `train_classifier` made. Its figures are from held-out documents, or None if undefined.

    `auc` and `accuracy` are for true or false and for classes, and the last two for a number.
    """

    folder: str
    digest: str
    labels: list[str]
    documents: int  # trained on
    held_out_documents: int
    left_out: dict[str, int]  # the view's other documents, by reason
    auc: float | None = None  # for classes, the mean of each one's against the rest
    accuracy: float | None = None
    correlation: float | None = None  # Pearson's
    rmse: float | None = None  # the root of the mean squared error


@checks_keywords
def train_classifier(
    cache: CacheSource,
    expression: str,
    out: Location,
    *,
    max_tokens: int | None = None,
    sample_tokens: int = 50_000_000,
    seed: int = 0,
    split: str | None = None,
    where: str | None = None,
    attributes_dir: Location | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
    progress: bool = True,
) -> ClassifierReport:
    """Train a linear model over a cache's token ids, with which `Classifier` scores documents.

    It needs no tuning, and the same documents and seed give the same model.

    Some documents are set aside to choose the learning rate, the number of epochs, and whether
    tokens that are spelt alike learn from each other. A document of more than 4,096 tokens is
    learnt from 16 evenly spaced pieces of 256. A view's repeats count once.

    Each token id has a weight, and each pair of neighbouring ids is hashed to another. A small
    vocabulary, such as `bytes`, adds runs of up to four ids. The folder holds `classifier.json` and
    `weights.npy`, a plain array of at most about 5 MB, or 60 MB for 24 classes.

    Args:
        cache: A cache, a view or a union.
        expression: What to learn, in SQL over the attributes: true or false, a number, or a
            string that names a class. Documents for which it is null are left out.
        out: A folder or URL for the model.
        max_tokens: Judge a document by its first so many tokens, in training and in scoring. Use
            it to imitate a model that read no further. By default all of it counts.
        sample_tokens: About how many tokens to sample. It bounds the memory and the training time.
        seed: Chooses the sample, the held-out documents and the order of training.
        split: The split to learn from. By default `train`. In Python, a `Cache` gives its own.
        where: An SQL condition. Only the documents that meet it are used.
        attributes_dir: Where `annotate` has put more attributes.
        workers: How many threads try settings at once. The model does not depend on it.
        overwrite: Replace a model that is in `out`.
        storage_options: fsspec's options for the cache and `out`.
        progress: Show progress on standard error.
    """
    if max_tokens is not None:
        max_tokens = whole_number("max_tokens", max_tokens, least=1)
    sample_tokens = whole_number("sample_tokens", sample_tokens, least=1)
    seed = whole_number("seed", seed, least=0)
    threads = JobOptions(workers=workers).processes
    folder = _free_folder(open_folder(out, storage_options), overwrite=overwrite)
    given = open_dataset(cache, split, storage_options, attributes_dir, where)
    given.require_documents()
    view = without_copies(given).without_erased

    if progress:
        print(f"Sampling from {view.num_documents:,} documents", file=sys.stderr)
    examples = draw_examples(
        view, expression, sample_tokens=sample_tokens, max_tokens=max_tokens, seed=seed
    )
    left_out = dict(examples.left_out)
    left_out["copy"] += given.num_documents - given.distinct_documents
    left_out["erased"] = given.distinct_documents - view.num_documents
    left_out = {reason: count for reason, count in left_out.items() if count}
    held_out, tuning, training = _divide(examples, expression, seed)

    if progress:
        print(f"Training on {len(training) + len(tuning):,} documents", file=sys.stderr)
    hashing = _hashing(view, examples)
    fitter = Fitter(examples, hashing, spellings_of(view, hashing), seed)
    weights, bias = fitter.fit(training, tuning, threads)
    # The sample has more of a rare class than the view has. This gives back the view's odds.
    shifts = np.log(np.maximum(examples.stands_for, 1))
    if examples.kind != "number":
        bias += shifts if examples.kind == "class" else shifts[1] - shifts[0]
    settings = Settings(
        expression=expression,
        kind=examples.kind,
        labels=examples.labels,
        vocabulary=vocabulary_of(view),
        order=hashing.order,
        bits=hashing.bits,
        max_tokens=max_tokens,
        bias=bias.tolist(),
    )
    LinearModel(settings, weights).write(folder)
    model = LinearModel.read(folder)
    return ClassifierReport(
        folder=folder.location,
        digest=model.digest,
        labels=examples.labels,
        documents=len(training) + len(tuning),
        held_out_documents=len(held_out),
        left_out=left_out,
        **_quality(model, view, examples, held_out),
    )


def _free_folder(folder: Folder, *, overwrite: bool) -> Folder:
    try:
        entries = set(folder.entries()) - {UNFINISHED}
    except NotADirectoryError:
        raise TokenmillError(
            f"{option('out')} must be a folder, and {folder.location} is a file or lies below one."
        ) from None
    if SETTINGS in entries and not overwrite:
        raise TokenmillError(
            f"{folder.location} already holds a model. Pass {option('overwrite', True)} to "
            "replace it."
        )
    if SETTINGS not in entries and entries - {WEIGHTS}:
        raise TokenmillError(
            f"{folder.location} holds other files. Name an empty folder as {option('out')}."
        )
    return folder


def _divide(examples: Examples, expression: str, seed: int) -> tuple[Ints, Ints, Ints]:
    """The examples to hold out, to tune on and to train on. A text is in only one of the three."""
    draws = mix(examples.contents ^ key_for(seed, "held out"))
    texts, places = np.unique(draws, return_inverse=True)
    if len(texts) < _LEAST_TEXTS:
        reasons = ", ".join(f"{why}: {n:,}" for why, n in examples.left_out.items() if n)
        raise TokenmillError(
            f"Training needs at least {_LEAST_TEXTS} different documents for which {expression!r} "
            f"is not null, and got {len(texts)} (left out: {reasons or 'none'}). Label more, or "
            f"raise {option('sample_tokens')}."
        )
    parts = np.minimum(places // (len(texts) // _ASIDE_EVERY), 2)
    if np.ptp(examples.targets[parts > 0]) == 0:
        raise TokenmillError(
            f"{expression!r} has the same value for all the documents to train on, so there is "
            "nothing to learn. Label documents of other kinds too."
        )
    return np.flatnonzero(parts == 0), np.flatnonzero(parts == 1), np.flatnonzero(parts == 2)


def _hashing(view: Dataset, examples: Examples) -> Hashing:
    """More buckets for a larger sample, and longer n-grams for a smaller vocabulary."""
    order = _NGRAM_BITS // view.vocabulary.size.bit_length()
    bits = len(examples.tokens).bit_length() - 3
    bits = min(bits, _MOST_BITS, _ALL_WEIGHTS_BITS - (len(examples.labels) - 1).bit_length())
    return Hashing(vocabulary_of(view)[0], min(max(order, 2), 4), max(bits, _LEAST_BITS))


def _quality(model: LinearModel, view: Dataset, examples: Examples, held_out: Ints) -> Any:
    """The report's figures, from the scores that `Classifier` would give those documents."""
    batches = read_documents(view, examples.documents[held_out])
    scores = np.concatenate([model.scores_of(*batch, view.vocabulary) for batch in batches])
    targets = examples.targets[held_out]
    if examples.kind == "number":
        values = scores[:, 0]
        varies = np.ptp(values) > 0 and np.ptp(targets) > 0
        return {
            "correlation": float(np.corrcoef(values, targets)[0, 1]) if varies else None,
            "rmse": float(np.sqrt(np.mean((values - targets) ** 2))),
        }
    classes = targets.astype(np.int64)
    present = np.unique(classes)
    aucs = [_auc(scores[:, each], classes == each) for each in present if len(present) > 1]
    right = scores.argmax(axis=1) == classes
    return {
        "auc": float(np.mean(aucs)) if aucs else None,
        "accuracy": float(np.average(right, weights=examples.stands_for[classes])),
    }


def _auc(scores: Floats, is_positive: NDArray[np.bool_]) -> float:
    """The chance that a positive document scores above a negative one. A tie counts as half."""
    positives, negatives = scores[is_positive], np.sort(scores[~is_positive])
    twice_below = negatives.searchsorted(positives) + negatives.searchsorted(positives, "right")
    return float(twice_below.mean() / 2 / len(negatives))
