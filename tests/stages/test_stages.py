"""Runs of several stages, counted token by token."""

import json
import math
import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.rows import CLS, FIRST, SEP, joined, lengths_around, listed, numbered, stored, varied

import tokenmill
from tokenmill import Loader, Mixture, Stage, TokenmillError
from tokenmill.cache.views import view_index
from tokenmill.load.packing import best_fit
from tokenmill.load.stages import remainder

pytestmark = pytest.mark.filterwarnings("ignore:The run never uses")
VIEWS = {
    "all": lambda cache: cache,
    "even": lambda cache: cache.select(range(0, len(cache), 2)),
    "later": lambda cache: cache.select(range(len(cache) // 2, len(cache))),
    "twice": lambda cache: cache.repeat(2),
}
STAGE = st.fixed_dictionaries(
    {
        "view": st.sampled_from(["all", *VIEWS]),
        "mixed": st.booleans(),
        "seq_len": st.sampled_from([6, 6, 11, 24]),
        "global_batch_size": st.sampled_from([2, 4, {0: 2, 2: 6}]),
        "packing": st.sampled_from(["concat", "concat", "best_fit", "split"]),
        "shuffle": st.sampled_from([True, True, False, tokenmill.BlockShuffle(block_tokens=24)]),
        "steps": st.integers(1, 7),
    }
)


@settings(max_examples=60)
@given(
    lengths=lengths_around(6, 14),
    drawn=st.lists(STAGE, min_size=2, max_size=4),
    encoder=st.booleans(),
    block=st.sampled_from([4, 2**20]),
    stop=st.floats(0, 1),
)
def test_no_token_comes_twice_before_all_have_come_once(
    tmp_path, monkeypatch, lengths, drawn, encoder, block, stop
):
    for module in (remainder, best_fit, view_index):
        monkeypatch.setattr(module, "BLOCK_DOCUMENTS", block)
    monkeypatch.setattr(remainder, "_GROUP", 2 if block == 4 else 8)
    monkeypatch.setenv("TOKENMILL_HOME", str(tmp_path / f"home-{block}"))
    documents = {
        "a": numbered(lengths, encoder=encoder),
        "b": numbered(varied(5, 20), encoder=encoder, first=30_000),
    }
    a, b = (stored(tmp_path, each, encoder=encoder, per_shard=4) for each in documents.values())
    stages, held = [], []
    for options in map(dict, drawn):
        view = VIEWS[options.pop("view")](a)
        data = Mixture({"a": view, "b": b}, {"a": 2, "b": 1}) if options.pop("mixed") else view
        stages.append(Stage(data, **options))
        held.append({"a": view.documents.tolist(), "b": range(len(b))})
    loader = Loader(stages)
    batches = list(loader)
    assert len(batches) == len(loader) == sum(stage.steps for stage in stages)

    served, uses, steps = Counter(), {}, iter(range(len(loader)))
    for stage, numbers in zip(stages, held, strict=True):
        copies = {
            name: Counter((name, d, i) for d in own for i in range(len(documents[name][d])))
            for name, own in numbers.items()
        }
        for step in (next(steps) for _ in range(stage.steps)):
            assert batches[step]["input_ids"].shape[1] == stage.seq_len
            for number, (ids, row) in enumerate(
                zip(batches[step]["input_ids"].tolist(), loader.trace(step), strict=True)
            ):
                name = row[0].source or "a"
                tokens = [(name, d, i) for _, d, start, n in row for i in range(start, start + n)]
                text = [documents[name][d][i] for _, d, i in tokens]
                assert [i for i in ids if i >= FIRST] == [i for i in text if i >= FIRST]
                if encoder and stage.packing == "split":
                    assert ids[0] == CLS and ids.count(CLS) == ids.count(SEP) == 1
                # The slow twin: a token's turn comes only while no other of its source is behind.
                level = min(served[token] // count for token, count in copies[name].items())
                served.update(tokens)
                ahead = [t for t in tokens if served[t] > (level + 1) * copies[name][t]]
                assert not ahead or level, "a token came twice before all had come once"
                for piece in row:
                    uses.setdefault((piece.source, piece.document), set()).add((step, number))
    for (source, document), places in uses.items():
        assert loader.find(document, source=source) == sorted(places)

    step = round(stop * len(loader))
    loader.seek(step)
    state = json.loads(json.dumps(loader.state_dict()))
    ranks = [Loader(stages, rank=rank, world_size=2) for rank in range(2)]
    for each in ranks:
        each.load_state_dict(state)
    ranks[1] = pickle.loads(pickle.dumps(ranks[1]))
    resumed = [listed(joined(pair)) for pair in zip(*ranks, strict=True)]
    assert resumed == list(map(listed, batches[step:]))
    shorter = list(map(listed, Loader(stages[:-1])))
    assert shorter == list(map(listed, batches[: len(shorter)]))


DOCUMENTS = numbered(varied(200, 60))


@pytest.fixture
def cache(tmp_path):
    return stored(tmp_path, DOCUMENTS)


def ids_of(batches):
    return Counter(
        i for batch in batches for i in batch["input_ids"].ravel().tolist() if i >= FIRST
    )


@pytest.mark.parametrize("packing", ["concat", "best_fit", "split"])
@pytest.mark.parametrize(("steps", "epochs", "times"), [(20, 1, 1), (20, 2, 2), (130, 1, 2)])
def test_the_last_stage_ends_with_an_epoch(cache, packing, steps, epochs, times):
    stages = [Stage(cache, seq_len=16, steps=steps), Stage(cache, seq_len=64, packing=packing)]
    loader = Loader(stages, global_batch_size=4, drop_last=False, epochs=epochs)
    assert ids_of(loader) == Counter({i: times for document in DOCUMENTS for i in document})
    assert loader.usage()[None].epochs == pytest.approx(times, abs=0.01)


def test_adjoining_pieces_are_joined_again(tmp_path):
    cache = stored(tmp_path, numbered([100]))
    stages = [Stage(cache, seq_len=10, steps=3), Stage(cache, seq_len=128, packing="best_fit")]
    loader = Loader(stages, global_batch_size=1, shuffle=False)
    assert len(loader) == 4 and loader.trace(3) == [[(None, 0, 30, 70)]]


@pytest.mark.parametrize("mixed", [False, True])
def test_where_the_packing_stays_the_order_goes_on(cache, tmp_path, mixed):
    other = stored(tmp_path, numbered(varied(30), first=30_000))
    data = Mixture({"a": cache, "b": other}, {"a": 0.9, "b": 0.1}) if mixed else cache
    options = {"seq_len": 16, "global_batch_size": 4, "objective": "masked_lm"}
    staged = Loader([Stage(data, steps=n) for n in (7, 100, 43)], **options)
    assert list(map(listed, staged)) == list(map(listed, Loader(data, steps=150, **options)))


@pytest.mark.parametrize(
    "packing", ["sentence_pairs", tokenmill.Concat(drop_cls=True), tokenmill.Windows(stride=9)]
)
@pytest.mark.parametrize("epochs", [1, 2])
def test_every_lossless_packing_takes_the_rest_of_documents(tmp_path, packing, epochs):
    documents = numbered(varied(60, 70), encoder=True)
    lines = [[*range(6, len(each) - 1, 7), len(each) - 1] for each in documents]
    cache = stored(tmp_path, documents, encoder=True, line_ends=lines)
    options = {"global_batch_size": 1, "packing": packing, "objective": Copy()}
    first = len(Loader(cache, seq_len=16, **options)) * (epochs - 1) + 30
    stages = [Stage(cache, seq_len=16, steps=first), Stage(cache, seq_len=24, steps=9)]
    loader = Loader([*stages, Stage(cache, seq_len=40)], **options)
    scored = Counter(i for batch in loader for i in batch["labels"][0].tolist() if i >= FIRST)
    assert scored == Counter({i: epochs for each in documents for i in each if i >= FIRST})


class Copy(tokenmill.Objective):
    def __call__(self, rows):
        return {"input_ids": rows.tokens, "labels": rows.labels()}


def test_truncate_takes_the_documents_not_begun(tmp_path):
    cache = stored(tmp_path, numbered(varied(80, 20), encoder=True), encoder=True)
    stages = [Stage(cache, seq_len=16, steps=5), Stage(cache, seq_len=32)]
    loader = Loader(stages, global_batch_size=2, packing="truncate", drop_last=False)
    first, second = (
        {piece.document for step in steps for row in loader.trace(step) for piece in row}
        for steps in (range(5), range(5, len(loader)))
    )
    assert first.isdisjoint(second) and len(first | second) == 80


@pytest.mark.parametrize(("tokens", "steps"), [(640, 10), (641, 11), ("1.5k", 24), (1e3, 16)])
def test_a_length_in_tokens(cache, tokens, steps):
    assert len(Loader(cache, seq_len=16, global_batch_size=4, tokens=tokens)) == steps
    ramp = Loader([Stage(cache, tokens="64")], seq_len=16, global_batch_size={0: 1, 2: 2})
    assert len(ramp) == 3
    assert len(Loader(cache, seq_len=1000, global_batch_size=1000, tokens="1.5B")) == 1500


def test_anneals_branch_from_one_checkpoint_of_a_plain_loader(cache):
    options = {"seq_len": 16, "global_batch_size": 4}
    plain = Loader(cache, epochs=None, **options)
    plain.seek(30)
    for length in (32, 64):
        stages = [Stage(cache, steps=30), Stage(cache, seq_len=length, steps=5)]
        branch = Loader(stages, **options)
        branch.load_state_dict(plain.state_dict())
        assert list(map(listed, branch)) == list(map(listed, Loader(stages, **options)))[30:]
        assert branch.seq_len == length and branch.state_dict().keys() == plain.state_dict().keys()
    assert (plain.state_dict()["version"], branch.state_dict()["version"]) == (1, 2)


def test_a_change_of_batch_size_on_resume_is_part_of_the_past(cache):
    def load(size):
        first = Stage(cache, seq_len=16, global_batch_size=size, steps=20)
        return Loader([first, Stage(cache, seq_len=48, global_batch_size=1)])

    first, second, third = load(2), load(6), load(6)
    batches = [first[step] for step in range(8)]
    first.seek(8)
    second.load_state_dict(first.state_dict())
    batches += [second[step] for step in range(8, 25)]
    second.seek(25)
    third.load_state_dict(second.state_dict())
    assert ids_of([*batches, *third]) == Counter(i for document in DOCUMENTS for i in document)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": 12}, "finished stage 1 after 10 steps"),
        ({"steps": 8}, "finished stage 1 after 10 steps"),
        ({"seq_len": 8}, "In stage 1 of 2: .*seq_len was 16"),
        ({"global_batch_size": 8}, "In stage 1 of 2: .*global_batch_size"),
        ({"weights": {"a": 1, "b": 5}}, "In stage 1 of 2: .*another mixture"),
        (None, "The state is in stage 2"),
    ],
)
def test_another_past_is_named(cache, tmp_path, change, message):
    other = stored(tmp_path, numbered(varied(30), first=30_000))

    def load(weights=None, **options):
        data = Mixture({"a": cache, "b": other}, weights, allow_changes=True)
        first = Stage(data, **{"steps": 10} | options)
        return Loader([first, Stage(cache, seq_len=32)], seq_len=16, global_batch_size=4)

    loader = load()
    loader.seek(13)
    changed = Loader(cache, seq_len=16, global_batch_size=4) if change is None else load(**change)
    with pytest.raises(TokenmillError, match=message):
        changed.load_state_dict(loader.state_dict())


def test_wrong_stages_are_refused(cache, tmp_path):
    stream = tokenmill.Stream(iter(["a"]), tokenizer="bytes")
    other = stored(tmp_path, [[1] * 99], size=300)
    for stages, message in [
        ([Stage(cache), Stage(cache)], "stage 1 of 2: Every stage but the last needs"),
        ([Stage(cache, steps=1, tokens=5)], "both say"),
        ([Stage(cache, tokens="1.5G")], "such as"),
        ([Stage(stream, steps=1), Stage(stream)], "A stream cannot"),
        ([Stage(cache, steps=1), Stage(other)], "different vocabularies"),
        ([cache, cache], "tokenmill.Mixture"),
    ]:
        with pytest.raises(TokenmillError, match=message):
            Loader(stages, seq_len=8, global_batch_size=1)
    endless = Loader([Stage(cache, epochs=math.inf)], seq_len=8, global_batch_size=1)
    assert np.shape(endless[10**9]["labels"]) == (1, 8)


def test_a_length_that_no_stage_takes_is_refused(cache):
    shape = {"seq_len": 8, "global_batch_size": 1}
    for length in ({"steps": 9}, {"tokens": 99}, {"epochs": 3}):
        with pytest.raises(TokenmillError, match="is only a default"):
            Loader([Stage(cache, steps=2)] * 2, **shape, **length)
    assert len(Loader([Stage(cache), Stage(cache, steps=2)], **shape, steps=9)) == 11


def test_many_stages_go_through_each_earlier_one_only_a_few_times(cache, monkeypatch):
    calls, spans = [], remainder.ServedRows.spans
    monkeypatch.setattr(remainder.ServedRows, "spans", lambda *a: calls.append(1) or spans(*a))
    stages = [Stage(cache, seq_len=8 + number, steps=1) for number in range(70)]
    loader = Loader([*stages, Stage(cache, seq_len=99)], global_batch_size=1)
    assert ids_of(loader) == Counter(i for document in DOCUMENTS for i in document)
    assert len(calls) < 6 * len(stages)

    calls.clear()
    views = Mixture({str(n): cache.select(range(n, 200, 40)) for n in range(40)})
    stages = [Stage(views, seq_len=16, steps=150), Stage(views, seq_len=24)]
    loader = Loader(stages, global_batch_size=1, packing="best_fit")
    assert ids_of(loader) == Counter(i for document in DOCUMENTS for i in document)
    assert len(calls) == 40
