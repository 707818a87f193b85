"""Tokens that a run would repeat sooner than its settings say."""

import json
import warnings
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.rows import FIRST, listed, numbered, stored

import tokenmill
from tokenmill import Loader, Mixture, Stage, TokenmillError, TokenmillWarning

SHAPE = {"seq_len": 10, "global_batch_size": 1}  # a step is a document
QUIET = {"progress": False, "workers": 1}
VIEWS = {"all": range(40), "even": range(0, 40, 2), "odd": range(1, 40, 2), "low": range(10)}


@pytest.fixture
def cache(tmp_path):
    return stored(tmp_path, numbered([10] * 40))


def most_repeats(loader):
    ids = Counter(i for batch in loader for i in batch["input_ids"].ravel().tolist() if i >= FIRST)
    return max(ids.values())


@pytest.mark.parametrize("cap", [1, 2])
@pytest.mark.parametrize(("first", "second"), [("all", "even"), ("even", "all"), ("low", "odd")])
def test_a_cap_counts_what_other_views_served(cache, first, second, cap):
    def load(steps, **options):
        later = Mixture({"a": cache.select(VIEWS[second])}, **options)
        return Loader(
            [Stage(cache.select(VIEWS[first]), steps=9), Stage(later, steps=steps)], **SHAPE
        )

    longest = next(steps for steps in range(1, 99) if most_repeats(load(steps + 1)) > cap)
    assert most_repeats(load(longest, max_epochs=cap)) == cap
    with pytest.raises(TokenmillError, match="would pass over a"):
        load(longest + 1, max_epochs=cap)


@pytest.mark.filterwarnings("ignore::tokenmill.TokenmillWarning")
@given(
    drawn=st.lists(
        st.tuples(
            st.sets(st.sampled_from(list(VIEWS)), min_size=1, max_size=2), st.integers(1, 30)
        ),
        min_size=1,
        max_size=3,
    ),
    cap=st.integers(1, 3),
)
def test_no_run_within_its_cap_gives_a_token_more_often(cache, drawn, cap):
    stages = [
        Stage(Mixture({n: cache.select(VIEWS[n]) for n in names}, max_epochs=cap), steps=steps)
        for names, steps in drawn
    ]
    try:
        loader = Loader(stages, **SHAPE)
    except TokenmillError as error:
        assert "would pass over" in str(error)
        assert len(drawn) > 1 or drawn[0][0] != {"even", "odd"}
    else:
        assert most_repeats(loader) <= cap


def test_one_cache_under_two_names_overlaps(cache):
    twice = {"a": cache, "b": cache}
    with pytest.warns(TokenmillWarning, match="'a' and 'b' overlap: both hold 40 documents"):
        assert most_repeats(Loader(Mixture(twice, max_epochs=2), steps=80, **SHAPE)) == 2
    with pytest.raises(TokenmillError, match="where other sources overlap it"):
        Loader(Mixture(twice, max_epochs=1), steps=60, **SHAPE)


@pytest.mark.parametrize("rewrite", ["copy", "reorder", "copy of a copy"])
def test_a_stage_on_a_copy_of_an_earlier_cache_is_refused(cache, tmp_path, rewrite):
    even = cache.select(VIEWS["even"])
    if rewrite == "reorder":
        copy = tokenmill.reorder(even, tmp_path / "copy", by="unigram", **QUIET)
    else:
        copy = tokenmill.copy_cache(even, tmp_path / "copy", **QUIET)
    if rewrite == "copy of a copy":
        copy = tokenmill.copy_cache(copy.select(range(9)), tmp_path / "again", **QUIET)
    low = tokenmill.copy_cache(cache.select(VIEWS["low"]), tmp_path / "low", **QUIET)
    for first, second in [(cache, copy), (copy, cache), (low, Mixture({"a": copy}))]:
        with pytest.raises(TokenmillError, match=r"In stage 2 of 2: .*views.*allow_repeats=True"):
            Loader([Stage(first, steps=5), Stage(second, steps=5)], **SHAPE)
        allowed = Stage(second, steps=5, allow_repeats=True)
        assert len(Loader([Stage(first, steps=5), allowed], **SHAPE)) == 10
    with pytest.warns(TokenmillWarning, match="overlap"):
        Loader(Mixture({"a": cache, "b": copy}), **SHAPE)
    with pytest.raises(TokenmillError, match="where other sources overlap it"):
        Loader(Mixture({"a": cache, "b": copy}, max_epochs=1), **SHAPE)

    rest, unrelated = cache.without(even), stored(tmp_path, numbered([10] * 40, first=9000))
    with warnings.catch_warnings(action="error"):
        stages = [Stage(rest, steps=20), Stage(unrelated, steps=5), Stage(copy)]
        assert most_repeats(Loader(stages, **SHAPE)) == 1
        assert most_repeats(Loader(Mixture({"a": rest, "b": copy}, max_epochs=1), **SHAPE)) == 1


def test_a_recipes_stage_may_allow_repeats(cache, tmp_path):
    tokenmill.copy_cache(cache, tmp_path / "all", **QUIET)
    tokenmill.copy_cache(cache.select(range(9)), tmp_path / "some", **QUIET)
    (tmp_path / "run.toml").write_text(
        "seq_len = 10\nglobal_batch_size = 1\n"
        'stages = [{data = "all", steps = 3}, {data = "some", allow_repeats = true}]'
    )
    assert len(tokenmill.load_recipe(tmp_path / "run.toml")) == 12


def test_an_entry_past_its_stages_end_is_refused_and_may_be_left_out(cache):
    halves = {"a": cache.select(VIEWS["even"]), "b": cache.select(VIEWS["odd"])}

    def load(steps, schedule=None):
        mixture = Mixture(halves, {"a": 1, "b": 3}, schedule=schedule)
        return Loader([Stage(cache, steps=30), Stage(mixture, steps=steps)], **SHAPE)

    with pytest.raises(TokenmillError, match=r"In stage 2 of 2: .*step 35, which never holds"):
        load(10, {35: {"a": 1}})
    longer, shorter = load(40, {35: {"a": 1}}), load(10)
    longer.seek(33)
    shorter.load_state_dict(json.loads(json.dumps(longer.state_dict())))
    assert list(map(listed, shorter)) == list(map(listed, longer))[:7]
    extended = load(40)
    extended.load_state_dict(shorter.state_dict())
    assert extended.usage() == load(40).usage()


def test_an_entry_that_a_larger_batch_would_not_reach_holds_on_resuming(cache):
    halves = {"a": cache.select(VIEWS["even"]), "b": cache.select(VIEWS["odd"])}
    mixture = Mixture(halves, {"a": 0, "b": 1}, schedule={16: {"a": 1}})
    first = Loader(mixture, **SHAPE, tokens=240)
    first.seek(18)
    larger = {"seq_len": 10, "global_batch_size": 2, "tokens": 240}
    with pytest.raises(TokenmillError, match="step 16, which never holds"):
        next(iter(Loader(mixture, **larger)))
    resumed = Loader(mixture, **larger)
    resumed.load_state_dict(first.state_dict())
    assert resumed.usage() == first.usage()


def test_a_view_cannot_replace_a_source_of_its_cache_on_resuming(cache):
    first = Loader(Mixture({"all": cache}), **SHAPE, steps=30)
    first.seek(20)
    even = Mixture({"even": cache.select(VIEWS["even"])}, max_epochs=1, allow_changes=True)
    with pytest.raises(TokenmillError, match="could repeat what that gave"):
        Loader(even, **SHAPE, steps=30).load_state_dict(first.state_dict())
    staged = Loader([Stage(Mixture({"all": cache}), steps=20), Stage(even, epochs=1)], **SHAPE)
    staged.load_state_dict(first.state_dict())
    staged.seek(0)
    assert len(staged) > 20 and most_repeats(staged) == 1
