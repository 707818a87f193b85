"""Fitting a linear model by AdaGrad, with its settings chosen on documents set aside.

One fit is one thread that takes the examples in a seeded order, so its result is always the same.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from tokenmill.arrays import Ints, Tokens
from tokenmill.prepare.annotators.classifier.examples import EXCERPT_TOKENS, Examples
from tokenmill.prepare.annotators.classifier.ngrams import (
    Floats,
    Hashing,
    Weights,
    add_rows,
    find_rows,
    mean_rows,
)
from tokenmill.prepare.annotators.classifier.spellings import MOST_PARTS, Spellings
from tokenmill.prepare.kernels import inline, kernel
from tokenmill.randomness import hashes, key_for


class _Trial(NamedTuple):
    rate: float
    spells: bool  # tokens that are spelt alike share weights, which helps most with little text


_TRIALS = _Trial(0.15, True), _Trial(0.6, True), _Trial(0.6, False), _Trial(2.5, False)
_RATE_FACTORS = {"boolean": 1, "class": 2, "number": 0.125}
_MOST_EPOCHS = 20
_PATIENCE, _LEAST_GAIN = 2, 0.002  # a trial ends after so many epochs that cut its loss by less
_BIAS_RATE = 0.1


@dataclass(frozen=True)
class Fitter:
    examples: Examples
    hashing: Hashing
    spellings: Spellings
    seed: int

    def fit(self, training: Ints, tuning: Ints, threads: int) -> tuple[Weights, Floats]:
        """The weights and the bias from both sets of examples, by the settings that do best."""
        with ThreadPoolExecutor(threads) as pool:
            _, trial, epochs = min(pool.map(partial(self._best_epoch, training, tuning), _TRIALS))
        models = self._models(np.concatenate([training, tuning]), trial)
        return next(islice(models, epochs - 1, None))

    def _best_epoch(self, training: Ints, tuning: Ints, trial: _Trial) -> tuple[float, _Trial, int]:
        """The lowest loss of one trial, that trial, and the epochs that it took."""
        examples, least, best = self.examples, np.inf, 1
        spans = examples.starts[tuning], examples.ends[tuning]
        for epochs, (weights, bias) in enumerate(self._models(training, trial), 1):
            outputs = mean_rows(examples.tokens, *spans, self.hashing, weights) + bias
            if (loss := self._loss(outputs, examples.targets[tuning])) < least * (1 - _LEAST_GAIN):
                least, best = loss, epochs
            if epochs in (best + _PATIENCE, _MOST_EPOCHS):
                break
        return least, trial, best

    def _models(self, chosen: Ints, trial: _Trial) -> Iterator[tuple[Weights, Floats]]:
        """The model after each epoch. It is a running mean, which is steadier than the latest."""
        examples, targets = self.examples, self.examples.targets
        centre, scale = 0.0, 1.0
        if is_number := examples.kind == "number":
            centre, scale = float(targets[chosen].mean()), float(targets[chosen].std()) or 1.0
        outputs = len(examples.labels) if examples.kind == "class" else 1
        # The last row is the bias.
        weights = np.zeros((self.hashing.rows + 1, outputs), np.float32)
        mean, squares = weights.copy(), np.ones(len(weights), np.float32)
        data = examples.tokens, examples.starts, examples.ends, (targets - centre) / scale
        rate, spellings = trial.rate * _RATE_FACTORS[examples.kind], self.spellings
        if not trial.spells:
            spellings = spellings._replace(bounds=np.zeros_like(spellings.bounds))
        for epoch in count():
            draws = hashes(key_for(self.seed, "epoch", str(epoch)), np.arange(len(chosen)))
            order = chosen[np.argsort(draws)]
            _run_epoch(*data, order, self.hashing, spellings, is_number, rate, weights, squares)
            mean += (weights - mean) * np.float32(2 / (epoch + 2))
            model = mean[:-1] * np.float32(scale)
            _fold(model, spellings)
            yield model, mean[-1].astype(np.float64) * scale + centre

    def _loss(self, outputs: Floats, targets: Floats) -> float:
        if self.examples.kind == "number":
            return float(np.mean((outputs[:, 0] - targets) ** 2))
        if self.examples.kind == "boolean":
            outputs = np.hstack([np.zeros_like(outputs), outputs])
        right = outputs[np.arange(len(targets)), targets.astype(np.int64)]
        return float(np.mean(np.logaddexp.reduce(outputs, axis=1) - right))


@kernel
def _run_epoch(
    tokens: Tokens,
    starts: Ints,
    ends: Ints,
    targets: Floats,
    order: Ints,
    hashing: Hashing,
    spellings: Spellings,
    is_number: bool,
    rate: float,
    weights: Weights,
    squares: Weights,
) -> None:
    """Take a step for each example. `squares` has each row's sum of squared errors so far."""
    space = np.empty((hashing.order + MOST_PARTS) * EXCERPT_TOKENS, np.uint32)
    errors, bias = np.empty(weights.shape[1]), weights[-1]
    for example in order:
        excerpt = tokens[starts[example] : ends[example]]
        size = features = find_rows(excerpt, EXCERPT_TOKENS, hashing, space)
        for token in space[: len(excerpt)]:
            for part in range(spellings.bounds[token], spellings.bounds[token + 1]):
                space[size] = spellings.rows[part]
                size += 1
        rows = space[:size]
        errors[:] = 0
        add_rows(weights, rows, errors)
        errors /= max(features, 1)
        errors += bias
        _turn_into_errors(errors, targets[example], is_number)
        square, steps = np.float32((errors * errors).sum()), (rate * errors).astype(np.float32)
        for row in rows:
            squares[row] += square
        for row in rows:
            share = np.float32(1) / np.sqrt(squares[row])
            for output in range(len(steps)):
                weights[row, output] -= share * steps[output]
        squares[-1] += square
        for output in range(len(steps)):
            bias[output] -= _BIAS_RATE * errors[output] / np.sqrt(squares[-1])


@kernel
def _fold(weights: Weights, spellings: Spellings) -> None:
    """Add the rows of each id's spelling to its own row, so that scoring needs no spellings."""
    for token in range(len(spellings.bounds) - 1):
        for part in range(spellings.bounds[token], spellings.bounds[token + 1]):
            for output in range(weights.shape[1]):
                weights[token, output] += weights[spellings.rows[part], output]


@inline
def _turn_into_errors(outputs: Floats, target: float, is_number: bool) -> None:
    """Replace one example's outputs with the slope of its loss in each."""
    if is_number:
        outputs[0] -= target
    elif len(outputs) == 1:
        outputs[0] = 1 / (1 + np.exp(-outputs[0])) - target
    else:
        outputs[:] = np.exp(outputs - outputs.max())
        outputs /= outputs.sum()
        outputs[int(target)] -= 1
