"""Slow twins of the compiled words and their hashes."""

import numpy as np

from tokenmill.prepare.annotators.words import folded
from tokenmill.randomness import GOLDEN, mix


def slow_words(text):
    """A text's normalized words, in UTF-8."""
    return b"".join(folded(ord(character)) for character in text).split()


def slow_hash(letters):
    """The frozen hash of a run of words, from its letters."""
    value = sum(letter * pow(GOLDEN + 6, n, 2**64) for n, letter in enumerate(letters))
    return int(mix(np.array([value % 2**64], np.uint64))[0])
