"""From what the user names to a sorted list of the files to read."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from tokenmill.errors import TokenmillError, message_of, printable, warn
from tokenmill.option_names import option
from tokenmill.prepare.sources import hub, local, urls
from tokenmill.prepare.sources.arguments import files_in_memory, locations_or_items
from tokenmill.prepare.sources.caches import names_caches
from tokenmill.prepare.sources.files import SourceFile, storable
from tokenmill.prepare.sources.local import Judge, Matches
from tokenmill.prepare.sources.membership.catalogs import CatalogFolder, card_configs
from tokenmill.prepare.sources.membership.census import lost_data, not_corpus, other_halves
from tokenmill.prepare.sources.membership.completeness import (
    SAME_FILE,
    check_complete,
    check_not_empty,
    report_unfinished_tables,
)
from tokenmill.prepare.sources.membership.following import exists, follow_catalogs
from tokenmill.prepare.sources.membership.patterns import recognize_expanded_globs
from tokenmill.prepare.sources.names import type_of, why_not_data
from tokenmill.prepare.sources.records import ReadOptions
from tokenmill.prepare.sources.splits import (
    EVERYTHING,
    assign_splits,
    choose_split,
    split_word,
    unclear_split,
)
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
        raise TokenmillError(
            f"{option('revision')} is only for a Hub dataset, hf://datasets/OWNER/NAME."
        )
    if config is not None and (len(locations) != 1 or not (on_hub or os.path.isdir(locations[0]))):
        raise TokenmillError(
            f"{option('config')} is only for one Hub dataset, or a folder that copies one."
        )
    if not locations:
        return Listing(choose_split(files_in_memory(items, options.source_id), split))
    if options.source_id is not None:
        raise TokenmillError("source_id is only for an iterable. Files are known by their content.")

    locations, commit = hub.pin(locations, options)
    whole = len(locations) == 1 and (config is not None or hub.is_whole_dataset(locations[0]))
    files = hub.dataset_files(locations[0], options) if whole else []
    if files and not _guessed_badly(files, locations[0], options):
        files = choose_split(files, split)
        check_complete(files, {}, [Matches("", False, files, pattern="**")])
        check_not_empty(files, options.format)
        report_unfinished_tables(files, options.format)
        return Listing(files, revision=commit)
    try:
        found = [find(location, options.storage_options) for location in locations]
    except local.NoMatch as error:
        advice = (
            " If the list holds documents, pass iter(texts)." if isinstance(source, list) else ""
        )
        raise TokenmillError(f"{message_of(error)}{advice}") from None
    _keep_data(found, options)
    files, passed_over, _ = merge(found, options.storage_options)
    if not files:
        some = "; ".join(f"{name} ({why})" for name, why in list(passed_over.items())[:5])
        raise TokenmillError(
            f"There is no file to read in {', '.join(map(display, locations[:5]))}."
            + (
                f" Passed over: {some}. Name a file itself, or pass {option('format')}."
                if some
                else ""
            )
        )
    for location, matches in zip(locations, found, strict=True):
        if not matches.files and names_caches(location, options):
            warn(f"The cache {display(location)} is not read, since the other sources are files.")
    _check_formats(files, options)
    for catalog in (each.absent_splits.get("train") for each in found):
        if catalog and split is None:  # another split, being alone, would be called train
            raise TokenmillError(
                f"{catalog} lists a train split, but none of its files is there. Fetch them, or "
                f"choose what to read with {option('split')}."
            )
    files = assign_splits(files, split, passed_over, options.format)
    check_complete(files, passed_over, found)
    check_not_empty(files, options.format)
    report_unfinished_tables(files, options.format)
    return Listing(files, passed_over, commit)


def _guessed_badly(files: list[SourceFile], location: str, options: ReadOptions) -> bool:
    """Whether a dataset with no configs in its card is better read by the rules for folders.

    `datasets` then goes by names. Beside `validation.jsonl` it leaves out `a.jsonl`, and it takes
    `train/test.jsonl` for training data.
    """
    training = [file.name for file in files if file.split == "train"]
    if training:
        doubtful = any(split_word(name) not in (None, "train") for name in training)
        doubtful = doubtful or unclear_split(training) is not None
    else:
        doubtful = options.split in (None, "train", EVERYTHING)
    if not doubtful or options.config is not None:
        return False
    card = CatalogFolder(location, options.storage_options)
    has_card = exists(f"{location}/README.md", options.storage_options)
    return not (has_card and card_configs(card.read("README.md")))


def find(location: str, storage_options: StorageOptions, judge: Judge = why_not_data) -> Matches:
    """The files that a path, a glob or a URL stands for."""
    if is_url(location):
        return urls.find(location, storage_options, judge)
    return local.find(location, judge)


def merge(
    found: list[Matches], storage_options: StorageOptions, *, for_import: bool = False
) -> Listing:
    """Each file once, in order, named from the common parent of the sources on its store.

    Both orders were released, so neither can change. Text is sorted by character, with part-10
    before part-2, and of several ways to a file the direct one counts. An import sorts by number,
    with part-2 before part-10, and the last way counts.
    """
    recognize_expanded_globs(found)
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
            passed_over[name] = f"{SAME_FILE} {seen[file.target]}"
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


def _by_number(name: str) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


def _keep_data(found: list[Matches], options: ReadOptions) -> None:
    """Leave out the files that are not part of the corpus."""
    parents = _parents(found)
    named = {file.name: file.size for each in found if each.named for file in each.files}
    halves = other_halves(named, options)
    for each in found:
        if each.named and each.files[0].name in halves:
            each.passed_over[each.files[0].name] = halves[each.files[0].name]
        parent = parents[each.store]
        sizes = {file.name[len(each.root) :]: file.size for file in each.files}
        reasons = {} if each.named else not_corpus(sizes, options)
        if problem := lost_data(sizes, reasons):
            raise TokenmillError(
                f"Under {printable(each.root)}, {printable(problem)}. If that is data, decompress "
                f"or convert it, or name its format with {option('format')}. To leave it out, "
                "choose the other files with a glob."
            )
        # A shell has turned `data/*` into names, the README's and `_temporary` among them.
        given = posixpath.basename(each.files[0].name if each.named else each.root[len(parent) :])
        if len(found) > 1 and (each.named or not given.startswith(".")):
            why = why_not_data(given if each.named else f"{given}/")
            reasons = dict.fromkeys(sizes if why else (), str(why)) | reasons
        each.passed_over |= {each.root + name: why for name, why in reasons.items()}
        each.files = [file for file in each.files if file.name not in each.passed_over]


def _check_formats(files: list[SourceFile], options: ReadOptions) -> None:
    for file in files:
        named = type_of(file.name, options.format)
        if not named.format and not named.compression:
            raise TokenmillError(
                f"The name of {file.location} does not tell its format. Name that with "
                f"{option('format')}, such as jsonl, csv or text."
            )


def report_passed_over(listing: Listing) -> None:
    if passed := listing.passed_over:
        named = [f"{name} ({reason})" for name, reason in list(passed.items())[:8]]
        rest = Counter(list(passed.values())[8:]).most_common(8)
        named += [f"{count:,} more ({reason})" for reason, count in rest]
        warn(printable(f"Passed over, and not read ({len(passed):,}): {'; '.join(named)}."))
