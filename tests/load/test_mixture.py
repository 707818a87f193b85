import itertools
import json
import pickle
from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from support.rows import joined, listed, numbered, stored, varied

from tokenmill import (
    BlockShuffle,
    Loader,
    MaskedLM,
    Mixture,
    SentencePairs,
    TokenmillError,
    Windows,
)


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    """Each source's ids are in a thousand of their own."""
    folder = tmp_path_factory.mktemp("mixture")
    return {
        name: stored(folder, numbered(varied(count, seed=count), first=1000 * number), per_shard=4)
        for number, (name, count) in enumerate({"a": 12, "b": 5, "c": 2}.items(), 1)
    }


def load(mixture, state=None, **options):
    loader = Loader(mixture, **{"seq_len": 8, "global_batch_size": 6, "steps": 30} | options)
    if state:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def rows_by_source(loader, steps):
    rows = defaultdict(list)
    for step in steps:
        for pieces in loader.trace(step):
            rows[pieces[0].source].append(tuple(pieces))
    return rows


@pytest.mark.parametrize(
    "packing",
    ["concat", "best_fit", "split", "truncate", Windows(stride=9), SentencePairs()],
    ids=str,
)
def test_token_shares_follow_the_weights_whatever_the_documents(tmp_path, packing):
    sources = {}
    for name, (count, longest, first) in {"short": (300, 8, 10), "long": (50, 80, 30_000)}.items():
        documents = numbered(varied(count, longest), encoder=True, first=first)
        ends = [[*range(4, len(ids) - 1, 4), len(ids) - 1] for ids in documents]
        sources[name] = stored(tmp_path, documents, encoder=True, line_ends=ends)
    objective = MaskedLM(random_share=0, mask_share=0) if packing == SentencePairs() else None
    mixture = Mixture(sources, {"short": 0.7, "long": 0.3})
    loader = load(mixture, seq_len=32, global_batch_size=4000, packing=packing, objective=objective)
    ids = loader[0]["input_ids"]
    is_long = (ids >= 30_000).any(axis=1)
    assert np.count_nonzero(ids[is_long]) / np.count_nonzero(ids) == pytest.approx(0.3, abs=0.005)


@pytest.mark.parametrize(("sources", "size"), [(2, 32), (7, 1), (7, 8), (60, 4)])
@pytest.mark.parametrize("change", ["glide", "jump"])
def test_weights_that_change_at_every_step_are_followed(caches, sources, size, change):
    steps, random = 400, np.random.RandomState(sources)
    if change == "glide":
        shares = np.linspace(*random.dirichlet(np.ones(sources), 2), steps)
    else:  # and some sources rest
        shares = random.dirichlet(np.ones(sources), steps) * (random.rand(steps, sources) < 0.7)
    shares[:, 0] += 0.001
    shares[:, -1] = 0.01 * shares[:, :-1].sum(axis=1)  # never half a row in a step
    shares /= shares.sum(axis=1, keepdims=True)
    names = [f"{number:02}" for number in range(sources)]
    schedule = {step: dict(zip(names, row, strict=True)) for step, row in enumerate(shares)}
    mixture = Mixture(dict.fromkeys(names, caches["a"]), schedule=schedule)
    loader = load(mixture, global_batch_size=size, steps=steps)
    used = [[use.rows for use in loader.usage(before=s + 1).values()] for s in range(steps)]
    assert np.abs(used - size * shares.cumsum(axis=0)).max() < 3
    taken = rows_by_source(loader, range(50))
    assert [len(taken[name]) for name in names] == used[49]


def test_weights_follow_the_sizes_by_default(caches):
    rows = sum(load(cache).counts().rows for cache in caches.values())
    loader = load(Mixture(caches), global_batch_size=1, steps=rows)
    ids = joined(loader)["input_ids"]
    assert sorted(ids[ids > 0]) == [t for cache in caches.values() for ids in cache for t in ids]


@pytest.mark.parametrize("shuffle", [True, BlockShuffle(block_tokens=16)], ids=["exact", "block"])
def test_a_mixed_run_is_a_sequence_that_knows_its_own_contents(caches, shuffle):
    schedule = {10: {"c": 1}, 14: {"a": 1, "b": 3}}
    mixture = Mixture(caches, {"a": 5, "b": 2, "c": 1}, schedule=schedule)
    loader = load(mixture, shuffle=shuffle, packing="best_fit", global_batch_size={0: 2, 7: 6})
    batches, uses = list(loader), defaultdict(list)
    assert [listed(loader[step]) for step in range(30)] == list(map(listed, batches))
    loader.seek(0)
    halves = zip(
        loader.for_rank(0, 2), pickle.loads(pickle.dumps(loader.for_rank(1, 2))), strict=True
    )
    assert [listed(joined(parts)) for parts in halves] == list(map(listed, batches))
    for step, row in [(s, r) for s in range(30) for r in range(len(batches[s]["labels"]))]:
        pieces = loader.trace(step)[row]
        ids = [t for s, d, start, n in pieces for t in caches[s][d][start : start + n]]
        assert batches[step]["input_ids"][row, : len(ids)].tolist() == ids
        for piece in pieces:
            uses[piece.source, piece.document].append((step, row))
    for name, cache in caches.items():
        for document in range(len(cache)):
            assert loader.find(document, source=name) == uses[name, document]

    assert set(rows_by_source(loader, range(10, 14))) == {"c"}
    assert set(rows_by_source(loader, range(14, 30))) == {"a", "b"}
    for name, rows in rows_by_source(loader, range(30)).items():
        size = loader.counts(name).rows
        assert loader.usage()[name] == (len(rows), len(rows) / size)
        epochs = [rows[start : start + size] for start in range(0, len(rows), size)]
        assert all(len(set(epoch)) == len(epoch) for epoch in epochs)
        assert all(one != other for one, other in itertools.pairwise(epochs[:2]))


def test_only_names_and_ratios_matter(caches):
    one = load(Mixture({"a": caches["a"], "b": caches["b"]}, {"a": 0.7, "b": 0.3}))
    other = load(Mixture({"b": caches["b"], "a": caches["a"]}, {"b": 3, "a": 7}), one.state_dict())
    assert listed(joined(one)) == listed(joined(other))
    twice = rows_by_source(load(Mixture({"x": caches["a"], "y": caches["a"]})), range(5))
    assert [row[0][1:] for row in twice["x"]] != [row[0][1:] for row in twice["y"]]


@pytest.mark.parametrize("long_schedule", [False, True])
def test_no_history_of_resumes_repeats_or_skips_a_row(caches, monkeypatch, long_schedule):
    if long_schedule:
        monkeypatch.setattr("tokenmill.load.mixtures.mixture_sampler._LONG_SCHEDULE", 0)
    alone = {
        name: load(Mixture({name: cache}), global_batch_size=1000)[0]["input_ids"].tolist()
        for name, cache in caches.items()
    }

    class Training(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.weights, self.size, self.world_size = {"a": 1, "b": 1}, 12, 1
            self.state, self.rows = None, []
            self.save()

        def ranks(self):
            sources = {name: caches[name] for name in self.weights}
            later = {6: {name: 1 / weight for name, weight in self.weights.items()}}
            mixture = Mixture(sources, self.weights, schedule=later, allow_changes=True)
            loader = load(mixture, self.state, global_batch_size=self.size, steps=None, epochs=None)
            return [loader.for_rank(rank, self.world_size) for rank in range(self.world_size)]

        @rule(steps=st.integers(0, 3))
        def train(self, steps):
            ranks = self.ranks()
            for parts in zip(*(itertools.islice(rank, steps) for rank in ranks), strict=True):
                self.rows += joined(parts)["input_ids"].tolist()
            self.state = ranks[-1].state_dict()

        @rule()
        def save(self):
            self.checkpoint = self.state, list(self.rows)

        @rule()
        def crash(self):
            self.state, self.rows = self.checkpoint[0], list(self.checkpoint[1])

        @rule(size=st.sampled_from([6, 12, 18]), world_size=st.sampled_from([1, 2, 3]))
        def resize(self, size, world_size):
            self.size, self.world_size = size, world_size

        @rule(weights=st.dictionaries(st.sampled_from("abc"), st.integers(1, 9), min_size=1))
        def remix(self, weights):
            self.weights = weights

        @invariant()
        def each_source_goes_on_in_its_own_order(self):
            for number, name in enumerate(caches, 1):
                rows = [row for row in self.rows if row[0] // 1000 == number]
                assert rows == alone[name][: len(rows)]

    run_state_machine_as_test(Training, settings=settings(stateful_step_count=25, max_examples=25))


def test_the_state_of_a_long_schedule_holds_only_its_past(caches):
    schedule = {step: {"a": 1, "b": step, "c": 0.5} for step in range(1, 900)}

    def resumed(state=None, changes=(), **options):
        mixture = Mixture(caches, schedule=schedule | dict(changes), **options)
        return load(mixture, state, steps=900)

    straight = resumed()
    straight.seek(20)
    state = straight.state_dict()
    assert len(json.dumps(state)) < 4000 and state["version"] == 2
    late = resumed()
    late.seek(850)
    late = resumed(late.state_dict())
    assert all(late.trace(step) == straight.trace(step) for step in range(899, 0, -7))
    with pytest.raises(TokenmillError, match="another mixture"):
        resumed(state, {800: {"a": 1}})
    changes = {5: {"a": 1}, 30: {"c": 1}}
    changed = resumed(state, changes, allow_changes=True)
    changed.seek(3)
    again = pickle.loads(pickle.dumps(resumed(changed.state_dict(), changes)))
    for loader, stop in [(resumed(state), 900), (changed, 30), (again, 30)]:
        assert all(loader.trace(step) == straight.trace(step) for step in range(0, stop, 4))
    assert {piece.source for row in again.trace(30) for piece in row} == {"c"}


def test_a_change_is_made_only_on_request(caches, tmp_path):
    def mixture(weights, **options):
        return Mixture({name: caches[name] for name in weights}, weights, **options)

    first = load(mixture({"a": 1, "b": 1}))
    first.seek(10)
    state = first.state_dict()
    with pytest.raises(TokenmillError, match=r"weights.*allow_changes=True"):
        load(mixture({"a": 1, "b": 2}), state)
    with pytest.raises(TokenmillError, match="'c' was added, 'b' was removed"):
        load(mixture({"a": 1, "c": 1}), state)
    with pytest.raises(TokenmillError, match="the source 'b' had 5 documents"):
        load(Mixture({"a": caches["a"], "b": caches["c"]}, allow_changes=True), state)
    with pytest.raises(TokenmillError, match="another vocabulary"):
        load(Mixture({"d": stored(tmp_path, [[5] * 9], size=9)}, allow_changes=True), state)

    changed = load(mixture({"a": 1, "c": 3}, allow_changes=True), state)
    counts = Counter(row[0].source for step in range(10, 30) for row in changed.trace(step))
    assert counts["c"] > 2.5 * counts["a"] > counts["b"] == 0
    with pytest.raises(TokenmillError, match="weight of 0"):
        changed[9]
    back = load(mixture({"a": 1, "b": 0, "c": 3}), changed.state_dict())
    assert [listed(back[9]), listed(back[10])] == [listed(first[9]), listed(changed[10])]


def test_a_cap_on_repeats(caches):
    weights = {"a": 1, "b": 1, "c": 1}
    epochs = load(Mixture(caches, weights)).usage()["c"].epochs
    assert len(load(Mixture(caches, weights, max_epochs=epochs + 1e-6))) == 30
    with pytest.raises(TokenmillError, match=rf"pass over c {epochs:.4g} times"):
        load(Mixture(caches, weights, max_epochs={"c": epochs - 0.01}))
    with pytest.raises(TokenmillError, match="endless"):
        load(Mixture(caches, max_epochs=4), steps=None, epochs=None)


def test_vocabularies_must_agree(tmp_path):
    def cache(**vocabulary):
        return stored(tmp_path, [[5] * 9], **vocabulary)

    for one, other in [
        ({"size": 9}, {}),
        ({"digest": "1"}, {"digest": "2"}),
        ({"eos_id": 1}, {"eos_id": 2}),
    ]:
        with pytest.raises(TokenmillError, match="different vocabularies"):
            load(Mixture({"a": cache(**one), "b": cache(**other)}))
    assert len(load(Mixture({"imported": cache(), "built": cache(digest="1", eos_id=2)}))) == 30


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"a": 1, "b": 1}}, "no entry for c"),
        ({"weights": {"a": 1, "b": 1, "c": 1, "d": 1}}, "'d', which is not a source"),
        ({"weights": {"a": 1, "b": -1, "c": 1}}, "0 or more"),
        ({"weights": {"a": 1, "b": float("nan"), "c": 1}}, "0 or more"),
        ({"weights": dict.fromkeys("abc", 0)}, "above 0"),
        ({"weights": [1, 1, 1]}, "dict"),
        ({"schedule": {0.9: {"a": 1}}}, "whole number"),
    ],
)
def test_weights_that_make_no_sense_are_refused(caches, options, message):
    with pytest.raises(TokenmillError, match=message):
        Mixture(caches, **options)


def test_a_mixture_with_weights_needs_a_length(caches):
    with pytest.raises(TokenmillError, match="steps=N"):
        Loader(Mixture(caches, dict.fromkeys(caches, 1)), seq_len=8, global_batch_size=2)
