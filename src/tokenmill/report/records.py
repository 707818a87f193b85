"""From a source file and a record in it to the documents that it became."""

from collections.abc import Mapping

import numpy as np

from tokenmill.cache.dataset import Dataset
from tokenmill.cache.origins import Origin
from tokenmill.errors import TokenmillError
from tokenmill.load.tables import suggestion

_BLOCK_DOCUMENTS = 2**20


def documents_from(
    caches: Mapping[str | None, Dataset], file: str, record: int
) -> list[tuple[str | None, int]]:
    """Each source and document that comes from a record. A rewrite can make several of one."""
    names = {name for cache in caches.values() for name in cache.sources.records}
    origin = Origin(_known_file(file, names), record)
    sizes = {
        source: records[origin.file]
        for source, cache in caches.items()
        if origin.file in (records := cache.sources.records)
    }
    if not 1 <= record <= max(sizes.values()):
        raise TokenmillError(
            f"{origin.file} has no record {record}: "
            f"the cache knows of {max(sizes.values()):,}, counted from 1."
        )
    found = [
        (source, document)
        for source, size in sizes.items()
        if record <= size
        for document in _documents(caches[source], origin)
    ]
    if not found:
        raise TokenmillError(
            f"No document of this split starts at {origin.file}, record {record}. The record is in "
            "another split (see --split), was joined to an earlier one, or was dropped "
            "(see `tokenmill info`)."
        )
    return found


def _known_file(file: str, names: set[str]) -> str:
    """Stored names lack the sources' common parent, and a user may leave out more, or less."""
    if longer := [name for name in names if f"/{file}".endswith(f"/{name}")]:
        return max(longer, key=len)
    shorter = sorted(name for name in names if name.endswith(f"/{file}"))
    if len(shorter) > 1:
        raise TokenmillError(
            f"{len(shorter):,} source files end in {file!r}, such as {shorter[0]!r} and "
            f"{shorter[1]!r}. Give more of the path."
        )
    if not shorter:
        raise TokenmillError(f"There is no source file {file!r}. {suggestion(file, sorted(names))}")
    return shorter[0]


def _documents(cache: Dataset, origin: Origin) -> list[int]:
    """A reordered cache keeps its origins in no order, so all of them are read."""
    store, number = cache.store, cache.sources.number(origin)
    found: list[int] = []
    for start in range(0, cache.num_documents, _BLOCK_DOCUMENTS):
        documents = np.arange(start, min(start + _BLOCK_DOCUMENTS, cache.num_documents))
        found += documents[store.origins(documents) == number].tolist()
    return found
