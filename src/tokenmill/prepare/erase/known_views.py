"""Which of the documents that are to be erased the views on this machine hold.

A view's index says so, however the view was made. Once the values are gone nothing else can.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.cache.index import Index, index_folders, stored_index
from tokenmill.cache.parts.part import Part
from tokenmill.cache.stored.erasures import Identity, view_label
from tokenmill.cache.views.erased_copies import copies_in, occurrences
from tokenmill.cache.views.group_index import GroupIndex, group_view_name, one_of_groups
from tokenmill.cache.views.selection import fingerprint_of
from tokenmill.cache.views.view_index import BLOCK_DOCUMENTS
from tokenmill.errors import TokenmillError, message_of, warn


def views_holding(part: Part, documents: Ints, index_dir: Path | None) -> dict[str, list[int]]:
    """What the part records of its views, with what their indexes say of these documents."""
    views = dict(part.erased.views)

    def learn(label: str, counts: Ints) -> None:
        # An index that was built after an earlier erasure may lack what that one took.
        recorded = occurrences(documents, np.array(views.get(label, []), np.int64))
        if len(held := documents.repeat(np.maximum(counts, recorded))):
            views[label] = held.tolist()

    for fingerprint, first, folder in _index_folders(part, index_dir, "view", "groups"):
        try:
            for name, index in _views_in(folder):
                learn(view_label(fingerprint, name, first), copies_in(index, documents + first))
        except TokenmillError as error:
            warn(f"A view's index is passed over. {message_of(error)}")
    return views


def view_identities(part: Part, index_dir: Path | None) -> dict[str, Identity]:
    """What the part records of its views' identities, with those of the indexes that are here.

    An index that was built after an erasure does not count, since it may be a run's wrong one.
    """
    identities = dict(part.erased.identities)
    for fingerprint, first, folder in _index_folders(part, index_dir, "view", "groups"):
        with suppress(TokenmillError):  # `views_holding` warns of it
            views = [] if folder.suffix else list(_views_in(folder))
            for name, index in views:
                own = name if name == folder.name else one_of_groups(name, len(views))
                held = Identity(fingerprint_of(index, fingerprint), index.totals["pieces"])
                identities[view_label(fingerprint, own, first)] = held
    return identities


def fitted_curves(part: Part, index_dir: Path | None) -> dict[str, str]:
    """What the part records of upsampled views, with the curves that are on this machine."""
    curves = dict(part.erased.curves)
    for fingerprint, first, folder in _index_folders(part, index_dir, "curves"):
        label = view_label(fingerprint, folder.name.partition(".")[0], first)
        try:
            if label not in curves and (index := stored_index(folder, 1)):
                curves[label] = index.columns["bytes"][:].tobytes().decode()
        except TokenmillError as error:
            warn(f"A view's index is passed over. {message_of(error)}")
    return curves


def _index_folders(
    part: Part, index_dir: Path | None, *kinds: str
) -> Iterator[tuple[str, int, Path]]:
    """Each index of the part or a union with it, with their fingerprint and the part's place."""
    for folder, fingerprint, members in index_folders(index_dir):
        for first in (at for member, at in members if member == part.fingerprint):
            for index in sorted(each for kind in kinds for each in folder.glob(f"{kind}-*")):
                yield fingerprint, first, index


def _views_in(folder: Path) -> Iterator[tuple[str, Index]]:
    if (index := stored_index(folder, BLOCK_DOCUMENTS)) is None:
        return
    own_name = folder.name.partition(".")[0]
    if own_name.startswith("view-"):
        yield own_name, index
        return
    groups = GroupIndex(index)
    for name in groups.numbers:
        yield group_view_name(own_name, name), groups.of(name)
