"""Tokenizing a stream's records, about a megabyte at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tokenmill.cache.documents import Documents
from tokenmill.errors import TokenmillError, printable
from tokenmill.prepare.cleaning.drops import BAD, count_drops
from tokenmill.stream.frozen import EpochCursor, group_bytes
from tokenmill.stream.inputs import StreamInput
from tokenmill.stream.interleaving import RecordSlice
from tokenmill.tokenization.encoder import EngineMismatch


class DocumentGroup(NamedTuple):
    """Documents that were tokenized together, and can be made again, alone, from `start`."""

    start: EpochCursor
    stop: EpochCursor
    documents: Documents
    dropped: Counter[str]
    warnings: dict[str, str]  # by kind


def tokenize(
    inputs: StreamInput,
    slices: Iterable[tuple[RecordSlice, EpochCursor]],
    start: EpochCursor,
    line_ends: bool,
) -> Iterator[DocumentGroup]:
    """The documents of the slices that follow a cursor."""
    group: list[RecordSlice] = []
    size, stop = 0, start
    for found, stop in slices:
        group.append(found)
        size += found.block.size
        if size >= group_bytes(inputs.config.window_tokens):
            yield DocumentGroup(start, stop, *_convert(inputs, group, line_ends))
            group, size, start = [], 0, stop
    if group:
        yield DocumentGroup(start, stop, *_convert(inputs, group, line_ends))


def _convert(
    inputs: StreamInput, group: list[RecordSlice], line_ends: bool
) -> tuple[Documents, Counter[str], dict[str, str]]:
    blocks, reading, warnings = [found.block for found in group], inputs.config.reading, {}
    try:
        converted = inputs.converter.convert(blocks, line_ends=line_ends)
    except EngineMismatch as error:
        converted = inputs.converter.convert(blocks, line_ends=line_ends, reference=True)
        warnings["engine"] = printable(
            f"In or near {blocks[0].file}: {error} That text was redone with the "
            "reference. To use it throughout, pass reference_engine=True."
        )
    documents, held_out, drops, _ = converted
    if bad := next((drop for drop in drops if drop.problem), None):
        index, number = 0, bad.record
        while number >= blocks[index].count:
            index, number = index + 1, number - blocks[index].count
        block, part, first = group[index]
        if not reading.skip:
            number += part.records_before(reading) + first + 1
            raise TokenmillError(
                f"{part.file.location}, {block.noun} {number}: {bad.problem}. "
                "Pass on_error='skip' to leave out bad records and count them; a saved state "
                "still loads."
            )
        warnings[BAD] = (
            f"A bad record of {printable(part.file.location)} was left out: {bad.problem}. "
            "The stream's `dropped` counts it and any others."
        )
    return documents.where(held_out == inputs.config.held_out), count_drops(drops), warnings
