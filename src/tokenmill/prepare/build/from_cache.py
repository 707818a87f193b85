"""`build` from a cache, a view or a union: what is refused, and what the new cache inherits."""

import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import fields, replace

from tokenmill.cache.cache import Cache
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.documents import LINE_ENDS, LOSS_MASK
from tokenmill.cache.stored.commits import CommitRecord, edit_counts
from tokenmill.cache.writing.new_lineage import name_of_tokenizer
from tokenmill.errors import TokenmillError, printable, warn
from tokenmill.option_names import option
from tokenmill.prepare.annotate.texts import decode
from tokenmill.prepare.build.carried import OLD, changed_names, check_spans_fit
from tokenmill.prepare.build.config import BuildConfig
from tokenmill.prepare.build.converter import RecordConverter
from tokenmill.prepare.build.retokenizing import SpanTokenizer
from tokenmill.prepare.cleaning.drops import BAD
from tokenmill.prepare.jobs.executors.base import Executor, usable_cores
from tokenmill.prepare.jobs.rewriting import MOST_SHARDS, NewText, RewriteJob, rewrite
from tokenmill.prepare.kernels import compiling
from tokenmill.prepare.sources.records import ReadOptions
from tokenmill.storage.folder import Folder
from tokenmill.tokenization.lossless import lost_text

# The options of reading that mean something for a cache. The last two are no keywords.
_FOR_CACHES = {"split", "on_error", "storage_options", "whole_records", "also_read"}
_SMALL_INPUT = 2**14  # tokens


def build_from_cache(
    source: Dataset,
    folder: Folder,
    config: BuildConfig,
    *,
    own_tokenizer: bool,
    allow_lossy: bool,
    allow_missing_attributes: bool,
) -> Cache | None:
    """Decode a dataset, and clean and tokenize its text into a new cache."""
    splits = [source.whole, *source.other_splits()]
    _refuse_options_for_files(config)
    _refuse_other_documents(splits, config)
    _refuse_unclear_ends(source)
    _check_named_attributes(source, config)
    for split in splits:
        check_spans_fit(split, config.cleaning.span_fields)
    if not allow_lossy:
        _refuse_lossy(source)
    if own_tokenizer:
        config = _with_own_settings(config, source)
    config = replace(config, line_ends=config.line_ends or LINE_ENDS in source.columns)
    converter = RecordConverter.of(config)
    converter = replace(converter, is_small=sum(s.num_tokens for s in splits) < _SMALL_INPUT)
    tokenizer, cleaning = converter.tokenizer, config.cleaning
    assert tokenizer is not None
    renamed = changed_names(
        splits,
        tokenizer,
        edits_text=cleaning.changes_text,
    )

    def work(rewriting: RewriteJob) -> tuple[list[CommitRecord], Mapping[str, int]]:
        job, readers = rewriting.job, [source, *rewriting.other_splits]
        with compiling(progress=config.job.progress):
            # A store that stayed open would keep the workers from being forked.
            decode(source, source.open_store().documents(0, 1, ()))
        parallel = type(job.executor) is Executor and config.job.processes >= usable_cores() > 1
        tokenize = SpanTokenizer(
            writer=rewriting.writer,
            splits={each.split: each for each in readers},
            converter=replace(converter, parallel=parallel),
            left_out=frozenset(name for name, new in renamed.items() if new is None),
            allow_lossy=allow_lossy,
        )
        units = [(each.split, span) for each in readers for span in rewriting.spans(each)]
        commits = job.run("Tokenizing", tokenize, units)
        _check_yield(readers, [split for split, _ in units], commits)
        cleaning.check_fields_found(edit_counts(commits))
        if config.job.progress and renamed:
            print(printable(_attribute_news(renamed)), file=sys.stderr)
        return commits, {}

    settings = {
        "command": "build",
        "clean": cleaning.identity or None,
        "function_code": cleaning.function_code or None,
        "allow_special": bool(config.allow_special) or None,
        "allow_lossy": bool(allow_lossy) or None,
        "reference_engine": bool(config.reference_engine) or None,
        "on_error": "skip" if config.reading.skip else None,
    }
    built: Cache | None = rewrite(
        source,
        folder,
        work,
        config.job,
        settings=settings,
        vocabulary=converter.vocabulary,
        named_split=config.reading.split is not None,
        allow_missing_attributes=allow_missing_attributes,
        shard_tokens=_shard_tokens(config, splits),
        spills=False,
        new_text=NewText(
            tokenizer.files,
            config.line_ends,
            {old: new for old, new in renamed.items() if new},
            name_of_tokenizer(config.tokenizer),
        ),
    )
    return built


def _refuse_options_for_files(config: BuildConfig) -> None:
    usual = ReadOptions()
    advice = {
        field.name: "It says how files are read"
        for field in fields(ReadOptions)
        if field.name not in _FOR_CACHES
        and getattr(config.reading, field.name) != getattr(usual, field.name)
    }
    others = {
        "fields": "All its attributes go along",
        "validation_fraction": "Its splits go along as they are",
        "max_documents": f"Choose its documents with a view or {option('where')}",
        "max_tokens": f"Choose its documents with a view or {option('where')}",
    }
    advice |= {name: why for name, why in others.items() if getattr(config, name)}
    for name, why in advice.items():
        raise TokenmillError(f"The source is a cache, so leave out {option(name)}. {why}.")
    if config.cleaning.needs_whole_files:
        raise TokenmillError(
            "The step join:N joins neighbouring records of a file, and the source is a cache. Join "
            "its documents with `tokenmill reorder --join`."
        )


def _refuse_other_documents(splits: list[Dataset], config: BuildConfig) -> None:
    """Refuse documents that are more than a text: conversations, rows and joined files."""
    for member in splits[0].parts.members:
        history = member.manifest.history()
        if any("chat_template" in settings for settings in history):
            raise TokenmillError(
                f"The cache at {member.location} holds conversations in its own model's chat "
                "template, and their messages cannot be read back from the tokens. Build from "
                f"their source files, with {option('messages_field')}. To choose among them, use "
                "`tokenmill copy --where`."
            )
        for name, what in ("seq_len", "rows that were cut anywhere"), ("join", "joined files"):
            if any(
                settings.get("command") == "reorder" and name in settings for settings in history
            ):
                raise TokenmillError(
                    f"The documents of {member.location} are {what}, by `reorder` with "
                    f"{option(name)}. Build from the cache that it was made of, and reorder that."
                )
        if config.cleaning.changes_text and LOSS_MASK in member.manifest.columns:
            raise TokenmillError(
                f"The cache at {member.location} has a loss mask, which would not fit edited "
                f"text. Give {option('clean')} only steps that keep or drop whole documents."
            )


def _refuse_unclear_ends(source: Dataset) -> None:
    """Beside imported ids, a special token that begins or ends a text would be taken off it."""
    if source.parts.has_known_ends or (source.vocabulary.before and source.vocabulary.after):
        return
    for member in source.parts.members:
        if any("text_field" in s and s.get("allow_special") for s in member.manifest.history()):
            raise TokenmillError(
                f"{source.location} has both imported ids and texts that were built with "
                f"{option('allow_special', True)}, so a special token at either end of a document "
                "may or may not be part of its text. Build from each of the caches on its own."
            )


def _check_named_attributes(source: Dataset, config: BuildConfig) -> None:
    """Refuse a step's attribute that is missing, since the step would drop or pass everything."""
    attributes = source.whole.attributes
    for name in config.cleaning.fields:
        attributes.require_values(attributes.resolve(name))


def _refuse_lossy(source: Dataset) -> None:
    members = (each for each in source.parts.members if each.tokenizer_files)
    distinct = {tuple(each.manifest.tokenizer_files().values()): each for each in members}
    for member in distinct.values():
        if loss := lost_text(member.tokenizer):
            raise TokenmillError(
                f"The tokenizer of {member.location} does not keep text as it was: {loss}. So the "
                "new cache would differ from one of the raw text. Build from the raw text, or pass "
                f"{option('allow_lossy', True)} to take the text as it decodes."
            )


def _with_own_settings(config: BuildConfig, source: Dataset) -> BuildConfig:
    """With the cache's own tokenizer, special tokens are as they were, unless the caller says."""
    builds = [each.manifest.history() for each in source.parts.members]
    latest = (next(s for s in own if s.get("command", "build") == "build") for own in builds)
    if all(settings.get("allow_special") for settings in latest):
        config = replace(config, allow_special=True)
    if (config.eos, config.add_bos, config.add_eos) == (None, None, None):
        return config
    ids = config.tokenizer.vocabulary
    add_bos = bool(ids.before) if config.add_bos is None else config.add_bos
    add_eos = bool(ids.after or config.eos) if config.add_eos is None else config.add_eos
    return replace(config, add_bos=add_bos, add_eos=add_eos)


def _shard_tokens(config: BuildConfig, splits: list[Dataset]) -> int | None:
    if config.shard_bytes is None:
        return None
    least = -(-sum(each.num_tokens for each in splits) // MOST_SHARDS)
    return max(config.shard_bytes // splits[0].vocabulary.dtype.itemsize, least)


def _check_yield(readers: list[Dataset], splits: list[str], commits: list[CommitRecord]) -> None:
    """Refuse to lose the main split. `splits` has the split of each commit record."""
    for reader in readers:
        own = [
            commit for split, commit in zip(splits, commits, strict=True) if split == reader.split
        ]
        if any(commit.shards for commit in own):
            continue
        dropped = sum((Counter(commit.dropped) for commit in own), Counter[str]())
        counts = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())
        place = f"The {reader.split} split of {reader.location}"
        finding = f"{place} gave no document. Dropped: {counts}."
        if reader is readers[0]:
            raise TokenmillError(f"{finding} Check the steps of {option('clean')}.")
        warn(f"{finding} The new cache lacks that split.")
    if skipped := sum(commit.dropped.get(BAD, 0) for commit in commits):
        warn(f"Bad documents left out: {skipped:,}. `tokenmill info` lists the first.")


def _attribute_news(renamed: Mapping[str, str | None]) -> str:
    def listed(names: list[str]) -> str:
        return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")

    news = []
    if spans := [name for name, new in renamed.items() if new is None]:
        news.append(f"Spans in the old text are left out: {listed(spans)}.")
    if old := [new for new in renamed.values() if new]:
        news.append(f"What describes the old text has {OLD} before its name: {listed(old)}.")
    return " ".join([*news, "Annotate the new cache for values of its own."])
