"""What a split's attributes hold, by documents and by tokens, in memory that does not grow."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tokenmill.cache.attributes.reader import AttributeReader
from tokenmill.cache.attributes.types import type_name
from tokenmill.cache.dataset import Dataset
from tokenmill.errors import counted, printable
from tokenmill.report.plan_text import percent

_SAMPLED = 200_000  # up to this many documents, every one counts
_QUANTILES = {"min": 0, "5%": 0.05, "25%": 0.25, "50%": 0.5, "75%": 0.75, "95%": 0.95, "max": 1}
_COMMONEST = 8
_BINS = 8


@dataclass(frozen=True)
class ValueShare:
    """A value or a range of them, and its share of the split."""

    value: Any
    documents: float
    tokens: float


@dataclass(frozen=True, kw_only=True)
class AttributeSummary:
    """Nulls and extremes are exact. The rest comes from a sample if `sampled`."""

    name: str
    type: str
    null_documents: int
    null_tokens: int
    sampled: bool
    quantiles: dict[str, dict[str, Any]]  # by documents and by tokens, for numbers and times
    commonest: list[ValueShare]  # of a list, its items
    histogram: list[ValueShare]  # of a number or a time with many values


def summarize_attributes(cache: Dataset) -> list[AttributeSummary]:
    attributes = cache.attributes
    return [_summary(cache, attributes, name) for name in attributes.stored_names]


def summary_lines(cache: Dataset) -> Iterator[str]:
    for each in summarize_attributes(cache):
        nulls = (
            f"null in {counted(each.null_documents, 'document')} with "
            f"{counted(each.null_tokens, 'token')}"
        )
        nulls = nulls if each.null_documents else "no nulls"
        yield f"{each.name}: {each.type}, {nulls}{', from a sample' * each.sampled}"
        for unit, found in each.quantiles.items():
            listed = ", ".join(f"{name} {shown(value)}" for name, value in found.items())
            yield f"  by {unit + ':':10} {listed}"
        for share in [] if each.quantiles else each.commonest[:5]:
            documents, tokens = percent(share.documents, 1), percent(share.tokens, 1)
            yield f"  {documents:>6} of documents, {tokens:>6} of tokens: {shown(share.value)}"


def shown(value: Any, most: int | None = 80) -> str:
    """A value on one line, with no control character."""
    if isinstance(value, float) and most:
        return f"{value:.6g}"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    text = printable(repr(value) if isinstance(value, str | list) else str(value))
    return text if most is None or len(text) <= most else f"{text[: most - 1]}…"


def _summary(cache: Dataset, attributes: AttributeReader, name: str) -> AttributeSummary:
    kind = attributes.schema.field(name).type
    ordered = pa.types.is_primitive(kind) and kind not in (pa.bool_(), pa.null())
    random = np.random.default_rng(0)
    null_documents = null_tokens = 0
    samples, weights, extremes = [], [], list[Any]()
    for block in attributes.blocks([name, "tokens"]):
        values, tokens = block[name], block["tokens"].to_numpy()
        null = values.is_null(nan_is_null=True).to_numpy()
        null_documents += int(null.sum())
        null_tokens += int(tokens[null].sum())
        # Long documents are drawn more often, so that shares of tokens are as good as the others.
        chance = np.minimum(
            _SAMPLED * np.maximum(1 / cache.num_documents, tokens / cache.num_tokens), 1
        )
        drawn = np.flatnonzero((random.random(len(tokens)) < chance) & ~null)
        samples += values.take(drawn).chunks
        weights.append(np.stack([np.ones(len(drawn)), tokens[drawn]]) / chance[drawn])
        extremes += pc.min_max(values.filter(~null)).values() if ordered else []
    sample = pa.chunked_array(samples, kind)
    shares = np.concatenate(weights, axis=1) / [[cache.num_documents], [cache.num_tokens]]
    commonest = _commonest(sample, shares)
    quantiles, histogram = {}, []
    if ordered and len(sample):
        order = pc.sort_indices(sample).to_numpy()
        sample, shares = sample.take(order), shares[:, order]
        exact = pc.min_max(pa.array(extremes, kind)).as_py()
        for unit, own in zip(("documents", "tokens"), shares, strict=True):
            quantiles[unit] = {n: _at(sample, own, q) for n, q in _QUANTILES.items()} | exact
        histogram = _histogram(sample, shares) if len(commonest) > _COMMONEST else []
    return AttributeSummary(
        name=name,
        type=type_name(kind),
        null_documents=null_documents,
        null_tokens=null_tokens,
        sampled=cache.num_documents > _SAMPLED,
        quantiles=quantiles,
        commonest=commonest[:_COMMONEST],
        histogram=histogram,
    )


def _at(ascending: pa.ChunkedArray, weights: NDArray[Any], quantile: float) -> Any:
    sums = weights.cumsum()
    return ascending[int(sums.searchsorted(quantile * sums[-1] * (1 - 1e-12)))].as_py()


def _commonest(values: pa.ChunkedArray, shares: NDArray[Any]) -> list[ValueShare]:
    """One more than are shown, if there are that many."""
    rows = np.arange(len(values))
    while pa.types.is_list(values.type):
        rows, values = rows[pc.list_parent_indices(values).to_numpy()], pc.list_flatten(values)
    if values.null_count == len(values):
        return []
    pairs = pa.table({"value": values, "row": rows}).drop_null()
    pairs = pairs.group_by(["value", "row"], use_threads=False).aggregate([])
    documents, tokens = shares[:, pairs["row"].to_numpy()]
    table = pa.table({"value": pairs["value"], "documents": documents, "tokens": tokens})
    sums = table.group_by("value", use_threads=False).aggregate(
        [("documents", "sum"), ("tokens", "sum")]
    )
    top = sums.sort_by([("documents_sum", "descending"), ("tokens_sum", "descending")])
    return [ValueShare(*row.values()) for row in top[: _COMMONEST + 1].to_pylist()]


def _histogram(ascending: pa.ChunkedArray, shares: NDArray[Any]) -> list[ValueShare]:
    """Equal ranges, with the outermost hundredths in the first and the last."""
    numbers = ascending.to_numpy().astype(np.float64)
    finite = numbers[np.isfinite(numbers)]
    low, high = np.quantile(finite, [0.01, 0.99])
    step = float(f"{(high - low) / _BINS:.1g}") or 1.0
    edges = step * np.arange(math.floor(low / step) + 1, math.ceil(high / step))
    bounds = np.unique([0, *numbers.searchsorted(edges), len(numbers)]).tolist()
    return [
        ValueShare(
            " to ".join(dict.fromkeys(shown(ascending[n].as_py()) for n in (start, stop - 1))),
            *shares[:, start:stop].sum(axis=1).tolist(),
        )
        for start, stop in pairwise(bounds)
    ]
