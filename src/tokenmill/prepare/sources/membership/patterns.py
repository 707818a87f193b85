"""The glob patterns of the sources, which tell a missing file from one that was not asked for."""

import glob
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache

from tokenmill.prepare.sources.local import Matches
from tokenmill.prepare.sources.names import FileType, type_of, why_not_data

_ANY_NAME = re.compile(r"(\*+/)*\*+(\.[^/]*)?")


def recognize_expanded_globs(found: list[Matches]) -> None:
    """Give named files a pattern if they are all that it matches.

    A shell or `glob.glob` turns `data/*.jsonl` into a list of names. Such a list chooses no more
    than the glob did, so it must get the same checks.
    """
    by_format: dict[str | None, list[Matches]] = defaultdict(list)
    for each in found:
        if each.named and each.files and not each.store:
            by_format[type_of(each.files[0].name).format].append(each)
    for group in by_format.values():
        paths = {each.files[0].name for each in group}
        # One file is chosen by name, unless it is all that a table has.
        if len(paths) < 2 and not os.path.isdir(os.path.join(group[0].root, "_delta_log")):
            continue
        kinds = set(map(_kind, paths))
        # Up to the first digit: `train-*` chooses a split, but `train-0000*` chooses shards.
        shared = os.path.commonprefix([*map(os.path.basename, paths)])  # noqa: RUF071
        start = re.split(r"\d", shared)[0] if len(paths) > 1 else ""
        complete = {
            folder: all(
                os.path.join(folder, name) in paths
                for name in _entries(folder)
                if name.startswith(start) and _kind(name) in kinds and not _is_clutter(name)
            )
            for folder in {each.root for each in group}
        }
        for each in group:
            if complete[each.root]:
                each.pattern = f"{glob.escape(start)}*"


def _entries(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except PermissionError:  # so no glob can have given the names
        return []


def _kind(path: str) -> FileType | str:
    named = type_of(path)
    return named if named.format else os.path.splitext(path)[1]


def _is_clutter(name: str) -> bool:
    return why_not_data(name) not in (None, "not text")  # token files are binary


def takes_any_name(source: Matches) -> bool:
    """Whether it is a folder, or a glob such as `**/*.jsonl` that chooses by suffix at most."""
    return not source.named and bool(_ANY_NAME.fullmatch(source.pattern or ""))


def matcher(found: Iterable[Matches], parent: str = "") -> Callable[[str], bool]:
    """A function that tells whether a source would match a name, given relative to `parent`."""
    patterns: dict[str, set[str]] = defaultdict(set)
    for each in found:
        if each.pattern:
            patterns[each.root.rstrip("/")].add(each.pattern)

    def matches(name: str) -> bool:
        root = path = parent + name
        while root:
            root = root.rpartition("/")[0]
            below = path[len(root) :].lstrip("/")
            if any(_matches(pattern, below) for pattern in patterns.get(root, ())):
                return True
        return False

    return matches


def _matches(pattern: str, path: str) -> bool:
    """Whether a glob matches a path, or a folder above it."""
    if pattern == "**":
        return True
    while path and not _regex(pattern).match(path):
        path = posixpath.dirname(path)
    return bool(path)


@lru_cache
def _regex(pattern: str) -> re.Pattern[str]:
    from fsspec.utils import glob_translate

    steps = [step if step == "**" else re.sub(r"\*+", "*", step) for step in pattern.split("/")]
    return re.compile(glob_translate("/".join(steps)))
