"""Finding the catalogs among and above the listed files, and leaving out what they exclude."""

import os
import posixpath
from collections.abc import Callable, Iterator
from dataclasses import replace

from tokenmill.errors import TokenmillError, printable, warn
from tokenmill.prepare.sources import hub
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.local import Matches
from tokenmill.prepare.sources.membership.catalogs import (
    CATALOGS,
    CatalogFolder,
    Members,
    UnclearMembers,
)
from tokenmill.prepare.sources.membership.patterns import matcher, takes_any_name
from tokenmill.prepare.sources.names import type_of, why_not_data
from tokenmill.storage import remote
from tokenmill.storage.folder import StorageOptions

ON_PURPOSE = "To read some of its files on purpose, name only those as sources."


def follow_catalogs(
    found: list[Matches], parent: str, storage_options: StorageOptions, only: str | None = None
) -> None:
    """Pass over what the catalogs exclude, for sources on one store under a common `parent`.

    Files that the user chose by name stay, with a warning. `only` is the one format to judge.
    """
    if len(found) == 1 and not found[0].pattern:
        return
    seen = {path for each in found for path in (each.root, *each.passed_over)}
    files = {f.name: f for each in found for f in each.files}
    seen = {above for path in (*seen, *files) for above in _up_to(path, parent)}
    whole = tuple(f"{each.root.rstrip('/')}/" for each in found if each.whole)
    unnarrowed = tuple(f"{each.root.rstrip('/')}/" for each in found if takes_any_name(each))
    matched = {file.name for each in found if each.pattern for file in each.files}
    wanted = matcher(found)
    # Where the listing was not of whole folders, it may not show a card.
    picked = [each for each in found if not each.whole]
    likely = {each.root for each in picked}
    if picked and not picked[0].store:
        likely = {above for each in picked for f in each.files for above in _above(f.name, parent)}
    excluded: dict[str, str] = {}
    splits: dict[str, str] = {}
    for path, folder in _folders(files, seen, likely, _table_root(parent), storage_options, only):
        formats = {type_of(name).format for name in folder.files}
        unchosen = [file.name in matched for file in folder.files.values()]
        for marker, format, read in CATALOGS:
            at, address = f"{path}/{marker}", f"{folder.address}/{marker}"
            if format is not None:
                binding = at in seen or any(unchosen)
                applies = format in formats and (at in seen or _exists(folder, marker, at, whole))
            elif at.startswith(whole):  # on the Hub, `datasets` has read the card of a whole copy
                binding, applies = True, at in seen and not hub.is_dataset(address)
            elif remote.is_url(address):
                binding = at.startswith(unnarrowed)
                applies = binding and path in likely and exists(address, storage_options)
            else:
                applies = bool(picked) and os.path.isfile(address)
                expanded = applies and all(unchosen) and all(each.named for each in found)
                binding = at.startswith(unnarrowed) or (expanded and _is_all_of(folder))
            if not applies or not (members := _members(folder, marker, read, binding)):
                continue
            splits |= {f"{path}/{name}": split for name, split in members.splits.items()}
            if not binding:
                for name in sorted(members.excluded)[:1]:
                    warn(printable(f"{name} is read because it is named, but is {members.reason}."))
                continue
            where = remote.display(folder.address)
            for name in sorted(members.required):
                if f"{path}/{name}" not in seen and wanted(f"{path}/{name}"):
                    raise TokenmillError(
                        f"{where} lacks {printable(name)}, which its {marker} calls for. "
                        f"Fetch it again. {ON_PURPOSE}"
                    )
            if members.empty_splits and at.startswith(whole):
                absent = printable(", ".join(sorted(members.empty_splits)))
                warn(f"{where} has no file of these splits of its {marker}: {absent}.")
                found[0].absent_splits |= dict.fromkeys(members.empty_splits, f"{where}/{marker}")
            excluded |= {f"{path}/{name}": members.reason for name in members.excluded}
    for each in found:
        each.passed_over |= {f.name: excluded[f.name] for f in each.files if f.name in excluded}
        kept = (file for file in each.files if file.name not in excluded)
        each.files = [replace(f, split=splits[f.name]) if f.name in splits else f for f in kept]


def _is_all_of(folder: CatalogFolder) -> bool:
    """Whether the files that were found are all those of their formats under a folder on disk."""
    if b"config_name" not in folder.read(
        "README.md"
    ):  # the usual README, whose folder need not be walked
        return False
    kinds = set(map(type_of, folder.files))
    names = (name for name in folder.find("") if type_of(name) in kinds and not why_not_data(name))
    return all(name in folder.files for name in names)


def _members(
    folder: CatalogFolder, marker: str, read: Callable[..., Members | None], binding: bool
) -> Members | None:
    try:
        return read(folder)
    except UnclearMembers as error:
        problem = printable(error.problem) + error.advice
    except (ValueError, LookupError, TypeError, AttributeError, OSError, EOFError) as error:
        cause = f"{type(error).__name__}: {str(error)[:200]}"
        problem = printable(f"its {marker} cannot be read ({cause})")
    where = remote.display(folder.address)
    message = f"It is unclear which files belong to {printable(where)}: {problem}."
    if binding:
        raise TokenmillError(f"{message} {ON_PURPOSE}")
    warn(f"{message} Those that are named are read whole.")
    return None


def _folders(
    files: dict[str, SourceFile],
    seen: set[str],
    likely: set[str],
    top: str,
    storage_options: StorageOptions,
    only: str | None,
) -> Iterator[tuple[str, CatalogFolder]]:
    """The folders that may hold a catalog: the top, those with a README, and tables' roots."""
    wanted = {
        top,
        *likely,
        *(posixpath.dirname(path) for path in seen if path.endswith("/README.md")),
    }
    formats = {path: type_of(path).format for path in files}
    tables = {
        posixpath.dirname(p) for p, format in formats.items() if format in ("arrow", "parquet")
    }
    wanted |= {above for path in tables for above in _up_to(path, top)}
    folders: dict[str, CatalogFolder] = {}
    for path, file in files.items():
        if only in (None, formats[path]) and not remote.is_web(file.address):
            for above in wanted.intersection(_up_to(path, top)) - {"/"}:
                address = file.address.removesuffix(path[len(above) :])
                folder = folders.setdefault(above, CatalogFolder(address, storage_options))
                folder.files[path[len(above) + 1 :]] = file
    yield from sorted(folders.items())


def _table_root(path: str) -> str:
    """The folder above any partitions, such as `lang=en`, and above Iceberg's `data`."""
    while "=" in posixpath.basename(path):
        path = posixpath.dirname(path)
    return path.removesuffix("/data") or path


def _above(path: str, top: str) -> Iterator[str]:
    return _up_to(posixpath.dirname(path), top)


def _up_to(path: str, top: str) -> Iterator[str]:
    """A path and the folders above it, as far as `top`."""
    while len(path) > len(top):
        yield path
        path = path.rpartition("/")[0]
    yield top


def _exists(folder: CatalogFolder, marker: str, path: str, whole: tuple[str, ...]) -> bool:
    """Look for a catalog that the listing would not have shown. Each look at a URL is a request."""
    address = f"{folder.address}/{marker}"
    if remote.is_url(address) and (path.startswith(whole) or hub.is_dataset(address)):
        return False
    return exists(address, folder.storage_options)


def exists(address: str, storage_options: StorageOptions) -> bool:
    if not remote.is_url(address):
        return os.path.exists(address)
    fs, stored = remote.filesystem(address, storage_options)
    return bool(remote.attempt(lambda: fs.exists(stored), "list", address, storage_options))
