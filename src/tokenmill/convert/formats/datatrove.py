"""datatrove's tokenized files, which nanotron trains on.

NAME.ds           the tokens, uint16 or uint32
NAME.ds.index     uint64: where each document ends, in tokens
NAME.ds.loss      optional: a byte for each token, 1 if it is scored
NAME.ds.metadata  optional lines of text: "TOKENIZER|BYTES IN A TOKEN", and the number of tokens
"""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from tokenmill.cache.dataset import Dataset
from tokenmill.cache.documents import LOSS_MASK
from tokenmill.cache.stored.format import TOKENIZER
from tokenmill.convert.inputs import (
    BLOCK_RECORDS,
    ArrayRange,
    FileArray,
    ImportOptions,
    InputPosition,
    RawDocuments,
    TokenInput,
    check_fetched,
    damaged,
    head,
    mismatched,
    refusal,
)
from tokenmill.convert.listing import TokenFiles, base_name
from tokenmill.convert.outputs import ExportFormat, ExportUnit
from tokenmill.errors import TokenmillError, warn
from tokenmill.option_names import option
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.storage.local import LocalFolder

_METADATA = re.compile(rb"[^\n]*\|([24])\s+[0-9]")


def inputs(files: TokenFiles, options: ImportOptions) -> list[TokenInput]:
    found: dict[str, TokenInput] = {}
    for file in files.take(".ds", ".ds.index"):
        name = re.sub(r"(?i)\.index$", "", base_name(file))
        data, index = files.beside(file, name), files.beside(file, f"{name}.index")
        if data is None:
            raise refusal(file, f"there is no {name} beside it. Copy that too")
        if index is None:
            raise refusal(
                file,
                f"there is no {name}.index beside it. Copy that too, or pass "
                f"{option('format', 'raw')}",
            )
        if data.name not in found:
            tokens, ends = _open(data, index, files.beside(file, f"{name}.metadata"))
            loss = files.beside(file, f"{name}.loss")
            mask = _open_mask(loss, tokens) if loss and not options.drop_loss_mask else None
            found[data.name] = TokenInput(
                files=[data, index, mask.file] if mask else [data, index],
                read=partial(_read, tokens, ends, mask, options),
                ranges=[ArrayRange.whole(tokens)],
                mask=mask.file if mask else None,
            )
    return list(found.values())


def _open(
    data: SourceFile, index: SourceFile, metadata: SourceFile | None
) -> tuple[FileArray, FileArray]:
    check_fetched(data)
    check_fetched(index)
    if index.size % 8:
        raise damaged(index, f"its {index.size:,} bytes are no whole number of uint64")
    ends = FileArray(index, np.dtype("<i8"), 0, index.size // 8)
    count = ends.at(ends.length - 1) if ends.length else 0
    stated = _METADATA.match(head(metadata, 4096)) if metadata else None
    widths = [int(stated[1])] if stated else [2, 4]
    width = next((width for width in widths if count * width == data.size), None)
    if width is None:
        sizes = " or ".join(map(str, widths))
        problem = f"the index lists {count:,} tokens of {sizes} bytes, not {data.size:,} bytes"
        raise mismatched(data, index, problem)
    tokens = FileArray(data, np.dtype(f"<u{width}"), 0, count)
    if not stated and width == 2 and tokens.wider_type():
        raise mismatched(data, index, "the tokens look like uint32, and so half are missing")
    return tokens, ends


def _open_mask(loss: SourceFile, tokens: FileArray) -> FileArray:
    check_fetched(loss)
    if loss.size != tokens.length:
        raise refusal(
            loss,
            f"it has {loss.size:,} bytes for {tokens.length:,} tokens. Copy it again, or score "
            f"every token with {option('drop_loss_mask', True)}",
        )
    return FileArray(loss, np.dtype("u1"), 0, loss.size)


def _read(
    tokens: FileArray,
    ends: FileArray,
    mask: FileArray | None,
    options: ImportOptions,
    start: InputPosition,
) -> Iterator[RawDocuments]:
    token = start.tokens
    for document in range(start.records, ends.length, BLOCK_RECORDS):
        bounds = np.insert(ends.read(document, document + BLOCK_RECORDS).astype(np.int64), 0, token)
        if (bounds[1:] < bounds[:-1]).any() or bounds[-1] > tokens.length:
            raise damaged(ends.file, "its documents are out of order")
        for run in tokens.runs(token, np.diff(bounds), options):
            yield _with_mask(run, mask, token) if mask else run
            token += len(run.tokens)


def _with_mask(run: RawDocuments, mask: FileArray, first: int) -> RawDocuments:
    scored = mask.read(first, first + len(run.tokens))
    if scored.max(initial=0) > 1:
        raise damaged(mask.file, "it has bytes other than 0 and 1")
    return run.with_column(LOSS_MASK, scored)


def write(unit: ExportUnit) -> None:
    written = 0
    with ExitStack() as files:
        loss = files.enter_context(unit.create(".ds.loss")) if LOSS_MASK in unit.columns else None
        data, index = (
            files.enter_context(unit.create()),
            files.enter_context(unit.create(".ds.index")),
        )
        for run in unit.blocks():
            data.write(run.tokens.data)
            index.write((written + run.lengths.cumsum()).astype("<u8").data)
            if loss:
                loss.write(run.columns[LOSS_MASK].data)
            written += len(run.tokens)
    with unit.create(".ds.metadata") as metadata:
        metadata.write(os.fsencode(f"{unit.tokenizer_name}|{unit.dtype.itemsize}\n{written}\n"))


def tokenizer_name(given: str | None, reader: Dataset, exported_to: Path | None) -> str:
    """The name in the metadata, which nanotron passes to `AutoTokenizer.from_pretrained`."""
    part = reader.parts.widest
    folder = exported_to or (Path(part.location) if isinstance(part.folder, LocalFolder) else None)
    name = given
    if name is None and folder and reader.vocabulary.kind == "tokenizers":
        name = str(folder / TOKENIZER)
    if isinstance(name, str) and name.isprintable() and name and "|" not in name:
        return name
    if given is not None:
        raise TokenmillError(
            f"{option('tokenizer_name')} must be one line with no '|', not {given!r}."
        )
    if reader.tokenizer_files:
        warn(
            "The export has no name for its tokenizer that transformers can load, which nanotron "
            f"needs. Pass {option('tokenizer_name')} with its Hub name or folder."
        )
    return "Unknown Tokenizer"  # as datatrove itself writes


# Its readers take every file at the top of a folder, so the other splits go below.
EXPORT = ExportFormat(
    write=write,
    name="{folder}{split}_{number}",
    suffixes=(".ds",),
    companions=(".ds.index", ".ds.metadata"),
    loss_mask=".ds.loss",
    types=("uint16", "uint32"),
    file_tokens=2**30,
)
