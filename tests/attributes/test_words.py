"""Normalized words and their hashes, against a slow twin."""

import itertools
import re

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.prepare.annotators import words as module
from tokenmill.prepare.annotators.words import Words, normalized
from tokenmill.randomness import mix


def split(text):
    return normalized([text])[0].decode().split()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The  QUICK,brown\tfox_2!", "the quick brown fox 2"),
        ("Straße ÉCOLE e\u0301cole ﬁn Ｆｕｌｌ", "strasse ecole ecole fin full"),
        ("hy\xadphen a\u200db c\xa0d “e” 🙂f", "hyphen ab c d e f"),
        ("ΟΔΟΣ οδος ДОМ ılık", "οδοσ οδοσ дом ilik"),
        ("我爱你。abc", "我 爱 你 abc"),
        ("नमस्ते दुनिया", "नमस्ते दुनिया"),
    ],
)
def test_words(text, expected):
    assert split(text) == expected.split()


@given(st.lists(st.text("aB1 .\n", max_size=30) | st.text(max_size=30), max_size=6))
def test_hashes_equal_a_slow_polynomial_wherever_the_words_lie(texts):
    padding = "x " * (module._BLOCK - 10)
    words, each = Words([padding, *texts]), [split(text) for text in texts]
    assert words.counts[1:].tolist() == list(map(len, each))
    for text, own in zip(texts, each, strict=True):
        assert not text.isascii() or own == re.findall("[a-z0-9]+", text.lower())
    pairs = [(a + b).encode() for own in each for a, b in itertools.pairwise(own)]
    sums = [sum(c * module._BASE**n for n, c in enumerate(pair)) % 2**64 for pair in pairs]
    starts, counts = words.ngrams(2)
    starts = starts[counts[0] :]
    assert words.hashes(starts, starts + 2).tolist() == mix(np.array(sums, np.uint64)).tolist()


def test_normalization_is_the_same_under_every_python():
    text = " ".join(map(chr, range(0x21000)))
    assert xxhash.xxh64_hexdigest(normalized([text])[0]) == "b8de143cb0984217"
