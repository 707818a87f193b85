"""Which built cache each source record of a dataset goes back to.

`copy`, `dedup` and `reorder` number documents anew, and keep their records' numbers. Two datasets
hold the same text wherever they hold the same record of the same root.
"""

from typing import NamedTuple

from tokenmill.cache.parts.part import Part
from tokenmill.cache.parts.union import Parts


class Root(NamedTuple):
    """A split that was built or imported, within one member of a dataset."""

    fingerprint: str  # empty if the member lacks the split
    records: int  # in all its source files


def common_roots(one: Parts, other: Parts, *, in_shared_parts: bool) -> list[str]:
    """The fingerprints of the roots that both go back to. This reads no file of a lone cache.

    Without `in_shared_parts`, a root counts only where one holds a copy of what the other holds.
    """
    holders: dict[str, list[int]] = {}
    for number, part in enumerate(other):
        for fingerprint, _ in _recorded(part):
            holders.setdefault(fingerprint, []).append(number)
    holders.pop("", None)
    shared, common = one.shared_with(other), set()
    for part, first in zip(one, one.firsts, strict=False):
        places = [each.clipped(first, first + part.num_documents) for each in shared]
        for fingerprint, _ in _recorded(part):
            for number in holders.get(fingerprint, ()):
                low, high = other.firsts[number : number + 2]
                is_shared = part.fingerprint == other[number].fingerprint or any(
                    count and there < high and low < there + count for _, there, count in places
                )
                if in_shared_parts or not is_shared:
                    common.add(fingerprint)
    return sorted(common)


def roots(parts: Parts) -> list[Root]:
    """The roots of all the members, in the order in which their records are numbered."""
    held, found = {id(part.manifest): part for part in parts}, []
    for member in parts.members:
        records = sum(member.sources.records.values())
        part = held.get(id(member.manifest))
        recorded = _recorded(part) if part else [("", None)]
        found += [Root(name, records if count is None else count) for name, count in recorded]
    return found


def _recorded(part: Part) -> list[tuple[str, int | None]]:
    """Each root with its records, or with None if it has all the part's."""
    fingerprint = part.fingerprint
    for settings in part.manifest.history():
        if part.split in settings.get("input_roots", ()):  # it was made from a union
            return [(name, count) for name, count in settings["input_roots"][part.split]]
        if part.split not in settings.get("input_fingerprints", ()):
            break
        fingerprint = settings["input_fingerprints"][part.split]
    return [(fingerprint, None)]
