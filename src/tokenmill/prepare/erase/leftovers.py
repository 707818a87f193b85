"""Removing what is left of erased documents, once the manifest says that they are erased.

Every step can be repeated, so the next `erase` finishes what a killed one began.
"""

import shutil
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from tokenmill.cache.attributes.reader import with_nulls_at
from tokenmill.cache.parts.part import Part
from tokenmill.cache.stored import attribute_index as index
from tokenmill.cache.stored.attribute_index import AttributeFile, StoredAttribute
from tokenmill.cache.stored.format import LINEAGE
from tokenmill.cache.stored.lineage import read_lineage, write_lineage
from tokenmill.cache.stored.manifest import DamagedCache, to_json
from tokenmill.cache.writing.cache_writer import unused_files
from tokenmill.cache.writing.lease import LEASE
from tokenmill.storage.folder import UNFINISHED, Folder
from tokenmill.storage.local import LocalFolder

_CLEARED = "(removed by erase)"


def remove_leftovers(cache: Part) -> None:
    """The caller holds the lease. The old shards go last, since `verify` looks for those."""
    _clear_attributes(cache, cache.folder.child(index.FOLDER), own=True)
    if cache.attributes_folder is not None:
        _clear_attributes(cache, cache.attributes_folder, own=False)
    _clear_conditions(cache)
    cache.folder.delete(sorted(unused_files(cache.folder, cache.manifest) - {LEASE}))


def _clear_conditions(cache: Part) -> None:
    """Take the views that made the cache out of its history, since they may quote a value."""
    folder, stamps = cache.folder, cache.folder.child(index.STAMPS)
    try:
        lineage = read_lineage(folder, cache.manifest)
    except DamagedCache:
        lineage = None
    if lineage is None:
        folder.delete([LINEAGE])
    else:
        for step in (*lineage.steps, *lineage.attributes):
            if "view" in step.settings:
                step.settings["view"] = _CLEARED
        write_lineage(folder, cache.manifest, lineage)
    for name in (name for name in stamps.entries() if name.endswith(".json")):
        with suppress(msgspec.DecodeError):  # `prepare` replaces a damaged one
            stamp = msgspec.json.decode(stamps.read(name) or b"", type=dict[str, Any])
            if "where" in stamp.get("settings", ()):
                stamp["settings"]["where"] = _CLEARED
                stamps.write(name, to_json(stamp))


def _clear_attributes(cache: Part, folder: Folder, *, own: bool) -> None:
    """Null the erased documents' values, and delete every other file that could hold any."""
    manifest = cache.manifest

    def current() -> list[StoredAttribute]:
        listed = index.read_own(cache.folder, manifest) if own else []
        listed += [each for added in index.read_additions(folder, manifest) for each in added]
        return [each.stored for each in index.located(folder, listed).values()]

    before = current()
    cleared = (_cleared(cache.with_split(each.split), folder, each) for each in before)
    if changed := [each for each in cleared if each not in before]:
        from tokenmill.cache.attributes.writer import add_attributes  # imports pyarrow

        add_attributes(folder, manifest, changed, lambda: None)
    listed = current()
    used = {name for each in listed for name, _ in each.paths()}
    # Another folder may hold files that are not this cache's.
    places = [index.column_folder(each.split, each.name) for each in listed]
    places += [f"{split}/" for split in manifest.splits if own]
    unused = (name for name in folder.sizes().keys() - used if index.OURS.fullmatch(name))
    folder.delete(name for name in unused if name.startswith((index.BAND_KEYS, *places)))
    work = folder.child(UNFINISHED)
    work.delete(work.sizes())
    if isinstance(work, LocalFolder):  # and the empty folders of a killed `annotate`
        shutil.rmtree(work.location, ignore_errors=True)


def _cleared(part: Part, folder: Folder, attribute: StoredAttribute) -> StoredAttribute:
    """The attribute with new files in place of those that have a value of an erased document."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    from tokenmill.cache.attributes.writer import write_file

    erased, files, first = np.array(part.erased.documents, np.int64), list[AttributeFile](), 0
    for name, file in attribute.paths():
        rows = erased[slice(*erased.searchsorted([first, first + file.documents]))] - first
        if len(rows):
            parquet = pq.ParquetFile(pa.BufferReader(index.read_file(folder, name, file)))
            values = parquet.reader.read_column(1)
            if values.take(rows).null_count < len(rows):
                nulled = with_nulls_at(values, rows).combine_chunks()
                file = write_file(folder, attribute.split, attribute.name, first, nulled)
        files.append(file)
        first += file.documents
    if files == attribute.files:
        return attribute
    erasures = len(part.manifest.erasures)
    return msgspec.structs.replace(
        attribute, files=files, erasures=erasures, first_digest=attribute.digest
    )
