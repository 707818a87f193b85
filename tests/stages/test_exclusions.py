"""Exclusions, against the same run without them."""

import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.rows import FIRST, joined, lengths_around, listed, numbered, stored, varied

import tokenmill
from tokenmill import Exclude, Loader, Mixture, Source, Stage, TokenmillError

DOCUMENTS = numbered(varied(60, 40))
SHAPE = {"seq_len": 16, "global_batch_size": 4}


@pytest.fixture
def cache(tmp_path):
    return stored(tmp_path, DOCUMENTS, eos_id=5)


def ids_in(batches):
    arrays = (batch[key] for batch in batches for key in batch if key != "position_ids")
    return {i for array in arrays for i in array.ravel().tolist()}


def ids_of(*numbers):
    return {i for number in numbers for i in DOCUMENTS[number] if i >= FIRST}


@settings(max_examples=50)
@given(
    lengths=lengths_around(8, 14),
    packing=st.sampled_from(
        ["concat", "best_fit", "split", "truncate", tokenmill.Windows(stride=5)]
    ),
    layout=st.sampled_from(["transformers", "varlen", "shifted"]),
    isolated=st.booleans(),
    form=st.sampled_from(["numbers", "view", "repeated view", "condition"]),
    first=st.integers(0, 8),
    data=st.data(),
)
def test_excluded_tokens_become_padding_and_no_other_moves(
    tmp_path, lengths, packing, layout, isolated, form, first, data
):
    documents = numbered(lengths)
    cache, other = stored(tmp_path, documents), stored(tmp_path, numbered([9] * 20, first=30_000))
    numbers = sorted(data.draw(st.sets(st.integers(0, len(documents) - 1), min_size=1)))
    excluded = {
        "numbers": numbers,
        "view": cache.select(numbers),
        "repeated view": cache.select(numbers).repeat(2),
        "condition": f"document IN ({', '.join(map(str, numbers))})",
    }[form]

    def load(*transforms, **ranks):
        mixed = Mixture({"a": cache, "b": other}, {"a": 3, "b": 1})
        stages = [Stage(mixed, seq_len=8, steps=5), Stage(mixed, seq_len=12, steps=5)]
        objective = tokenmill.CausalLM(isolate_documents=isolated)
        options = {"packing": packing, "layout": layout, "objective": objective}
        return Loader(stages, global_batch_size=4, transforms=transforms, **options, **ranks)

    exclude = Exclude(excluded, source="a", from_step=first)
    plain, loader = load(), load(exclude)
    inputs, labels = ("inputs", "targets") if layout == "shifted" else ("input_ids", "labels")
    gone = [i for number in numbers for i in documents[number] if i >= FIRST]
    for step, (before, after) in enumerate(zip(plain, loader, strict=True)):
        assert loader.trace(step) == plain.trace(step)
        for piece in (piece for row in loader.trace(step) for piece in row):
            meant = step >= first and piece.source == "a" and piece.document in numbers
            assert piece.excluded == meant
        if step < first:
            assert listed(before) == listed(after)
            continue
        for key in (inputs, labels):
            others = (before[key] >= FIRST) & ~np.isin(before[key], gone)
            assert np.array_equal(after[key] >= FIRST, others)
            assert np.array_equal(after[key][others], before[key][others])
        for key in before.keys() - {inputs, labels, "targets_segmentation"}:
            assert np.array_equal(before[key], after[key])
        if layout == "shifted":
            assert not after["targets_segmentation"][np.isin(before["targets"], gone)].any()
        else:
            assert (after["labels"][after["input_ids"] != before["input_ids"]] == -100).all()
    for number in range(len(documents)):
        uses = plain.find(number, source="a")
        kept = [use for use in uses if number not in numbers or use.step < first]
        assert loader.find(number, source="a") == kept
    if layout != "varlen":
        ranks = [load(exclude, rank=rank, world_size=2) for rank in range(2)]
        ranks[1] = pickle.loads(pickle.dumps(ranks[1]))
        assert listed(joined([each[-1] for each in ranks])) == listed(loader[-1])


def test_other_transforms_do_what_they_did(cache):
    def noise(rows):
        rows.scored &= rows.random() < 0.5

    others = [noise, tokenmill.Goldfish(context=2), tokenmill.SkipRepetitive()]
    options = {"seq_len": 128, "global_batch_size": 2}
    plain = Loader(cache, transforms=others, **options)
    loader = Loader(cache, transforms=[Exclude(range(0, 60, 2)), *others], **options)
    for before, after in zip(plain, loader, strict=True):
        kept = np.isin(before["input_ids"], list(ids_of(*range(1, 60, 2))))
        assert np.array_equal(before["labels"][kept], after["labels"][kept])


@pytest.mark.parametrize(
    "options",
    [
        {"objective": tokenmill.MaskedLM(exact_count=True, random_share=0)},
        {"objective": tokenmill.SpanCorruption(sentinels=range(9000, 9009))},
        {"packing": tokenmill.FillInTheMiddle(prefix=9000, middle=9001, suffix=9002)},
    ],
)
def test_no_objective_sees_them(cache, options):
    options = SHAPE | options | {"drop_last": False}
    batches = list(Loader(cache, transforms=[Exclude([3, 4, 40])], **options))
    assert ids_of(*range(60)) - ids_in(batches) == ids_of(3, 4, 40)
    for batch in Loader(cache, transforms=[Exclude(cache)], **options):
        assert (batch["labels"] == -100).all()


def test_an_encoder_does_not_attend_to_them(cache):
    loader = Loader(cache, transforms=[Exclude([3, 4])], objective="masked_lm", **SHAPE)
    for step, batch in enumerate(loader):
        kept = [sum(p.length for p in row if not p.excluded) for row in loader.trace(step)]
        assert batch["attention_mask"].sum(axis=1).tolist() == kept


def resumed(cache, state, *transforms):
    loader = Loader(cache, transforms=transforms, epochs=3, **SHAPE)
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def state_at(loader, step):
    loader.seek(step)
    return loader.state_dict()


def test_one_added_on_resuming_holds_from_there(cache):
    plain = Loader(cache, epochs=3, **SHAPE)
    third = len(plain) // 3 + 1
    repaired = resumed(cache, state_at(plain, third), Exclude([7]))
    later = resumed(cache, state_at(repaired, 2 * third), Exclude([7]))
    for loader in (repaired, later, pickle.loads(pickle.dumps(later))):
        assert ids_of(7) <= ids_in(loader[step] for step in range(third))
        assert not ids_of(7) & ids_in(loader[step] for step in range(third, len(plain)))
    assert (plain.state_dict()["version"], later.state_dict()["version"]) == (1, 2)


def test_resuming_without_one_is_not_silent(cache):
    loader = Loader(cache, transforms=[Exclude([7, 9], from_step=5)], epochs=3, **SHAPE)
    for changed in ([], [Exclude([7])], [Exclude([7, 9], from_step=11)]):
        with pytest.raises(TokenmillError, match=r"excluded 2 documents since step 5.*until_step"):
            resumed(cache, state_at(loader, 10), *changed)
    with pytest.raises(TokenmillError, match="was to exclude 2 documents from step 5"):
        resumed(cache, state_at(loader, 5))
    called_off = resumed(cache, state_at(loader, 5), Exclude([7, 9], from_step=5, until_step=5))
    assert ids_of(7, 9) <= ids_in(resumed(cache, called_off.state_dict()))
    ended = resumed(cache, state_at(loader, 10), Exclude([9, 7], from_step=5, until_step=10))
    assert list(map(listed, ended)) == list(map(listed, Loader(cache, epochs=3, **SHAPE)))[10:]


def test_one_of_a_later_stage_cannot_be_dropped_either(cache, tmp_path):
    other = stored(tmp_path, numbered(varied(30), first=30_000), eos_id=5)

    def load(later, *transforms, state=None):
        loader = Loader([Stage(other, steps=5), Stage(later)], transforms=transforms, **SHAPE)
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        return loader

    state = state_at(load(cache, Exclude([7], cache=cache)), 2)
    for changed in ([], [Exclude([8], cache=cache)]):
        with pytest.raises(TokenmillError, match="exclude 1 document in a later stage"):
            load(Mixture({"renamed": cache}), *changed, state=state)
    assert not ids_of(7) & ids_in(load(cache, Exclude([7], cache=cache), state=state))
    assert ids_of(7) <= ids_in(load(cache, Exclude([7], cache=cache, until_step=0), state=state))
    assert len(load(other, state=state)) > 5


def test_hits_and_numbers_know_their_cache(tmp_path):
    def build(name, **options):
        texts = [f"{name} {n}: {'secret' if n % 9 == len(name) else 'flour'}" for n in range(90)]
        return tokenmill.build(texts, tmp_path / name, tokenizer="bytes", progress=False, **options)

    def text_of(data, exclude):
        options = {"seq_len": 32, "global_batch_size": 1, "packing": "split"}
        loader = Loader(data, transforms=[exclude], **options)
        return " ".join(a.decode(batch["input_ids"]) for batch in loader)

    a, b = build("a", validation_fraction=0.5), build("bb")
    every_split = pickle.loads(pickle.dumps(tokenmill.search(tmp_path / "a", "secret")))
    held_out = tokenmill.search(tmp_path / "a", "secret", split="validation")
    assert 0 < len(held_out) < len(every_split)
    text = text_of(Mixture({"a": a, "b": b}), Exclude(every_split + tokenmill.search(b, "secret")))
    assert "secret" not in text
    assert text.count("flour") == len(tokenmill.search(a, "flour")) + 80
    for data, exclude in [
        (b, Exclude(every_split)),
        (a, Exclude(held_out)),
        (a, Exclude(every_split + tokenmill.search(b, "secret"))),
        (a, {"name": "exclude", "documents": [1], "cache": b.fingerprint}),
    ]:
        with pytest.raises(TokenmillError, match="no source reads that cache and split"):
            text_of(data, exclude)
    with pytest.raises(TokenmillError, match="fingerprint"):
        Exclude([1], cache="caches/web")


def test_traced_pieces_leave_their_own_sources(cache, tmp_path):
    other = stored(tmp_path, numbered(varied(30), first=30_000), eos_id=5)
    mixture = Mixture({"a": cache, "b": other})
    pieces = [piece for row in Loader(mixture, **SHAPE).trace(3) for piece in row]
    loader = Loader(mixture, transforms=[Exclude(pieces)], **SHAPE)
    every = (piece for step in range(len(loader)) for row in loader.trace(step) for piece in row)
    assert {p[:2] for p in every if p.excluded} == {p[:2] for p in pieces}


def test_whose_documents_they_are(cache, tmp_path):
    other = stored(tmp_path, numbered(varied(30), first=30_000), eos_id=5)
    halves = {"low": cache.select(range(30)), "high": cache.select(range(30, 60))}

    def missing(data, *transforms):
        batches = Loader(data, transforms=transforms, drop_last=False, **SHAPE)
        return ids_of(*range(60)) - ids_in(batches)

    assert missing(Mixture(halves), Exclude([1, 50])) == ids_of(1, 50)
    assert missing(Mixture(halves | {"c": other}), Exclude(cache.select([1, 50]))) == ids_of(1, 50)
    assert missing(Mixture({"a": Source(cache, transforms=[Exclude([2])]), "b": other})) == ids_of(
        2
    )
    stages = [Stage(cache, steps=1), Stage(cache, transforms=[tokenmill.Goldfish()])]
    assert missing(stages, Exclude(range(20))) == ids_of(*range(20))
    assert missing(Mixture(halves | {"c": other}), Exclude([1, 50], source="low")) == ids_of(1, 50)
    for data, exclude, message in [
        (Mixture({"a": cache, "b": other}), Exclude([1]), "source=, one of: a, b"),
        (Mixture({"web": cache}), Exclude([1], source="wab"), "Did you mean 'web'"),
        (cache, Exclude([1], source="web"), "no mixture"),
        (cache, Exclude(other), "no source reads that cache"),
        (cache, Exclude([60]), "no document 60"),
        (cache, Exclude([0.5]), "list of their numbers"),
        (tokenmill.Stream(iter(["a"]), tokenizer="bytes"), Exclude([0]), "stream"),
    ]:
        with pytest.raises(TokenmillError, match=message):
            Loader(data, transforms=[exclude], **SHAPE)
