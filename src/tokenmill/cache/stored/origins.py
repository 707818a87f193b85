"""`sources.json`: the source files in order, through which records are numbered from 0."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

import msgspec

from tokenmill.cache.stored.manifest import to_json


class Origin(NamedTuple):
    """Where a document came from."""

    file: str  # relative to the sources' common parent
    record: int  # from 1: the line, or the row


class SourceTable:
    def __init__(self, runs: Iterable[tuple[str, int]]) -> None:
        """Take runs of (file, number of records); a file's runs follow each other."""
        self.records: dict[str, int] = {}
        for file, count in runs:
            self.records[file] = self.records.get(file, 0) + count
        self._files = list(self.records)
        self._firsts = list(accumulate(self.records.values(), initial=0))

    @classmethod
    def decode(cls, data: bytes) -> "SourceTable":
        return cls(msgspec.json.decode(data, type=list[tuple[str, int]]))

    def encode(self) -> bytes:
        return to_json(list(self.records.items()))

    def origin(self, number: int) -> Origin:
        index = bisect_right(self._firsts, number) - 1
        return Origin(self._files[index], number - self._firsts[index] + 1)

    def number(self, origin: Origin) -> int:
        return self._firsts[self._files.index(origin.file)] + origin.record - 1
