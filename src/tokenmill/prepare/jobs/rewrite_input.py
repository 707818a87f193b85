"""What a rewritten cache records of its input, and inherits from it.

The input may be a cache, a view or a union. The output is always one cache.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tokenmill.cache.attributes.reader import attributes_digest
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.lineage import inherited_lineage
from tokenmill.cache.parts.part import Part
from tokenmill.cache.parts.roots import roots
from tokenmill.cache.parts.union import listed_locations
from tokenmill.cache.stored.commits import key_of
from tokenmill.cache.stored.origins import Origin
from tokenmill.cache.writing.new_lineage import Ancestry
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option


@dataclass(frozen=True)
class RewriteInput:
    """The split that a command works on, and the others that it carries along."""

    source: Dataset
    others: Sequence[Dataset]  # each under the conditions of the source's view

    @property
    def read(self) -> dict[str, Dataset]:
        """The splits that are written, by name."""
        return {each.split: each for each in (self.source, *self.others)}

    @property
    def most_tokens(self) -> int:
        """The tokens of all the whole splits, or of a view that repeats more."""
        return max(sum(each.num_tokens for each in self._whole), self.source.num_tokens)

    @property
    def line_ends(self) -> bool:
        return all(member.manifest.line_ends for member in self.source.parts.members)

    def settings(self) -> dict[str, Any]:
        """All about the input that decides the output. A rerun compares these."""
        source, members = self.source, self.source.parts.members
        written = {each.split: each.fingerprint for each in self.others}
        settings: dict[str, Any] = {
            "split": source.split,
            "input_settings": members[0].manifest.settings,
            "input_fingerprints": {each.split: each.fingerprint for each in self._whole},
            "input_view": source.fingerprint if source.steps else None,
            "input_checksum": members[0].manifest.checksum,  # also covers its origins and drops
            "input_attributes": self.attributes_digest(),
        }
        changed = {
            each.split: written.get(each.split, "left out")
            for each in self._whole[1:]
            if written.get(each.split) != each.fingerprint
        }
        settings["view_of_other_splits"] = changed or None
        if len(members) > 1:
            distinct = {key_of(each.manifest.settings): each.manifest.settings for each in members}
            settings["other_input_settings"] = list(distinct.values())[1:] or None
            settings["input_checksum"] = key_of([each.manifest.checksum for each in members])
            settings["input_roots"] = {each.split: roots(each.parts) for each in self._whole}
        return settings

    def attributes_digest(self) -> str | None:
        """A hash of the attributes of all the splits, as they are now."""
        return attributes_digest([each.attributes for each in self._whole])

    def check_attributes(self, *, allow_missing: bool = False) -> None:
        """Refuse attributes whose types conflict, and those that only some members have."""
        for split in self.read.values():
            if len(split.parts) == 1:
                continue
            attributes = split.whole.attributes
            attributes.read(attributes.stored_names, 0, 0)
            names = [name for name in attributes.stored_names if attributes.lacking(name)]
            if names and not allow_missing:
                raise TokenmillError(
                    f"In the {split.split} split, only some members of the union have "
                    f"{', '.join(map(repr, names))}: {names[0]!r} is missing from "
                    f"{listed_locations(attributes.lacking(names[0]))}. Such documents would "
                    "get null, and a condition on the output would silently leave them all out. "
                    "Annotate the union first, which does only those members, or accept the "
                    f"nulls with {option('allow_missing_attributes', True)}."
                )

    def dropped(self) -> Counter[str]:
        """What the members had dropped already, and the documents that a view leaves out."""
        dropped = Counter[str]()
        for member in self._caches.values():
            dropped.update(member.manifest.dropped)
        if any(each.steps or len(each.parts.erased) for each in (self.source, *self._whole)):
            parts = {(part.location, part.split): part for s in self._whole for part in s.parts}
            held = sum(part.num_documents for part in parts.values())
            kept = sum(each.distinct_documents for each in self.read.values())
            erased = sum(len(part.erased.documents) for part in parts.values())
            dropped["erased documents"] += erased
            dropped["documents outside the view"] += held - kept - erased
        return dropped

    def ancestry(self, renamed: Mapping[str, str]) -> Ancestry:
        """What the new cache's lineage takes from the members."""
        lineage = inherited_lineage(self._caches.values(), renamed)
        return Ancestry(lineage, self.source.parts.dropped, str(self.source.with_erased))

    def bad_records(self) -> list[tuple[int, str]]:
        """The records that the members list as skipped, numbered through all their sources."""
        found, first = [], 0
        for member in self.source.parts.members:
            for each in member.manifest.skipped:
                number = member.sources.number(Origin(each.file, each.record))
                found.append((first + number, each.problem))
            first += sum(member.sources.records.values())
        return found

    @cached_property
    def _whole(self) -> list[Dataset]:
        """All the documents of every split, with the source's first."""
        return [self.source.whole, *self.source.other_splits()]

    @property
    def _caches(self) -> dict[str, Part]:
        """The members by location, since several may be views of one cache."""
        return {member.location: member for member in self.source.parts.members}
