"""Mistral's cache: Parquet files with a document in each row and no end token, and `ledger.json`.

    {"files": [{"file_name": "docs-0.parquet", "num_tokens": 123}]}

Old ledgers give the folder too. It is ignored even if it exists, since it may hold other data.
"""

import json
import re
from collections.abc import Iterator
from functools import partial

import msgspec

from tokenmill.convert.formats import parquet
from tokenmill.convert.inputs import (
    ImportOptions,
    InputPosition,
    RawDocuments,
    TokenInput,
    damaged,
    head,
    mismatched,
    refusal,
)
from tokenmill.convert.listing import TokenFiles
from tokenmill.option_names import option
from tokenmill.prepare.sources.files import SourceFile

_LEDGER_BYTES = 2**26


class _Entry(msgspec.Struct):
    file_name: str
    num_tokens: int


class _Ledger(msgspec.Struct):
    files: list[_Entry]


def inputs(files: TokenFiles, options: ImportOptions) -> list[TokenInput]:
    found = {}
    for ledger in files.take("ledger.json"):
        for entry in _entries(ledger):
            name = re.split(r"[/\\]", entry.file_name)[-1]
            plain = name.isprintable() and name.strip(".")
            if not plain or (file := files.beside(ledger, name)) is None:
                raise refusal(ledger, f"it lists {name!r}, which is not beside it. Copy that too")
            if file.name in found:
                raise damaged(ledger, f"{name!r} is listed twice")
            read = partial(_read, file, ledger, entry.num_tokens, options)
            found[file.name] = TokenInput(files=[file, ledger], read=read)
    return list(found.values())


def _entries(ledger: SourceFile) -> list[_Entry]:
    advice = (
        f"Name a folder with Mistral's ledger.json, or pass {option('format', 'parquet')} to do "
        "without"
    )
    if ledger.size > _LEDGER_BYTES:
        raise refusal(ledger, f"it is too large to be a ledger. {advice}")
    try:
        entries = msgspec.convert(
            json.loads(head(ledger, ledger.size)), _Ledger, strict=False
        ).files
    except (ValueError, RecursionError) as error:
        raise refusal(ledger, f"it is not a sound ledger ({error}). {advice}") from None
    if not entries:
        raise refusal(ledger, f"it lists no files. {advice}")
    return entries


def _read(
    file: SourceFile, ledger: SourceFile, listed: int, options: ImportOptions, start: InputPosition
) -> Iterator[RawDocuments]:
    tokens = start.tokens
    for run in parquet.read(file, options, start):
        tokens += len(run.tokens)
        yield run
    if tokens != listed:
        raise mismatched(file, ledger, f"the ledger lists {listed:,} tokens, not {tokens:,}")
