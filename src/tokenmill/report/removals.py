"""What each annotator's verdict would remove from a cache, with a few of those documents."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.arrays import Ints
from tokenmill.cache.attributes.reader import AttributeReader
from tokenmill.cache.dataset import Dataset
from tokenmill.prepare.annotate.summary import in_sql
from tokenmill.prepare.annotators.quality.quality import GOPHER_HALVES, RULE_SETS
from tokenmill.randomness import hashes, key_for
from tokenmill.report.attributes import shown
from tokenmill.report.passages import Passage, TokenDecoder, decode_document
from tokenmill.report.target import InspectedRun

# Marks that remove a document if true, and the attributes that say why. Verdicts do so if false.
_MARKS = {
    "duplicate": ("cluster", "cluster_size"),
    "contaminated": ("contaminated_set", "contaminated_item"),
}
_SAMPLES, _SAMPLE_TOKENS = 3, 96


@dataclass(frozen=True, kw_only=True)
class Removal:
    source: str | None
    condition: str  # that the other documents meet
    cache: Dataset
    documents: int
    tokens: int
    tokens_in_view: int  # of those, what the run's view still holds
    samples: list[tuple[Passage, str]]  # each with its reasons


def removals(inspected: InspectedRun, *, with_samples: bool) -> Iterator[Removal]:
    decoder = TokenDecoder(inspected.by_label.values())
    for label, view in inspected.by_label.items():
        source = label if inspected.has_sources else None
        cache, attributes = view.whole, view.whole.attributes
        for prefix, name in _verdicts(attributes):
            documents, tokens, drawn = _removed(cache, prefix + name, name in _MARKS)
            drawn = drawn if with_samples else drawn[:0]
            passages = [
                decode_document(cache, source, document, decoder, _SAMPLE_TOKENS)
                for document in drawn.tolist()
            ]
            rows = attributes.take(attributes.stored_names, drawn).to_pylist() if len(drawn) else []
            rows = [
                {k.removeprefix(prefix): v for k, v in row.items() if k.startswith(prefix)}
                for row in rows
            ]
            in_view = _removed(view, prefix + name, name in _MARKS)[1] if view.steps else tokens
            column = in_sql(prefix + name)
            yield Removal(
                source=source,
                condition=f"NOT {column}" if name in _MARKS else column,
                cache=cache,
                documents=documents,
                tokens=tokens,
                tokens_in_view=in_view,
                samples=[(p, _reasons(name, row)) for p, row in zip(passages, rows, strict=True)],
            )


def _verdicts(attributes: AttributeReader) -> list[tuple[str, str]]:
    """Each verdict's prefix, which is empty unless its annotator was named, and its own name."""
    found = [
        (stored.removesuffix(name), name)
        for name in (*_MARKS, "gopher", *RULE_SETS)
        for stored in attributes.stored_names
        if f"_{stored}".endswith(f"_{name}") and attributes.schema.field(stored).type == pa.bool_()
    ]
    return [
        (prefix, name)
        for prefix, name in found
        if name not in GOPHER_HALVES or (prefix, "gopher") not in found
    ]


def _removed(reader: Dataset, name: str, bad: bool) -> tuple[int, int, Ints]:
    """How many documents and tokens would go, and a few such documents, drawn evenly."""
    documents = tokens = 0
    drawn, key = np.empty(0, np.int64), key_for(0, "samples", name)
    for block in reader.attributes.blocks([name, "document", "tokens"]):
        gone = block.filter(pc.equal(block[name], bad))  # a null was not judged
        documents, tokens = documents + len(gone), tokens + int(np.sum(gone["tokens"].to_numpy()))
        drawn = np.append(drawn, gone["document"].to_numpy())
        drawn = drawn[hashes(key, drawn).argsort()[:_SAMPLES]]
    return documents, tokens, np.sort(drawn)


def _reasons(name: str, row: dict[str, Any]) -> str:
    if name in _MARKS:
        return ", ".join(f"{each} {shown(row[each])}" for each in _MARKS[name] if each in row)
    return ", ".join(
        f"{signal} {row[signal]:.3g} (needs {limits.condition('').strip()})"
        for each in (GOPHER_HALVES if name == "gopher" else [name])
        for signal, limits in RULE_SETS[each].limits.items()
        if isinstance(row.get(signal), int | float)
        and not limits.least <= row[signal] <= limits.most
    )
