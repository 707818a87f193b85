"""Packings from outside the package."""

import dataclasses
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.caches import sentences
from support.rows import PAD, joined, lengths_around, listed, numbered, stored, traced, whole_run
from support.seeing import command

import tokenmill
from tokenmill import TokenmillError
from tokenmill.load.choices import CHOICES
from tokenmill.load.frozen import SERIALIZED
from tokenmill.load.packing import piece_table


class Scattered(tokenmill.Packing):
    """Random pieces, which overlap and leave gaps."""

    def __init__(self, seed):
        self.seed = seed

    def pack(self, lengths, seq_len):
        chance = random.Random(self.seed)
        for row in [5, *chance.sample(range(6, 40), 6)]:
            for _ in range(2):
                document = chance.randrange(len(lengths))
                start = chance.choice([0, chance.randrange(lengths[document])])
                yield row, document, start, min(lengths[document] - start, seq_len // 2)


class OneEach(tokenmill.Packing):
    def pack(self, lengths, seq_len):
        return [(d, d, 0, min(length, seq_len)) for d, length in enumerate(lengths)]


@given(lengths=lengths_around(8), seed=st.integers(0, 99), block=st.sampled_from([3, 2**20]))
def test_rows_counts_and_find_follow_the_pieces(tmp_path, monkeypatch, lengths, seed, block):
    monkeypatch.setattr(piece_table.PieceTablePacker, "_block", block)
    documents, expected = numbered(lengths), []
    for first in range(0, len(lengths), block):
        given = list(Scattered(seed).pack(lengths[first : first + block], 8))
        for number in sorted({piece[0] for piece in given}):
            expected.append([(first + d, s, n) for row, d, s, n in given if row == number])
    index = tmp_path / str(block)
    loader = whole_run(stored(tmp_path, documents), 8, packing=Scattered(seed), index_dir=index)
    assert traced(loader) == expected
    ids = [[i for d, s, n in row for i in documents[d][s : s + n]] for row in expected]
    assert joined(loader)["input_ids"][: len(ids)].tolist() == [(r + [PAD] * 8)[:8] for r in ids]
    whole = {d for row in expected for d, _, n in row if n == lengths[d]}
    counts, distinct = loader.counts(), len({i for row in ids for i in row})
    assert (counts.tokens, counts.cut_documents) == (sum(map(len, ids)), len(lengths) - len(whole))
    assert counts.discarded_tokens == sum(lengths) - distinct
    assert counts.added_tokens == counts.tokens - distinct
    for document in range(len(lengths)):
        rows = [r for r, row in enumerate(expected) if any(p[0] == document for p in row)]
        assert [3 * step + row for step, row in loader.find(document)] == rows


@pytest.fixture
def cache(tmp_path):
    return stored(tmp_path, numbered([3, 20, 8, 5, 9, 30, 2] * 3))


@pytest.mark.parametrize("layout", ["transformers", "varlen", "shifted"])
def test_it_can_equal_a_built_in_packing_in_a_cache_or_a_stream(cache, layout):
    for data in (cache, tokenmill.Stream(sentences(40), tokenizer="bytes", window_tokens=900)):
        ours, theirs = (
            whole_run(data, 8, packing=packing, layout=layout, shuffle=True)
            for packing in ("truncate", OneEach())
        )
        assert list(map(listed, theirs)) == list(map(listed, ours))


@pytest.mark.parametrize("mixed", [False, True])
def test_a_state_loads_while_the_rows_are_the_same(cache, mixed):
    def load(packing):
        data = tokenmill.Mixture({"a": cache}) if mixed else cache
        return whole_run(data, 8, packing=packing, steps=9, shuffle=True)

    first, renamed = load(Scattered(1)), load(type("Renamed", (Scattered,), {})(1))
    first.seek(4)
    state = json.loads(json.dumps(first.state_dict()))
    renamed.load_state_dict(state)
    assert list(map(listed, renamed)) == list(map(listed, first))
    with pytest.raises(TokenmillError, match="your packing now cuts"):
        load(Scattered(2)).load_state_dict(state)
    with pytest.raises(TokenmillError, match="packing was custom Scattered"):
        load("best_fit").load_state_dict(state)


def test_changed_code_never_finds_the_old_index(cache, tmp_path):
    for most in (8, 4):

        class Changing(tokenmill.Packing):
            def pack(self, lengths, seq_len, most=most):
                return [(d, d, 0, min(length, most)) for d, length in enumerate(lengths)]

        assert traced(whole_run(cache, 8, packing=Changing()))[1] == [(1, 0, most)]


@pytest.mark.parametrize(
    ("pieces", "message"),
    [
        (lambda: [(0, 0, 1, 3)], r"\(0, 0, 1, 3\), which is empty or not in its document"),
        (lambda: [(0, -1, 0, 1)], "not in its document"),
        (lambda: [(0, 0, 0, 0)], "empty"),
        (lambda: [(4, 0, 0, 3), (4, 1, 0, 6)], "9 tokens in row 4"),
        (lambda: [(0, 0, 3)], r"\(row, document, start, length\)"),
        (lambda: [(0, 0, 0, 1), (0, 1)], r"\(row, document, start, length\)"),
        (lambda: [(0, d, 0, 1) for d in random.sample(range(21), 8)], "asked again"),
        (list, "no text to make rows from"),
    ],
)
def test_wrong_pieces_are_refused(cache, pieces, message):
    class Wrong(tokenmill.Packing):
        def pack(self, lengths, seq_len):
            return pieces()

    with pytest.raises(TokenmillError, match=message):
        whole_run(cache, 8, packing=Wrong())


def test_show_and_plan_take_it_and_a_state_says_what_it_needs(tmp_path):
    tokenmill.build(sentences(30), tmp_path / "cache", tokenizer="bytes", progress=False)
    loader = whole_run(tmp_path / "cache", 64, packing=OneEach())
    loader.seek(2)
    (state := tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    with pytest.raises(TokenmillError, match=r"OneEach, a packing of your own.*allow.code"):
        command("show", tmp_path / "cache", "--state", state)
    own = "--packing", f"{__file__}:OneEach", "--allow-code"
    assert "document 5" in command("show", tmp_path / "cache", "--state", state, *own)
    run = "plan", tmp_path / "cache", "--seq-len", 64, "--global-batch-size", 3, "--steps", 13
    theirs, ours = (
        json.loads(command(*run, *p, "--json")) for p in (own, ("--packing", "truncate"))
    )
    assert theirs["run"] == ours["run"]


def test_a_state_records_every_option_of_the_built_in_packings():
    for name, kind in (CHOICES["packing"] | CHOICES["shuffle"]).items():
        assert [field.name for field in dataclasses.fields(kind)] == list(SERIALIZED[name][1])
