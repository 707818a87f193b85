"""What earlier stages have left of a source's epoch, as a list of pieces of its cache.

Each token of the cache has been served some number of times, by any view and packing. The remainder
is the source's tokens that have been served least, with a document's adjoining pieces joined. What
was served of a part counts in every union that has it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, TypeAlias

import msgspec
import numpy as np

from tokenmill.arrays import Ints, starts_of
from tokenmill.cache.index import Index, IndexBlock, Running
from tokenmill.cache.parts.store import TokenStore
from tokenmill.cache.parts.union import SharedRange
from tokenmill.cache.stored.manifest import checksum, to_json
from tokenmill.cache.views.selection import Selection, fingerprint_of, in_passes, piece_block
from tokenmill.load.frozen import BLOCK_DOCUMENTS
from tokenmill.load.ordering.orders import Order
from tokenmill.load.packing.packer import BasePacking, Corpus, Packer
from tokenmill.randomness import Hashes, hashes

_PIECES_AT_ONCE = 2**18
_PROBES = 16
_GROUP = 8  # so many parts of a history are added up, so that no later stage goes through each
_LEVEL = "served "  # a block's totals name how often its least served token has been


class ServedRows(NamedTuple):
    """The first turns of a packer's rows in an order."""

    packer: Packer
    order: Order
    key: Hashes
    turns: int
    digest: str  # of all that decides these rows

    def spans(self, first: int, stop: int) -> Iterator[Ints]:
        """Starts, ends and counts of what was served of a range of the cache's documents."""
        packer, store, size = self.packer, self.packer.store, self.packer.num_rows
        epochs, index = divmod(self.turns, size)
        key, near = hashes(self.key, np.array([epochs])), rows_near(packer, first, stop)
        low, high = store.whole.bounds(first, first)[0], store.whole.bounds(stop, stop)[-1]
        at_once = max(_PIECES_AT_ONCE // (1 + store.num_documents // size), 1)
        for start in near[::at_once]:
            rows = np.arange(start, min(start + at_once, near.stop))
            times = epochs + (self.order.indices(rows, np.array([size]), key) < index)
            if not times.any():
                continue
            pieces = packer.used(rows[times > 0])
            starts = store.cache_offsets(pieces.document, pieces.offset)
            spans = np.stack([starts, starts + pieces.length, times[times > 0][pieces.row]])
            yield _joined(spans[:, (low <= starts) & (starts < high)])


class ServedElsewhere(NamedTuple):
    """Rows that were served from other parts, in the numbers of those that share some with them."""

    rows: ServedRows
    shared: Sequence[SharedRange]
    whole: TokenStore

    @property
    def digest(self) -> str:
        return f"{self.rows.digest} {checksum(to_json(self.shared))}"

    def spans(self, first: int, stop: int) -> Iterator[Ints]:
        theirs = self.rows.packer.store.whole
        for each in self.shared:
            here, there, documents = each.clipped(first, stop)
            if documents:
                shift = self.whole.bounds(here, here)[0] - theirs.bounds(there, there)[0]
                for starts, ends, times in self.rows.spans(there, there + documents):
                    yield np.stack([starts + shift, ends + shift, times])


@dataclass(frozen=True)
class _ServedTogether:
    """The sum of what several orders served, as an index of the whole cache."""

    whole: Corpus
    members: "Sequence[Served]"
    digest: str

    def spans(self, first: int, stop: int) -> Iterator[Ints]:
        columns, block = self._index.columns, first // BLOCK_DOCUMENTS
        low, high = [0, *columns["block_ends"][:].tolist()][block : block + 2]
        yield np.stack([columns[name][low:high] for name in ("starts", "ends", "times")])

    @cached_property
    def _index(self) -> Index:
        return self.whole.index(f"served-{self.digest}", self._plan, BLOCK_DOCUMENTS)

    def _plan(self, first: int, stop: int) -> IndexBlock:
        edges, times = _times_served(self.members, first, stop, [])
        starts, ends, times = _joined(np.stack([edges[:-1], edges[1:], times])[:, times > 0])
        block_ends = Running(np.array([len(times)]), "spans")
        columns = {"starts": starts, "ends": ends, "times": times, "block_ends": block_ends}
        return IndexBlock(columns, {"spans": len(times)})


Served: TypeAlias = ServedRows | ServedElsewhere | _ServedTogether


def remainder(
    corpus: Corpus, whole: Corpus, history: Sequence[Served], packing: BasePacking
) -> tuple[Corpus | None, int]:
    """The least served part of a corpus, for a packing, and how often that has been served.

    The part is None if all is served equally. `whole` is the cache that the corpus is a view of.
    """
    store, served = corpus.store, [each.digest for each in history]
    whole_documents, trims = not packing.packs_pieces, packing.trimmed_ids(corpus.vocabulary)
    name, level = f"remainder-{checksum(to_json([served, whole_documents, trims]))}", 0
    grouped = _grouped(whole, history)
    while True:
        plan = partial(_plan, store, grouped, level, whole_documents, trims)
        index = corpus.index(
            f"{name}-{level}", plan, BLOCK_DOCUMENTS, documents=store.whole.num_documents
        )
        levels = [int(key[len(_LEVEL) :]) for key in index.totals if key.startswith(_LEVEL)]
        if index.totals["pieces"] or not levels:
            break
        level = min(levels)
    if index.totals["tokens"] in (0, store.num_tokens - sum(trims) * store.num_documents):
        return None, level
    assert corpus.index_folder
    vocabulary = corpus.vocabulary
    rest = replace(
        corpus,
        store=Selection(store.whole, index, range(0, store.whole.num_documents, BLOCK_DOCUMENTS)),
        # Its pieces have been trimmed already.
        vocabulary=msgspec.structs.replace(vocabulary, before=(), after=())
        if any(trims)
        else vocabulary,
        index_folder=corpus.index_folder / f"rest-{fingerprint_of(index, str(trims))}",
    )
    return rest, level


def _grouped(whole: Corpus, history: Sequence[Served]) -> Sequence[Served]:
    """The same history in a few parts. A longer one shares the groups of its start."""
    if len(history) < _GROUP:
        return history
    grouped, groups = len(history) - len(history) % _GROUP, []
    for start in range(0, grouped, _GROUP):
        members = history[start : start + _GROUP]
        digest = checksum(to_json([each.digest for each in members]))
        groups.append(_ServedTogether(whole, members, digest))
    return [*_grouped(whole, groups), *history[grouped:]]


def _times_served(
    history: Sequence[Served], first: int, stop: int, cuts: Sequence[Ints]
) -> tuple[Ints, Ints]:
    """Edges in a block's tokens, which include `cuts`, and how often each gap has been served."""
    found = [spans for each in history for spans in each.spans(first, stop)]
    starts, ends, times = np.concatenate([np.empty((3, 0), np.int64), *found], axis=1)
    del found
    edges = np.sort(np.concatenate([starts, ends, *cuts]))
    edges = edges[np.diff(edges, prepend=-1) > 0]
    rises, falls = (np.bincount(edges.searchsorted(at), times, len(edges)) for at in (starts, ends))
    return edges, (rises - falls).cumsum()[:-1].astype(np.int64)


def _plan(
    store: TokenStore,
    history: Sequence[Served],
    level: int,
    whole_documents: bool,
    trims: tuple[int, int],
    first: int,
    stop: int,
) -> IndexBlock:
    copies, bounds = store.copies(first, stop), store.whole.bounds(first, stop)
    # Between two neighbouring edges, all tokens are of one document and were served equally often.
    text = [
        np.minimum(bounds[:-1] + trims[0], bounds[1:]),
        np.maximum(bounds[1:] - trims[1], bounds[:-1]),
    ]
    cuts = [bounds, *text] if any(trims) else [bounds]
    edges, served = _times_served(history if copies.any() else [], first, stop, cuts)
    firsts = edges.searchsorted(bounds)
    if whole_documents:
        served, edges = np.maximum.reduceat(served, firsts[:-1]), bounds
        firsts = np.arange(len(bounds))
    owners = np.arange(stop - first).repeat(np.diff(firsts))
    wanted = copies[owners]
    if any(trims):
        wanted *= (text[0][owners] <= edges[:-1]) & (edges[1:] <= text[1][owners])
    parts, passes = in_passes(((level + 1) * wanted - served).clip(0, wanted))
    apart = (np.diff(parts, prepend=-2) != 1) | (np.diff(owners[parts], prepend=-1) != 0)
    opens = np.flatnonzero(apart | (np.diff(passes, prepend=0) != 0))
    lows, highs = edges[parts[opens]], edges[parts[np.append(opens, len(parts))[1:] - 1] + 1]
    columns, totals = piece_block(first + owners[parts[opens]], lows, highs - lows, cut=True)
    if wanted.any():
        totals = {**totals, f"{_LEVEL}{(served[wanted > 0] // wanted[wanted > 0]).min()}": 1}
    return IndexBlock(columns, totals)


def rows_near(packer: Packer, first: int, stop: int) -> range:
    """Rows that include all those of a range of the cache's documents.

    Every packer's rows go through its documents a block at a time.
    """
    if not (held := packer.store.covering(first, stop)):
        return range(0)
    if len(held) == packer.store.num_documents:
        return range(packer.num_rows)
    low = _first_row(packer, held[0] // BLOCK_DOCUMENTS, np.maximum)
    return range(low, _first_row(packer, held[-1] // BLOCK_DOCUMENTS + 1, np.minimum))


def _first_row(packer: Packer, block: int, pick: np.ufunc) -> int:
    """The first row whose picked document lies in a block or later. It tries many at a time."""
    low, high = 0, packer.num_rows
    while low < high:
        rows = np.arange(low, high, -(-(high - low) // _PROBES))
        pieces = packer.pieces(rows)
        picked = pick.reduceat(pieces.document, starts_of(np.bincount(pieces.row)))
        before = int(np.count_nonzero(picked // BLOCK_DOCUMENTS < block))
        low = int(rows[before - 1]) + 1 if before else low
        high = int(rows[before]) if before < len(rows) else high
    return low


def _joined(spans: Ints) -> Ints:
    """Spans that follow each other with the same count, as one."""
    starts, ends, times = spans
    opens = np.flatnonzero((starts != np.roll(ends, 1)) | (np.diff(times, prepend=0) != 0))
    return np.stack([starts[opens], ends[np.append(opens, len(ends))[1:] - 1], times[opens]])
