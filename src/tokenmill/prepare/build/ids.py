"""A build's records of ready-made ids as documents, with an account of what is dropped."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tokenmill.arrays import bounds_of, starts_of
from tokenmill.cache.documents import LOSS_MASK, ORIGINS, Documents
from tokenmill.cache.stored.format import PADDING
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.prepare.cleaning.drops import BAD, Drop, UsableRecords, dropped_earlier
from tokenmill.prepare.sources.id_rows import IdRows, documents_of, rows_of
from tokenmill.prepare.sources.padding import NO_PADDING, edge_runs, unmarked_padding
from tokenmill.prepare.sources.records import BadRecord, Block, Fields, Records
from tokenmill.tokenization.vocabulary import MOST_IDS, Vocabulary

_NO_IDS = np.empty(0, np.int64)


def documents_of_ids(
    blocks: Sequence[Block], first: int, pad_id: int | None, vocabulary: Vocabulary
) -> tuple[Documents, UsableRecords]:
    """Some blocks' documents, and the record of each, numbered from `first`.

    A packed row gives several documents. The records' values lack the `before` and `after` ids.
    """
    parts = [Documents.empty(np.int64, [ORIGINS])]
    held_out = [np.empty(0, bool)]
    drops: list[Drop] = []
    fields: list[Fields] = []
    unread: set[str] = set()
    for block in blocks:
        records = block.records()
        documents, own_drops = _checked(records, pad_id, vocabulary.eos_id, vocabulary.size)
        rows = documents.columns[ORIGINS]
        numbers = np.asarray(records.numbers, np.int64)[rows]
        parts.append(documents.with_column(ORIGINS, first + numbers))
        held_out.append(np.fromiter(map(records.held_out.__contains__, numbers.tolist()), bool))
        drops += [drop._replace(record=first + records.numbers[drop.record]) for drop in own_drops]
        drops += dropped_earlier(records, first)
        if records.fields:
            fields += [records.fields[row] for row in rows.tolist()]
        unread.update(records.unread)
        first += block.count

    found = Documents.concatenate(parts)
    if pad_id != NO_PADDING:
        runs = edge_runs(found.tokens, found.lengths, vocabulary.eos_id)
        if problem := unmarked_padding(runs, len(found.tokens)):
            raise TokenmillError(f"In or near {blocks[0].file}, {problem}.")
    values, numbers = IdRows(found.tokens, found.lengths), found.columns[ORIGINS]
    usable = UsableRecords(values, numbers, np.concatenate(held_out), drops, fields, unread)
    return _with_special_ids(found, vocabulary), usable


def largest_id(block: Block) -> int:
    """The largest id of a block's documents, leaving out those that no vocabulary could hold."""
    documents, _ = documents_of(_rows(block.records().values, MOST_IDS)[0], None, None)
    largest = np.maximum.reduceat(documents.tokens, starts_of(documents.lengths))
    return int(largest[largest < MOST_IDS].max(initial=0))


def _checked(
    records: Records, pad_id: int | None, eos_id: int | None, size: int
) -> tuple[Documents, list[Drop]]:
    """A block's documents whose ids are below `size`. Origins and drops count its values."""
    rows, problems = _rows(records.values, size)
    documents, padding = documents_of(rows, pad_id, eos_id)
    origins, tokens = documents.columns[ORIGINS], documents.tokens
    if tokens.min(initial=0) < 0 or tokens.max(initial=0) >= size:
        places = np.flatnonzero((tokens < 0) | (tokens >= size))
        owners = origins[documents.lengths.cumsum().searchsorted(places, "right")]
        wrong, firsts = np.unique(owners, return_index=True)
        for row, id_ in zip(wrong.tolist(), tokens[places[firsts]].tolist(), strict=True):
            problems[row] = _outside(id_, size)
        documents = documents.where(~np.isin(origins, wrong))

    empty = np.flatnonzero(np.bincount(origins, minlength=len(rows)) == 0).tolist()
    drops = [Drop(row, PADDING, amount=int(padding[row])) for row in padding.nonzero()[0].tolist()]
    drops += [Drop(row, BAD, problem) for row, problem in sorted(problems.items())]
    drops += [Drop(row, "empty") for row in empty if row not in problems]
    return documents, drops


def _rows(values: Sequence[Any], size: int) -> tuple[Documents, dict[int, str]]:
    """A row for each value, and the problems of the bad ones. Their rows are empty."""
    if isinstance(values, IdRows):
        return rows_of(values), {}
    rows, problems = [], {}
    for row, value in enumerate(values):
        if isinstance(value, list):
            try:
                value = np.array(value, np.int64)
            except OverflowError:
                value = BadRecord(_outside(next(i for i in value if not 0 <= i < size), size))
        if isinstance(value, BadRecord):
            problems[row] = value.problem
        rows.append(_NO_IDS if value is None or row in problems else value)
    return rows_of(rows), problems


def _outside(id_: int, size: int) -> str:
    return (
        f"id {id_} is outside the vocabulary, whose ids are 0 to {size - 1}; "
        f"check {option('tokenizer')} or {option('vocab_size')}"
    )


def _with_special_ids(bodies: Documents, vocabulary: Vocabulary) -> Documents:
    """Add the ids around each document. They are scored if the token beside them is."""
    before, after = vocabulary.before, vocabulary.after
    tokens = bodies.tokens.astype(vocabulary.dtype)
    if not before and not after:
        return replace(bodies, tokens=tokens)
    bounds = bounds_of(bodies.lengths)
    edges = np.stack([bounds[:-1], bounds[1:]], axis=1)
    counts = [len(before), len(after)]
    offsets = edges.repeat(counts, axis=1).ravel()
    columns = dict(bodies.columns)
    if (mask := columns.get(LOSS_MASK)) is not None:
        firsts_and_lasts = np.stack([bounds[:-1], bounds[1:] - 1], axis=1)
        beside = mask[firsts_and_lasts].repeat(counts, axis=1).ravel()
        columns[LOSS_MASK] = np.insert(mask, offsets, beside)
    tokens = np.insert(tokens, offsets, np.tile(before + after, len(bodies)))
    return Documents(tokens, bodies.lengths + sum(counts), columns)
