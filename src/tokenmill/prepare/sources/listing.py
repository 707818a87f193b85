"""From what the user names to a sorted list of the files to read."""

import itertools
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import replace
from typing import Any, NamedTuple

from tokenmill.errors import TokenmillError, printable, warn
from tokenmill.prepare.sources import hub, local, urls
from tokenmill.prepare.sources.files import SourceFile, storable
from tokenmill.prepare.sources.formats.memory import OneShotIterator
from tokenmill.prepare.sources.local import Judge, Matches
from tokenmill.prepare.sources.names import type_of, why_not_data
from tokenmill.prepare.sources.records import ReadOptions
from tokenmill.prepare.sources.selection import not_corpus
from tokenmill.prepare.sources.splits import assign_splits, choose_split
from tokenmill.storage.folder import StorageOptions
from tokenmill.storage.remote import display, is_url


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
        return Listing(choose_split(_in_memory(items, options.source_id), split))
    if options.source_id is not None:
        raise TokenmillError("source_id is only for an iterable. Files are known by their content.")

    locations, commit = hub.pin(locations, options)
    whole = len(locations) == 1 and (config is not None or hub.is_whole_dataset(locations[0]))
    if whole and (files := hub.dataset_files(locations[0], options)):
        return Listing(choose_split(files, split), revision=commit)
    try:
        found = [find(location, options.storage_options) for location in locations]
    except local.NoMatch as error:
        advice = " If the list holds documents, pass iter(texts)." * isinstance(source, list)
        raise TokenmillError(f"{error}{advice}") from None
    _keep_data(found, options)
    files, passed_over, _ = merge(found)
    if not files:
        some = "; ".join(f"{name} ({why})" for name, why in list(passed_over.items())[:5])
        raise TokenmillError(
            f"There is no file to read in {', '.join(map(display, locations[:5]))}."
            + (f" Passed over: {some}. Name a file itself, or pass --format." if some else "")
        )
    _check_names(files, options)
    return Listing(assign_splits(files, split, passed_over, options.format), passed_over, commit)


def find(location: str, storage_options: StorageOptions, judge: Judge = why_not_data) -> Matches:
    if is_url(location):
        return urls.find(location, storage_options, judge)
    return local.find(location, judge)


def merge(found: list[Matches], *, for_import: bool = False) -> Listing:
    """Each file once, in order, named from the common parent of the sources on its store.

    Both orders were released, so neither can change. Text is sorted by character, with part-10
    before part-2, and of several ways to a file the direct one counts. An import sorts by number,
    with part-2 before part-10, and the last way counts.
    """
    passed_over: dict[str, str] = {}
    named: list[tuple[str, SourceFile]] = []
    for each, parent in zip(found, _parents(found), strict=True):
        cut = len(parent.rstrip("/")) + 1
        passed_over |= {storable(path[cut:]): why for path, why in each.passed_over.items()}
        named += [(storable(file.name[cut:]), file) for file in each.files]
    if for_import:
        named = list({file.target: (name, file) for name, file in named}.values())
    files: dict[str, SourceFile] = {}
    seen: dict[str, str] = {}
    for name, file in sorted(named, key=lambda pair: (pair[1].name != pair[1].target, pair[0])):
        if file.target in seen:
            passed_over[name] = f"the same file as {seen[file.target]}"
        elif name in files:
            raise TokenmillError(
                f"{files[name].location} and {file.location} would both be called {name} in the "
                "cache. Rename one, or build a cache from each and mix them."
            )
        else:
            seen[file.target], files[name] = name, replace(file, name=name)
    unread = {name: passed_over[name] for name in sorted(passed_over) if name not in files}
    return Listing([files[n] for n in sorted(files, key=_by_number if for_import else str)], unread)


def _parents(found: list[Matches]) -> list[str]:
    stores = {each.store for each in found}
    common = {s: posixpath.commonpath([m.root for m in found if m.store == s]) for s in stores}
    return [common[each.store] for each in found]


def _by_number(name: str) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


def _keep_data(found: list[Matches], options: ReadOptions) -> None:
    """Pass over all that is not the corpus."""
    for each, parent in zip(found, _parents(found), strict=True):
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
    if twins := [n for n in names if n.rpartition(".")[0] in names and type_of(n).compression]:
        warn(
            f"Files that are read both compressed and not: {len(twins):,}, such as "
            f"{printable(min(twins))}. If they are copies, choose one kind with a glob."
        )


def report_passed_over(listing: Listing) -> None:
    if passed := listing.passed_over:
        named = [f"{name} ({reason})" for name, reason in list(passed.items())[:8]]
        rest = Counter(list(passed.values())[8:]).most_common(8)
        named += [f"{count:,} more ({reason})" for reason, count in rest]
        warn(printable(f"Passed over, and not read ({len(passed):,}): {'; '.join(named)}."))


def locations_or_items(source: Any, source_id: str | None) -> tuple[list[str], Any]:
    """A source as paths and URLs, or else as an iterable of documents."""
    if isinstance(source, str | os.PathLike):
        source = (source,)
    elif isinstance(source, bytes) or not (
        isinstance(source, Iterable) or hasattr(source, "__getitem__")
    ):
        raise TokenmillError(
            "A source is a path, a glob, a URL, a list of those, or an iterable of documents, "
            f"not a value of type {type(source).__name__}."
        )
    elif isinstance(source, Set) and all(isinstance(item, str | os.PathLike) for item in source):
        source = sorted(source, key=os.fspath)  # a set's own order differs from run to run
    elif isinstance(source, Iterator):
        first = list(itertools.islice(source, 1))
        if first and isinstance(first[0], str) and os.path.isfile(first[0]):
            warn(
                f"The iterator gives a file's name, {first[0]!r}, which is taken for a document's "
                "text. To read the files, pass list(names)."
            )
        paths = first and isinstance(first[0], os.PathLike)  # such as Path.glob gives
        source = (tuple if paths else OneShotIterator)(itertools.chain(first, source))
    if isinstance(source, list | tuple):
        if not source:
            raise TokenmillError("The list of sources is empty.")
        named = all(isinstance(item, str | os.PathLike) for item in source)
        if named and (isinstance(source, tuple) or (source_id is None and _are_locations(source))):
            return [os.fsdecode(item).removeprefix("file://") for item in source], None
    return [], source


def _are_locations(items: list[Any]) -> bool:
    """Whether a list holds paths. It is text only if it has spaces and could name no file."""

    def could_name_a_file(item: str) -> bool:
        if len(item) > 1024 or "\n" in item:
            return False
        kind = type_of(item)
        data = kind.format is not None and not kind.code
        return data or os.path.lexists(item) or (is_url(item) and " " not in item)

    named = any(not isinstance(item, str) or could_name_a_file(item) for item in items)
    return named or all(len(item.split()) <= 1 for item in items)


def _in_memory(items: Any, source_id: str | None) -> list[SourceFile]:
    if source_id is not None and (not isinstance(source_id, str) or not source_id):
        raise TokenmillError(f"source_id must be a string that is not empty, not {source_id!r}.")
    splits = {"train": items}
    if isinstance(items, Mapping):
        if not items or not all(hasattr(value, "features") for value in items.values()):
            raise TokenmillError("A dict is not a source. Pass a list of dicts, or a DatasetDict.")
        splits = {str(name): value for name, value in items.items()}
    names = {split: f"<{split}>" if len(splits) > 1 else "<iterable>" for split in splits}
    return [
        SourceFile(names[split], names[split], 0, source_id, split=split, items=splits[split])
        for split in sorted(splits)
    ]
