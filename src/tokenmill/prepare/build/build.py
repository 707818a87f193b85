"""`build`: from sources to a finished cache."""

from collections.abc import Sequence
from typing import Any, Literal, Unpack

from tokenmill.cache.attributes.names import named_fields
from tokenmill.cache.cache import Cache
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.parts.part import Part
from tokenmill.cache.stored.commits import read_commits
from tokenmill.errors import warn
from tokenmill.prepare.build.config import BuildConfig
from tokenmill.prepare.build.inputs import BuildInput
from tokenmill.prepare.build.schedule import run_build
from tokenmill.prepare.cleaning.drops import BAD
from tokenmill.prepare.cleaning.pipeline import Clean, Cleaning
from tokenmill.prepare.jobs.options import JobKeywords, JobOptions, job_function
from tokenmill.prepare.sources.listing import list_sources
from tokenmill.prepare.sources.records import ReadOptions
from tokenmill.storage.folder import Location, StorageOptions
from tokenmill.storage.locations import open_folder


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
            dicts, or a `datasets` dataset.
        out: The cache's folder or URL.
        tokenizer: A Hub name, a folder, a tokenizer's file, a tokenizer object, or `"bytes"`.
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
        split: The one split to read from a dataset. By default each becomes a split of the cache.
        revision: The branch, tag or commit of a Hub dataset.
        source_id: Your name for the content of an iterable. While it stays the same, a finished
            cache is reused without reading the iterable.
        clean: Transforms and filters, run in this order: strings such as `"lowercase"`,
            `"min-length:200"` and `"keep:lang=en"`, or a `CleaningFunction` of your own.
        eos: The end token, if the tokenizer's files don't name one.
        add_bos: Whether each document starts with BOS. By default, as the tokenizer does it.
        add_eos: Whether each document ends with the end token. Text does; ready-made ids don't.
        allow_special: Let text that spells a special token become that token.
        reference_engine: Tokenize with the tokenizer's own library, never a faster engine.
        line_ends: Also store where lines end, which `SentencePairs` needs.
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
    options = BuildConfig(
        reading=reading,
        cleaning=Cleaning.of(clean),
        fields=named_fields(fields),
        tokenizer=tokenizer,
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
    listing = list_sources(source, options.reading)
    inputs = BuildInput.of(listing, options)
    settings = options.stored() | {"revision": listing.revision}
    manifest = run_build(options, inputs, folder, settings)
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
