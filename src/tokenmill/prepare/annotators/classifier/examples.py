"""The labelled documents that a classifier learns from: a sample of a view, of a bounded size.

Documents are drawn at random by a hash of their numbers. Classes take equal parts of the budget, as
far as their documents go, so that a rare class is not lost. Equal documents count once.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import xxhash

from tokenmill.arrays import Ints, Tokens, bounds_of, ranges, starts_of
from tokenmill.cache.attributes.reader import BLOCK_DOCUMENTS
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.views.conditions import Expression
from tokenmill.errors import TokenmillError
from tokenmill.prepare.annotators.classifier.linear import Kind
from tokenmill.prepare.annotators.classifier.ngrams import Floats, text_spans
from tokenmill.prepare.jobs.reading import BATCH_TOKENS
from tokenmill.prepare.kernels import Records
from tokenmill.randomness import Hashes, hashes, key_for

MOST_CLASSES = 256
# A longer document is learnt from pieces all through it, or a few would take the whole budget.
_PIECES, _PIECE_TOKENS = 16, 256
EXCERPT_TOKENS = _PIECES * _PIECE_TOKENS
_DOCUMENT_COST = 32  # in tokens, for what is held beside a document's own
_CANDIDATE = np.dtype([("document", "i8"), ("target", "f8"), ("cost", "i8"), ("draw", "u8")])
_KINDS: dict[str, Kind] = {"BOOLEAN": "boolean", "DOUBLE": "number", "VARCHAR": "class"}


@dataclass(frozen=True, kw_only=True)
class Examples:
    """Distinct labelled documents, in the view's order."""

    kind: Kind
    labels: list[str]
    documents: Ints  # their numbers in the view
    targets: Floats  # a number, or the number of a label
    tokens: Tokens  # holds each one's excerpt
    starts: Ints
    ends: Ints
    contents: Hashes  # of the excerpts, so two labels for one text have the same
    stands_for: Floats  # for each label, the view's documents for each one that was drawn
    left_out: dict[str, int]  # documents, by reason


def draw_examples(
    view: Dataset, expression: str, *, sample_tokens: int, max_tokens: int | None, seed: int
) -> Examples:
    gives = Expression(expression, view.attributes, "VARCHAR").gives
    parsed, kind = Expression(expression, view.attributes, gives), _KINDS[gives]
    codes = {"false": 0, "true": 1} if kind == "boolean" else {}
    longest = min(max_tokens or EXCERPT_TOKENS, EXCERPT_TOKENS)
    drawn, totals = np.empty(0, _CANDIDATE), np.zeros(MOST_CLASSES, np.int64)
    for start in range(0, view.num_documents, BLOCK_DOCUMENTS):
        stop = min(start + BLOCK_DOCUMENTS, view.num_documents)
        lengths = np.diff(view.store.bounds(start, stop))
        values = parsed.evaluate(start, np.ones(len(lengths), bool))
        block = np.empty(len(lengths), _CANDIDATE)
        block["document"] = np.arange(start, stop)
        if kind == "class":
            block["target"] = _class_numbers(values, codes, expression)
        else:
            block["target"] = values.cast(pa.float64()).to_numpy()
        block["cost"] = np.minimum(lengths, longest) + _DOCUMENT_COST
        block["draw"] = hashes(key_for(seed, "classifier"), block["document"])
        block = block[np.isfinite(block["target"])]
        totals += np.bincount(_strata(block, kind), minlength=MOST_CLASSES)
        drawn = _within_budget(np.concatenate([drawn, block]), kind, sample_tokens)
    drawn = drawn[np.argsort(drawn["document"])]
    stands_for = totals / np.maximum(np.bincount(_strata(drawn, kind), minlength=MOST_CLASSES), 1)

    labels = sorted(codes) or ["value"]
    if kind == "class":  # in the order of their names, whichever came first
        old = [codes[label] for label in labels] if codes else [0]
        drawn["target"], stands_for = np.argsort(old)[_strata(drawn, kind)], stands_for[old]
    tokens, lengths = _excerpts(view, drawn, max_tokens)
    starts = starts_of(lengths)
    contents = np.fromiter(
        (xxhash.xxh3_64_intdigest(tokens[a:b].data) for a, b in pairwise(bounds_of(lengths))),
        np.uint64,
    )
    pairs = np.stack([contents, (drawn["target"] + 0.0).view(np.uint64)], axis=1)
    kept = np.sort(np.unique(pairs, axis=0, return_index=True)[1])
    return Examples(
        kind=kind,
        labels=labels,
        documents=drawn["document"][kept],
        targets=drawn["target"][kept],
        tokens=tokens,
        starts=starts[kept],
        ends=(starts + lengths)[kept],
        contents=contents[kept],
        stands_for=stands_for[: len(labels)],
        left_out={
            "no label": view.num_documents - int(totals.sum()),
            "not in the sample": int(totals.sum()) - len(drawn),
            "copy": len(drawn) - len(kept),
        },
    )


def read_documents(view: Dataset, documents: Ints) -> Iterator[tuple[Tokens, Ints]]:
    """The tokens and the lengths of some documents, a batch at a time."""
    if not len(documents):
        return
    store = view.open_store()
    starts, ends = store.spans(documents)
    firsts = np.flatnonzero(np.diff(starts_of(ends - starts) // BATCH_TOKENS, prepend=-1))
    for low, high in pairwise([*firsts, len(documents)]):
        lengths = ends[low:high] - starts[low:high]
        tokens = np.empty(lengths.sum(), store.dtype)
        store.copy(starts[low:high], lengths, tokens, starts_of(lengths))
        tokens.flags.writeable = False  # as an annotator's are, so that one kernel serves both
        yield tokens, lengths


def _class_numbers(values: pa.ChunkedArray, codes: dict[str, int], expression: str) -> Floats:
    """Each value's number in `codes`, which gains any new ones. Null becomes NaN."""
    encoded = values.combine_chunks().dictionary_encode()
    numbers = [codes.setdefault(name, len(codes)) for name in encoded.dictionary.to_pylist()]
    if len(codes) > MOST_CLASSES:
        raise TokenmillError(
            f"{expression!r} gives more than {MOST_CLASSES} classes. Join the rare ones, with CASE."
        )
    found: Floats = pa.array(numbers, pa.float64()).take(encoded.indices).to_numpy(False)
    return found


def _strata(candidates: Records, kind: Kind) -> Ints:
    """Each candidate's class. Numbers are all of one."""
    if kind == "number":
        return np.zeros(len(candidates), np.int64)
    return candidates["target"].astype(np.int64)


def _within_budget(candidates: Records, kind: Kind, budget: int) -> Records:
    """The candidates with the lowest draws of each class, at about the same cost for each."""
    candidates = candidates[np.lexsort([candidates["draw"], _strata(candidates, kind)])]
    strata, before = _strata(candidates, kind), starts_of(candidates["cost"])
    spent_by_class = before - before[strata.searchsorted(strata)]
    candidates = candidates[np.argsort(spent_by_class, kind="stable")]
    return candidates[candidates["cost"].cumsum() <= budget]


def _excerpts(view: Dataset, drawn: Records, max_tokens: int | None) -> tuple[Tokens, Ints]:
    """What is learnt from of each drawn document, one after another, and their lengths."""
    out, size = np.empty(drawn["cost"].sum(), view.vocabulary.dtype), 0
    sizes = [np.empty(0, np.int64)]
    for tokens, lengths in read_documents(view, drawn["document"]):
        starts, ends = text_spans(tokens, lengths, view.vocabulary, max_tokens)
        sizes.append(np.minimum(ends - starts, EXCERPT_TOKENS))
        # The pieces of a short document touch, so it is taken whole.
        cuts = sizes[-1][:, None] * np.arange(_PIECES + 1) // _PIECES
        gaps = (ends - starts - sizes[-1])[:, None] * np.arange(_PIECES) // (_PIECES - 1)
        places = ranges((starts[:, None] + cuts[:, :-1] + gaps).ravel(), np.diff(cuts).ravel())
        out[size : size + len(places)] = tokens[places]
        size += len(places)
    return out[:size], np.concatenate(sizes)
