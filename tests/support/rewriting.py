"""A slow, obvious twin of `dedup`, and caches as plain lists."""

import itertools
from collections import Counter
from typing import NamedTuple

from tokenmill.cache.cache import open_dataset


class Text(NamedTuple):
    """A document without the ids before and after it."""

    ids: tuple
    record: int
    lines: tuple = ()  # offsets into `ids`


def listed(cache):
    """A cache's documents as Texts. It checks that each has its ids before and after."""
    vocabulary, store = open_dataset(cache).vocabulary, open_dataset(cache).store
    head, tail = len(vocabulary.before), len(vocabulary.after)
    texts, start = [], 0
    for index, document in enumerate(cache):
        ids = tuple(document.tolist())
        assert (ids[:head], ids[len(ids) - tail :]) == (vocabulary.before, vocabulary.after)
        lines = ()
        if open_dataset(cache).part.manifest.line_ends:
            lines = tuple((store.line_ends(start, start + len(ids)) - start - head).tolist())
        texts.append(Text(ids[head : len(ids) - tail], cache.origin(index).record, lines))
        start += len(ids)
    return texts


def dropped(cache):
    return open_dataset(cache).part.manifest.dropped


def slow_dedup(texts, min_span=None, held_out=(), *, separators=(), continuing=()):
    """The texts that are left, and how many documents and tokens went for each reason."""
    counts = Counter()
    texts = _without_duplicates(texts, held_out, counts)
    if min_span:
        for join in (True, False):
            cutting = _without_spans(
                texts, min_span, held_out, separators, continuing, join, counts
            )
            texts = list(cutting)
        texts = _without_duplicates(texts, held_out, counts)
    return texts, +counts


def windows(ids, width, separators=()):
    for start in range(len(ids) - width + 1):
        if not set(window := ids[start : start + width]) & set(separators):
            yield start, window


def _without_duplicates(texts, held_out, counts):
    seen, kept = set(), []
    for text in texts:
        if text.ids in seen:
            counts["duplicate documents"] += 1
        elif text.ids in held_out:
            counts["held-out documents"] += 1
        else:
            kept.append(text)
        seen.add(text.ids)
    return kept


def _without_spans(texts, width, held_out, separators, continuing, join, counts):
    banned = {window for ids in held_out for _, window in windows(ids, width)}
    first_copies = {}
    for number, (ids, record, lines) in enumerate(texts):
        marked = set()
        for start, window in windows(ids, width, separators):
            first_number, first_start = first_copies.setdefault(window, (number, start))
            places = set(range(start, start + width))
            if window not in banned and first_number == number:
                places -= set(range(first_start, first_start + width))
            marked |= places
        starts = [i for i in range(len(ids)) if i == 0 or ids[i] not in continuing]
        characters = [range(a, b) for a, b in itertools.pairwise([*starts, len(ids)])]
        kept = [i for character in characters if not set(character) <= marked for i in character]
        counts["tokens in spans"] += len(ids) - len(kept)
        if len(kept) < len(ids) and all(ids[i] in separators for i in kept):
            counts["emptied documents"] += 1
            continue
        pieces = [kept[:1]]
        for left, right in itertools.pairwise(kept):
            if not join and right > left + 1 and not {ids[left], ids[right]} & set(separators):
                counts["joins that would repeat"] += 1
                pieces.append([])
            pieces[-1].append(right)
        for piece in pieces:
            ends = {sum(i < end for i in piece) for end in lines} - {0}
            yield Text(tuple(ids[i] for i in piece), record, tuple(sorted(ends)))
