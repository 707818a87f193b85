"""Tokenizing a stream's records, about a megabyte at a time."""

from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tokenmill.cache.documents import Documents
from tokenmill.errors import TokenmillError, printable
from tokenmill.load.run.prefetch import Prefetch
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


class _RecordGroup(NamedTuple):
    start: EpochCursor
    stop: EpochCursor
    slices: list[RecordSlice]


def tokenize(
    inputs: StreamInput,
    slices: Iterable[tuple[RecordSlice, EpochCursor]],
    start: EpochCursor,
    line_ends: bool,
) -> Generator[DocumentGroup, None, None]:
    """The documents of the slices that follow a cursor."""
    groups = _grouped(slices, start, group_bytes(inputs.config.window_tokens))
    convert = partial(_convert, inputs, line_ends=line_ends)
    if inputs.converter.threads == 1:
        yield from map(convert, groups)
    else:
        yield from _on_threads(convert, groups, inputs.converter.threads)


def _grouped(
    slices: Iterable[tuple[RecordSlice, EpochCursor]], start: EpochCursor, limit: int
) -> Iterator[_RecordGroup]:
    """Groups of slices, parsed and cleaned here so that a user's function sees them in order."""
    group: list[RecordSlice] = []
    size, stop = 0, start
    for found, stop in slices:
        group.append(found._replace(block=replace(found.block, content=found.block.records())))
        size += found.block.size
        if size >= limit:
            yield _RecordGroup(start, stop, group)
            group, size, start = [], 0, stop
    if group:
        yield _RecordGroup(start, stop, group)


def _on_threads(
    convert: Callable[[_RecordGroup], DocumentGroup], groups: Iterator[_RecordGroup], threads: int
) -> Iterator[DocumentGroup]:
    """Like `map`, with several groups under way at once. Errors also come in the groups' order."""
    running: deque[Prefetch[_RecordGroup, DocumentGroup]] = deque()
    failure = None
    try:
        while True:
            try:
                running.append(Prefetch(convert, iter([next(groups)])))
            except StopIteration:
                break
            except Exception as error:
                failure = error
                break
            running[-1].start()
            if len(running) == threads:
                yield next(running.popleft())
        while running:
            yield next(running.popleft())
    finally:
        for each in running:
            each.close()
    if failure:
        raise failure


def _convert(inputs: StreamInput, group: _RecordGroup, *, line_ends: bool) -> DocumentGroup:
    blocks, reading, warnings = [found.block for found in group.slices], inputs.config.reading, {}
    convert = partial(inputs.converter.convert, blocks, line_ends=line_ends)
    try:
        converted = convert(reference=inputs.engines_differ)
    except EngineMismatch as error:
        inputs.engines_differ = True
        converted = convert(reference=True)
        warnings["engine"] = printable(
            f"In or near {blocks[0].file}: {error} That text was redone with the "
            "reference. To use it throughout, pass reference_engine=True."
        )
    documents, held_out, drops, _ = converted
    if bad := next((drop for drop in drops if drop.problem), None):
        index, number = 0, bad.record
        while number >= blocks[index].count:
            index, number = index + 1, number - blocks[index].count
        block, part, first = group.slices[index]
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
    documents = documents.where(held_out == inputs.config.held_out)
    return DocumentGroup(group.start, group.stop, documents, count_drops(drops), warnings)
