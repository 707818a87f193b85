"""`join`: one document of each group of sorted files."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import cast

import numpy as np
import pyarrow as pa

from tokenmill.arrays import Ints, bounds_of, ranges, runs
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.documents import ATTRIBUTES, LOSS_MASK, ORIGINS, AttributeValues, Documents
from tokenmill.cache.stored.attribute_index import JOINED_FILES, JOINED_RECORDS, JOINED_STARTS
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.prepare.reorder.scores import checked_id, id_of_text

MAX_GROUP_TOKENS = 2**20
_TOKENS_AT_ONCE = 2**22


@dataclass(frozen=True, kw_only=True)
class Joiner:
    """Joins the files of one split. Only the first keeps its start ids, and the last its end."""

    source: Dataset
    separator: int
    max_tokens: int
    shared: Sequence[str]  # the attributes that all of a group's files have in common

    def measured(self, files: Documents, keys: pa.Table) -> pa.Table:
        """The files' keys, with the tokens of each one's `head`, `text` and `tail`."""
        ids, ends = self.source.vocabulary, files.lengths.cumsum()
        head, tail = np.full(len(files), len(ids.before)), np.full(len(files), len(ids.after))
        # Imported ids do not say what is around a document. A conversation's are its template's.
        if not (ids.before or ids.after or LOSS_MASK in files.columns):
            tail += files.tokens[ends - 1] == ids.eos_id
            head += (files.tokens[ends - files.lengths] == ids.bos_id) & (files.lengths > tail)
        sizes = {"head": head, "text": files.lengths - head - tail, "tail": tail}
        return pa.table(dict(zip(keys.column_names, keys.columns, strict=True)) | sizes)

    def first_files(self, keys: pa.Table) -> Ints:
        """Where each document begins, among sorted files of which the first begins one."""
        import pyarrow.compute as pc

        head, text, tail = _sizes(keys)
        groups = keys["group"]
        firsts = np.flatnonzero(np.append(True, pc.not_equal(groups[1:], groups[:-1]).to_numpy()))
        stops = np.append(firsts[1:], len(keys))
        # A document of the files from i to j has reach[j] - base[i] tokens.
        places = bounds_of(text + 1)
        base, reach = places[:-1] - head, places[1:] - 1 + tail
        large = reach[stops - 1] - base[firsts] > self.max_tokens
        cuts = []
        for first, stop in zip(firsts[large].tolist(), stops[large].tolist(), strict=True):
            while first < stop:
                cuts.append(first)
                fitting = reach[first:stop].searchsorted(base[first] + self.max_tokens, "right")
                first += max(int(fitting), 1)
        return np.union1d(firsts, np.array(cuts, np.int64))

    def join(self, files: Documents, keys: pa.Table, dropped: Counter[str]) -> Iterator[Documents]:
        """The documents that some sorted files make, a few at a time, since each edit copies."""
        firsts = self.first_files(keys)
        bounds = np.append(firsts, len(files))
        edges = runs(bounds_of(files.lengths)[firsts] // _TOKENS_AT_ONCE)[1]
        for low, high in pairwise(edges):
            some = slice(bounds[low], bounds[high])
            yield self._joined(files[some], keys[some], firsts[low:high] - some.start, dropped)

    def _joined(
        self, files: Documents, keys: pa.Table, firsts: Ints, dropped: Counter[str]
    ) -> Documents:
        head, _, tail = _sizes(keys)
        bounds = np.append(firsts, len(files))
        later = np.delete(np.arange(len(files)), firsts)  # each gets a separator before it
        separated = files.without_column(ATTRIBUTES).insert(
            bounds_of(files.lengths)[later], self.separator
        )
        starts = bounds_of(separated.lengths)[later]
        removed = np.zeros(len(separated.tokens), bool)
        removed[ranges(starts, head[later])] = True
        removed[ranges(starts - 1 - tail[later - 1], tail[later - 1])] = True
        dropped["tokens around joined files"] += int(np.count_nonzero(removed))
        trimmed = separated.without_tokens(removed)
        places = bounds_of(trimmed.lengths)
        within = places[:-1] - places[firsts].repeat(np.diff(bounds))
        attributes = AttributeValues(self._attributes(files, bounds, within))
        return trimmed.recut(places[bounds[1:]]).with_column(ATTRIBUTES, attributes)

    def _attributes(self, files: Documents, bounds: Ints, starts: Ints) -> pa.Table:
        """The shared attributes as they are, and all others as lists with an item for each file."""
        columns = {}
        if ATTRIBUTES in files.columns:
            table = cast(AttributeValues, files.columns[ATTRIBUTES]).table
            for name, values in zip(table.column_names, table.columns, strict=True):
                columns[name] = values.combine_chunks()
        origins = map(self.source.sources.origin, files.columns[ORIGINS].tolist())
        names, records = zip(*origins, strict=True)
        columns |= {JOINED_FILES: names, JOINED_RECORDS: records, JOINED_STARTS: starts}
        return pa.table(
            {
                name: values.take(bounds[:-1])
                if name in self.shared
                else pa.ListArray.from_arrays(bounds, values)
                for name, values in columns.items()
            }
        )


def separator_id(source: Dataset, separator: str | int | None) -> int:
    """The id that goes between files. A command gives an id as its digits."""
    if separator is None:
        if source.vocabulary.eos_id is None:
            raise TokenmillError(
                f"The cache has no end token to put between files. Pass {option('separator')}."
            )
        return source.vocabulary.eos_id
    if not isinstance(separator, str):
        return checked_id(source, "separator", separator)
    if separator.isdecimal():
        return checked_id(source, "separator", int(separator))
    return id_of_text(source, separator, "separator", "separator")


def _sizes(keys: pa.Table) -> list[Ints]:
    return [keys[name].to_numpy() for name in ("head", "text", "tail")]
