"""What an annotator has found, in documents and tokens, for people to read."""

import shlex
from collections.abc import Mapping

import numpy as np

from tokenmill.cache.attributes.reader import AttributeReader
from tokenmill.cache.reader import CacheReader


def findings(
    results: Mapping[CacheReader, AttributeReader], name: str, what: str, *, bad: bool = True
) -> list[str]:
    """Lines that count each split's documents whose attribute `name` equals `bad`."""
    lines, location = [], None
    for reader, attributes in results.items():
        documents = tokens = 0
        for block in attributes.blocks([name, "tokens"]):
            found = np.asarray(block[name]) == bad
            documents += int(found.sum())
            tokens += int(np.asarray(block["tokens"])[found].sum())
        if reader.location != location:
            lines.append(location := reader.location)
        lines.append(
            f"  {reader.split}: {what}: {part_of(documents, reader.num_documents, 'documents')}, "
            f"{part_of(tokens, reader.num_tokens, 'tokens')}"
        )
    return lines


def part_of(part: int, whole: int, noun: str) -> str:
    return f"{part:,} of {whole:,} {noun} ({part / max(whole, 1):.2%})"


def how_to_drop(condition: str) -> str:
    """The closing line, given the condition that the other documents meet."""
    return f"To drop them: .where({condition!r}), or `--where {shlex.quote(condition)}`"
