"""What a split's attributes hold, by documents and by tokens, in memory that does not grow."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.cache.attributes.reader import AttributeReader
from tokenmill.cache.attributes.types import type_name
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.views.sql import connection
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
    """One attribute's distribution. If `sampled`, only the nulls and the extremes are exact."""

    name: str
    type: str
    null_documents: int
    null_tokens: int
    sampled: bool
    quantiles: dict[str, dict[str, Any]]  # by documents and by tokens, for numbers and times
    commonest: list[ValueShare]  # of a list, its items
    histogram: list[ValueShare]  # of a number or a time with many values


def summarize_attributes(cache: Dataset, names: Sequence[str] = ()) -> list[AttributeSummary]:
    """The summaries of the named attributes, or of all."""
    attributes = cache.attributes
    return [_summary(cache, attributes, name) for name in names or attributes.stored_names]


def summary_lines(cache: Dataset, names: Sequence[str]) -> Iterator[str]:
    for each in summarize_attributes(cache, names):
        nulls = (
            f"null in {counted(each.null_documents, 'document')} with "
            f"{counted(each.null_tokens, 'token')}"
        )
        nulls = nulls if each.null_documents else "no nulls"
        sampled = ", from a sample" if each.sampled else ""
        yield f"{each.name}: {each.type}, {nulls}{sampled}"
        for unit, found in each.quantiles.items():
            listed = ", ".join(f"{name} {shown(value)}" for name, value in found.items())
            yield f"  by {unit + ':':10} {listed}"
        if each.quantiles:
            continue
        for share in each.commonest[:5]:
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
    samples, extremes = [], list[Any]()
    for block in attributes.blocks([name, "tokens"]):
        values, tokens = block[name], block["tokens"].to_numpy()
        null = values.is_null(nan_is_null=True).to_numpy()
        null_documents += int(null.sum())
        null_tokens += int(tokens[null].sum())
        if ordered:
            extremes += pc.min_max(values.filter(~null)).values()
        # Long documents are drawn more often, so that shares of tokens are as good as the others.
        chance = np.minimum(
            _SAMPLED * np.maximum(1 / cache.num_documents, tokens / cache.num_tokens), 1
        )
        drawn = np.flatnonzero((random.random(len(tokens)) < chance) & ~null)
        weights = {"documents": 1 / chance[drawn], "tokens": tokens[drawn] / chance[drawn]}
        samples.append(pa.table({"value": values.take(drawn), **weights}))
    sample = pa.concat_tables(samples)
    commonest = _commonest(cache, sample)
    quantiles, histogram = {}, []
    if ordered and len(sample):
        exact = pc.min_max(pa.array(extremes, kind)).as_py()
        for unit in ("documents", "tokens"):
            quantiles[unit] = _quantiles(sample, unit) | exact
        if len(commonest) > _COMMONEST:
            histogram = _histogram(cache, sample)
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


def _quantiles(sample: pa.Table, unit: str) -> dict[str, Any]:
    """The least values at which the running share of documents, or of tokens, reaches each mark."""
    # The margin keeps a rounding error in the sums from passing over an exact tie.
    marks = ", ".join(
        f'min(value) FILTER (share >= {quantile} - 1e-12) AS "{name}"'
        for name, quantile in _QUANTILES.items()
    )
    shares = f"sum({unit}) OVER (ORDER BY value) / sum({unit}) OVER ()"
    (found,) = query(f"SELECT {marks} FROM (SELECT value, {shares} AS share FROM data)", sample)
    return found


def _commonest(cache: Dataset, sample: pa.Table) -> list[ValueShare]:
    """The commonest values, or items of lists: one more than are shown, if there are that many."""
    is_list = pa.types.is_list(sample["value"].type)
    items = "unnest(value, recursive := true)" if is_list else "value"
    found = query(
        f"""
        SELECT item, sum(documents) AS documents, sum(tokens) AS tokens
        FROM (SELECT DISTINCT number, {items} AS item, documents, tokens FROM data)
        WHERE item IS NOT NULL
        GROUP BY item ORDER BY 2 DESC, 3 DESC, item LIMIT {_COMMONEST + 1}
        """,
        sample.append_column("number", [np.arange(len(sample))]),
    )
    return [_share(cache, row["item"], row) for row in found]


def _histogram(cache: Dataset, sample: pa.Table) -> list[ValueShare]:
    """Equal ranges, with the outermost hundredths in the first and the last."""
    sample = sample.append_column("number", [sample["value"].to_numpy().astype(np.float64)])
    (found,) = query(
        "SELECT quantile_cont(number, [0.01, 0.99]) AS ends FROM data WHERE isfinite(number)",
        sample,
    )
    low, high = found["ends"]
    step = float(f"{(high - low) / _BINS:.1g}") or 1.0
    edges = step * np.arange(math.floor(low / step) + 1, math.ceil(high / step))
    bins = query(
        """
        SELECT min(value) AS least, max(value) AS most,
               sum(documents) AS documents, sum(tokens) AS tokens
        FROM data ASOF JOIN (SELECT unnest($edges) AS edge) ON number >= edge
        GROUP BY edge ORDER BY edge
        """,
        sample,
        edges=[-math.inf, *edges.tolist()],
    )
    shares = []
    for row in bins:
        least, most = shown(row["least"]), shown(row["most"])
        shares.append(_share(cache, least if least == most else f"{least} to {most}", row))
    return shares


def _share(cache: Dataset, value: Any, sums: dict[str, Any]) -> ValueShare:
    documents, tokens = sums["documents"], sums["tokens"]
    return ValueShare(value, documents / cache.num_documents, tokens / cache.num_tokens)


def query(sql: str, data: pa.Table, **parameters: Any) -> list[dict[str, Any]]:
    """The rows that DuckDB gives for a query of one table, which is named `data`."""
    database = connection().register("data", data)
    try:
        return list(database.sql(sql, params=parameters).to_arrow_table().to_pylist())
    finally:
        database.unregister("data")
