"""A build as a job: getting every unit done, and finishing the cache from the commit records."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from tokenmill.cache.stored.commits import CommitRecord
from tokenmill.cache.stored.manifest import Manifest, checksum, to_json
from tokenmill.cache.stored.origins import SourceTable
from tokenmill.cache.stored.spec import CacheSpec
from tokenmill.cache.summary import headline
from tokenmill.cache.writing.cache_writer import CacheWriter
from tokenmill.errors import TokenmillError, warn
from tokenmill.option_names import option
from tokenmill.prepare.build.capped import WorkersAhead
from tokenmill.prepare.build.chunks import UnitLane, spread
from tokenmill.prepare.build.config import BuildConfig
from tokenmill.prepare.build.converter import RecordConverter
from tokenmill.prepare.build.inputs import VALIDATION, BuildInput, SizeCap
from tokenmill.prepare.build.reuse import SourceComparison
from tokenmill.prepare.build.tokenizing import UnitTokenizer
from tokenmill.prepare.jobs.executors.base import Executor, usable_cores
from tokenmill.prepare.jobs.job import Job
from tokenmill.storage.folder import Folder

_SMALL_INPUT = 2**16  # bytes


def run_build(
    config: BuildConfig, inputs: BuildInput, folder: Folder, settings: Mapping[str, Any]
) -> Manifest | None:
    """The finished cache's manifest, or None if that is left to other tasks of a job array."""
    options = config.job
    if inputs.in_order and (options.in_array or options.executor == "ray"):
        raise TokenmillError(
            "One process has to read this build's input in order, because of "
            f"{option('max_documents')} or {option('max_tokens')}, or a source with no size and "
            f"date. Leave out {option('executor')} and {option('share')}."
        )
    config.check_splits({unit.split for unit in inputs.units})
    tasks = [UnitLane(unit) for unit in inputs.units]
    most = 1 if inputs.in_order else len(spread(tasks, options.processes, inputs.shard_bytes))
    with Job(options, most_workers=most, preload=UnitTokenizer.__module__) as job:
        # This starts the workers, so that they are ready by the time the tokenizer is.
        parallel = type(job.executor) is Executor and options.processes >= usable_cores() > 1
        converter = RecordConverter.load(config, inputs.units, job, parallel=parallel)
        if not inputs.in_order and sum(file.size for file in inputs.files) < _SMALL_INPUT:
            converter = replace(converter, is_small=True)
        files = converter.tokenizer.files if converter.tokenizer else {}
        settings = {**settings, **converter.stored()}
        spec = CacheSpec.of(settings, converter.vocabulary, files, line_ends=config.line_ends)
        writer = CacheWriter(folder, spec, checksum(to_json([file.name for file in inputs.files])))
        tokenize = UnitTokenizer(
            writer=writer,
            converter=converter,
            shard_bytes=inputs.shard_bytes,
            held_out_from=inputs.main_split if config.validation_fraction else None,
        )
        sources = SourceComparison(tokenize, inputs, job)

        def work() -> Manifest:
            sources.work_began = True
            if inputs.in_order:
                total = sum(task.size for task in tasks) if inputs.cap == SizeCap() else 0
                ahead = WorkersAhead(tokenize, options) if inputs.is_stable else None
                in_order = partial(tokenize.in_order, ahead=ahead)
                [(_, commits)] = job.map("Tokenizing", in_order, [inputs], lambda _: total)
            else:
                found = job.run("Tokenizing", tokenize, tasks)
                commits = [commit for each in found for commit in each]
            _check_yield(tokenize, inputs, commits)
            sources.remember(manifest := writer.finish(commits, files))
            return manifest

        manifest = job.write_cache(writer, work, sources.changes)
        if options.progress:
            print(headline(manifest), file=sys.stderr)
        return manifest
    return None


def _check_yield(tokenize: UnitTokenizer, inputs: BuildInput, commits: list[CommitRecord]) -> None:
    """Every split of the source must have given a document."""
    filled = {split for commit in commits for split in commit.shards}
    for split in sorted({unit.split for unit in inputs.units} - filled):
        files = {file.name: file for file in inputs.files if file.split == split}
        own = [commit for commit in commits if commit.records[0][0] in files]
        where = files[min(files)].location + " and the other sources" * (len(files) > 1)
        why = _why_nothing(tokenize, inputs, own)
        raise TokenmillError(f"{where} gave no document for the split {split!r}. {why}")
    if tokenize.converter.config.validation_fraction and VALIDATION not in filled:
        warn(f"No document fell into the validation split. Raise {option('validation_fraction')}.")


def _why_nothing(tokenize: UnitTokenizer, inputs: BuildInput, commits: list[CommitRecord]) -> str:
    if any(commit.shards for commit in commits):
        return f"All were held out: lower {option('validation_fraction')}."
    if any(commit.capped for commit in commits):
        return f"The first is longer than {option('max_tokens')}: raise that."
    dropped = sum((Counter(commit.dropped) for commit in commits), Counter[str]())
    counts = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())
    for commit in (commit for commit in commits if commit.bad):
        record, problem = commit.bad[0]
        file = SourceTable(commit.records).origin(record).file
        if inputs.is_stable:
            problem = next(_problems_in(tokenize, inputs, file), problem)
        return f"Dropped: {counts}. The first bad record, in {file}: {problem}."
    found = f"Dropped: {counts}." if counts else "There are no records."
    return f"{found} Check the path, {option('text_field')} and any filters."


def _problems_in(tokenize: UnitTokenizer, inputs: BuildInput, file: str) -> Iterator[str]:
    """Read a file's bad records again: a commit record keeps nothing that quotes them."""
    for unit in inputs.units:
        if any(part.file.name == file for part in unit.parts):
            for chunk in tokenize.chunks(unit):
                for block in chunk.blocks:
                    drops = tokenize.converter.convert([block]).drops
                    yield from (drop.problem for drop in drops if drop.problem)
