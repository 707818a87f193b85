"""`build`: from sources to a finished cache."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Unpack

from tokenmill.cache.attributes.names import named_fields
from tokenmill.cache.cache import Cache, open_dataset
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.parts.part import Part
from tokenmill.cache.stored.commits import CommitRecord, edit_counts, read_commits
from tokenmill.cache.stored.manifest import Manifest, checksum, to_json
from tokenmill.cache.stored.origins import SourceTable
from tokenmill.cache.stored.spec import CacheSpec
from tokenmill.cache.summary import headline
from tokenmill.cache.writing.cache_writer import CacheWriter
from tokenmill.cache.writing.new_lineage import name_of_tokenizer
from tokenmill.errors import TokenmillError, warn
from tokenmill.option_names import option
from tokenmill.prepare.build.capped import commit_in_order
from tokenmill.prepare.build.config import BuildConfig
from tokenmill.prepare.build.converter import RecordConverter
from tokenmill.prepare.build.inputs import VALIDATION, BuildInput, SizeCap, UnitLane, spread
from tokenmill.prepare.build.reuse import SourceComparison
from tokenmill.prepare.build.tokenizing import UnitTokenizer
from tokenmill.prepare.cleaning.drops import BAD
from tokenmill.prepare.cleaning.pipeline import Clean, Cleaning
from tokenmill.prepare.jobs.executors.base import Executor, usable_cores
from tokenmill.prepare.jobs.job import Job
from tokenmill.prepare.jobs.options import JobKeywords, JobOptions, job_function
from tokenmill.prepare.sources.caches import names_caches
from tokenmill.prepare.sources.listing import list_sources
from tokenmill.prepare.sources.records import ReadOptions
from tokenmill.storage.folder import Folder, Location, StorageOptions
from tokenmill.storage.locations import open_folder

_SMALL_INPUT = 2**16  # bytes


@job_function
def build(
    source: Any,
    out: Location,
    *,
    tokenizer: Any = None,
    text_field: str = "text",
    ids_field: str | None = None,
    fields: str | Sequence[str] | None = None,
    messages_field: str | None = None,
    prompt_field: str | None = None,
    chat_template: Location | None = None,
    loss_on: Literal["assistant", "last_turn", "all"] = "assistant",
    vocab_size: int | None = None,
    pad_id: int | None = None,
    format: str | None = None,
    encoding: str = "utf-8",
    documents: Literal["file", "line", "paragraph"] = "file",
    config: str | None = None,
    split: str | None = None,
    revision: str | None = None,
    source_id: str | None = None,
    where: str | None = None,
    attributes_dir: Location | None = None,
    allow_lossy: bool = False,
    allow_missing_attributes: bool = False,
    clean: Clean = None,
    eos: str | None = None,
    add_bos: bool | None = None,
    add_eos: bool | None = None,
    allow_special: bool = False,
    reference_engine: bool = False,
    line_ends: bool = False,
    validation_fraction: float = 0.0,
    validation_key: str | None = None,
    max_documents: int | None = None,
    max_tokens: int | None = None,
    on_error: Literal["stop", "skip"] = "stop",
    max_document_bytes: int = ReadOptions.max_document_bytes,
    max_depth: int = ReadOptions.max_depth,
    overwrite: bool = False,
    shard_bytes: int | None = None,
    storage_options: StorageOptions = None,
    **job: Unpack[JobKeywords],
) -> Cache | Any:  # `Any` stands for None, which only a caller that passes `share` can get
    """Tokenize a source into a cache, and return its `train` split, or else its first.

    A finished cache of the same input and settings is reused, and an unfinished one is continued.

    Args:
        source: A file, folder, glob or URL, or a list of them. Or an iterable of strings or
            dicts, or a `datasets` dataset. Or a cache, a view or a union, whose text is decoded.
            Its splits, origins, attributes and loss masks go along.
        out: The cache's folder or URL.
        tokenizer: A Hub name, a folder, a tokenizer's file, or `"bytes"`. In Python, also a
            tokenizer object. For a source that is a cache, by default its own.
        text_field: The field or column that holds the text. Dots reach into nested ones.
        ids_field: The field that holds ready-made ids, to be stored in place of text. Fields
            beside it, such as `attention_mask`, `labels` and `seq_lengths`, say what is padding,
            what is scored, and where the documents of a packed row start.
        fields: Fields to keep as attributes, such as `score` or `meta.url`. Each is named by its
            last part, or as in `link=meta.url`.
        messages_field: The field that holds a conversation, in OpenAI's form or ShareGPT's.
        prompt_field: The field that holds a prompt, which comes first and is not scored.
        chat_template: A template's file or text, in place of the tokenizer's own.
        loss_on: What is scored: the assistant's turns, only the last of them, or every token.
        vocab_size: For ready-made ids with no tokenizer. By default, the largest id plus one.
        pad_id: For ready-made ids: padding to drop from the edges of documents, or -1 for none.
        format: The files' format, when their names don't tell.
        encoding: The files' text encoding.
        documents: What one document of a plain text file is.
        config: The config of a Hub dataset.
        split: The one split to read, or `"all"` to train on every file. By default, a dataset's
            card or names such as `train.jsonl` and `dev/a.txt` choose each file's split, and each
            becomes a split of the cache. A source's only split is called `train`.
        revision: The branch, tag or commit of a Hub dataset.
        source_id: Your name for the content of an iterable. While it stays the same, a finished
            cache is reused without reading the iterable.
        where: For a source that is a cache: an SQL condition. Only the documents that meet it are
            read, in every split.
        attributes_dir: For a source that is a cache: a folder with more of its attributes.
        allow_missing_attributes: For a source that is a union: accept that only some members have
            an attribute. The others' documents get null, so a condition leaves them all out.
        allow_lossy: For a source that is a cache: take its text as it decodes, even if its
            tokenizer has changed that, as by lowercasing it.
        clean: Transforms and filters, run in this order: strings such as `"lowercase"`,
            `"min-length:200"` and `"keep:lang=en"`. In Python, also a `CleaningFunction`.
        eos: The end token, if the tokenizer's files don't name one.
        add_bos: Whether each document starts with BOS. By default, as the tokenizer does it.
        add_eos: Whether each document ends with the end token. Text does; ready-made ids don't.
        allow_special: Let text that spells a special token become that token.
        reference_engine: Tokenize with the tokenizer's own library, never a faster engine.
        line_ends: Also store where lines end, which the packing `sentence_pairs` needs.
        validation_fraction: The share of documents to hold out, chosen by a hash of their text.
        validation_key: The field to hash in place of the text, as it is before any cleaning: a
            URL, a repository, or the text field itself. Dots reach into nested ones.
        max_documents: Keep only this many documents from the start of each source split.
        max_tokens: The same, for as many whole documents as fit in this many tokens.
        on_error: Stop at a record that cannot be read, or skip and count it.
        max_document_bytes: A larger record is a bad one.
        max_depth: A more deeply nested record is a bad one.
        overwrite: Replace a cache that differs or is damaged, keeping the shards that still hold.
        shard_bytes: Input for each shard. It changes no batch. By default it follows the corpus.
        storage_options: fsspec's options for the sources and the cache.
        **job: `workers`, `executor`, `ray_address`, `share`, `shares` and `progress`.
    """
    reading = ReadOptions(
        text_field=text_field,
        ids_field=ids_field,
        messages_field=messages_field,
        prompt_field=prompt_field,
        chat_template=chat_template,
        loss_on=loss_on,
        pad_id=pad_id,
        format=format,
        encoding=encoding,
        documents=documents,
        config=config,
        split=split,
        revision=revision,
        source_id=source_id,
        on_error=on_error,
        max_document_bytes=max_document_bytes,
        max_depth=max_depth,
        storage_options=storage_options,
    )
    stored = None
    # With `ids_field`, an open cache is read as any iterable of ids is.
    if not (reading.ids and isinstance(source, Cache)) and names_caches(source, reading):
        stored = open_dataset(source, split, storage_options, attributes_dir, where).without_erased
        own = stored.tokenizer  # without one there is no text, and this says so
    elif where is not None or attributes_dir is not None or allow_lossy:
        raise TokenmillError(
            f"{option('where')}, {option('attributes_dir')} and {option('allow_lossy', True)} are "
            "only for a source that is a cache. To filter records, use a keep: step of "
            f"{option('clean')}."
        )
    options = BuildConfig(
        reading=reading,
        cleaning=Cleaning.of(clean, storage_options),
        fields=named_fields(fields),
        tokenizer=own if stored and tokenizer is None else tokenizer,
        vocab_size=vocab_size,
        eos=eos,
        add_bos=add_bos,
        add_eos=add_eos,
        allow_special=allow_special,
        reference_engine=reference_engine,
        validation_fraction=validation_fraction,
        validation_key=validation_key,
        line_ends=line_ends,
        max_documents=max_documents,
        max_tokens=max_tokens,
        shard_bytes=shard_bytes,
        job=JobOptions(overwrite=overwrite, **job),
    )
    folder = open_folder(out, storage_options)
    if stored:
        from tokenmill.prepare.build.from_cache import build_from_cache  # imports numba

        return build_from_cache(
            stored,
            folder,
            options,
            own_tokenizer=tokenizer is None,
            allow_lossy=allow_lossy,
            allow_missing_attributes=allow_missing_attributes,
        )
    listing = list_sources(source, options.reading)
    inputs = BuildInput.of(listing, options)
    settings = options.stored() | {"revision": listing.revision}
    manifest = _run(options, inputs, folder, settings)
    if manifest is None:
        return None
    if skipped := manifest.dropped.get(BAD):
        first = manifest.skipped[0]
        # Unlike the manifest, a commit record keeps the placeholders of the options it names.
        _, problem = next(bad for commit in read_commits(folder, manifest) for bad in commit.bad)
        warn(
            f"Bad records left out: {skipped:,}. The first is record {first.record} of "
            f"{first.file}: {problem}. `tokenmill info` lists more."
        )
    return Cache(
        Dataset.of(
            Part(folder, manifest, "train" if "train" in manifest.splits else inputs.main_split)
        )
    )


def _run(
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
        names = checksum(to_json([file.name for file in inputs.files]))
        writer = CacheWriter(folder, spec, names, name_of_tokenizer(config.tokenizer))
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
                in_order = partial(commit_in_order, tokenize, options)
                [(_, commits)] = job.map("Tokenizing", in_order, [inputs], lambda _: total)
            else:
                found = job.run("Tokenizing", tokenize, tasks)
                commits = [commit for each in found for commit in each]
            _check_yield(tokenize, inputs, commits)
            config.cleaning.check_fields_found(edit_counts(commits))
            sources.remember(manifest := writer.finish(commits, files))
            return manifest

        manifest = job.write_cache(writer, work, sources.changes)
        if options.progress:
            print(headline(manifest), file=sys.stderr)
        return manifest
    return None


def _check_yield(tokenize: UnitTokenizer, inputs: BuildInput, commits: list[CommitRecord]) -> None:
    """Raise unless every split of the source has given a document."""
    filled = {split for commit in commits for split in commit.shards}
    for split in sorted({unit.split for unit in inputs.units} - filled):
        files = {file.name: file for file in inputs.files if file.split == split}
        own = [commit for commit in commits if commit.records[0][0] in files]
        where = files[min(files)].location
        if len(files) > 1:
            where += " and the other sources"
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
