"""Writing a shard again, with padding in place of some documents."""

from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokenmill.arrays import Ints, Tokens, bounds_of
from tokenmill.cache.documents import LOSS_MASK, ORIGINS
from tokenmill.cache.parts.part import Part
from tokenmill.cache.parts.union import Parts
from tokenmill.cache.stored.format import EMPTY_CHECKSUM, MASK
from tokenmill.cache.stored.shards import ShardTable
from tokenmill.cache.writing.shard_writer import ShardWriter
from tokenmill.errors import TokenmillError
from tokenmill.prepare.jobs.executors.base import emit
from tokenmill.prepare.jobs.progress import ProgressEvent
from tokenmill.prepare.jobs.reading import BATCH_TOKENS


class ShardErasure(NamedTuple):
    """One shard, and the documents to erase in it."""

    part: Part
    shard: int
    documents: range  # all that it holds
    erased: Ints
    size: int  # of its tokens, in bytes


def shards_holding(part: Part, documents: Ints) -> list[ShardErasure]:
    rows = ShardTable.read(part.folder, part.manifest, part.split).rows
    firsts = bounds_of(rows["documents"].astype(np.int64)).tolist()
    edges = documents.searchsorted(firsts)
    return [
        ShardErasure(
            part,
            shard,
            range(firsts[shard], firsts[shard + 1]),
            documents[edges[shard] : edges[shard + 1]],
            int(rows["tokens"][shard]) * part.vocabulary.dtype.itemsize,
        )
        for shard in np.flatnonzero(np.diff(edges)).tolist()
    ]


def rewrite_shard(unit: ShardErasure) -> tuple[int, ...]:
    """Store the new shard beside the old, and return its checksums as the table has them."""
    part = replace(unit.part, verify_checksums=True)  # or damage would get a fresh checksum
    table, store = ShardTable.read(part.folder, part.manifest, part.split), Parts([part]).store
    first_record, filler = int(table.rows["first_record"][unit.shard]), _filler(part)
    starts = store.bounds(unit.documents.start, unit.documents.stop)[:-1]
    firsts = unit.documents.start + np.flatnonzero(np.diff(starts // BATCH_TOKENS, prepend=-1))
    with ShardWriter(part.folder, part.split, part.vocabulary.dtype) as writer:
        for first, stop in pairwise([*firsts.tolist(), unit.documents.stop]):
            block = store.documents(first, stop, part.manifest.columns)
            if len(own := unit.erased[slice(*unit.erased.searchsorted([first, stop]))]):
                gone = np.isin(np.arange(first, stop), own).repeat(block.lengths)
                block.tokens[gone] = filler[block.tokens[gone]]
                if MASK in table.columns and LOSS_MASK in block.columns:
                    block.columns[LOSS_MASK][gone] = 0
            writer.add(block.with_column(ORIGINS, block.columns[ORIGINS] - first_record))
            emit(ProgressEvent(block.tokens.nbytes, len(block.tokens)))
        shard = writer.commit()
    assert shard
    return shard.checksums + (EMPTY_CHECKSUM,) * (len(table.columns) - len(shard.checksums))


def _filler(part: Part) -> Tokens:
    """For each id, the one that is stored in its place.

    That is the padding id. But `SentencePairs` may cut rows where words start, so in a cache that
    it can read, one other id keeps those places.
    """
    ids = part.vocabulary
    filler: Tokens = np.full(ids.size, ids.padding, ids.dtype)
    if part.manifest.line_ends and ids.kind and None not in (ids.cls_id, ids.sep_id):
        tokenizer = part.tokenizer
        with suppress(TokenmillError):  # it shows no starts of words
            starts = tokenizer.word_starts()[: ids.size]
            others = np.flatnonzero(starts != starts[ids.padding])
            filler[others] = others[:1]
    return filler
