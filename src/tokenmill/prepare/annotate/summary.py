"""What an annotator has found, in documents and tokens, for people to read."""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tokenmill.cache.dataset import Dataset
from tokenmill.cache.stored.attribute_index import BUILT_IN


@dataclass(frozen=True)
class Results:
    """An annotator's stored attributes, which it asks for by its own names for them."""

    splits: Sequence[Dataset]
    name: str | None  # that the user gave the annotator
    stored_name: Callable[[str], str]

    def blocks(self, reader: Dataset, names: Sequence[str]) -> Iterator[pa.Table]:
        stored = [name if name in BUILT_IN else self.stored_name(name) for name in names]
        for block in reader.attributes.blocks(stored):
            yield block.rename_columns(list(names))

    def in_sql(self, name: str) -> str:
        return in_sql(self.stored_name(name))

    def finding(self, reader: Dataset, name: str, what: str, *, bad: bool = True) -> str:
        """A line that counts a split's documents whose attribute `name` equals `bad`."""
        documents = tokens = 0
        for block in self.blocks(reader, [name, "tokens"]):
            found = np.asarray(block[name]) == bad
            documents += int(found.sum())
            tokens += int(np.asarray(block["tokens"])[found].sum())
        return (
            f"  {reader.split}: {what}: {part_of(documents, reader.num_documents, 'documents')}, "
            f"{part_of(tokens, reader.num_tokens, 'tokens')}"
        )

    def findings(self, name: str, what: str) -> list[str]:
        """That line for every split, under the location of its cache."""
        lines = []
        for reader in self.splits:
            if reader.location not in lines:
                lines.append(reader.location)
            lines.append(self.finding(reader, name, what))
        return lines


def in_sql(name: str) -> str:
    """An attribute as a condition names it."""
    return name if re.fullmatch(r"[A-Za-z_]\w*", name) else '"' + name.replace('"', '""') + '"'


def part_of(part: int, whole: int, noun: str) -> str:
    return f"{part:,} of {whole:,} {noun} ({part / max(whole, 1):.2%})"


def how_to_drop(condition: str) -> str:
    """The closing line, given the condition that the other documents meet."""
    return f"To drop them: .where({condition!r}), or `--where {shlex.quote(condition)}`"
