"""Documents that `reorder` has joined from several files, and the attributes that list those."""

from bisect import bisect_right
from typing import TYPE_CHECKING

import numpy as np

from tokenmill.cache.stored.attribute_index import JOINED_FILES, JOINED_RECORDS, JOINED_STARTS
from tokenmill.cache.stored.origins import Origin
from tokenmill.errors import TokenmillError

if TYPE_CHECKING:
    from tokenmill.cache.dataset import Dataset


def is_joined(dataset: "Dataset") -> bool:
    """Whether any of its parts goes back to a join."""
    return any("join" in each for part in dataset.parts for each in part.manifest.history())


def refuse_joined(dataset: "Dataset", what: str) -> None:
    """Refuse what would move the tokens of joined files, which would then lose their origins."""
    if is_joined(dataset):
        raise TokenmillError(
            f"The documents of {dataset.location} are joined from several files, and {what} "
            "would lose track of those. Use the cache that they were joined from."
        )


def origin_at(dataset: "Dataset", document: int, token: int) -> Origin:
    """The origin of one token of a document, given by its number in the whole cache."""
    if token and is_joined(dataset):
        names = JOINED_FILES, JOINED_RECORDS, JOINED_STARTS
        row = dataset.whole.attributes.take(names, np.array([document]))
        files, records, starts = row.to_pylist()[0].values()
        if starts:  # another member of a union may not be joined
            index = bisect_right(starts, token) - 1
            return Origin(files[index], records[index])
    return dataset.parts.origin(document)


def documents_holding(cache: "Dataset", origin: Origin) -> list[int]:
    """The documents of a joined cache that hold a record."""
    import pyarrow.compute as pc

    found: list[int] = []
    for table in cache.attributes.blocks(["document", JOINED_FILES, JOINED_RECORDS]):
        files, records = (pc.list_flatten(table[name]) for name in (JOINED_FILES, JOINED_RECORDS))
        same = pc.and_(pc.equal(files, origin.file), pc.equal(records, origin.record))
        rows = pc.list_parent_indices(table[JOINED_FILES]).filter(same)
        found += table["document"].take(rows.unique()).to_pylist()
    return found
