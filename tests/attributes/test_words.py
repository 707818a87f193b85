"""Normalized words, against a slow twin."""

import re
from itertools import pairwise

import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from support.words import slow_words

from tokenmill.prepare.annotate.texts import Texts
from tokenmill.prepare.annotators import words as module
from tokenmill.prepare.annotators.words import folded, in_windows, places_of, split_words

TEXTS = st.lists(st.text("aB1 .\r\n水éﷺ\xad", max_size=40) | st.text(max_size=30), max_size=6)


def listed(words):
    """For each text, a list of its words."""
    each = [words.letters[start:stop].tobytes() for start, stop in pairwise(words.offsets)]
    return [each[start:stop] for start, stop in pairwise(words.bounds)]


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
    assert listed(split_words(Texts.of([text]))) == [expected.encode().split()]


@given(TEXTS)
def test_words_equal_a_slow_twins_wherever_the_texts_lie(texts):
    found = listed(split_words(Texts.of(["béfore", *texts, "aftér"])[1:-1]))
    assert found == list(map(slow_words, texts))
    for text, own in zip(texts, found, strict=True):
        assert not text.isascii() or own == re.findall(b"[a-z0-9]+", text.lower().encode())


@given(TEXTS, st.integers(1, 4))
def test_windows_hold_every_run_of_words_and_no_other(monkeypatch, texts, size):
    def runs(words):
        return {tuple(words[at : at + size]) for at in range(len(words) - size + 1)}

    monkeypatch.setattr(module, "_WINDOW_BYTES", 5)
    found = [set() for _ in texts]
    for first, words in in_windows(Texts.of(texts), words=size):
        for number, own in enumerate(listed(words), first):
            found[number] |= runs(own)
    assert found == [runs(slow_words(text)) for text in texts]


def test_normalization_is_the_same_under_every_python():
    spaced = b" ".join(map(folded, range(0x21000)))
    assert xxhash.xxh64_hexdigest(spaced) == "b8de143cb0984217"
    text = " ".join(map(chr, range(0x21000)))
    assert listed(split_words(Texts.of([text]))) == [spaced.split()]


@given(st.lists(st.sampled_from(["&", "é", "a" * 20, "Word ", "b" * 70]), max_size=30).map("".join))
def test_long_words_and_rare_bytes(text):
    texts = Texts.of(["&", text * 40, "&"])[1:2]
    assert listed(split_words(texts)) == [slow_words(text * 40)]
    expected = [found.start() + 1 for found in re.finditer(b"&", texts.utf8(0))]
    assert places_of(texts, ord("&"), ord("&")).tolist() == expected
