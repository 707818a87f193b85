"""`annotate`: more attributes for a finished cache."""

import os
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Unpack

import pyarrow as pa

from tokenmill.cache.attributes.names import check_names
from tokenmill.cache.cache import Cache, open_dataset
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.stored.commits import CommitLog, key_of
from tokenmill.errors import TokenmillError, printable
from tokenmill.option_names import option
from tokenmill.prepare.annotate.annotator import (
    AnnotationInputs,
    AnnotationJob,
    split_identity,
    without_copies,
)
from tokenmill.prepare.annotate.destination import AttributeDestination
from tokenmill.prepare.annotate.named import NamedAnnotator, named_annotators
from tokenmill.prepare.annotate.shared_pass import run_shared_pass
from tokenmill.prepare.annotate.summary import Results
from tokenmill.prepare.jobs.job import Job
from tokenmill.prepare.jobs.options import JobKeywords, JobOptions, job_function
from tokenmill.storage.folder import Location, StorageOptions
from tokenmill.storage.locations import open_folder

_TOKENS_FOR_A_WORKER = 2**21


@dataclass(frozen=True)
class _Task(NamedAnnotator):
    """An opened annotator, and the splits that get its attributes."""

    splits: Sequence[Dataset] = ()


@job_function
def annotate(
    cache: Cache | Location | Sequence[Cache | Location],
    attributes: Any,
    *,
    on: str | Sequence[str] | None = None,
    fields: str | Sequence[str] | None = None,
    version: str | int | None = None,
    split: str | None = None,
    where: str | None = None,
    attributes_dir: Location | None = None,
    spill_dir: Location | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
    **job: Unpack[JobKeywords],
) -> Cache | Any:  # `Any` stands for a list, and for None as in `build`
    """Add attributes to a finished cache, and return it. Its tokens and fingerprint don't change.

    The new attributes arrive together or not at all.

    Args:
        cache: An open cache, for that split; a view, for its documents, with null for the others;
            or a cache's path or URL, for all its splits. Values in document order are for one
            split. A list of caches returns a list.
        attributes: An annotator, such as `NearDuplicates()`; a list of them, which share one pass;
            or annotators by name, which is put before their attributes' names. Or arrays by name,
            a table, or Parquet or JSON Lines files. Or a function from a list of texts to a list
            of values, by name, or to a dict of such lists.
        on: The attributes to join the rows on, such as a kept id. By default `document`, or `file`
            and `record`, if the rows have them. Without keys, rows are in document order.
        fields: The fields to take from a table or files, as for `build`. By default all.
        version: Your name for a function's behaviour. While it and the function's code stay the
            same, an interrupted run is continued and a finished one is reused.
        split: The one split to annotate.
        where: An SQL condition. Only the documents that meet it are annotated.
        attributes_dir: A folder or URL for the new attributes, in place of the cache's own.
        spill_dir: A local folder for what does not fit in memory. By default beside the
            attributes, or if they are at a URL, the user's cache directory.
        overwrite: Replace attributes of the same names.
        storage_options: fsspec's options for the cache, the files and `attributes_dir`.
        **job: `workers`, `executor`, `ray_address`, `share`, `shares` and `progress`.
    """
    several = isinstance(cache, list | tuple)
    caches, summary = annotate_and_summarize(
        cache,
        attributes,
        on=on,
        fields=fields,
        version=version,
        split=split,
        where=where,
        attributes_dir=attributes_dir,
        spill_dir=spill_dir,
        overwrite=overwrite,
        storage_options=storage_options,
        **job,
    )
    if JobOptions(**job).progress and summary:
        print(printable(summary), file=sys.stderr)
    return caches if several or caches is None else caches[0]


def annotate_and_summarize(
    cache: Any,
    attributes: Any,
    *,
    on: str | Sequence[str] | None,
    fields: str | Sequence[str] | None,
    version: str | int | None = None,
    split: str | None,
    where: str | None,
    attributes_dir: Location | None,
    spill_dir: Location | None,
    overwrite: bool,
    storage_options: StorageOptions,
    **job: Unpack[JobKeywords],
) -> tuple[list[Cache] | None, str | None]:
    """The caches, unless other tasks of a job array will finish them, and what was found."""
    options = JobOptions(overwrite=overwrite, **job)
    given = named_annotators(attributes, on, fields, version)
    if options.in_array and not all(each.annotator.runs_in_arrays for each in given):
        raise TokenmillError(
            f"These attributes cannot be made by a job array. Leave out {option('share')} and "
            f"{option('shares')}."
        )
    caches = list(cache) if isinstance(cache, list | tuple) else [cache]
    mains, splits = _open(caches, split, where, attributes_dir, storage_options)
    tasks = []
    for each in given:
        inputs = AnnotationInputs(
            splits=splits,
            annotated=[],
            stored_name=each.stored_name,
            storage_options=storage_options,
            progress=options.progress,
        )
        tasks.append(_Task(each.annotator.opened(inputs), each.name, splits))
    try:
        done = _run(tasks, options, spill_dir, storage_options)
    except OSError as error:
        raise TokenmillError(
            f"Cannot write the attributes: {error}. If the cache is read-only, name another "
            f"folder for them with {option('attributes_dir')}."
        ) from error
    if not done:
        return None, None
    summaries = [
        task.annotator.summary(Results(task.splits, task.name, task.stored_name)) for task in tasks
    ]
    return [main.as_cache() for main in mains], "\n".join(filter(None, summaries))


def _open(
    caches: list[Any],
    split: str | None,
    where: str | None,
    attributes_dir: Location | None,
    storage_options: StorageOptions,
) -> tuple[list[Dataset], list[Dataset]]:
    """The main split of each cache that was given, and every split to annotate, each once."""
    if not caches or (len(caches) > 1 and attributes_dir is not None):
        raise TokenmillError(
            f"Name a cache to annotate, and only one with {option('attributes_dir')}."
        )
    mains, splits = [], dict[tuple[Hashable, str], Dataset]()
    for each in caches:
        main = open_dataset(each, split, storage_options)
        if attributes_dir is not None:
            main = main.with_attributes_folder(open_folder(attributes_dir, storage_options))
        readers = [main]
        if split is None and isinstance(each, str | os.PathLike):
            readers += main.other_splits()
        readers = [open_dataset(reader, where=where) for reader in readers]
        mains.append(readers[0])
        for reader in map(without_copies, readers):
            if splits.setdefault(split_identity(reader), reader).fingerprint != reader.fingerprint:
                raise TokenmillError(
                    f"The {reader.split} split of {reader.location} is given twice, with other "
                    "documents. Give one view that holds them all."
                )
    if not any(reader.num_documents for reader in splits.values()):
        mains[0].require_documents()
    return mains, list(splits.values())


def _run(
    tasks: list[_Task],
    options: JobOptions,
    spill_dir: Location | None,
    storage_options: StorageOptions,
) -> bool:
    """Make and store the attributes. Return False if that is left to other tasks of a job array."""
    splits = list(dict.fromkeys(split for task in tasks for split in task.splits))
    identities = [task.annotator.identity(task.splits) for task in tasks]
    key, reusable = _key(tasks, identities), None not in identities
    if options.in_array and not reusable:
        raise TokenmillError(
            f"The tasks of a job array find each other by {option('version')}. Pass one for a "
            "function, or set `version` in an annotator of your own."
        )
    names: dict[Dataset, list[str]] = {split: [] for split in splits}
    for task in tasks:
        for split in task.splits:
            names[split] += map(task.stored_name, task.annotator.names)
    destination = AttributeDestination(
        names, made_by=key, reusable=reusable, overwrite=options.overwrite, spill_dir=spill_dir
    )
    most = -(-sum(split.num_tokens for split in splits) // _TOKENS_FOR_A_WORKER)
    with destination, Job(options, most_workers=most) as job:
        return job.publish(destination, partial(_work, job, tasks, destination, storage_options))
    return False


def _work(
    job: Job, tasks: list[_Task], destination: AttributeDestination, storage_options: StorageOptions
) -> bool:
    staged = run_shared_pass(
        job,
        CommitLog(destination.work),
        [task.annotator for task in tasks],
        [task.annotator.reads(task.splits) for task in tasks],
        partial(_check_found_names, destination, tasks),
    )
    with ExitStack() as cleanup:
        results = []
        for number, task in enumerate(tasks):
            run = AnnotationJob(
                job=job,
                splits=task.splits,
                staged=staged[number],
                spill=destination.spill / str(number),
                cleanup=cleanup,
                storage_options=storage_options,
                check_names=partial(_check_own_names, destination, task),
            )
            annotations = task.annotator.finish(run).items()
            results.append({split: _renamed(tables, task) for split, tables in annotations})
        destination.store(results)
    return True


def _key(tasks: list[_Task], identities: list[Any]) -> str:
    """A hash of a call's input and annotators. It is stored with the attributes."""
    parts: list[Any] = []
    for task, identity in zip(tasks, identities, strict=True):
        parts += [[task.annotator.kind, list(map(_input_key, task.splits))], identity]
        if task.name is not None:
            parts.append(task.name)
    return key_of(parts)


def _input_key(split: Dataset) -> list[str]:
    key = [split.manifest.checksum, split.split]
    if split.steps:
        key.append(split.fingerprint)
    return key


def _check_own_names(destination: AttributeDestination, task: _Task, names: Sequence[str]) -> None:
    destination.check([task.stored_name(name) for name in names], task.splits)


def _check_found_names(
    destination: AttributeDestination,
    tasks: list[_Task],
    split: Dataset,
    found: Mapping[int, Sequence[str]],
) -> None:
    """Refuse a clash with the names of functions, which show only once they have been called."""
    names = {n: [tasks[n].stored_name(name) for name in own] for n, own in found.items()}
    check_names([*chain(*names.values())], "Have each function return names of its own.")
    for number, own in names.items():
        if not tasks[number].annotator.names:
            destination.check(own, [split])


def _renamed(tables: Iterable[pa.Table], named: NamedAnnotator) -> Iterator[pa.Table]:
    for table in tables:
        yield table.rename_columns([named.stored_name(name) for name in table.column_names])
