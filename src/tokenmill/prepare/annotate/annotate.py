"""`annotate`: more attributes for a finished cache."""

import os
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import pyarrow as pa

from tokenmill.cache.cache import Cache, open_dataset
from tokenmill.cache.commits import CommitLog, key_of
from tokenmill.cache.dataset import Dataset
from tokenmill.errors import TokenmillError, printable
from tokenmill.option_names import option
from tokenmill.prepare.annotate.annotator import AnnotationJob, split_identity, without_copies
from tokenmill.prepare.annotate.destination import AttributeDestination
from tokenmill.prepare.annotate.named import NamedAnnotator, named_annotators
from tokenmill.prepare.annotate.summary import Results
from tokenmill.prepare.jobs.job import Job
from tokenmill.prepare.jobs.options import JobKeywords, JobOptions, job_function
from tokenmill.storage.folder import Location, StorageOptions
from tokenmill.storage.locations import open_folder

_TOKENS_FOR_A_WORKER = 2**21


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
        attributes: An annotator, such as `NearDuplicates()`, or annotators by name, which is put
            before their attributes' names. Or arrays by name, a table, or Parquet or JSON Lines
            files. Or a function from a list of texts to a list of values, by name, or to a dict of
            such lists.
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
    if options.in_array and len(given) > 1:
        raise TokenmillError("A job array runs one annotator. Give each an array of its own.")
    if options.in_array and not given[0].annotator._one_pass:
        raise TokenmillError(
            f"These attributes cannot be made by a job array. Leave out {option('share')} and "
            f"{option('shares')}."
        )
    caches = list(cache) if isinstance(cache, list | tuple) else [cache]
    mains, splits = _open(caches, split, where, attributes_dir, storage_options)
    annotators = [
        replace(each, annotator=each.annotator._opened(splits, storage_options)) for each in given
    ]
    try:
        done = _run(annotators, splits, options, spill_dir, storage_options)
    except OSError as error:
        raise TokenmillError(
            f"Cannot write the attributes: {error}. If the cache is read-only, name another "
            f"folder for them with {option('attributes_dir')}."
        ) from error
    if not done:
        return None, None
    summaries = [
        each.annotator._summary(Results(splits, each.name, each.stored_name)) for each in annotators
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
    annotators: list[NamedAnnotator],
    splits: list[Dataset],
    options: JobOptions,
    spill_dir: Location | None,
    storage_options: StorageOptions,
) -> bool:
    """Return False if finishing is left to other tasks of a job array."""
    identities = [each.annotator._identity(splits) for each in annotators]
    destination = AttributeDestination(
        splits,
        [each.stored_name(name) for each in annotators for name in each.annotator._names],
        made_by=_key(annotators, identities, splits),
        reusable=None not in identities,
        overwrite=options.overwrite,
        spill_dir=spill_dir,
    )

    def work() -> bool:
        with ExitStack() as cleanup:
            results = []
            for number, each in enumerate(annotators):
                run = AnnotationJob(
                    job=job,
                    splits=splits,
                    log=CommitLog(destination.work.child(str(number))),
                    spill=destination.spill / str(number),
                    cleanup=cleanup,
                    storage_options=storage_options,
                    check_names=partial(_check_names, destination, each.stored_name),
                )
                annotations = each.annotator._annotate(run).items()
                results.append({reader: _renamed(tables, each) for reader, tables in annotations})
            destination.store(results)
        return True

    most = -(-sum(each.num_tokens for each in splits) // _TOKENS_FOR_A_WORKER)
    with destination, Job(options, most_workers=most) as job:
        return job.publish(destination, work)
    return False


def _key(annotators: list[NamedAnnotator], identities: list[Any], splits: list[Dataset]) -> str:
    """A hash of a call's input and annotators. It is stored with the attributes."""
    inputs = [
        [each.manifest.checksum, each.split, *([each.fingerprint] if each.steps else [])]
        for each in splits
    ]
    parts: list[Any] = []
    for each, identity in zip(annotators, identities, strict=True):
        parts += [[type(each.annotator).__name__, inputs], identity]
        if each.name is not None:
            parts.append(each.name)
    return key_of(parts)


def _check_names(
    destination: AttributeDestination, stored_name: Callable[[str], str], names: Sequence[str]
) -> None:
    destination.check([stored_name(name) for name in names])


def _renamed(tables: Iterable[pa.Table], named: NamedAnnotator) -> Iterator[pa.Table]:
    for table in tables:
        yield table.rename_columns([named.stored_name(name) for name in table.column_names])
