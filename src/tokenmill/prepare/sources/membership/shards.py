"""Files named like `train-00001-of-00004`, which say how many of them there should be."""

import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from tokenmill.prepare.sources.names import type_of

# Older versions of `push_to_hub` add a hash of the content.
_NUMBERED = re.compile(r"(.*?)(?<!\d)(\d{1,9})([-_]of[-_])(\d{1,9})(?:-[0-9a-f]{16})?(\D.*|)")
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")


class _ShardName(NamedTuple):
    path: str
    number: int
    total: int
    template: str  # of the names in its set, for a number


def shard_problem(paths: Iterable[str], *, gaps: bool = True) -> str | None:
    """What shows that a set of numbered shards is incomplete, or mixed with another."""
    sets: dict[tuple[str, str], dict[str, list[_ShardName]]] = defaultdict(dict)
    for path in paths:
        folder, name = posixpath.split(path)
        if "of" not in name or not (match := _NUMBERED.fullmatch(name)):
            continue
        start, number, of, total, end = match.groups()
        a_title = type_of(name).format == "text" and len(number) < 3  # as `part-1-of-3.txt`
        if int(number) <= int(total) and not a_title:
            template = posixpath.join(folder, start).replace("%", "%%")
            template += f"%0{len(number)}d{of}{total}{end.replace('%', '%%')}"
            # A shard may have been decompressed, with or without its original beside it.
            shard = _ShardName(_COMPRESSED.sub("", path), int(number), int(total), template)
            sets[start, _COMPRESSED.sub("", end)].setdefault(folder, []).append(shard)
    for by_folder in sets.values():
        # One set may be spread over folders, or each folder may have a set of its own.
        if len(by_folder) > 1 and not _problem([*itertools.chain(*by_folder.values())], gaps):
            continue
        if problem := next(filter(None, (_problem(s, gaps) for s in by_folder.values())), None):
            return problem
    return None


def _problem(shards: list[_ShardName], gaps: bool) -> str | None:
    first = shards[0]
    present: dict[int, _ShardName] = {}
    for shard in shards:
        other = first if shard.total != first.total else present.setdefault(shard.number, shard)
        if other.path != shard.path:
            return f"{other.path} and {shard.path} are from two different sets of shards"
    start = int(first.total in present and 0 not in present)  # some tools count from 1
    absent = first.total - sum(start <= number < start + first.total for number in present)
    if not gaps or not absent:
        return None
    numbers = (n for n in range(start, start + first.total) if n not in present)
    names = ", ".join(first.template % n for n in itertools.islice(numbers, 3))
    more = f" and {absent - 3:,} more" if absent > 3 else ""
    return f"Shards are missing, {absent:,} of {first.total:,}: {names}{more}"
