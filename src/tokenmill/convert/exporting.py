"""`export_tokens`: from a cache to another tool's token files."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from tokenmill.arrays import Tokens
from tokenmill.cache.documents import LINE_ENDS, Documents
from tokenmill.cache.format import TOKENIZER
from tokenmill.cache.manifest import checksum
from tokenmill.cache.reader import Cache, reader_of
from tokenmill.convert.formats import datatrove, llmc, megatron, parquet, raw
from tokenmill.convert.inputs import BLOCK_RECORDS
from tokenmill.convert.outputs import Output, Target
from tokenmill.convert.place import Place
from tokenmill.convert.staging import Staging
from tokenmill.errors import TokenmillError, one_of, warn, whole_number
from tokenmill.prepare.jobs.progress import Advance, Progress
from tokenmill.prepare.rewrite.inputs import open_input, other_splits, refuse_damaged
from tokenmill.storage.folder import Location, StorageOptions

_TARGETS = {
    "megatron": megatron.TARGET,
    "raw": raw.TARGET,
    "llmc": llmc.TARGET,
    "datatrove": datatrove.TARGET,
    "parquet": parquet.TARGET,
}


def export_tokens(
    cache: Cache | Location,
    out: Location,
    *,
    format: Literal["megatron", "raw", "llmc", "datatrove", "parquet"],
    split: str | None = None,
    dtype: Literal["uint16", "uint32", "int32", "int64"] | None = None,
    eos_id: int | None = None,
    add_eos: bool | None = None,
    line_ends: bool = False,
    seq_len: int | None = None,
    packing: Any = "concat",
    shuffle: bool = False,
    seed: int = 0,
    file_tokens: int | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
    progress: bool = True,
) -> list[Path]:
    """Write a cache in another tool's format, and return the files. None appears until all can.

    Args:
        cache: A cache's path or URL, for all its splits; or an open cache, for that split.
        out: A folder, which gets each split and the tokenizer. A path with the format's suffix
            is one file of one split. For Megatron, a path that is no folder is the prefix.
        format: The tool to write for. `"raw"` is nanoGPT's and OLMo's.
        split: The one split to write.
        dtype: The type of the ids. By default, the format's narrowest for the vocabulary.
        eos_id: The end token, for a cache that names none.
        add_eos: Add the end token to each document that does not end in it. Raw and llm.c files
            have no other boundary, so they refuse such documents unless this is True or False.
        line_ends: Make each line one of Megatron's sequences, as its BERT reads them.
        seq_len: Write packed rows of this length to Parquet, in place of documents.
        packing: How those rows are filled, as for `Loader`.
        shuffle: Write those rows in a loader's shuffled order.
        seed: Decides that order.
        file_tokens: About how many tokens go in each llm.c, datatrove or Parquet file.
        overwrite: Replace the files of an earlier export. Other files are never touched.
        storage_options: fsspec's options for the cache.
        progress: Show progress on standard error.
    """
    target = _TARGETS[one_of("format", format, _TARGETS)]
    place = Place.of(out, target, prefix=format == "megatron")
    splits = _splits(cache, split, storage_options, only_one=place.stem is not None)
    ids = reader_of(splits[0]).vocabulary
    if eos_id is not None and whole_number("eos_id", eos_id, least=0) >= 2**31:
        raise TokenmillError(f"--eos-id must be below {2**31:,}.")
    if eos_id is not None and ids.eos_id not in (None, eos_id):
        raise TokenmillError(f"The cache's end token is {ids.eos_id}. Leave out --eos-id.")
    eos_id = ids.eos_id if eos_id is None else int(eos_id)
    if add_eos and eos_id is None:
        raise TokenmillError("The cache names no end token, so --add-eos needs --eos-id.")
    if line_ends and not (format == "megatron" and reader_of(splits[0]).manifest.line_ends):
        raise TokenmillError(
            "--line-ends is only for --format megatron, and a cache made with --line-ends."
        )
    rows = None
    if seq_len is not None and format == "parquet" and not add_eos:
        rows = {"seq_len": seq_len, "packing": packing, "shuffle": shuffle, "seed": seed}
    elif seq_len is not None or packing != "concat" or shuffle or seed:
        raise TokenmillError(
            "--seq-len, --packing, --shuffle and --seed are for packed rows, which need "
            "--format parquet and --seq-len, and take no --add-eos."
        )
    if file_tokens is not None and (target.file_tokens is None or place.stem is not None):
        raise TokenmillError(
            "--file-tokens is only for a folder of llmc, datatrove or parquet files."
        )
    if file_tokens is not None:
        file_tokens = whole_number("file_tokens", file_tokens, least=1)
    elif place.stem is None:
        file_tokens = target.file_tokens
    token_type = _token_type(target, dtype, max(ids.size - 1, eos_id or 0))
    tokenizer = reader_of(splits[0]).tokenizer_files if place.stem is None else {}
    ends = [eos_id if target.indexed else _delimiter(s, eos_id, add_eos) for s in splits]

    def in_the_way() -> list[Path]:
        old = [path for each in splits for path in place.existing(each.split)]
        return old + _other_tokenizer(place.folder / TOKENIZER, tokenizer)

    total = sum(each.num_tokens for each in splits) * token_type.itemsize
    label = checksum(os.fsencode(place.folder / (place.stem or format) / splits[0].split))[:12]
    try:
        with (
            Staging(place.folder, label, in_the_way, overwrite=overwrite) as staging,
            Progress("Exporting", total, show=progress) as bar,
        ):
            refuse_damaged(splits[0])
            for name, data in tokenizer.items():
                with staging.create(TOKENIZER + name) as file:
                    file.write(data)
            for each, end in zip(splits, ends, strict=True):
                tally = _Tally(
                    bar, each.split, token_type.itemsize, None if target.indexed else end
                )
                target.write(
                    Output(
                        cache=each,
                        dtype=token_type,
                        eos_id=end,
                        add_eos=bool(add_eos),
                        columns=(LINE_ENDS,) if line_ends else (),
                        rows=rows,
                        files=-(-each.num_tokens // (file_tokens or each.num_tokens)),
                        create=place.creator(staging, each.split, main=each is splits[0]),
                        advance=tally.add,
                    )
                )
                tally.warn_of_false_ends()
            return staging.publish()
    except OSError as error:
        raise TokenmillError(
            f"Cannot export to {os.fspath(out)}: {error}. Put that right and run the command again."
        ) from error


@dataclass
class _Tally:
    """Follows one split as it is written."""

    bar: Progress
    split: str
    width: int
    delimiter: int | None
    tokens: int = 0
    false_ends: int = 0

    def add(self, written: Documents | int) -> None:
        self.tokens += written if isinstance(written, int) else len(written.tokens)
        self.bar.update(Advance(self.split, self.tokens * self.width, self.tokens))
        if self.delimiter is not None and isinstance(written, Documents):
            found = written.tokens == self.delimiter
            self.false_ends += np.count_nonzero(found) - found[written.lengths.cumsum() - 1].sum()

    def warn_of_false_ends(self) -> None:
        if self.false_ends:
            warn(
                f"The end token {self.delimiter} also occurs inside documents of the {self.split} "
                f"split ({self.false_ends:,} in all), and this format cannot tell that from a "
                "document's end. The megatron, datatrove and parquet formats can."
            )


def _splits(
    cache: Cache | Location, split: str | None, storage_options: StorageOptions, *, only_one: bool
) -> list[Cache]:
    """The splits to write, the main one first."""
    first = open_input(cache, split, storage_options)
    others = [] if split is not None or isinstance(cache, Cache) else other_splits(first)
    if others and only_one:
        names = ", ".join(other.split for other in others)
        warn(
            f"Only the {first.split} split goes into that file, not {names}. Pass "
            "--split to choose one, or a folder (end it with /) as --out to get them all."
        )
        return [first]
    return [first, *others]


def _token_type(target: Target, dtype: str | None, largest: int) -> np.dtype[Any]:
    fitting = [name for name in target.types if largest <= np.iinfo(name).max]
    if dtype is not None and one_of("dtype", dtype, target.types) not in fitting:
        raise TokenmillError(
            f"Ids up to {largest:,} do not fit in {dtype}. Pass --dtype {fitting[0]}."
        )
    return np.dtype(dtype or fitting[0]).newbyteorder("<")


def _delimiter(cache: Cache, eos_id: int | None, add_eos: bool | None) -> int | None:
    """The token that will divide documents. If the cache names none, one that ends them all."""
    if add_eos or (eos_id is not None and reader_of(cache).vocabulary.after[-1:] == (eos_id,)):
        return eos_id
    end = int(cache[-1][-1]) if eos_id is None else eos_id
    lacking = sum(int(np.count_nonzero(last != end)) for last in _last_tokens(cache))
    if lacking and add_eos is None:
        how = "--add-eos" if eos_id is not None else "--add-eos with --eos-id"
        raise TokenmillError(
            f"In this format only an end token shows where a document ends, and documents of the "
            f"{cache.split} split lack one. Pass {how} to add it, or --no-add-eos to let them run "
            "together. The megatron, datatrove and parquet formats keep them apart."
        )
    return eos_id if lacking or len(cache) == 1 else end


def _last_tokens(cache: Cache) -> Iterator[Tokens]:
    """Of every document but the last, which the end of the file ends."""
    store = reader_of(cache).store
    for start in range(0, len(cache) - 1, BLOCK_RECORDS):
        ends = store.bounds(start, min(start + BLOCK_RECORDS, len(cache) - 1))[1:]
        last = np.empty(len(ends), store.dtype)
        store.copy(ends - 1, np.ones_like(ends), last, np.arange(len(ends)))
        yield last


def _other_tokenizer(folder: Path, files: dict[str, bytes]) -> list[Path]:
    """The files of a tokenizer that is in the way. The same one is not: splits may share it."""
    there = [path for path in folder.glob("*") if path.is_file()] if files else []
    same = all(path.read_bytes() == files[path.name] for path in there if path.name in files)
    return [] if same and {path.name for path in there} <= files.keys() else there
