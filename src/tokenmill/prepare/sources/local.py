"""The files that a path, a folder or a glob on this machine stands for."""

import fnmatch
import os
import re
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from tokenmill.errors import TokenmillError
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.names import is_cache, type_of

WILDCARD = re.compile(r"[*?\[]")
UNREADABLE = _BROKEN, _IRREGULAR = "a broken link", "not a regular file"

Judge: TypeAlias = Callable[[str], str | None]  # why a path is to be passed over, if it is


class NoMatch(TokenmillError):
    """A path does not exist, or a glob matches nothing."""


@dataclass
class Matches:
    """The files that one source stands for, before it is decided which of them are data."""

    root: str  # the folder that the source names, or that holds it
    named: bool  # one file, by its own name
    files: list[SourceFile] = field(default_factory=list)
    passed_over: dict[str, str] = field(default_factory=dict)  # path -> reason
    store: str = ""  # a URL's protocol and host
    pattern: str | None = None  # the glob below the root; None for a file that was chosen by name
    absent_splits: dict[str, str] = field(default_factory=dict)  # name -> the catalog that lists it

    @property
    def whole(self) -> bool:
        """Whether the source takes every file under its root."""
        return self.pattern == "**"


def find(source: str, judge: Judge) -> Matches:
    path = os.path.join(os.getcwd(), os.path.expanduser(source))
    # After a link, ".." leads to the parent of its target.
    before, dots, after = path.rpartition("/../")
    path = os.path.normpath(os.path.join(os.path.realpath(before + dots), after) if dots else path)
    try:
        if source and os.path.isfile(path):
            file = SourceFile.on_disk(path, os.path.realpath(path), os.stat(path))
            return Matches(os.path.dirname(path), True, [file])
        if source and os.path.isdir(path):
            return _FolderWalk(path, judge).run([])
        if source and os.path.exists(path):
            raise TokenmillError(
                f"{source} is a pipe or a device, which cannot be read again on resume. "
                "Save it to a file, or pass an iterable to tokenmill.build."
            )
        root, pattern = path, list[str]()
        while not os.path.isdir(root):  # brackets in a folder that exists are no wildcards
            root, name = os.path.split(root)
            pattern.insert(0, name)
        found = (
            _FolderWalk(root, judge).run(pattern) if WILDCARD.search("/".join(pattern)) else None
        )
    except OSError as error:
        raise TokenmillError(f"Cannot read {error.filename}: {error.strerror}.") from None
    if not found or not (found.files or found.passed_over):
        raise NoMatch(f"No file or folder matches {source[:300]!r}. Check the path.")
    return found


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # a link may be a loop


class _FolderWalk:
    """Follows a pattern down from a folder, and takes all that lies under each match."""

    def __init__(self, root: str, judge: Judge) -> None:
        self._judge = judge
        self._found = Matches(root, named=False)
        self._walked: set[str] = set()
        self._searched: set[tuple[str, int]] = set()

    def run(self, pattern: list[str]) -> Matches:
        root = self._found.root
        self._found.pattern = "/".join(pattern) or "**"
        for path in self._matches(root, pattern):
            self._take(path, os.path.realpath(path))
        return self._found

    def _matches(self, path: str, pattern: list[str]) -> Iterator[str]:
        if not pattern:
            yield path
            return
        if not os.path.isdir(path):
            return
        visit = (os.path.realpath(path), len(pattern))
        if visit in self._searched or is_cache(names := os.listdir(path)):
            return
        self._searched.add(visit)
        step, rest = pattern[0], pattern[1:]
        if step == "**":
            yield from self._matches(path, rest)
            step, rest = "*", pattern
            if len(pattern) == 1:
                return
        for name in sorted(names):
            visible = step.startswith(".") or not name.startswith(".")
            child = os.path.join(path, name)
            if name == step:
                yield from self._matches(child, rest)
            elif visible and fnmatch.fnmatchcase(name, step):
                # Such as Spark's `_temporary`, which holds second copies of the data.
                if name[0] != "." and os.path.isdir(child) and (reason := self._judge(f"{name}/")):
                    self._found.passed_over[child] = reason
                else:
                    yield from self._matches(child, rest)

    def _take(self, path: str, real: str) -> None:
        found = self._found
        try:
            status = os.stat(path)
        except OSError:
            kind = type_of(path)
            if kind.format and not kind.code:  # data that should be there
                raise
            found.passed_over[path] = _BROKEN
            return
        if stat.S_ISREG(status.st_mode):
            found.files.append(SourceFile.on_disk(path, real, status))
        elif not stat.S_ISDIR(status.st_mode):
            found.passed_over[path] = _IRREGULAR
        elif real in self._walked:
            found.passed_over[path] = "a second way to a folder that is read"
        else:
            self._walked.add(real)
            with os.scandir(path) as listing:
                children = sorted(listing, key=lambda child: (child.is_symlink(), child.name))
            if is_cache([child.name for child in children]):
                return
            for child in children:
                if reason := self._judge(f"{child.name}/" if _is_folder(child) else child.name):
                    found.passed_over[child.path] = reason
                elif child.is_symlink():
                    self._take(child.path, os.path.realpath(child.path))
                else:
                    self._take(child.path, f"{real}/{child.name}")
