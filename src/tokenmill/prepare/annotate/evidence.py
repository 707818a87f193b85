"""What can show whether a row belongs to a document: its identifiers, and its text."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from functools import cached_property
from itertools import pairwise, product
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from tokenmill.cache.dataset import Dataset
from tokenmill.cache.stored.commits import read_commits
from tokenmill.errors import TokenmillError
from tokenmill.prepare.annotate.texts import decode
from tokenmill.prepare.cleaning.pipeline import Cleaning
from tokenmill.prepare.jobs.reading import BATCH_TOKENS
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.records import Block, ReadOptions
from tokenmill.prepare.sources.units import cut_into_units

EVIDENCE = "\t="  # starts the name of a column that is compared with the documents', and not stored
TEXT = EVIDENCE  # a hash of the text
IDENTIFIER = re.compile(r"(.*_)?(id|uid|uuid|url)", re.IGNORECASE)

_IGNORED = bytes(byte for byte in range(128) if not chr(byte).isalnum())
_PROBE = "E\u0301 \u00c9 \ufb01 \u4e2d\u6587 \U0001f642"  # what a lossy tokenizer changes
_SHARD_BYTES = [2**power for power in range(22, 29)]  # the defaults of a build


def is_capped(reader: Dataset) -> bool:
    """Whether the build may have stopped before the end of a source."""
    builds = reader.part.manifest.builds()
    return any("max_documents" in built or "max_tokens" in built for built in builds)


def joins_records(reader: Dataset) -> bool:
    return any(step.startswith("join:") for step in _cleaning_steps(reader))


def _cleaning_steps(reader: Dataset) -> list[str]:
    return [step for steps in reader.part.manifest.cleanings() for step in steps]


def content_field(reader: Dataset) -> str | None:
    """The field that the documents were made from, if it is the same for them all."""
    fields: set[str | None] = {
        built.get("text_field") or built.get("messages_field") or built.get("ids_field")
        for built in reader.part.manifest.builds()
    }
    return fields.pop() if len(fields) == 1 else None


def row_hashes(values: Any) -> pa.Array:
    """A hash of each text. Other content gets one that no document has."""
    listed = values if isinstance(values, list) else values.to_pylist()
    hashes = [_hash(each) if isinstance(each, str) else each and 0 for each in listed]
    return pa.array([each if isinstance(each, int) else None for each in hashes], pa.uint64())


def document_hashes(reader: Dataset, first: int, last: int) -> NDArray[np.uint64]:
    if not _holds_texts(reader):
        return np.ones(last - first, np.uint64)
    bounds = reader.store.bounds(first, last)
    starts = first + np.flatnonzero(np.diff(bounds[:-1] // BATCH_TOKENS, prepend=-1))
    batches = (reader.store.documents(a, b, ()) for a, b in pairwise([*starts.tolist(), last]))
    texts = (text for batch in batches for text in decode(reader, batch).strings())
    return np.fromiter(map(_hash, texts), np.uint64)


def _hash(text: str) -> int:
    """Of the letters and digits in lower case, which most tokenizers and cleaning leave alone."""
    plain = text.lower().replace("\u2581", "").replace("\ufffd", "")
    return xxhash.xxh3_64_intdigest(plain.encode(errors="ignore").translate(None, _IGNORED))


def _holds_texts(reader: Dataset) -> bool:
    builds = reader.part.manifest.builds()
    plain = all("text_field" in built and "prompt_field" not in built for built in builds)
    return plain and bool(reader.tokenizer_files)


class BuiltSources:
    """What a cache can tell of the sources that it was built from."""

    def __init__(self, reader: Dataset) -> None:
        self._reader = reader

    @cached_property
    def keeps_texts(self) -> bool:
        """Whether each document decodes to its record's text."""
        reader = self._reader
        rewrites = (each for each in reader.part.manifest.history() if "input_settings" in each)
        filters_only = all(step.startswith("keep:") for step in _cleaning_steps(reader))
        cut = any(each.keys() & {"min_span", "seq_len", "allow_lossy"} for each in rewrites)
        if cut or not filters_only or not _holds_texts(reader):
            return False
        from tokenmill.tokenization.encoder import Encoder

        ids = Encoder(reader.tokenizer, reference=True, parallel=False).encode([_PROBE]).tokens
        return _PROBE in reader.tokenizer.decode(ids)

    def is_unchanged(self, file: SourceFile, source: str) -> bool | None:
        """Whether a file is the source as the build read it, or None if nothing can tell."""
        built, cleaning = self._reader.part.manifest.settings, Cleaning()
        if source not in self._digests:
            return None
        sizes = [built["shard_bytes"]] if "shard_bytes" in built else _SHARD_BYTES
        if joins_records(self._reader):  # files were read whole, and the groups are in the digests
            if "validation_key" in built:
                return None
            try:
                cleaning, sizes = Cleaning.of(built["clean"]), [2**62]
            except TokenmillError:  # a function of the user's
                return None
        given = {f.name: built[f.name] for f in fields(ReadOptions) if f.name in built}
        also_read = (*built.get("fields", {}).values(), built.get("validation_key"))
        plain = ReadOptions(**given, also_read=tuple(filter(None, also_read)))
        # The digests depend on two things that a cache may not record, so each is tried.
        for options, size in product((plain, replace(plain, whole_records=True)), sizes):
            with suppress(TokenmillError):
                units = cut_into_units([file], size, options)
                blocks = (block for unit in units for block in unit.blocks(options))
                if _match(cleaning.blocks(blocks, options), self._digests[source]):
                    return True
        return False

    @cached_property
    def _digests(self) -> dict[str, list[tuple[int, str]]]:
        """For each source, its runs' counts of records and hashes. A rewritten cache has none."""
        found: dict[str, list[tuple[int, str]]] = {}
        for commit in read_commits(self._reader.part.folder, self._reader.part.manifest):
            for (name, count), digest in zip(commit.records, commit.digests, strict=False):
                found.setdefault(name, []).append((count, digest))
        return found


def _match(blocks: Iterator[Block], runs: Sequence[tuple[int, str]]) -> bool:
    for count, wanted in runs:
        digest = xxhash.xxh3_128()
        for block in blocks:
            digest.update(block.digest)
            if (count := count - block.count) <= 0:
                break
        if digest.hexdigest() != wanted:
            return False
    return True
