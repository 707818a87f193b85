"""Exact counts of what a run takes from a source, from document lengths alone."""

from typing import NamedTuple

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.load.ordering.orders import order_key
from tokenmill.load.packing.concat import Concat
from tokenmill.load.packing.sentence_pairs import SentencePairs
from tokenmill.load.packing.truncate import Truncate
from tokenmill.load.packing.windows import Windows
from tokenmill.load.run import Run
from tokenmill.tokenization.vocabulary import Vocabulary

_PIECES_AT_ONCE = 2**19


class Tally(NamedTuple):
    """A document counts as cut, and its tokens as discarded, each time that the run begins it."""

    tokens: int
    cut_documents: int
    discarded_tokens: int


def rows_at(run: Run, source: str | None, turns: Ints) -> Ints:
    """The row that a source gives at each of its turns."""
    key = order_key(run.settings.seed, source)
    order = run.settings.order(run.state(0).course.lanes)
    return order.rows_at(turns, np.array([run.supply.packers[source].num_rows]), key)


def tally(run: Run, source: str | None, vocabulary: Vocabulary, turns: int) -> Tally:
    """Whole epochs are known. Of the last, the smaller part is counted: the used, or the rest."""
    packer = run.supply.packers[source]
    epoch = np.array([packer.num_tokens, packer.cut_documents, packer.discarded_tokens])
    epochs = (turns + packer.num_rows // 2) // packer.num_rows
    edge = epochs * packer.num_rows
    low, high = sorted((turns, edge))
    at_once = max(_PIECES_AT_ONCE // (2 + packer.store.num_documents // packer.num_rows), 1)
    part = np.zeros(3, np.int64)
    for start in range(low, high, at_once):
        rows = rows_at(run, source, np.arange(start, min(start + at_once, high)))
        part += _count(run, source, vocabulary, np.sort(rows))
    return Tally(*(epochs * epoch + (part if turns > edge else -part)).tolist())


def _count(run: Run, source: str | None, vocabulary: Vocabulary, rows: Ints) -> Tally:
    packer, packing = run.supply.packers[source], run.settings.packing
    pieces = packer.pieces(rows)
    begin, end = packer.store.spans(pieces.document)
    width = packer.widths(pieces)
    begins, goes_on, discarded = pieces.start == 0, pieces.continues, 0
    match packing:
        case Concat(drop_cls=True):
            begins = pieces.start == len(vocabulary.before)
            discarded = len(vocabulary.before) * int(begins.sum())
        case Windows(stride=stride):  # several rows hold its start, and the last holds the most
            begins &= pieces.offset // stride == rows[pieces.row]
        case Truncate():
            discarded = int((end - begin - width).sum())
        case SentencePairs():  # its rows have their own CLS and SEP, not the document's
            begins = pieces.start == len(vocabulary.before)
            reach = pieces.offset + np.bincount(pieces.row, pieces.length)[pieces.row]
            goes_on = reach < end - len(vocabulary.after)
    return Tally(int(width.sum()), int((begins & goes_on).sum()), discarded)
