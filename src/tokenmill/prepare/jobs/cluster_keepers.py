"""Keeping one member of each cluster of near-duplicates through a rewrite.

`duplicate` says that another document stays in this one's place. If a rewrite drops that document,
`NOT duplicate` would lose the whole cluster, so another member takes its place.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.cache.dataset import Dataset
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option

Tables: TypeAlias = Callable[[], Iterable[pa.Table]]  # a split's attributes, from its start


def cluster_prefixes(reader: Dataset) -> list[str]:
    """What stands before `duplicate` in the name of each set of near-duplicates' attributes."""
    types = {field.name: field.type for field in reader.attributes.schema}
    prefixes = [name.removesuffix("duplicate") for name in types if name.endswith("duplicate")]
    return [
        prefix
        for prefix in prefixes
        if types[f"{prefix}duplicate"] == pa.bool_()
        and types.get(f"{prefix}cluster") == types.get(f"{prefix}cluster_size") == pa.int64()
    ]


def check_all_compared(reader: Dataset) -> None:
    """`dedup` keeps the first copy. If that was never compared, `NOT duplicate` drops it too."""
    for name in (f"{prefix}duplicate" for prefix in cluster_prefixes(reader)):
        if any(table[name].null_count for table in reader.attributes.blocks([name])):
            raise TokenmillError(
                f"Only some documents of {reader.location} have {name!r}. If dedup keeps a copy "
                f"that has none, `NOT {name}` loses that text. Pass the {option('where')} that "
                f"near-duplicates were found with, or {option('where', 'true')} to read every "
                "document."
            )


def with_keepers(
    read: Dataset, written: Tables, *, is_dedup: bool, cut_repeats: bool
) -> Iterator[pa.Table]:
    """The attributes of a rewritten split, in which each cluster still has a document that stays.

    `read` is the split or the view that it was made from. After `cut_repeats`, only a cluster's
    first member still has the shared text, so that one stays.
    """
    elected = {
        prefix: _elect(read, written, prefix, is_dedup, cut_repeats)
        for prefix in cluster_prefixes(read)
    }
    stops = {prefix: keepers + 1 for prefix, (_, keepers) in elected.items()}
    if cut_repeats:
        stops = {
            prefix: _ends_of_pieces(written, prefix, *each) for prefix, each in elected.items()
        }
    first = 0
    for table in written():
        for prefix, (clusters, keepers) in elected.items():
            table = _marked(table, first, prefix, clusters, keepers, stops[prefix])
        first += len(table)
        yield table


def _elect(
    read: Dataset, written: Tables, prefix: str, is_dedup: bool, cut_repeats: bool
) -> tuple[Ints, Ints]:
    """The clusters that get another keeper, in ascending order, and each one's new number."""
    names = [f"{prefix}duplicate", f"{prefix}cluster"]
    clusters = _clusters_with_duplicates(written(), prefix)
    counts, is_ambiguous = _keepers_before(read, prefix, clusters)
    remaining = _count_keepers(written(), prefix, clusters)
    if (is_ambiguous & (cut_repeats | (remaining < counts))).any():
        raise TokenmillError(
            f"In {read.location}, {names[1]!r} has numbers that stand for several clusters, since "
            "a union's members were annotated apart. So no document can take the place of one "
            f"that this drops or cuts, and `NOT {names[0]}` would lose its text. Find the "
            f"near-duplicates again in the whole input, with {option('overwrite', True)}."
        )
    # A cluster whose keeper is in another split or cache gives way to that, as before.
    clusters = clusters.compress((counts > 0) & (cut_repeats | (remaining == 0)))
    only_copies = np.empty(0, np.int64)
    if is_dedup and not cut_repeats:
        # A keeper that was read and then dropped is a copy of another member or of held-out text.
        were_read = _count_keepers(read.attributes.blocks(names), prefix, clusters) > 0
        only_copies = clusters.compress(were_read)
    keepers, best, first = np.full(len(clusters), -1), np.full(len(clusters), -np.inf), 0
    for table in written() if len(clusters) else ():
        rows, places = _members(table, prefix, clusters)
        similarity = np.ones(len(rows))
        if (name := f"{prefix}duplicate_similarity") in table.column_names and not cut_repeats:
            similarity = table[name].fill_null(1.0).to_numpy()[rows]
        similarity[_among(clusters[places], only_copies) & (similarity < 1)] = -np.inf
        order = np.lexsort((-similarity, places))
        order = order[np.diff(places[order], prepend=-1) != 0]
        better = order[similarity[order] > best[places[order]]]
        keepers[places[better]], best[places[better]] = first + rows[better], similarity[better]
        first += len(table)
    return clusters, keepers


def _keepers_before(read: Dataset, prefix: str, clusters: Ints) -> tuple[Ints, NDArray[np.bool_]]:
    """Each cluster's keepers in the input's caches, and whether its number has several meanings."""
    names = [f"{prefix}duplicate", f"{prefix}cluster"]
    counts, meanings = np.zeros((2, len(clusters)), np.int64)
    for part in {(part.location, part.split): part for part in read.parts}.values():
        attributes = Dataset.of(part).attributes
        if {*names} <= {*attributes.names}:
            own = _count_keepers(attributes.blocks(names), prefix, clusters)
            counts += own
            # In a cache with one origin, several keepers are pieces or copies of one document.
            from_union = any("input_roots" in settings for settings in part.manifest.history())
            meanings += own if from_union else own > 0
    return counts, meanings > 1


def _count_keepers(tables: Iterable[pa.Table], prefix: str, clusters: Ints) -> Ints:
    """How many documents of each cluster are not duplicates."""
    counts = np.zeros(len(clusters), np.int64)
    for table in tables:
        rows, places = _members(table, prefix, clusters)
        stays = ~table[f"{prefix}duplicate"].fill_null(True).to_numpy()
        np.add.at(counts, places[stays[rows]], 1)
    return counts


def _clusters_with_duplicates(tables: Iterable[pa.Table], prefix: str) -> Ints:
    """The clusters of the documents that are marked as duplicates, in ascending order."""
    found = [np.empty(0, np.int64)]
    for table in tables:
        marked = table.filter(table[f"{prefix}duplicate"])
        found.append(np.unique(marked[f"{prefix}cluster"].drop_null().to_numpy()))
    return np.unique(np.concatenate(found))


def _members(table: pa.Table, prefix: str, clusters: Ints) -> tuple[Ints, Ints]:
    """The rows that are in any of the clusters, and the place of each one's cluster."""
    own = table[f"{prefix}cluster"].fill_null(-1).to_numpy()
    rows = np.flatnonzero(_among(own, clusters))
    return rows, clusters.searchsorted(own[rows])


def _among(values: Ints, ascending: Ints) -> NDArray[np.bool_]:
    return np.not_equal(ascending.searchsorted(values), ascending.searchsorted(values, "right"))


def _ends_of_pieces(written: Tables, prefix: str, clusters: Ints, keepers: Ints) -> Ints:
    """Where each keeper ends. `dedup` may have divided it into neighbours with the same marks."""
    stops, first = keepers + 1, 0
    marks = np.full((2, len(clusters)), np.nan)  # each keeper's verdict and similarity
    for table in written() if len(clusters) else ():
        rows, places = _members(table, prefix, clusters)
        own = np.zeros((2, len(rows)))
        for number, name in enumerate((f"{prefix}duplicate", f"{prefix}duplicate_similarity")):
            if name in table.column_names:
                own[number] = table[name].cast(pa.float64()).fill_null(-1).to_numpy()[rows]
        is_keeper = first + rows == keepers[places]
        marks[:, places[is_keeper]] = own[:, is_keeper]
        alike = (own == marks[:, places]).all(axis=0) & ~is_keeper
        for row, place in zip(rows[alike].tolist(), places[alike].tolist(), strict=True):
            if first + row == stops[place]:
                stops[place] += 1
        first += len(table)
    return stops


def _marked(
    table: pa.Table, first: int, prefix: str, clusters: Ints, keepers: Ints, stops: Ints
) -> pa.Table:
    """The table, in which each cluster's rows from its keeper to its stop are those that stay."""
    rows, places = _members(table, prefix, clusters)
    if not len(rows):
        return table
    marks = table[name := f"{prefix}duplicate"]
    duplicate = marks.fill_null(True).to_numpy().copy()
    duplicate[rows] = (first + rows < keepers[places]) | (first + rows >= stops[places])
    marks = pa.array(duplicate, mask=marks.is_null().to_numpy())
    return table.set_column(table.column_names.index(name), name, marks)
