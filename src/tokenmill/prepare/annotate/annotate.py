"""`annotate`: more attributes for a finished cache."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, filterfalse
from typing import Any, Unpack

import pyarrow as pa

from tokenmill.cache.attributes.names import check_names
from tokenmill.cache.cache import Cache
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.parts.union import listed_locations
from tokenmill.cache.stored.commits import CommitLog
from tokenmill.errors import TokenmillError, printable
from tokenmill.option_names import option
from tokenmill.prepare.annotate.annotator import AnnotationJob, Annotations
from tokenmill.prepare.annotate.destination import AttributeDestination
from tokenmill.prepare.annotate.members import Targets, open_targets
from tokenmill.prepare.annotate.named import NamedAnnotator, named_annotators
from tokenmill.prepare.annotate.shared_pass import run_shared_pass
from tokenmill.prepare.annotate.summary import Results
from tokenmill.prepare.annotate.tasks import Task, key_of_tasks, plan_tasks
from tokenmill.prepare.jobs.job import Job
from tokenmill.prepare.jobs.options import JobKeywords, JobOptions, job_function
from tokenmill.storage.folder import Location, StorageOptions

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

    Several side files may each have a row for one key, as Dolma's taggers do, and their columns are
    put together. A join holds about 1 GB in memory, and spills the rest. Files without keys are
    taken in the order in which the build read the sources that they are named after, or else by the
    numbers in their names.

    The first run on a machine compiles the decoder and the annotators. The machine code is kept in
    the package's `__pycache__`, in the user's cache directory if that is read-only, or in
    `NUMBA_CACHE_DIR` if that is set.

    Args:
        cache: An open cache, for that split; a view, for its documents, with null for the others;
            or a cache's path or URL, for all its splits. Values in document order are for one
            split. In a union, a glob or a list, only the members that lack the attributes get
            them. A list returns a list.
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
        overwrite: Replace attributes of the same names, in every member of a union.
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
    targets = open_targets(caches, split, where, attributes_dir, storage_options)
    tasks = plan_tasks(given, targets, options, storage_options)
    try:
        kept = _run(tasks, targets, options, spill_dir, storage_options)
    except OSError as error:
        raise TokenmillError(
            f"Cannot write the attributes: {error}. If the cache is read-only, name another "
            f"folder for them with {option('attributes_dir')}."
        ) from error
    if kept is None:
        return None, None
    lines = [
        task.annotator.summary(Results(task.documents, task.name, task.stored_name))
        for task in tasks
        if _has_documents(task)
    ]
    runs = Counter(split for task in tasks for split in task.splits if split not in kept)
    if passed := {each.location: each.part for each in targets.splits if runs[each] < len(given)}:
        lines.insert(0, f"Kept the attributes that {listed_locations([*passed.values()])} had.")
    return list(map(Cache, targets.given)), "\n".join(filter(None, lines))


def _run(
    tasks: list[Task],
    targets: Targets,
    options: JobOptions,
    spill_dir: Location | None,
    storage_options: StorageOptions,
) -> set[Dataset] | None:
    """Make and store the attributes, and return the tasks' splits that turned out to have them.

    Return None if other tasks of a job array will finish.
    """
    reusable = all(task.identity is not None for task in tasks)
    if options.in_array and not reusable:
        raise TokenmillError(
            f"The tasks of a job array find each other by {option('version')}. Pass one for a "
            "function, or set `version` in an annotator of your own."
        )
    wanted: dict[Dataset, list[str]] = {}
    for task in tasks:
        for split in task.splits:
            wanted.setdefault(split, []).extend(map(task.stored_name, task.annotator.names))
    names = {split: wanted[split] for split in targets.splits if split in wanted}
    destination = AttributeDestination(
        names,
        made_by=key_of_tasks(tasks),
        reusable=reusable,
        overwrite=options.overwrite,
        spill_dir=spill_dir,
    )
    slowness = max(task.annotator.slowness for task in tasks)
    most = -(-slowness * sum(split.num_tokens for split in names) // _TOKENS_FOR_A_WORKER)
    uses_gpus = any(task.annotator.uses_gpus for task in tasks)
    with destination, Job(options, most_workers=most, uses_gpus=uses_gpus) as job:
        job.publish(destination, partial(_work, job, tasks, targets, destination, storage_options))
        return set(destination.kept)
    return None


def _work(
    job: Job,
    tasks: list[Task],
    targets: Targets,
    destination: AttributeDestination,
    storage_options: StorageOptions,
) -> bool:
    busy = list(filter(_has_documents, tasks))
    staged = run_shared_pass(
        job,
        CommitLog(destination.work),
        [task.annotator for task in busy],
        [task.annotator.reads(task.documents) for task in busy],
        partial(_check_found_names, destination, busy),
    )
    with ExitStack() as cleanup:
        results: list[Annotations] = []
        for number, task in enumerate(busy):
            run = AnnotationJob(
                job=job,
                splits=task.documents,
                main_splits=task.annotator.documents_of(targets.main_splits),
                staged=staged[number],
                spill=destination.spill / str(number),
                cleanup=cleanup,
                storage_options=storage_options,
                lacking=destination.lacking,
            )
            annotations = task.annotator.finish(run).items()
            results.append({split: _renamed(tables, task) for split, tables in annotations})
        for task in filterfalse(_has_documents, tasks):
            nothing = pa.table({name: pa.nulls(0) for name in task.stored_names})
            results.append({split: [nothing] for split in task.documents})
        models = {name: task.annotator.model_record for task in tasks for name in task.stored_names}
        steps = (task.step for task in chain(busy, filterfalse(_has_documents, tasks)))
        destination.store(list(zip(results, steps, strict=True)), models)
    return True


def _has_documents(task: Task) -> bool:
    """False if a view holds nothing of the members that lack the attributes. They get nulls."""
    return any(split.num_documents for split in task.documents)


def _check_found_names(
    destination: AttributeDestination,
    tasks: list[Task],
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
