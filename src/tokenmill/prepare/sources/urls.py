"""The files that an fsspec URL stands for: an object, a prefix or a glob."""

import posixpath
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import takewhile
from typing import Any
from urllib.parse import unquote, urlsplit

from tokenmill.errors import TokenmillError
from tokenmill.prepare.frozen import HEAD_BYTES
from tokenmill.prepare.sources.content import head_of
from tokenmill.prepare.sources.files import SourceFile, expect_end
from tokenmill.prepare.sources.local import WILDCARD, Judge, Matches
from tokenmill.prepare.sources.names import is_cache
from tokenmill.prepare.sources.records import BadFile
from tokenmill.storage import remote
from tokenmill.storage.folder import StorageOptions

_LISTS_BY_PREFIX = {"s3", "gs"}
_LISTERS = 16


def find(url: str, storage_options: StorageOptions, judge: Judge) -> Matches:
    if remote.is_web(url):
        return _find_on_web(url, storage_options)
    fs, path = remote.filesystem(url, storage_options)
    path = path.rstrip("/")
    # The listing gives bare paths. This puts back the protocol, and any host and user.
    prefix = url.rstrip("/").removesuffix(path) if url.rstrip("/").endswith(path) else None
    prefix = prefix or url.partition("://")[0] + "://"

    def look() -> tuple[str, bool, dict[str, Any]]:
        fs.invalidate_cache()
        steps = path.split("/")
        # The longest start that exists is taken as it is, even if it has brackets.
        for known in range(len(steps), 0, -1):
            root = "/".join(steps[:known])
            try:
                info = fs.info(root)
            except FileNotFoundError:
                if not WILDCARD.search(root):
                    raise
                continue
            if root == path and info["type"] != "directory":
                return posixpath.dirname(path), True, {path: info}
            if root == path:
                return root, False, _files_under(fs, root)
            return root, False, _glob(fs, root, steps[known:])
        raise FileNotFoundError

    root, named, listed = remote.attempt(look, "list", url, storage_options)
    pattern = None if named else path[len(root) + 1 :] or "**"
    found = Matches(_rooted(root), named, store=remote.display(prefix), pattern=pattern)
    for name, info in listed.items():
        if info["type"] == "directory" or name.endswith("/"):
            continue
        if not named and (reason := judge(name[len(root) + 1 :])):
            found.passed_over[_rooted(name)] = reason
        else:
            found.files.append(
                SourceFile.at_url(_rooted(name), prefix + name, info, storage_options)
            )
    if not found.files and not found.passed_over:
        raise TokenmillError(f"No file matches {remote.display(url)}. Check the URL.")
    return found


def _rooted(path: str) -> str:
    return "/" + path.lstrip("/")


def _files_under(fs: Any, root: str, **narrowing: str) -> dict[str, Any]:
    listed: dict[str, Any] = fs.find(root, detail=True, **narrowing)
    folders: dict[str, set[str]] = {}
    for name in listed:
        steps = name.split("/")
        for depth in range(1, len(steps)):
            folders.setdefault("/".join(steps[:depth]) + "/", set()).add(steps[depth])
    caches = tuple(folder for folder, names in folders.items() if is_cache(names))
    return {name: info for name, info in listed.items() if not name.startswith(caches)}


def _glob(fs: Any, root: str, pattern: list[str]) -> dict[str, Any]:
    """Every file that the pattern matches, or that lies in a folder that it matches."""
    stem = WILDCARD.split(pattern[0])[0]
    if stem and _LISTS_BY_PREFIX.intersection(fs.protocol):
        listed = _files_under(fs, root, prefix=stem)
    else:
        listed = _walk(fs, root, pattern)
    match = _matcher("/".join(pattern))

    def wanted(name: str) -> bool:
        steps = name[len(root) + 1 :].split("/")
        return any(match("/".join(steps[: n + 1])) for n in range(len(steps)))

    return {name: info for name, info in listed.items() if wanted(name)}


def _walk(fs: Any, root: str, pattern: list[str]) -> dict[str, Any]:
    """The files that a pattern may match, found by entering only the folders that fit it."""
    listed: dict[str, Any] = {}
    folders = [root]
    with ThreadPoolExecutor(_LISTERS) as pool:
        for step in takewhile(lambda step: "**" not in step, pattern):
            listings, folders = pool.map(partial(_entries, fs), folders), []
            match = _matcher(step)
            for info in (e for entries in listings for name, e in entries.items() if match(name)):
                if info["type"] == "directory":
                    folders.append(info["name"].rstrip("/"))
                else:
                    listed[info["name"]] = info
        for files in pool.map(partial(_files_under, fs), folders):
            listed |= files
    return listed


def _entries(fs: Any, folder: str) -> dict[str, Any]:
    """What a folder holds, by name; nothing if it is a cache."""
    listed = fs.ls(folder, detail=True)
    entries = {info["name"][len(folder) + 1 :]: info for info in listed}
    return {} if is_cache({name.rstrip("/") for name in entries}) else entries


def _matcher(pattern: str) -> Callable[[str], object]:
    from fsspec.utils import glob_translate

    return re.compile(glob_translate(pattern)).match


def _find_on_web(url: str, storage_options: StorageOptions) -> Matches:
    path = _rooted(unquote(urlsplit(url).path))
    if "*" in path or path.endswith("/"):
        raise TokenmillError(
            f"A web server cannot list {remote.display(url)}. Give the URL of each file."
        )
    info = remote.describe(url, storage_options)
    if info.get("size") is None:
        raise TokenmillError(
            f"The server does not say how large {remote.display(url)} is, so a short download "
            "would go unnoticed. Download it first."
        )
    file = SourceFile.at_url(path, url, info, storage_options)
    if info.get("mimetype") == "text/html" and ".htm" not in path.lower():
        with file.open() as stream:  # some servers call every file a page
            expect_end(stream, HEAD_BYTES)
            if head_of(stream).lstrip().startswith(b"<"):
                raise BadFile(
                    "the server gives a web page, such as a login or a preview. Pass the URL of "
                    "the raw file, or download it first"
                )
    return Matches(
        posixpath.dirname(path), True, [file], store=urlsplit(remote.display(url)).netloc
    )
