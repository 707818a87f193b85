"""What `tokenmill show --cluster` prints: a cluster's members, each beside the one that is kept."""

from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from rich.cells import cell_len, chop_cells

from tokenmill.cache.cache import Cache
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.stored.attribute_index import read_index
from tokenmill.errors import TokenmillError, counted
from tokenmill.report.passages import TokenDecoder, one_line, origin_of, origin_text
from tokenmill.report.terminal import Terminal

_NAMES = "cluster", "duplicate", "cluster_size"
_LISTED, _COMPARED = 20, 3  # members, unless all are asked for
_TOKENS, _DIFFERENCES, _CHANGED_WORDS = 2**13, 5, 60  # of each, likewise
_CONTEXT_WORDS = 8
_UNBOUNDED_WIDTH = 100


class Member(NamedTuple):
    reader: Dataset
    title: str
    document: int
    duplicate: bool
    similarity: float | None


def cluster_lines(
    caches: Mapping[str | None, Dataset],
    source: str | None,
    cluster: int,
    terminal: Terminal,
    *,
    name: str | None,
    full: bool,
    ids: bool,
) -> Iterator[str]:
    prefix = "" if name is None else f"{name}_"
    members, count, size = _members(caches, source, prefix, cluster, None if full else _LISTED)
    yield terminal.paint(f"Cluster {cluster}: {counted(size, 'document')}", "bold")
    table = [("", "tokens", "duplicate", "similarity")]
    for member in members:
        title = f"{member.title}  {origin_text(**origin_of(member.reader, member.document))}"
        tokens = f"{len(Cache(member.reader)[member.document]):,}"
        similarity = "" if member.similarity is None else f"{member.similarity:.2f}"
        table.append((title, tokens, str(member.duplicate).lower(), similarity))
    yield from terminal.table(table)
    if size > count:
        yield f"Members in other caches, or left out of this copy: {size - count:,}."
    pairs = _PairPrinter(terminal, full, ids)
    for other in members[1 : None if full else 1 + _COMPARED]:
        yield ""
        yield from pairs.lines(members[0], other)
    if not full and (pairs.shortened or count > 1 + _COMPARED):
        yield from ("", terminal.paint("This is shortened. See all of it with --full.", "dim"))


def _members(
    caches: Mapping[str | None, Dataset],
    source: str | None,
    prefix: str,
    cluster: int,
    most: int | None,
) -> tuple[list[Member], int, int]:
    """Some members, with the kept one first; how many the caches hold; and the cluster's size."""
    own = caches[source].whole
    if not {prefix + name for name in _NAMES} <= {*own.attributes.names}:
        raise TokenmillError(
            f"The {own.split} split of {own.location} has no clusters in {prefix + 'cluster'!r}. "
            "Find them with `tokenmill annotate CACHE near-duplicates`, and give both commands the "
            "same --name."
        )
    made_by, splits = _made_by(own, prefix), {(own.location, own.split): (source, own)}
    for name, cache in caches.items():  # clusters are numbered alike only within one run
        for reader in [cache.whole, *cache.whole.other_splits()]:
            if made_by and _made_by(reader, prefix) == made_by:
                splits.setdefault((reader.location, reader.split), (name, reader))
    members, count, size = list[Member](), 0, 0
    for name, reader in splits.values():
        other_split = "" if reader.split == own.split else reader.split
        place = [one_line(name or ""), other_split, "document"]
        attributes = reader.attributes
        held = [n for n in (*_NAMES, "duplicate_similarity") if prefix + n in attributes.names]
        for block in attributes.blocks(["document", *(prefix + n for n in held)]):
            block = block.rename_columns(["document", *held])
            rows = block.filter(pa.array(np.asarray(block["cluster"]) == cluster))
            count += len(rows)
            for row in rows.sort_by("duplicate")[:most].to_pylist():
                title = " ".join([*filter(None, place), str(row["document"])])
                verdict = bool(row["duplicate"]), row.get("duplicate_similarity")
                members.append(Member(reader, title, row["document"], *verdict))
                size = row["cluster_size"]
    if not members:
        raise TokenmillError(
            f"No document of {own.location} is in cluster {cluster}. See a document's cluster "
            "with --document N."
        )
    return sorted(members, key=lambda member: member.duplicate)[:most], count, size


def _made_by(reader: Dataset, prefix: str) -> str:
    part = reader.parts[0]
    index = read_index(part.folder, part.manifest, part.attributes_folder)
    found = index.get((part.split, f"{prefix}cluster".lower()))
    return found.stored.made_by if found else ""


class _PairPrinter:
    """Two documents in two columns: their differences, each with the words around it."""

    def __init__(self, terminal: Terminal, full: bool, ids: bool) -> None:
        self._terminal, self._full, self._ids = terminal, full, ids
        self._room = ((terminal.width or _UNBOUNDED_WIDTH) - 5) // 2
        self._decoders: dict[Dataset, TokenDecoder] = {}
        self.shortened = False

    def lines(self, kept: Member, other: Member) -> Iterator[str]:
        (left, whole), (right, also_whole) = self._words(kept), self._words(other)
        titles = kept.title.ljust(self._room), other.title
        yield self._terminal.paint("┌ {} ┬ {}".format(*titles), "bold cyan")
        groups = list(SequenceMatcher(None, left, right).get_grouped_opcodes(_CONTEXT_WORDS))
        if not groups:
            start = [(word, False) for word in self._shortened(left, _CHANGED_WORDS)]
            yield from self._beside(start, start)
            extent = "" if whole and also_whole else f" in the first {_TOKENS:,} tokens"
            yield self._terminal.paint(f"└ The words are the same{extent}.", "cyan")
        self.shortened |= len(groups) > _DIFFERENCES or not (whole and also_whole)
        for number, group in enumerate(groups[: None if self._full else _DIFFERENCES]):
            if number:
                yield from self._beside([("⋯", False)], [("⋯", False)])
            columns: tuple[list[tuple[str, bool]], ...] = [], []
            for change, *places in group:
                runs = left[places[0] : places[1]], right[places[2] : places[3]]
                for column, run in zip(columns, runs, strict=True):
                    column += ((w, change != "equal") for w in self._shortened(run, _CHANGED_WORDS))
            yield from self._beside(*columns)

    def _words(self, member: Member) -> tuple[list[str], bool]:
        """A document's words, and whether they are all of them."""
        if member.reader not in self._decoders:
            self._decoders[member.reader] = TokenDecoder([member.reader], as_ids=self._ids)
        decoder, tokens = self._decoders[member.reader], Cache(member.reader)[member.document]
        ids = tokens[: None if self._full else _TOKENS].astype(np.int64)
        text = "".join(span.text for span in decoder.spans(ids, decoder.roles(ids), ids, None))
        return text.split(), len(ids) == len(tokens)

    def _shortened(self, words: list[str], most: int) -> list[str]:
        if self._full or len(words) <= most:
            return words
        self.shortened = True
        return [*words[:most], f"… {counted(len(words) - most, 'more word')}"]

    def _beside(self, *columns: Sequence[tuple[str, bool]]) -> Iterator[str]:
        margin = self._terminal.paint("│", "cyan")
        for left, right in zip_longest(*map(self._wrapped, columns), fillvalue=" " * self._room):
            yield f"{margin} {left} {margin} {right}".rstrip()

    def _wrapped(self, words: Sequence[tuple[str, bool]]) -> Iterator[str]:
        """Lines of one width. Words that differ are painted, or without colour in brackets."""
        line, used, plain = list[str](), 0, not self._terminal.has_colour
        changed = [False, *(differs for _, differs in words), False]
        for number, (word, differs) in enumerate(words):
            if differs and plain:
                if not changed[number]:  # the word before
                    word = f"⟦{word}"
                if not changed[number + 2]:  # the word after
                    word = f"{word}⟧"
            for part in chop_cells(word, self._room):
                if line and used + 1 + cell_len(part) > self._room:
                    yield " ".join(line) + " " * (self._room - used)
                    line, used = [], 0
                used += bool(line) + cell_len(part)
                line.append(self._terminal.paint(part, "black on yellow") if differs else part)
        if line:
            yield " ".join(line) + " " * (self._room - used)
