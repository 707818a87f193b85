"""Files named like `train-00001-of-00004`, which say how many of them there should be."""

import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tokenmill.prepare.sources.names import type_of

# Older versions of `push_to_hub` add a hash of the content.
_NUMBERED = re.compile(r"(.*?)(?<!\d)(\d{1,9})([-_]of[-_])(\d{1,9})(?:-[0-9a-f]{16})?(\D.*|)")
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
_PART = re.compile(r"(part|shard|chunk)[-_.]?\d", re.I)
_MOST_TRIED = 2**17  # names of missing shards that are compared with a glob


class _Shard(NamedTuple):
    path: str
    series: tuple[str, str]  # what the name has before and after its numbers
    number: int
    total: int


class Gap(NamedTuple):
    """A numbered set of shards of which some are missing."""

    shard: str  # the path of one that is there
    numbers: range  # of the whole set
    present: set[int]

    def missing(self) -> Iterator[int]:
        return itertools.islice((n for n in self.numbers if n not in self.present), _MOST_TRIED)

    def path(self, number: int) -> str:
        """Where the shard of this number would be."""
        folder, name = posixpath.split(self.shard)
        match = _NUMBERED.fullmatch(name)
        assert match
        return posixpath.join(folder, f"{match[1]}{number:0{len(match[2])}}{name[match.end(2) :]}")

    def lost(self, wanted: Callable[[str], bool], *, open_ended: bool) -> list[int]:
        """The missing shards that are wanted. With `open_ended`, none after the last one here."""
        last = max(self.present) if open_ended else self.numbers[-1]
        within = itertools.takewhile(lambda number: number <= last, self.missing())
        return [number for number in within if wanted(self.path(number))]

    def describe(self, missing: list[int] | None = None) -> str:
        total = len(self.numbers)
        count = len(missing) if missing else total - len(self.present)
        paths = map(self.path, itertools.islice(missing or self.missing(), 3))
        names = ", ".join(re.sub(r"(?<=\d)-[0-9a-f]{16}", "", path) for path in paths)
        more = f" and {count - 3:,} more" if count > 3 else ""
        return f"Shards are missing, {count:,} of {total:,}: {names}{more}"


def _parse(path: str) -> _Shard | None:
    name = posixpath.basename(path)
    if "of" not in name or not (match := _NUMBERED.fullmatch(name)):
        return None
    start, number, _, total, end = match.groups()
    a_title = type_of(name).format == "text" and len(number) < 3  # as `part-1-of-3.txt`
    if int(number) > int(total) or a_title:
        return None
    # A shard may have been decompressed.
    return _Shard(path, (start, _COMPRESSED.sub("", end)), int(number), int(total))


def is_shard(path: str) -> bool:
    return _parse(path) is not None


def may_be_empty(path: str, format: str | None) -> bool:
    """Whether a file with no bytes is an empty document, and not data that is missing."""
    named = type_of(path, format)
    is_part = is_shard(path) or _PART.search(posixpath.basename(path))
    return named.code or (named.format == "text" and not is_part)


def mixed_sets(paths: Iterable[str]) -> str | None:
    """A description of two shards from different writes in one folder, or None."""
    firsts: dict[object, _Shard] = {}
    for shard in filter(None, map(_parse, paths)):
        series = posixpath.dirname(shard.path), shard.series
        other = firsts.setdefault(series, shard)
        if other.total == shard.total:
            other = firsts.setdefault((series, shard.number), shard)
        if _COMPRESSED.sub("", other.path) != _COMPRESSED.sub("", shard.path):
            return f"{other.path} and {shard.path} are from two different sets of shards"
    return None


def gaps(paths: Iterable[str]) -> Iterator[Gap]:
    """Each set that lacks shards."""
    sets: dict[object, dict[str, list[_Shard]]] = defaultdict(lambda: defaultdict(list))
    for shard in filter(None, map(_parse, paths)):
        sets[shard.series, shard.total][posixpath.dirname(shard.path)].append(shard)
    for by_folder in sets.values():
        # One set may be spread over folders, or each folder may have a set of its own.
        numbers = [n for shards in by_folder.values() for n in {s.number for s in shards}]
        groups = list(by_folder.values())
        if len(numbers) == len(set(numbers)):
            groups = [list(itertools.chain(*groups))]
        for shards in groups:
            present, total = {shard.number for shard in shards}, shards[0].total
            start = int(total in present and 0 not in present)  # some tools count from 1
            whole = range(start, start + total)
            present = {number for number in present if number in whole}
            if len(present) < total:
                yield Gap(shards[0].path, whole, present)
