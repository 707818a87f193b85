"""Real English that every Python carries: the topics of its own reference manual."""

import functools
import re
from pydoc_data.topics import topics


def shingles(text, n=5):
    words = re.findall("[a-z0-9]+", text.lower())
    return {tuple(words[at : at + n]) for at in range(len(words) - n + 1)}


@functools.cache
def passages(length, unshared=5):
    """Runs of so many words, of which no two share a run of `unshared`."""
    words = " ".join(topics.values()).encode("ascii", "ignore").decode().split()
    words = [word for word in words if re.search("[a-zA-Z]", word)]
    found, seen = [], set()
    for at in range(0, len(words) - length, length):
        own = shingles(text := " ".join(words[at : at + length]), unshared)
        if seen.isdisjoint(own):
            found.append(text)
            seen |= own
    return found
