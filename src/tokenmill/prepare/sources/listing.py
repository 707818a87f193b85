"""From what the user names to a sorted list of the files to read."""

import itertools
import os
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Any

from tokenmill.errors import TokenmillError, printable, warn
from tokenmill.prepare.sources import hub, local, urls
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.formats.memory import OneShot
from tokenmill.prepare.sources.local import Entry, Found
from tokenmill.prepare.sources.names import ARCHIVES, TEXTUAL, kind_of, parse_format, why_not_data
from tokenmill.prepare.sources.records import ReadOptions
from tokenmill.prepare.sources.splits import EVERYTHING, choose_split, label_splits, text_splits
from tokenmill.storage.remote import display, is_url


@dataclass(frozen=True)
class Listing:
    files: list[SourceFile]  # sorted by name
    passed_over: dict[str, str] = field(default_factory=dict)  # name -> reason
    revision: str | None = None  # the Hub commit that the files are pinned to


def list_sources(source: Any, options: ReadOptions) -> Listing:
    """List files, folders, globs and URLs, or an iterable of documents."""
    config, split, revision = options.config, options.split, options.revision
    source_id, storage_options = options.source_id, options.storage_options
    locations, items = _locations_or_items(source, source_id)
    on_hub = [location for location in locations if hub.is_dataset(location)]
    if revision is not None and not on_hub:
        raise TokenmillError("--revision is only for a Hub dataset, hf://datasets/OWNER/NAME.")
    if config is not None and (len(locations) != 1 or not (on_hub or os.path.isdir(locations[0]))):
        raise TokenmillError("--config is only for one Hub dataset, or a folder that copies one.")
    if not locations:
        return Listing(choose_split(_in_memory(items, source_id), split))
    if source_id is not None:
        raise TokenmillError("source_id is only for an iterable. Files are known by their content.")

    locations, commit = hub.pin(locations, revision, storage_options)
    whole = len(locations) == 1 and (config is not None or hub.is_whole_dataset(locations[0]))
    if whole and (files := hub.dataset_files(locations[0], config, split, storage_options)):
        return Listing(choose_split(files, split), revision=commit)
    try:
        found = [urls.find(x, storage_options) if is_url(x) else local.find(x) for x in locations]
    except local.NoMatch as error:
        advice = " If the list holds documents, pass iter(texts)." * isinstance(source, list)
        raise TokenmillError(f"{error}{advice}") from None
    for each in found:
        _keep_data(each, options)
    files, passed_over = _name_files(found, options, storage_options)
    if not files:
        some = "; ".join(f"{name} ({why})" for name, why in list(passed_over.items())[:5])
        raise TokenmillError(
            f"There is no file to read in {', '.join(map(display, locations[:5]))}."
            + (f" Passed over: {some}. Name a file itself, or pass --format." if some else "")
        )
    _point_out_mishaps(files, options)
    if split != EVERYTHING:
        files = label_splits(files, passed_over, options.format)
    return Listing(choose_split(files, split), passed_over, commit)


def _point_out_mishaps(files: list[SourceFile], options: ReadOptions) -> None:
    empty = [
        f.name for f in files if not f.size and kind_of(f.name, options.format).format != "text"
    ]
    if empty:  # an empty text file is an empty document, and is counted as one
        warn(printable(f"Data files with no bytes in them: {len(empty):,}, such as {empty[0]}."))
    names = {file.name for file in files}
    twins = [n for n in names if n.rpartition(".")[0] in names and kind_of(n).compression]
    if twins:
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


def _locations_or_items(source: Any, source_id: str | None) -> tuple[list[str], Any]:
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
        source = (tuple if paths else OneShot)(itertools.chain(first, source))
    if isinstance(source, list | tuple):
        if not source:
            raise TokenmillError("The list of sources is empty.")
        named = all(isinstance(item, str | os.PathLike) for item in source)
        if named and (isinstance(source, tuple) or (source_id is None and _are_locations(source))):
            return [os.fsdecode(item).removeprefix("file://") for item in source], None
    return [], source


def _are_locations(items: list[Any]) -> bool:
    """A list is text only if it has spaces and nothing in it could name a file."""

    def could_name_a_file(item: str) -> bool:
        if len(item) > 1024 or "\n" in item:
            return False
        kind = kind_of(item)
        data = kind.format is not None and not kind.code
        return data or os.path.lexists(item) or (is_url(item) and " " not in item)

    return any(not isinstance(item, str) or could_name_a_file(item) for item in items) or all(
        len(item.split()) <= 1 for item in items
    )


def _in_memory(items: Any, source_id: str | None) -> list[SourceFile]:
    if source_id is not None and (not isinstance(source_id, str) or not source_id):
        raise TokenmillError(f"source_id must be a string that is not empty, not {source_id!r}.")
    splits = {"train": items}
    if isinstance(items, Mapping):
        if not items or not all(hasattr(value, "features") for value in items.values()):
            raise TokenmillError("A dict is not a source. Pass a list of dicts, or a DatasetDict.")
        splits = {str(name): value for name, value in items.items()}
    return [
        SourceFile(
            name=(name := f"<{split}>" if len(splits) > 1 else "<iterable>"),
            location=name,
            size=0,
            stamp=source_id,
            split=split,
            items=splits[split],
        )
        for split in sorted(splits)
    ]


def _keep_data(found: Found, options: ReadOptions) -> None:
    """Of what a folder or a glob holds, pass over all that is not the corpus."""
    if found.named:
        return

    def drop(reasons: Iterable[str | None]) -> None:
        judged = list(zip(found.entries, reasons, strict=True))
        found.passed_over |= {entry.path: reason for entry, reason in judged if reason}
        found.entries = [entry for entry, reason in judged if not reason]

    # Hidden folders get this far only where a glob asks for them.
    drop(why_not_data(posixpath.basename(entry.path)) for entry in found.entries)
    kinds = [kind_of(entry.path) for entry in found.entries]
    if options.format is not None:
        chosen = parse_format(options.format).format
        alike = TEXTUAL if chosen == "text" else {"json", "jsonl"} if "json" in str(chosen) else ()
        fits = [kind.format in (chosen, None, *alike, *ARCHIVES) for kind in kinds]
        if any(fits):
            drop(None if fit else f"not named as {chosen}" for fit in fits)
        return
    sizes = [entry.size for entry in found.entries]
    code = [size for size, kind in zip(sizes, kinds, strict=True) if kind.code]
    data = [size for size, k in zip(sizes, kinds, strict=True) if k.format not in ("text", None)]
    names = [entry.path[len(found.root) :] for entry in found.entries]
    data += [sizes[index] for index in text_splits(names, kinds)]
    source_tree = len(code) > len(data) and (sum(code) > sum(data) or len(code) > 10 * len(data))

    def reason(format: str | None, compression: str | None, is_code: bool) -> str | None:
        if format is None and (source_tree or not compression):
            return "its name does not tell its format"
        if is_code and not source_tree:
            return "code or notes among data files"
        return "a data file among source code" if source_tree and format != "text" else None

    drop(reason(*kind) for kind in kinds)


def _name_files(
    found: list[Found], options: ReadOptions, storage_options: Mapping[str, Any] | None
) -> tuple[list[SourceFile], dict[str, str]]:
    """Each file once, named from the common parent of the sources on its store."""
    parents = {
        store: posixpath.commonpath([each.root for each in found if each.store == store])
        for store in {each.store for each in found}
    }
    passed_over: dict[str, str] = {}
    named: list[tuple[str, Entry]] = []
    for each in found:
        cut = len(parents[each.store].rstrip("/")) + 1
        passed_over |= {_storable(path[cut:]): why for path, why in each.passed_over.items()}
        folder = posixpath.basename(each.root[cut:]) + "/"
        for entry in each.entries:
            name = _storable(entry.path[cut:])
            # A shell has turned `data/*` into names, the README's and `_temporary` among them.
            given = posixpath.basename(name) if each.named else folder
            if len(found) > 1 and (each.named or folder[0] != ".") and (why := why_not_data(given)):
                passed_over[name] = why
            else:
                named.append((name, entry))

    files: dict[str, SourceFile] = {}
    seen: dict[str, str] = {}
    for name, entry in sorted(named, key=lambda pair: (pair[1].path != pair[1].identity, pair[0])):
        if entry.identity in seen:
            passed_over[name] = f"the same file as {seen[entry.identity]}"
            continue
        location = display(entry.url) if entry.url else _storable(entry.path)
        if name in files:
            raise TokenmillError(
                f"{files[name].location} and {location} would both be called {name} in the cache. "
                "Rename one, or build a cache from each and mix them."
            )
        kind = kind_of(name, options.format)
        if kind.format is None and kind.compression is None:
            raise TokenmillError(
                f"The name of {location} does not tell its format. Name that with --format, "
                "such as jsonl, csv or text."
            )
        seen[entry.identity] = name
        files[name] = SourceFile(
            name=name,
            location=location,
            size=entry.size,
            stamp=entry.stamp,
            address=entry.url or entry.path,
            storage_options=storage_options if entry.url else None,
        )
    unread = {name: passed_over[name] for name in sorted(passed_over) if name not in files}
    return [files[name] for name in sorted(files)], unread


def _storable(name: str) -> str:
    """A name that can be stored and shown, even if the file system's is not UTF-8."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")
