"""`export_tokens`: from a cache to another tool's token files."""

import os
import shutil
from functools import partial
from pathlib import Path
from typing import Any, Literal, Unpack

import numpy as np

from tokenmill.cache.attributes.reader import attributes_digest
from tokenmill.cache.cache import Cache, CacheSource, open_dataset
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.documents import LINE_ENDS, LOSS_MASK
from tokenmill.cache.other_splits import other_splits_in_view
from tokenmill.cache.stored.manifest import checksum, to_json
from tokenmill.convert.export_output import ExportDestination, run_export, staging_folder
from tokenmill.convert.formats import datatrove, llmc, megatron, parquet, raw
from tokenmill.convert.inputs import BLOCK_RECORDS
from tokenmill.convert.outputs import ExportFormat, ExportUnit, cut_documents, last_tokens
from tokenmill.errors import TokenmillError, one_of, warn, whole_number
from tokenmill.option_names import option
from tokenmill.prepare.jobs.options import JobKeywords, JobOptions, job_function
from tokenmill.storage.folder import Location, StorageOptions
from tokenmill.storage.local import LocalFolder
from tokenmill.storage.remote import display

_FORMATS = {
    "megatron": megatron.EXPORT,
    "raw": raw.EXPORT,
    "llmc": llmc.EXPORT,
    "datatrove": datatrove.EXPORT,
    "parquet": parquet.EXPORT,
}


@job_function
def export_tokens(
    cache: CacheSource,
    out: Location,
    *,
    format: Literal["megatron", "raw", "llmc", "datatrove", "parquet"],
    split: str | None = None,
    attributes_dir: Location | None = None,
    where: str | None = None,
    dtype: Literal["uint16", "uint32", "int32", "int64"] | None = None,
    eos_id: int | None = None,
    add_eos: bool | None = None,
    line_ends: bool = False,
    drop_loss_mask: bool = False,
    seq_len: int | None = None,
    packing: Any = "concat",
    shuffle: bool = False,
    seed: int = 0,
    file_tokens: int | None = None,
    tokenizer_name: str | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
    **job: Unpack[JobKeywords],
) -> list[Path] | Any:  # `Any` stands for None, as in `build`
    """Write a cache in another tool's format, and return the files. None appears until all can.

    An interrupted export is continued: the files that it had finished are kept.

    In a folder, Megatron and raw exports have one file of tokens for each split. By default, a file
    has about 10^8 tokens for llm.c, 2^30 for datatrove and 2^27 for Parquet. An open cache stands
    for its own split.

    Args:
        cache: A cache's path or URL, for all its splits; or an open cache, for that split. A glob
            or a list is a union.
        out: A folder, which gets each split and the tokenizer. A path with the format's suffix
            is one file of one split. For Megatron, a path that is no folder is the prefix.
            Any of these may be a URL. In Python, the result is then a list of URLs.
        format: The tool to write for. `"raw"` is nanoGPT's and OLMo's.
        split: The one split to write.
        dtype: The type of the ids. By default, the format's narrowest for the vocabulary.
        eos_id: The end token, for a cache that names none.
        add_eos: Add the end token to each document that does not end in it. Raw and llm.c files
            have no other boundary, so they refuse such documents without `add_eos=True` or
            `add_eos=False`. Only with the latter do they take documents with the end token inside.
        line_ends: Make each line one of Megatron's sequences, as its BERT reads them.
        drop_loss_mask: Leave out the loss mask, which only datatrove and Parquet files can hold.
        seq_len: Write packed rows of this length to Parquet, in place of documents.
        packing: How those rows are filled, as in a run.
        shuffle: Write those rows in a loader's shuffled order.
        seed: Decides that order.
        file_tokens: About how many tokens go in each llm.c, datatrove or Parquet file.
        tokenizer_name: For datatrove: the Hub name or folder that nanotron loads the tokenizer
            from. By default, the exported tokenizer's folder.
        attributes_dir: A folder with more of the cache's attributes, which are copied too.
        where: An SQL condition. Only the documents that meet it are read, in every split.
        overwrite: Replace the files of an earlier export. Other files are never touched.
        storage_options: fsspec's options for the cache and for `out`.
        **job: `workers`, `executor`, `ray_address`, `share`, `shares` and `progress`.
    """
    options = JobOptions(overwrite=overwrite, **job)
    target = _FORMATS[one_of("format", format, _FORMATS)]
    destination = ExportDestination.of(out, target, storage_options, prefix=format == "megatron")
    if destination.bucket and (options.executor == "ray" or options.in_array):
        raise TokenmillError(
            "An export to a bucket passes through this machine's disk, so it cannot run on Ray or "
            "as a job array. Export to a shared folder, and copy that."
        )
    splits = _splits(
        cache, split, storage_options, attributes_dir, where, only_one=destination.stem is not None
    )
    ids = splits[0].vocabulary
    if eos_id is not None and whole_number("eos_id", eos_id, least=0) >= 2**31:
        raise TokenmillError(f"{option('eos_id')} must be below {2**31:,}.")
    if eos_id is not None and ids.eos_id not in (None, eos_id):
        raise TokenmillError(
            f"The cache's end token is {ids.eos_id}. Leave out {option('eos_id')}."
        )
    eos_id = ids.eos_id if eos_id is None else int(eos_id)
    if add_eos and eos_id is None:
        raise TokenmillError(
            f"The cache names no end token, so {option('add_eos', True)} needs {option('eos_id')}."
        )
    if line_ends and not (
        format == "megatron" and all(LINE_ENDS in each.columns for each in splits)
    ):
        raise TokenmillError(
            f"{option('line_ends', True)} is only for {option('format', 'megatron')}, and a cache "
            f"made with {option('line_ends', True)}."
        )
    rows = None
    if seq_len is not None and format == "parquet" and not add_eos:
        rows = {"seq_len": seq_len, "packing": packing, "shuffle": shuffle, "seed": seed}
    elif seq_len is not None or packing != "concat" or shuffle or seed:
        raise TokenmillError(
            f"{option('seq_len')}, {option('packing')}, {option('shuffle', True)} and "
            f"{option('seed')} are for packed rows, which need {option('format', 'parquet')} and "
            f"{option('seq_len')}, and take no {option('add_eos', True)}."
        )
    masked = any(LOSS_MASK in each.columns for each in splits) and not drop_loss_mask
    if masked and target.loss_mask is None:
        raise TokenmillError(
            f"The cache has a loss mask, which {format} files cannot hold, so training on them "
            f"would score every token. Use {option('format', 'datatrove')} or parquet, or pass "
            f"{option('drop_loss_mask', True)}."
        )
    if drop_loss_mask and rows:
        raise TokenmillError(
            f"Packed rows have a loader's labels. Leave out {option('drop_loss_mask', True)}."
        )
    if file_tokens is not None and (target.file_tokens is None or destination.stem is not None):
        raise TokenmillError(
            f"{option('file_tokens')} is only for a folder of llmc, datatrove or parquet files."
        )
    if file_tokens is not None:
        file_tokens = whole_number("file_tokens", file_tokens, least=1)
    elif destination.stem is None:
        file_tokens = target.file_tokens
    token_type = _token_type(target, dtype, max(ids.size - 1, eos_id or 0))
    tokenizer = splits[0].tokenizer_files if destination.stem is None else {}
    if format == "datatrove":
        exported_to = destination.folder if tokenizer and not destination.bucket else None
        tokenizer_name = datatrove.tokenizer_name(tokenizer_name, splits[0], exported_to)
    elif tokenizer_name is not None:
        raise TokenmillError(
            f"{option('tokenizer_name')} is only for {option('format', 'datatrove')}. Leave it out."
        )
    ends = [eos_id if target.indexed else _delimiter(s, eos_id, add_eos) for s in splits]
    names = [each.split for each in splits]
    packed = rows and parquet.row_loader(splits[0], **rows, global_batch_size=1).state_dict()
    settings = [format, names, token_type.str, ends, bool(add_eos), bool(line_ends), file_tokens]
    settings += ["loss mask"] if masked else []
    settings += [tokenizer_name, destination.suffix, splits[0].fingerprint]
    settings += [each.fingerprint for each in splits[1:] if each.steps]
    schema = parquet.attributes_schema(splits) if format == "parquet" and not rows else None
    settings += [attributes_digest([each.attributes for each in splits])] if schema else []
    manifests = [member.manifest.checksum for member in splits[0].parts.members]
    key = checksum(to_json([*manifests, settings, packed]))
    label = checksum(os.fsencode(destination.folder / (destination.stem or format) / names[0]))
    staging = staging_folder(destination.folder, label[:12], key[:16])

    columns = tuple(c for c, wanted in ((LINE_ENDS, line_ends), (LOSS_MASK, masked)) if wanted)
    units = []
    for reader, end in zip(splits, ends, strict=True):
        files = -(-reader.num_tokens // (file_tokens or reader.num_tokens))
        spans, keywords = (
            parquet.cut_rows(reader, rows, files) if rows else (cut_documents(reader, files), None)
        )
        units += [
            ExportUnit(
                reader=reader,
                span=span,
                rows=keywords,
                dtype=token_type,
                eos_id=end,
                add_eos=add_eos,
                format=target,
                columns=columns,
                tokenizer_name=tokenizer_name,
                attributes=schema,
                folder=LocalFolder(staging),
                names=destination.names(
                    reader.split, number, len(spans), main=reader is splits[0], masked=masked
                ),
                size=reader.num_tokens * token_type.itemsize // len(spans),
            )
            for number, span in enumerate(spans)
        ]
    # An earlier export's files must not stand in for a split that the condition has emptied.
    asked_for = names if destination.stem or _one_split(cache, split) else splits[0].parts.splits
    kept = {file for member in splits[0].parts.members for file in member.token_files()}
    replaced = partial(destination.replaced, asked_for, tokenizer, kept, overwrite=overwrite)
    try:
        if destination.bucket is None:
            return run_export(units, destination.folder, tokenizer, replaced, options)
        replaced()
        shutil.rmtree(destination.folder, ignore_errors=True)  # left by an upload that was cut off
        paths = run_export(units, destination.folder, tokenizer, list, options)
        return destination.upload(paths or [], replaced())
    except OSError as error:
        raise TokenmillError(
            f"Cannot export to {display(os.fspath(out))}: {error}. Put that right and run the "
            "command again."
        ) from error


def _splits(
    cache: CacheSource,
    split: str | None,
    storage_options: StorageOptions,
    attributes_dir: Location | None,
    where: str | None,
    *,
    only_one: bool,
) -> list[Dataset]:
    """The splits to write, the main one first."""
    first = open_dataset(cache, split, storage_options, attributes_dir, where).without_erased
    first.require_documents()
    others = [] if _one_split(cache, split) else first.other_splits()
    if others and only_one:
        names = ", ".join(other.split for other in others)
        warn(
            f"Only the {first.split} split goes into that file, not {names}. Pass "
            f"{option('split')} to choose one, or a folder (end it with /) as {option('out')} to "
            "get them all."
        )
        return [first]
    return [first, *other_splits_in_view(first, may_leave_out=False)] if others else [first]


def _one_split(cache: CacheSource, split: str | None) -> bool:
    members = cache if isinstance(cache, list | tuple) else [cache]
    return split is not None or any(isinstance(each, Cache) for each in members)


def _token_type(target: ExportFormat, dtype: str | None, largest: int) -> np.dtype[Any]:
    fitting = [name for name in target.types if largest <= np.iinfo(name).max]
    if dtype is not None and one_of("dtype", dtype, target.types) not in fitting:
        raise TokenmillError(
            f"Ids up to {largest:,} do not fit in {dtype}. Pass {option('dtype', fitting[0])}."
        )
    return np.dtype(dtype or fitting[0]).newbyteorder("<")


def _delimiter(cache: Dataset, eos_id: int | None, add_eos: bool | None) -> int | None:
    """The token that will divide documents. If the cache names none, one that ends them all."""
    if add_eos or (eos_id is not None and cache.vocabulary.after[-1:] == (eos_id,)):
        return eos_id
    last = cache.num_documents - 1  # which the end of the file ends
    end = int(last_tokens(cache, np.array([last]))[0]) if eos_id is None else eos_id
    blocks = (np.arange(at, min(at + BLOCK_RECORDS, last)) for at in range(0, last, BLOCK_RECORDS))
    lacking = any((last_tokens(cache, block) != end).any() for block in blocks)
    if lacking and add_eos is None:
        how = (
            option("add_eos", True)
            if eos_id is not None
            else f"{option('add_eos', True)} with {option('eos_id')}"
        )
        raise TokenmillError(
            "In this format only an end token shows where a document ends, and documents of the "
            f"{cache.split} split lack one. Pass {how} to add it, or {option('add_eos', False)} "
            "to let them run together. The megatron, datatrove and parquet formats keep them "
            "apart."
        )
    return eos_id if lacking or not last else end
