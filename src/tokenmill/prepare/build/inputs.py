"""A build's input, cut into units."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from tokenmill.prepare.build.config import BuildConfig
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.listing import Listing, report_passed_over
from tokenmill.prepare.sources.units import FileRange, Unit, cut_into_units, regroup_by_name

VALIDATION = "validation"


class SizeCap(NamedTuple):
    """What a cap on a split's size still allows."""

    documents: float = math.inf
    tokens: float = math.inf

    def less(self, documents: int, tokens: int) -> "SizeCap":
        return SizeCap(self.documents - documents, self.tokens - tokens)

    def over_used(self, whole: "SizeCap") -> float:
        """What is left of a cap, over what has been used of it."""
        limits = [(left, cap) for left, cap in zip(self, whole, strict=True) if cap < math.inf]
        return min(left / max(cap - left, 1) for left, cap in limits)


@dataclass(frozen=True)
class BuildInput:
    """The files of a build, and the units that they are cut into."""

    files: list[SourceFile]
    units: list[Unit]
    shard_bytes: int
    cap: SizeCap

    @classmethod
    def of(cls, listing: Listing, config: BuildConfig) -> "BuildInput":
        cap = SizeCap(config.max_documents or math.inf, config.max_tokens or math.inf)
        shard_bytes = config.shard_bytes or _default_shard_bytes(listing.files)
        report_passed_over(listing)
        units = cut_into_units(listing.files, shard_bytes, config.reading)
        units = regroup_by_name(units, shard_bytes)
        if config.cleaning.needs_whole_files:
            units = _uncut(units)
        return cls(listing.files, units, shard_bytes, cap)

    @property
    def in_memory(self) -> bool:
        return any(file.in_memory for file in self.files)

    @property
    def in_order(self) -> bool:
        """Whether one process has to read the units one after another."""
        return not self.is_stable or self.cap != SizeCap()

    @property
    def is_stable(self) -> bool:
        """Whether any process can read the files, and tell that they have not changed."""
        return not self.in_memory and all(file.version is not None for file in self.files)

    @property
    def main_split(self) -> str:
        return "train" if any(unit.split == "train" for unit in self.units) else self.units[0].split


def _uncut(units: list[Unit]) -> list[Unit]:
    """The units, with all the ranges of a file made into one, to be read like a compressed file."""
    ranges = Counter(unit.parts[0].file.name for unit in units)
    whole = []
    for unit in units:
        file = unit.parts[0].file
        if count := ranges.pop(file.name, 0):
            whole.append(
                unit if count == 1 else Unit((FileRange(file, 0, None, file.size),), False)
            )
    return whole


def _default_shard_bytes(files: list[SourceFile]) -> int:
    """Input for a shard: 4 MiB in small corpora, 16 MiB at 1 GiB, and 256 MiB from 256 GiB on."""
    total = sum(file.size for file in files) or 2**30
    return 1 << min(max((total.bit_length() - 1) // 2 + 9, 22), 28)
