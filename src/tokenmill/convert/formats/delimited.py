"""Documents in a stream of tokens that has no index."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice, takewhile

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.convert.inputs import (
    BLOCK_TOKENS,
    ArrayRange,
    EndTokenRole,
    FileArray,
    Ids,
    ImportOptions,
    InputPosition,
    RawDocuments,
    TokenInput,
    check_length,
    refusal,
)
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.prepare.sources.files import SourceFile

_SAMPLE = 2**16  # tokens, of which three such blocks show how documents are divided


def _whole_file(array: FileArray, options: ImportOptions) -> TokenInput:
    def read(start: InputPosition) -> Iterator[RawDocuments]:
        return array.runs(0, np.array([array.length])[start.records :], options)

    return TokenInput(files=[array.file], read=read, ranges=[ArrayRange.whole(array)])


def divided(
    streams: Sequence[Sequence[FileArray]], options: ImportOptions, *, rotate: bool = False
) -> list[TokenInput]:
    """An input for each stream of arrays. The end of a stream also ends a document.

    With `rotate`, an end token at the start of a stream is read last.
    """
    if options.documents == "file":
        return [_whole_file(array, options) for arrays in streams for array in arrays]
    if options.eos_id is None and streams:
        raise TokenmillError(
            f"Only an end token shows where documents end in {streams[0][0].file.location}. Pass "
            f"{option('eos_id')}, or a {option('tokenizer')} that names one."
        )
    if options.documents == "bos":
        return [_input(_spans(arrays), options, "starts") for arrays in streams]
    plain = [_spans(arrays) for arrays in streams]
    moved = [_rotated(spans, options) for spans in plain] if rotate else plain
    for choice in [plain, moved] if rotate else [plain]:
        found = (_wrapped_documents(spans, options) for spans in choice)
        counts = list(takewhile(lambda count: count >= 0, found))
        # One document cannot show whether the token wraps it, or an empty one comes before it.
        if len(counts) == len(choice) and sum(counts) > 1:
            return [_input(spans, options, "wraps") for spans in choice]
    may_start = streams and not rotate and options.documents is None
    if may_start and all(_only_starts(arrays[0], options) for arrays in streams):
        raise refusal(
            streams[0][0].file,
            "it starts with the end token and does not end with it. If that token starts each "
            f"document, pass {option('documents', 'bos')}. If it ends them, pass "
            f"{option('documents', 'eos')}",
        )
    return [_input(spans, options, "ends") for spans in moved]


def _only_starts(array: FileArray, options: ImportOptions) -> bool:
    """Whether a file starts with the end token and has it again, but does not end with it."""
    again = options.eos_id in array.read(1, _SAMPLE)
    return again and array.at(0) == options.eos_id != array.at(array.length - 1)


def _spans(arrays: Sequence[FileArray]) -> list[ArrayRange]:
    return [ArrayRange.whole(array) for array in arrays]


def _rotated(spans: list[ArrayRange], options: ImportOptions) -> list[ArrayRange]:
    """The same stream with its first token last, if that is the end token."""
    if options.eos_id not in spans[0].array.read(0, 1):
        return spans
    front = ArrayRange(spans[0].array, 0, 1, owner=spans[-1].owner)
    return [spans[0]._replace(first=1), *spans[1:], front]


def _wrapped_documents(spans: list[ArrayRange], options: ImportOptions) -> int:
    """How many of the first documents start and end with the end token, or -1 if not all do."""
    tokens = np.concatenate(
        [spans[0].array.read(0, 0), *(block for _, block in islice(_blocks(spans, 0, _SAMPLE), 3))]
    )
    places = np.flatnonzero(tokens == options.eos_id)
    if len(places) and places[0]:  # the stream starts within a document, as a cut one may
        places = np.append(-1, places)
    opening, closing = places[::2], places[1::2]
    if (opening[1:] != closing[: len(opening) - 1] + 1).any():
        return -1
    if len(closing) and len(closing) == len(opening) and closing[-1] + 1 < len(tokens):
        return -1
    opening = opening[: len(closing)]
    filled = int(np.count_nonzero((opening >= 0) & (closing - opening > 1)))
    is_padding = (
        len(opening) and opening[0] < 0 and np.count_nonzero(closing - opening == 1) > filled / 2
    )
    return -1 if is_padding else filled


def _input(spans: list[ArrayRange], options: ImportOptions, role: EndTokenRole) -> TokenInput:
    files = list({span.array.file.name: span.array.file for span in spans}.values())
    return TokenInput(
        files=files, read=partial(_read, spans, options, role), end_token=role, ranges=spans
    )


def _ends(block: Ids, eos_id: int | None, role: EndTokenRole, *, within: bool) -> Ints:
    """Where documents end in a block, which starts `within` one or else starts one."""
    places = np.flatnonzero(block == eos_id)
    if role == "starts":
        return places if within else places[places > 0]
    if role == "wraps":  # of tokens in a row, the first closes a document and the next opens one
        firsts = np.where(np.diff(places, prepend=-2) > 1, places, 0)
        firsts = np.maximum.accumulate(firsts)
        places = places[(places - firsts + ((firsts == 0) & (not within))) % 2 == 0]
    return places + 1


def _read(
    spans: list[ArrayRange], options: ImportOptions, role: EndTokenRole, start: InputPosition
) -> Iterator[RawDocuments]:
    held: list[Ids] = []  # a document that has not ended yet
    owner = spans[0].owner  # where it starts
    for file, block in _blocks(spans, start.tokens, BLOCK_TOKENS):
        ends = _ends(block, options.eos_id, role, within=bool(held))
        taken = 0
        if held:
            taken = int(ends[0]) if len(ends) else len(block)
            held.append(block[:taken])
            check_length(owner, sum(map(len, held)), options)
            if len(ends):
                yield _joined(owner, held)
                held, ends = [], ends[1:]
        if len(ends):
            lengths = np.diff(ends, prepend=taken)
            check_length(file, int(lengths.max()), options)
            yield RawDocuments(block[taken : ends[-1]], lengths, file=file)
            taken = int(ends[-1])
        if taken < len(block):
            check_length(file, len(block) - taken, options)
            held, owner = [block[taken:]], file
    if held:
        yield _joined(owner, held)


def _blocks(spans: list[ArrayRange], skip: int, size: int) -> Iterator[tuple[SourceFile, Ids]]:
    for array, first, stop, file in spans:
        for start in range(first + skip, stop, size):
            yield file, array.read(start, min(start + size, stop))
        skip = max(skip - (stop - first), 0)


def _joined(file: SourceFile, blocks: list[Ids]) -> RawDocuments:
    tokens = np.concatenate(blocks)
    return RawDocuments(tokens, np.array([len(tokens)]), file=file)
