"""From what the user names to a sorted list of the files to read."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from tokenmill.errors import TokenmillError, printable, warn
from tokenmill.prepare.sources import hub, local, urls
from tokenmill.prepare.sources.arguments import files_in_memory, locations_or_items
from tokenmill.prepare.sources.files import SourceFile, storable
from tokenmill.prepare.sources.local import WILDCARD, Judge, Matches
from tokenmill.prepare.sources.membership.census import not_corpus
from tokenmill.prepare.sources.membership.following import follow_catalogs
from tokenmill.prepare.sources.membership.shards import shard_problem
from tokenmill.prepare.sources.names import type_of, why_not_data, without_codec
from tokenmill.prepare.sources.records import ReadOptions
from tokenmill.prepare.sources.splits import assign_splits, choose_split
from tokenmill.storage.folder import StorageOptions
from tokenmill.storage.remote import display, is_url

_SAME_FILE = "the same file as"


class Listing(NamedTuple):
    """The files to read, and those that were found and are not read."""

    files: list[SourceFile]
    passed_over: Mapping[str, str] = {}  # name -> reason
    revision: str | None = None  # the Hub commit that the files are pinned to


def list_sources(source: Any, options: ReadOptions) -> Listing:
    """List files, folders, globs and URLs, or an iterable of documents."""
    config, split = options.config, options.split
    locations, items = locations_or_items(source, options.source_id)
    on_hub = any(map(hub.is_dataset, locations))
    if options.revision is not None and not on_hub:
        raise TokenmillError("--revision is only for a Hub dataset, hf://datasets/OWNER/NAME.")
    if config is not None and (len(locations) != 1 or not (on_hub or os.path.isdir(locations[0]))):
        raise TokenmillError("--config is only for one Hub dataset, or a folder that copies one.")
    if not locations:
        return Listing(choose_split(files_in_memory(items, options.source_id), split))
    if options.source_id is not None:
        raise TokenmillError("source_id is only for an iterable. Files are known by their content.")

    locations, commit = hub.pin(locations, options)
    whole = len(locations) == 1 and (config is not None or hub.is_whole_dataset(locations[0]))
    if whole and (files := hub.dataset_files(locations[0], options)):
        files = choose_split(files, split)
        if not on_hub:
            check_shards(files, {}, [Matches(locations[0], False, files, whole=True)])
        return Listing(files, revision=commit)
    try:
        found = [find(location, options.storage_options) for location in locations]
    except local.NoMatch as error:
        advice = " If the list holds documents, pass iter(texts)." * isinstance(source, list)
        raise TokenmillError(f"{error}{advice}") from None
    _keep_data(found, options)
    files, passed_over, _ = merge(found, options.storage_options)
    if not files:
        some = "; ".join(f"{name} ({why})" for name, why in list(passed_over.items())[:5])
        raise TokenmillError(
            f"There is no file to read in {', '.join(map(display, locations[:5]))}."
            + (f" Passed over: {some}. Name a file itself, or pass --format." if some else "")
        )
    _check_names(files, options)
    files = assign_splits(files, split, passed_over, options.format)
    check_shards(files, passed_over, found)
    return Listing(files, passed_over, commit)


def find(location: str, storage_options: StorageOptions, judge: Judge = why_not_data) -> Matches:
    """The files that a path, a glob or a URL stands for."""
    found = (
        urls.find(location, storage_options, judge)
        if is_url(location)
        else local.find(location, judge)
    )
    wildcard = WILDCARD.search(location)  # or a bracket in a folder's own name
    literal = not wildcard or found.root.endswith(location[wildcard.start() :].rstrip("/"))
    found.whole = literal and not found.named
    return found


def merge(
    found: list[Matches], storage_options: StorageOptions, *, for_import: bool = False
) -> Listing:
    """Each file once, in order, named from the common parent of the sources on its store.

    Both orders were released, so neither can change. Text is sorted by character, with part-10
    before part-2, and of several ways to a file the direct one counts. An import sorts by number,
    with part-2 before part-10, and the last way counts.
    """
    for store, parent in _parents(found).items():
        own = [each for each in found if each.store == store]
        follow_catalogs(own, parent, storage_options, "parquet" if for_import else None)
    if for_import:  # it names files from one parent, whatever their stores
        found = [replace(each, store="") for each in found]
    parents = _parents(found)
    passed_over: dict[str, str] = {}
    named: list[tuple[str, SourceFile]] = []
    for each in found:
        cut = len(parents[each.store].rstrip("/")) + 1
        passed_over |= {storable(path[cut:]): why for path, why in each.passed_over.items()}
        named += [(storable(file.name[cut:]), file) for file in each.files]
    if for_import:
        named = list({file.target: (name, file) for name, file in named}.values())
    files: dict[str, SourceFile] = {}
    seen: dict[str, str] = {}
    for name, file in sorted(named, key=lambda pair: (pair[1].name != pair[1].target, pair[0])):
        if file.target in seen:
            passed_over[name] = f"{_SAME_FILE} {seen[file.target]}"
        elif name in files:
            raise TokenmillError(
                f"{files[name].location} and {file.location} would both be called {name} in the "
                "cache. Rename one, or build a cache from each and mix them."
            )
        else:
            seen[file.target], files[name] = name, replace(file, name=name)
    unread = {name: passed_over[name] for name in sorted(passed_over) if name not in files}
    return Listing([files[n] for n in sorted(files, key=_by_number if for_import else str)], unread)


def _parents(found: list[Matches]) -> dict[str, str]:
    stores = {each.store for each in found}
    return {s: posixpath.commonpath([m.root for m in found if m.store == s]) for s in stores}


def check_shards(
    files: list[SourceFile], passed_over: Mapping[str, str], found: list[Matches]
) -> None:
    """Refuse a folder that lacks numbered shards. A glob or a list only gets a warning."""
    copies = [name for name, why in passed_over.items() if why.startswith(_SAME_FILE)]
    whole = {file.target for each in found if each.whole for file in each.files}
    # The user cannot repair a folder on the Hub.
    in_folders = [f.name for f in files if f.target in whole and not hub.is_dataset(f.address)]
    if problem := shard_problem([file.name for file in files] + copies):
        if in_folders and shard_problem(in_folders + copies):
            raise TokenmillError(
                f"{printable(problem)}. Repair the folder. To read some shards on purpose, name "
                "them or match them with a glob."
            )
        if len(found) > 1 or not found[0].named:
            warn(f"{printable(problem)}. Only what was named is read.")


def _by_number(name: str) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


def _keep_data(found: list[Matches], options: ReadOptions) -> None:
    """Pass over all that is not the corpus."""
    parents = _parents(found)
    for each in found:
        parent = parents[each.store]
        sizes = {file.name[len(each.root) :]: file.size for file in each.files}
        reasons = {} if each.named else not_corpus(sizes, options.format)
        # A shell has turned `data/*` into names, the README's and `_temporary` among them.
        given = posixpath.basename(each.files[0].name if each.named else each.root[len(parent) :])
        if len(found) > 1 and (each.named or not given.startswith(".")):
            why = why_not_data(given if each.named else f"{given}/")
            reasons = dict.fromkeys(sizes if why else (), str(why)) | reasons
        each.passed_over |= {each.root + name: why for name, why in reasons.items()}
        each.files = [file for file in each.files if file.name not in each.passed_over]


def _check_names(files: list[SourceFile], options: ReadOptions) -> None:
    """Refuse a file of no known format, and warn of failed exports and of copies."""
    types = {file: type_of(file.name, options.format) for file in files}
    if unknown := [file for file, t in types.items() if not t.format and not t.compression]:
        raise TokenmillError(
            f"The name of {unknown[0].location} does not tell its format. Name that with "
            "--format, such as jsonl, csv or text."
        )
    empty = [file.name for file, t in types.items() if not file.size and t.format != "text"]
    if empty:  # an empty text file is an empty document, and is counted as one
        warn(printable(f"Data files with no bytes in them: {len(empty):,}, such as {empty[0]}."))
    names = {file.name for file in files}
    if twins := [n for n in names if n.rpartition(".")[0] in names and _compressed(n)]:
        warn(
            f"Files that are read both compressed and not: {len(twins):,}, such as "
            f"{printable(min(twins))}. If they are copies, choose one kind with a glob."
        )


def _compressed(name: str) -> bool:
    return bool(type_of(name).compression) or without_codec(name) != name


def report_passed_over(listing: Listing) -> None:
    if passed := listing.passed_over:
        named = [f"{name} ({reason})" for name, reason in list(passed.items())[:8]]
        rest = Counter(list(passed.values())[8:]).most_common(8)
        named += [f"{count:,} more ({reason})" for reason, count in rest]
        warn(printable(f"Passed over, and not read ({len(passed):,}): {'; '.join(named)}."))
