"""`annotate`: more attributes for a finished cache."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Literal

from tokenmill.cache.attributes.names import named_fields
from tokenmill.cache.commits import CommitLog
from tokenmill.cache.manifest import checksum, to_json
from tokenmill.cache.reader import Cache, CacheReader, open_reader
from tokenmill.errors import TokenmillError, check_types, printable
from tokenmill.prepare.annotate.annotator import AnnotationJob, Annotator
from tokenmill.prepare.annotate.destination import AttributeDestination
from tokenmill.prepare.annotate.function import TextFunctions
from tokenmill.prepare.annotate.given import GivenValues, columns_of
from tokenmill.prepare.cleaning.function import referenced_function
from tokenmill.prepare.jobs.job import Job
from tokenmill.prepare.jobs.options import JobOptions
from tokenmill.prepare.jobs.spill import SpillFolder
from tokenmill.prepare.keywords import from_keywords
from tokenmill.storage.folder import UNFINISHED, Folder, Location, StorageOptions
from tokenmill.storage.home import home
from tokenmill.storage.local import LocalFolder
from tokenmill.storage.locations import open_folder

_TOKENS_FOR_A_WORKER = 2**21


def annotate(
    cache: Cache | Location | Sequence[Cache | Location],
    attributes: Any,
    *,
    on: str | Sequence[str] | None = None,
    fields: str | Sequence[str] | None = None,
    version: str | int | None = None,
    split: str | None = None,
    attributes_dir: Location | None = None,
    spill_dir: Location | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    executor: Literal["local", "ray"] = "local",
    ray_address: str | None = None,
    share: int | None = None,
    shares: int | None = None,
    storage_options: StorageOptions = None,
    progress: bool = True,
) -> Cache | Any:  # `Any` stands for a list, and for None as in `build`
    """Add attributes to a finished cache, and return it. Its tokens and fingerprint don't change.

    The new attributes arrive together or not at all.

    Args:
        cache: An open cache, for that split; or a cache's path or URL, for all its splits. Values
            in document order are for one split. A list of caches returns a list.
        attributes: An annotator, such as `NearDuplicates()`. Or arrays by name, a table, or Parquet
            or JSON Lines files. Or a function from a list of texts to a list of values, by name, or
            to a dict of such lists.
        on: The attributes to join the rows on, such as a kept id. By default `document`, or `file`
            and `record`, if the rows have them. Without keys, rows are in document order.
        fields: The fields to take from a table or files, as for `build`. By default all.
        version: Your name for a function's behaviour. While it stays the same, an interrupted run
            is continued and a finished one is reused.
        split: The one split to annotate.
        attributes_dir: A folder or URL for the new attributes, in place of the cache's own.
        spill_dir: A local folder for what does not fit in memory. By default beside the
            attributes, or if they are at a URL, the user's cache directory.
        overwrite: Replace attributes of the same names.
        workers: How many processes to use. By default one a core, if there is work for them.
        executor: Run on this machine, or on Ray.
        ray_address: The Ray cluster, as for `build`.
        share: In a job array, this task's number, from 0. All but the last to end return None.
        shares: The number of tasks in the job array.
        storage_options: fsspec's options for the cache, the files and `attributes_dir`.
        progress: Show progress, and what was found, on standard error.
    """
    check_types(annotate, locals())
    several = isinstance(cache, list | tuple)
    caches, summary = annotate_and_summarize(cache, attributes, locals())
    if progress and summary:
        print(printable(summary), file=sys.stderr)
    return caches if several or caches is None else caches[0]


def annotate_and_summarize(
    cache: Any, attributes: Any, keywords: Mapping[str, Any]
) -> tuple[list[Cache] | None, str | None]:
    """The caches, unless other tasks of a job array will finish them, and what was found."""
    options = from_keywords(JobOptions, keywords)
    split, attributes_dir = keywords["split"], keywords["attributes_dir"]
    spill_dir, storage_options = keywords["spill_dir"], keywords["storage_options"]
    annotator = _annotator(attributes, keywords["on"], keywords["fields"], keywords.get("version"))
    if options.in_array and not annotator._one_pass:
        raise TokenmillError(
            "These attributes cannot be made by a job array. Leave out --share and --shares."
        )
    given: list[Any] = list(cache) if isinstance(cache, list | tuple) else [cache]
    if not given or (len(given) > 1 and attributes_dir is not None):
        raise TokenmillError("Name a cache to annotate, and only one with --attributes-dir.")
    mains, splits = [], dict[tuple[str, str], CacheReader]()
    for each in given:
        main = open_reader(each, split, storage_options)
        if main.steps:
            raise TokenmillError(
                "Attributes belong to a cache's documents, so annotate takes no view. Annotate the "
                "cache, or first write the view out with copy_cache."
            )
        if attributes_dir is not None:
            main = main.with_attributes_folder(open_folder(attributes_dir, storage_options))
        mains.append(main)
        alone = split is not None or not isinstance(each, str | os.PathLike)
        for reader in [main] if alone else [main, *main.other_splits()]:
            splits.setdefault((reader.location, reader.split), reader)
    annotator = annotator._opened(list(splits.values()), storage_options)
    try:
        done = _run(annotator, list(splits.values()), options, spill_dir, storage_options)
    except OSError as error:
        raise TokenmillError(
            f"Cannot write the attributes: {error}. If the cache is read-only, name another "
            "folder for them with --attributes-dir."
        ) from error
    if not done:
        return None, None
    summary = annotator._summary({reader: reader.attributes for reader in splits.values()})
    return [main.as_cache() for main in mains], summary


def _run(
    annotator: Annotator,
    splits: list[CacheReader],
    options: JobOptions,
    spill_dir: Location | None,
    storage_options: StorageOptions,
) -> bool:
    """Return False if finishing is left to other tasks of a job array."""
    identity = annotator._identity(splits)
    inputs = [type(annotator).__name__, [(each.manifest.checksum, each.split) for each in splits]]
    key = "" if identity is None else checksum(to_json([inputs, identity]))
    destination = AttributeDestination(splits, made_by=key, overwrite=options.overwrite)
    if not options.overwrite and destination.is_done():
        return True
    destination.check_folder()
    destination.check(annotator._names)
    own = f"annotate-{key or os.urandom(16).hex()}"
    work = destination.folder_of(splits[0]).child(f"{UNFINISHED}/{own}")
    spill = _spill_for(work, own, spill_dir)
    most = -(-sum(each.num_tokens for each in splits) // _TOKENS_FOR_A_WORKER)
    clear = partial(_clear, destination.folder_of(splits[0]), work, spill)
    try:
        with Job(options, most_workers=most) as job, ExitStack() as cleanup:
            run = AnnotationJob(
                job=job,
                splits=splits,
                log=CommitLog(work),
                spill=spill,
                cleanup=cleanup,
                storage_options=storage_options,
                check_names=destination.check,
            )
            destination.store(annotator._annotate(run))
            cleanup.close()
            clear()
            return True
    except (TokenmillError, OSError):
        # Another process has done the same, and swept this one's work away.
        if options.overwrite or not destination.is_done():
            raise
        clear()
        return True
    finally:
        if not key:  # no later run could use it
            clear()
    return False


def _clear(attributes: Folder, work: Folder, spill: SpillFolder) -> None:
    spill.clear()
    work.delete(work.sizes())
    if isinstance(work, LocalFolder):
        SpillFolder(Path(work.location)).clear()
    attributes.delete([])  # and with that, the folder that held the work


def _spill_for(work: Folder, own: str, spill_dir: Location | None) -> SpillFolder:
    if spill_dir is None and isinstance(work, LocalFolder):
        return SpillFolder(Path(work.locate("spill")))
    parent = open_folder(home() if spill_dir is None else spill_dir)
    if not isinstance(parent, LocalFolder):
        raise TokenmillError(
            f"--spill-dir must be a folder on this machine, not {parent.location}."
        )
    return SpillFolder(Path(parent.location, f"tokenmill-{own}"))


def _annotator(given: Any, on: Any, fields: Any, version: str | int | None) -> Annotator:
    keys = [on] if isinstance(on, str) else on or []
    if not isinstance(keys, list | tuple) or not all(isinstance(key, str) for key in keys):
        raise TokenmillError(f"on must be an attribute's name or a list of them, not {on!r}.")
    keys = list(dict.fromkeys(part.strip() for key in keys for part in key.split(",")))
    if isinstance(given, str | os.PathLike):
        given = [given]
    named = isinstance(given, list | tuple) and all(isinstance(g, str | os.PathLike) for g in given)
    files = [os.fspath(each) for each in given] if named else []
    if len(files) == 1 and files[0].startswith("function:"):
        function, name, version = referenced_function(files[0].removeprefix("function:"))
        given, files = {name: function}, []
    elif callable(given):
        given = {getattr(given, "__name__", type(given).__name__): given}
    functions = isinstance(given, Mapping) and given and all(map(callable, given.values()))
    if version is not None and not functions:
        raise TokenmillError("--version is only for a function.")
    if functions or isinstance(given, Annotator):
        if keys or fields is not None:
            raise TokenmillError("--on and --fields are only for a table or files.")
        return TextFunctions(given, version) if functions else given
    columns = None if files else columns_of(given)
    if not files and not columns:
        raise TokenmillError(
            'annotate takes arrays by name, as in {"score": scores}, a table, files or a function, '
            f"not {given!r:.60}."
        )
    return GivenValues(columns, files, keys, named_fields(fields))
