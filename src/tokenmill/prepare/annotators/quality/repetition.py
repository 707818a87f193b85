"""Gopher's repetition rules: Rae et al. 2021, table A1."""

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.prepare.annotators.quality.characters import Places
from tokenmill.prepare.annotators.quality.rules import Limits, RuleSet, Signals, counters, ratio
from tokenmill.prepare.annotators.quality.texts import TextArray, hash_between
from tokenmill.prepare.kernels import Records, inline, kernel, mixed
from tokenmill.randomness import GOLDEN, Hashes

_TOP_NGRAMS = {2: 0.20, 3: 0.18, 4: 0.16}
_REPEATED_NGRAMS = {5: 0.15, 6: 0.14, 7: 0.13, 8: 0.12, 9: 0.11, 10: 0.10}
_NGRAM_LIMITS = {f"gopher_top_{n}gram": most for n, most in _TOP_NGRAMS.items()} | {
    f"gopher_repeated_{n}grams": most for n, most in _REPEATED_NGRAMS.items()
}
_LONGEST_TOP, _LONGEST = max(_TOP_NGRAMS), max(_REPEATED_NGRAMS)
_SPREAD = np.uint64(GOLDEN)
_EMPTY = 2**32 - 1  # above any place

_COUNTERS = counters(
    "characters",
    "lines",
    "repeated lines",
    "in repeated lines",
    "paragraphs",
    "repeated paragraphs",
    "in repeated paragraphs",
    *_NGRAM_LIMITS,
)


def _count(array: TextArray, counts: Records) -> None:
    counts["characters"] += np.diff(array.bounds) - 1
    _count_lines(array.sums, array.powers, *array.lines, counts)
    for name, characters in zip(_NGRAM_LIMITS, _in_ngrams(*array.words), strict=True):
        counts[name] += characters


@kernel
def _count_lines(
    sums: Hashes, powers: Hashes, lines: Records, bounds: Ints, counts: Records
) -> None:
    """Count the lines that are not empty, and the paragraphs that empty lines divide them into."""
    starts, stops = np.empty(len(lines), np.int64), np.empty(len(lines), np.int64)
    opens, closes = np.empty(len(lines), np.int64), np.empty(len(lines), np.int64)
    for text, n in enumerate(counts):
        filled = paragraphs = 0
        for line in lines[bounds[text] : bounds[text + 1]]:
            start, stop = line["start"], line["stop"]
            if start == stop:
                continue
            if not filled or start > stops[filled - 1] + 1:
                opens[paragraphs] = start
                paragraphs += 1
            starts[filled], stops[filled], closes[paragraphs - 1] = start, stop, stop
            filled += 1

        copies, characters = repeats(sums, powers, starts[:filled], stops[:filled])
        n["lines"] += filled
        n["repeated lines"] += copies
        n["in repeated lines"] += characters

        copies, characters = repeats(sums, powers, opens[:paragraphs], closes[:paragraphs])
        n["paragraphs"] += paragraphs
        n["repeated paragraphs"] += copies
        n["in repeated paragraphs"] += characters


@kernel
def repeats(sums: Hashes, powers: Hashes, starts: Ints, stops: Ints) -> tuple[int, int]:
    """How many of some ranges of a text equal an earlier one, and their characters."""
    hashes = np.empty(len(starts), np.uint64)
    for number in range(len(starts)):
        hashes[number] = hash_between(sums, powers, starts[number], stops[number])
    copies = characters = 0
    for number, first in enumerate(_first_copies(hashes)):
        if first < number:
            copies += 1
            characters += stops[number] - starts[number]
    return copies, characters


@kernel
def _first_copies(hashes: Hashes) -> Places:
    """For each hash, the place of the first that equals it."""
    bits = 1
    while 1 << bits < 4 * len(hashes):
        bits += 1
    table = np.full(1 << bits, _EMPTY, np.uint32)  # places, with linear probing
    firsts, mask = np.empty(len(hashes), np.uint32), np.uint64(len(table) - 1)
    for place in range(len(hashes)):
        slot = hashes[place] * _SPREAD >> np.uint64(64 - bits)
        # An empty slot stands for this place, which spares a branch that is hard to predict.
        first = min(table[slot], np.uint32(place))
        while hashes[first] != hashes[place]:
            slot = (slot + np.uint64(1)) & mask
            first = min(table[slot], np.uint32(place))
        firsts[place] = table[slot] = first
    return firsts


@kernel
def _in_ngrams(all_words: Records, bounds: Ints) -> Ints:
    """For each n from 2, the characters of each text that the rule for n-grams counts.

    An n-gram is named by the place of its first word. `places` has those that repeat an earlier
    one, and `firsts` the first copy of each.
    """
    found = np.zeros((_LONGEST - 1, len(bounds) - 1), np.int64)
    for text in range(len(bounds) - 1):
        words = all_words[bounds[text] : bounds[text + 1]]
        letters = np.zeros(len(words) + 1, np.int64)  # before each word
        hashes = np.empty(len(words), np.uint64)
        for place, word in enumerate(words):
            letters[place + 1], hashes[place] = letters[place] + word["length"], word["hash"]
        places, firsts = _repeated_pairs(hashes)
        for n in range(2, min(_LONGEST, len(words)) + 1):
            if n > 2:
                places, firsts = _extended(hashes[n - 1 :], places, firsts)
            if n <= _LONGEST_TOP:
                found[n - 2, text] = _in_top_ngram(letters, n, firsts)
            else:
                found[n - 2, text] = _in_repeats(letters, n, places)
    return found


@inline
def _repeated_pairs(words: Hashes) -> tuple[Places, Places]:
    pairs = np.empty(max(len(words) - 1, 0), np.uint64)
    for place in range(len(pairs)):
        pairs[place] = mixed(words[place]) + words[place + 1]
    return _only_repeats(np.arange(len(pairs), dtype=np.uint32), _first_copies(pairs))


@inline
def _extended(last_words: Hashes, places: Places, firsts: Places) -> tuple[Places, Places]:
    """The repeated n-grams, from each n-gram's last word and the repeats that are a word shorter.

    Most go on as their first copy does. Only the others need to be compared with each other.
    """
    if len(places) and places[-1] == len(last_words):
        places, firsts = places[:-1], firsts[:-1]
    others, count = np.empty(len(places), np.uint32), np.uint64(0)
    for number in range(len(places)):
        others[count] = number
        count += np.uint64(last_words[places[number]] != last_words[firsts[number]])
    hashes = np.empty(count, np.uint64)
    for other, number in enumerate(others[:count]):
        hashes[other] = mixed(np.uint64(firsts[number])) + last_words[places[number]]
    for other, first in enumerate(_first_copies(hashes)):
        firsts[others[other]] = places[others[first]]
    return _only_repeats(places, firsts)


@inline
def _only_repeats(places: Places, firsts: Places) -> tuple[Places, Places]:
    """Drop, in place, the n-grams that are their own first copy."""
    count = np.uint64(0)
    for number in range(len(places)):
        place, first = places[number], firsts[number]
        places[count], firsts[count] = place, first
        count += np.uint64(first < place)
    return places[:count], firsts[:count]


@inline
def _in_top_ngram(letters: Ints, n: int, firsts: Places) -> int:
    """The characters, with spaces, in all copies of the commonest n-gram; of equals, the first."""
    later_copies = np.zeros(len(letters), np.int32)
    top = most = 0
    for first in firsts:
        later_copies[first] = count = later_copies[first] + 1
        if count > most or (count == most and first < top):
            top, most = first, count
    return int((most + 1) * (letters[top + n] - letters[top] + n - 1))


@inline
def _in_repeats(letters: Ints, n: int, places: Places) -> int:
    """The characters in stretches of overlapping repeats, each cut to a multiple of n words."""
    found = start = stop = 0
    for place in places:
        if place >= stop:
            found += letters[stop - (stop - start) % n] - letters[start]
            start = place
        stop = place + n
    return int(found + letters[stop - (stop - start) % n] - letters[start])


def _signals(n: Records) -> Signals:
    return {
        "gopher_repeated_lines": ratio(n["repeated lines"], n["lines"]),
        "gopher_repeated_paragraphs": ratio(n["repeated paragraphs"], n["paragraphs"]),
        "gopher_repeated_line_characters": ratio(n["in repeated lines"], n["characters"]),
        "gopher_repeated_paragraph_characters": ratio(n["in repeated paragraphs"], n["characters"]),
    } | {name: ratio(n[name], n["characters"]) for name in _NGRAM_LIMITS}


GOPHER_REPETITION = RuleSet(
    name="gopher_repetition",
    counters=_COUNTERS,
    count=_count,
    signals=_signals,
    limits={
        "gopher_repeated_lines": Limits(most=0.3),
        "gopher_repeated_paragraphs": Limits(most=0.3),
        "gopher_repeated_line_characters": Limits(most=0.2),
        "gopher_repeated_paragraph_characters": Limits(most=0.2),
    }
    | {name: Limits(most=most) for name, most in _NGRAM_LIMITS.items()},
)
