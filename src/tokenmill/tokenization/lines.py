"""Where in a document's tokens each of its lines ends."""

import re
from itertools import pairwise

import numpy as np

from tokenmill.arrays import Ints, bounds_of
from tokenmill.tokenization.backends.backend import Engine, Ids

# From a line's first visible character to its last.
_LINE = re.compile(r"\S(?:[^\n\r]*\S)?")
_CLEAN_CUT = frozenset(" \t\r\n")


def encode_by_line(
    engine: Engine, texts: list[str], *, cuts_before_spaces: bool
) -> tuple[list[Ids], list[Ints]]:
    """Each text's ids, just as `engine` gives them, and the offsets at which its lines end.

    A line ends after its last visible character, so a line break's tokens start the next line.
    The last line ends with the text. Lines that give no tokens have no end.
    """
    lines = [_split(text) for text in texts]
    encoded = engine([line for own in lines for line in own])
    bounds = bounds_of(np.array([len(own) for own in lines], np.int64)).tolist()
    parts = [encoded[start:stop] for start, stop in pairwise(bounds)]

    unsure = [
        index
        for index, own in enumerate(lines)
        if len(own) > 1
        and not (cuts_before_spaces and all(line[0] in _CLEAN_CUT for line in own[1:]))
    ]
    whole = dict(zip(unsure, engine([texts[index] for index in unsure]), strict=True))

    documents, ends = [], []
    for index, own in enumerate(parts):
        ids, lengths = np.concatenate(own), lengths_of(own)
        if index in whole and not np.array_equal(ids, whole[index]):
            ids, lengths = whole[index], _lengths_in_context(engine, lines[index], lengths)
        offsets = np.cumsum(lengths)
        offsets[-1] = len(ids)
        documents.append(ids)
        ends.append(np.unique(offsets[(offsets > 0) & (offsets <= len(ids))]))
    return documents, ends


def _split(text: str) -> list[str]:
    cuts = [match.end() for match in _LINE.finditer(text)][:-1]
    return [text[start:stop] for start, stop in pairwise([0, *cuts, len(text)])]


def _lengths_in_context(engine: Engine, lines: list[str], alone: Ints) -> Ints:
    """How many tokens each line adds to the one before it, where lines affect each other."""
    pairs = lengths_of(engine([first + second for first, second in pairwise(lines)]))
    return np.concatenate([alone[:1], pairs - alone[:-1]])


def lengths_of(encoded: list[Ids]) -> Ints:
    return np.fromiter(map(len, encoded), np.int64, len(encoded))
