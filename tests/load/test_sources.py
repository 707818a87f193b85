"""Settings of each source, and what a mixture warns of."""

from collections import Counter

import pytest
from support.rows import FIRST, listed, numbered, stored, varied

import tokenmill
from tokenmill import Loader, Mixture, Source, TokenmillError, TokenmillWarning

A, B = numbered(varied(60, 40)), numbered(varied(40, 12, seed=1), first=30_000)


@pytest.fixture
def caches(tmp_path):
    return {"a": stored(tmp_path, A), "b": stored(tmp_path, B)}


def load(data, **options):
    return Loader(data, **{"seq_len": 16, "global_batch_size": 4, "steps": 300} | options)


def test_each_source_has_its_own_packing_and_shares_are_of_real_tokens(caches):
    sources = caches | {"b": Source(caches["b"], packing="split")}
    loader = load(Mixture(sources, {"a": 3, "b": 1}))
    rows = [row for step in range(300) for row in loader.trace(step)]
    assert {len(row) for row in rows if row[0].source == "b"} == {1}
    assert max(len(row) for row in rows if row[0].source == "a") > 1
    tokens = Counter()
    for piece in (piece for row in rows for piece in row):
        tokens[piece.source] += piece.length
    assert tokens["b"] / tokens.total() == pytest.approx(0.25, abs=0.005)
    with pytest.raises(TokenmillError, match=r"packing of the source 'b' was Split\(\)"):
        load(Mixture(caches, {"a": 3, "b": 1})).load_state_dict(loader.state_dict())


@pytest.mark.parametrize("layout", ["transformers", "shifted"])
def test_a_sources_transform_sees_and_edits_only_its_rows(caches, layout):
    def edit(rows, where=True):
        rows.scored &= ~(where & (rows.offsets % 2 == 1) & (rows.positions > 1))
        rows.tokens[where & (rows.documents % 3 == 0) & (rows.segments > 1)] = 7

    def own(rows):
        assert set(rows.sources.ravel()) == {"b"}
        edit(rows)

    ours = load(Mixture(caches | {"b": Source(caches["b"], transforms=[own])}), layout=layout)
    twin = load(Mixture(caches), layout=layout, transforms=[lambda r: edit(r, r.sources == "b")])
    assert list(map(listed, ours)) == list(map(listed, twin))


@pytest.mark.parametrize("epochs", [1, 3])
def test_a_mixture_without_weights_has_epochs(caches, epochs):
    sources = caches | {"b": Source(caches["b"], packing="best_fit")}
    loader = load(Mixture(sources), steps=None, epochs=epochs, drop_last=False)
    ids = Counter(i for batch in loader for i in batch["input_ids"].ravel().tolist() if i >= FIRST)
    assert ids == Counter({i: epochs for document in A + B for i in document})


def test_the_cap_on_epochs_counts_from_where_a_source_joins(caches):
    first = load(Mixture({"a": caches["a"]}))
    first.seek(290)

    def changed():
        return load(Mixture(caches, {"a": 3, "b": 1}, max_epochs={"b": 1}, allow_changes=True))

    resumed = changed()
    resumed.load_state_dict(first.state_dict())
    assert len(list(resumed)) == 10 and 0 < resumed.usage()["b"].epochs < 1
    for use in (list, lambda loader: loader[0]):
        with pytest.raises(TokenmillError, match="would pass over b"):
            use(changed())


@pytest.mark.filterwarnings("ignore:The run never uses")
def test_a_change_that_the_schedule_overrides_is_not_silent(caches):
    schedule = {100: {"a": 1}}
    first = load(Mixture({"a": caches["a"]}, {"a": 1}, schedule=schedule))
    first.seek(200)
    resumed = load(Mixture(caches, {"a": 1, "b": 1}, schedule=schedule, allow_changes=True))
    with pytest.raises(TokenmillError, match=r"schedule\[100\] hold, so 'b' gets no rows"):
        resumed.load_state_dict(first.state_dict())
    first = load(Mixture(caches, {"a": 1, "b": 1}, schedule=schedule))
    first.seek(200)
    resumed = load(Mixture(caches, {"a": 1, "b": 9}, schedule=schedule, allow_changes=True))
    with pytest.raises(TokenmillError, match="nothing changes"):
        resumed.load_state_dict(first.state_dict())
    tidied = load(Mixture(caches, {"a": 1, "b": 0}, allow_changes=True))
    tidied.load_state_dict(first.state_dict())
    assert [tidied.trace(step) for step in (50, 250)] == [first.trace(step) for step in (50, 250)]


def test_what_a_run_will_never_use_is_warned_of(caches, tmp_path):
    with pytest.raises(TokenmillError, match="entry for step 300, which never holds"):
        load(Mixture(caches, schedule={300: {"a": 1}}))
    for weight in (0, 1e-6):
        with pytest.warns(TokenmillWarning, match="never uses the source 'b'"):
            load(Mixture(caches, {"a": 1, "b": weight}))
    ended = {
        name: stored(tmp_path, [[9, end]] * 9, after=(end,), eos_id=end, digest="same")
        for name, end in {"a": 4, "b": 5}.items()
    }
    with pytest.warns(TokenmillWarning, match="'a' with 4, 'b' with 5"):
        load(Mixture(ended))


def test_python_takes_the_values_that_a_recipe_does(caches):
    names = {"objective": "causal_lm", "packing": {"name": "windows", "stride": 4}, "shuffle": {}}
    objects = {"packing": tokenmill.Windows(stride=4), "shuffle": tokenmill.BlockShuffle()}
    assert listed(load(caches["a"], **names)[3]) == listed(load(caches["a"], **objects)[3])
    assert load(caches["a"], steps=None, epochs=float("inf"))[10**6]
