"""Weights by rule, a source's own epochs, and mixtures inside mixtures."""

import json
import pickle
import warnings
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.commands import run
from support.rows import listed, numbered, stored, varied

from tokenmill import (
    Exclude,
    Loader,
    Mixture,
    Source,
    SourceLosses,
    Stage,
    Temperature,
    TokenmillError,
    UniMax,
    copy_cache,
    load_recipe,
)

ROW = 8


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    """Sources of 400, 100, 20 and 5 full rows. Each one's ids are in a 10,000 of their own."""
    folder = tmp_path_factory.mktemp("weights")
    return {
        name: stored(folder, numbered([ROW] * rows, first=10_000 * number))
        for number, (name, rows) in enumerate({"a": 400, "b": 100, "c": 20, "d": 5}.items(), 1)
    }


def load(data, state=None, **options):
    loader = Loader(data, **{"seq_len": ROW, "global_batch_size": 10, "steps": 40} | options)
    if state:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def rows_read(loader, steps=None):
    """Each source's rows, told from the ids of the batches."""
    steps = range(len(loader)) if steps is None else steps
    firsts = np.concatenate([loader[step]["input_ids"][:, 0] for step in steps])
    return dict(Counter(" abcd"[each // 10_000] for each in firsts.tolist()))


def tokens_served(loader):
    served = Counter()
    for step in range(len(loader)):
        for piece in (piece for row in loader.trace(step) for piece in row):
            served[piece.source] += piece.length
    return served


def unimax_by_turns(limits, budget):
    """One row at a time, to the source that has given fewest and is not at its limit."""
    given = dict.fromkeys(limits, 0)
    for _ in range(budget):
        given[min((n for n in limits if given[n] < limits[n]), key=given.get)] += 1
    return given


@settings(max_examples=25)
@given(
    st.lists(st.integers(1, 60), min_size=1, max_size=6),
    st.sampled_from([1, 1.5, 4]),
    st.floats(0, 1),
)
def test_unimax_equals_filling_the_emptiest_source_first(tmp_path, sizes, cap, fill):
    sources = {f"s{n}": stored(tmp_path, numbered([ROW] * size)) for n, size in enumerate(sizes)}
    limits = {name: int(cap * size) for name, size in zip(sources, sizes, strict=True)}
    steps = max(round(fill * sum(limits.values())), 1)
    with warnings.catch_warnings(action="ignore"):  # of equal or unused sources
        loader = load(Mixture(sources, UniMax(cap)), global_batch_size=1, steps=steps)
    used = Counter(loader.trace(step)[0][0].source for step in range(steps))
    expected = unimax_by_turns(limits, steps)
    assert sorted(used[name] for name in sources) == sorted(expected.values())
    assert all(abs(used[name] - expected[name]) <= 1 for name in sources)
    assert all(used[name] <= limits[name] for name in sources)


def test_unimax_meets_a_hard_cap_exactly(caches):
    loader = load(Mixture(caches, UniMax(max_epochs=4), max_epochs=4))
    assert rows_read(loader) == {"a": 150, "b": 150, "c": 80, "d": 20}


def test_unimax_evens_out_tokens_and_not_rows(caches, tmp_path):
    short = stored(tmp_path, numbered([2] * 500))
    sources = {"a": caches["a"], "short": Source(short, packing="split"), "d": caches["d"]}
    served = tokens_served(load(Mixture(sources, UniMax(2)), steps=41))
    assert served == {"a": 80 * ROW, "short": 320 * 2, "d": 10 * ROW}


def test_a_run_that_unimax_cannot_fill_is_told_the_most(caches):
    with pytest.raises(TokenmillError, match="at most 4,200 tokens"):
        load(Mixture(caches, UniMax(1)), steps=53)
    with pytest.raises(TokenmillError, match="depend on the run's length"):
        load(Mixture(caches, UniMax(1)), steps=None, epochs=None)


def test_unimax_counts_what_earlier_stages_served(caches):
    first = Stage(Mixture({"c": caches["c"], "d": caches["d"]}, {"c": 2, "d": 1}), steps=3)
    second = Stage(Mixture(caches, UniMax(4), max_epochs=4), steps=37, seq_len=ROW)
    loader = load([first, second], steps=None)
    assert rows_read(loader, range(3, 40)) == {"a": 150, "b": 150, "c": 60, "d": 10}


def test_a_resume_keeps_the_weights_of_a_rule(caches):
    mixture = Mixture(caches, UniMax(4))
    loader = load(mixture)
    loader.seek(15)
    with pytest.raises(TokenmillError, match=r"pass over c, d more often.*later Stage"):
        load(mixture, loader.state_dict(), steps=80)
    staged = load([Stage(mixture, steps=40) for _ in "12"], loader.state_dict(), steps=None)
    assert max(each.epochs for each in staged.usage().values()) == 4
    shorter = load(mixture, loader.state_dict(), steps=30)
    for other in staged, shorter, pickle.loads(pickle.dumps(shorter)):
        assert all(listed(other[step]) == listed(loader[step]) for step in range(30))
    with pytest.raises(TokenmillError, match="End the stage at the saved step"):
        load(Mixture(caches, UniMax(3), allow_changes=True), loader.state_dict())
    with pytest.raises(TokenmillError, match="another mixture"):
        load(Mixture(caches, Temperature(3)), loader.state_dict())


def test_a_longer_run_is_refused_only_if_it_passes_a_limit(caches):
    roomy = Mixture(caches, UniMax(400))
    assert len(load(roomy, load(roomy).state_dict(), steps=80)) == 80
    inner = Source(Mixture({name: caches[name] for name in "cd"}), epochs=2)
    mixture = Mixture({"a": caches["a"], "small": inner})
    state = load(mixture).state_dict()
    assert len(load(mixture, state)) == 40
    with pytest.raises(TokenmillError, match="pass over small more often"):
        load(mixture, state, steps=80)


@pytest.mark.parametrize("temperature", [0.7, 1, 3.3])
def test_temperature_follows_a_power_of_the_sizes(caches, temperature):
    powers = np.array([400, 100, 20, 5]) ** (1 / temperature)
    read = rows_read(load(Mixture(caches, Temperature(temperature)), steps=200))
    assert [read[name] for name in "abcd"] == pytest.approx(2000 * powers / powers.sum(), abs=1.5)


def test_a_source_gives_its_epochs_and_the_others_share_the_rest(caches):
    sources = {"a": caches["a"], "b": caches["b"], "c": Source(caches["c"], epochs=2.5)}
    assert rows_read(load(Mixture(sources, {"a": 4, "b": 1}))) == {"a": 280, "b": 70, "c": 50}
    with pytest.raises(TokenmillError, match="'c' has epochs"):
        Mixture(sources, {"a": 4, "b": 1, "c": 1})
    with pytest.raises(TokenmillError, match="come to 400 tokens"):
        load(Mixture(sources), steps=4)
    with pytest.raises(TokenmillError, match="do not go with a schedule"):
        Mixture(sources, schedule={9: {"a": 1}})


def test_epochs_alone_decide_the_length(caches):
    mixture = Mixture({"b": Source(caches["b"], epochs=0.5), "c": Source(caches["c"], epochs=3)})
    assert rows_read(load(mixture, steps=None)) == {"b": 50, "c": 60}
    assert rows_read(load(mixture, steps=11)) == {"b": 50, "c": 60}
    with pytest.raises(TokenmillError, match="they fill 11 steps, not 40"):
        load(mixture)


def nested(caches, inner=None, outer=None, **options):
    web = Mixture({name: caches[name] for name in "abc"}, inner)
    return Mixture({"web": web, "code": caches["d"]}, outer, **options)


def test_a_mixture_inside_another_equals_the_flat_one(caches):
    loader = load(nested(caches, {"a": 2, "b": 1, "c": 1}, {"web": 0.8, "code": 0.2}))
    names = {"web/a": "a", "web/b": "b", "web/c": "c", "code": "d"}
    weights = {"web/a": 0.4, "web/b": 0.2, "web/c": 0.2, "code": 0.2}
    flat = load(Mixture({name: caches[key] for name, key in names.items()}, weights))
    assert all(listed(loader[step]) == listed(flat[step]) for step in range(40))
    assert loader.usage() == flat.usage() | {"web": (320, pytest.approx(320 / 520))}
    assert loader.counts("web").rows == 520


def test_unweighted_levels_make_one_pass(caches):
    loader = load(nested(caches), steps=None, global_batch_size=5)
    assert rows_read(loader) == {"a": 400, "b": 100, "c": 20, "d": 5}


def test_rules_hold_at_both_levels(caches):
    inside = load(nested(caches, UniMax(2), {"web": 0.8, "code": 0.2}))
    assert rows_read(inside) == {"a": 140, "b": 140, "c": 40, "d": 80}
    # Under even weights inside it, web is spent when its smallest source is.
    web = Mixture({"b": caches["b"], "c": caches["c"]}, {"b": 1, "c": 1})
    outside = load(Mixture({"web": web, "a": caches["a"]}, UniMax(2)))
    assert rows_read(outside) == {"a": 320, "b": 40, "c": 40}
    with pytest.raises(TokenmillError, match=r"web/b 1\.07 times.*web/c 5\.3"):
        load(nested(caches, dict.fromkeys("abc", 1), {"web": 4, "code": 1}, max_epochs={"web": 1}))


def test_schedules_hold_at_both_levels(caches):
    web = Mixture({name: caches[name] for name in "ab"}, {"a": 1, "b": 0}, schedule={10: {"b": 1}})
    both = {"web": web, "code": caches["d"]}
    loader = load(Mixture(both, {"web": 1, "code": 1}, schedule={30: {"web": 1}}))
    assert rows_read(loader, range(10)) == {"a": 50, "d": 50}
    assert rows_read(loader, range(10, 30)) == {"b": 100, "d": 100}
    assert rows_read(loader, range(30, 40)) == {"b": 100}


def test_the_outer_name_serves_find_exclude_and_packing(caches, tmp_path):
    web = stored(tmp_path, numbered(varied(30)))
    halves = Mixture({"even": web.select(range(0, 30, 2)), "odd": web.select(range(1, 30, 2))})
    mixture = Mixture({"web": Source(halves, packing="split"), "code": caches["d"]})
    loader = load(mixture, transforms=[Exclude([3, 4], source="web")])
    places = [
        (step, number, piece)
        for step in range(40)
        for number, row in enumerate(loader.trace(step))
        for piece in row
    ]
    assert max(Counter(place[:2] for place in places).values()) == 1
    gone = {piece[:2] for _, _, piece in places if piece.excluded}
    assert gone == {("web/odd", 3), ("web/even", 4)}
    uses = [(step, row) for step, row, piece in places if piece[:2] == ("web/odd", 7)]
    assert loader.find(7, source="web") == loader.find(7, source="web/odd") == uses != []


def test_losses_are_given_at_both_levels(caches):
    loader = load(nested(caches, Temperature(9), {"web": 1, "code": 1}), extras=["source_ids"])
    losses, values = SourceLosses(loader), []
    for batch in loader:
        loss = np.where(batch["labels"] > 0, batch["labels"] // 10_000, 0)
        losses.add(loss.astype(float), batch)
        values += loss[(loss > 0) & (loss < 4)].tolist()
    found = losses.compute()
    assert (found["web/b"].loss, found["code"].loss) == (2, 4)
    assert (found["web"].loss, found["web"].tokens) == (pytest.approx(np.mean(values)), len(values))


def test_names_and_changes_that_are_ambiguous_are_refused(caches):
    with pytest.raises(TokenmillError, match="Two sources have the name 'web/a'"):
        Mixture({"web": Mixture({"a": caches["a"]}), "web/a": caches["b"]})
    with pytest.raises(TokenmillError, match="outermost"):
        Mixture({"web": Mixture({"a": caches["a"]}, allow_changes=True)})
    with pytest.raises(TokenmillError, match="goes inside a Mixture"):
        load(Source(caches["a"], epochs=2))


def test_a_recipe_says_all_of_it_and_plan_shows_both_levels(caches, tmp_path):
    for name, cache in caches.items():
        copy_cache(cache, tmp_path / name)
    recipe = tmp_path / "run.toml"
    recipe.write_text(
        """
        seq_len = 8
        global_batch_size = 10
        steps = 40
        [sources]
        code = {path = "d", epochs = 16}
        [sources.web]
        sources = {a = "a", b = "b", c = "c"}
        weights = {name = "unimax", max_epochs = 2}
        """
    )
    loader = load_recipe(recipe)
    assert rows_read(loader) == {"a": 140, "b": 140, "c": 40, "d": 80}
    rows = [line.split() for line in run("plan", recipe).stdout.splitlines()]
    assert ["web", "520", "4,160", "80.0%", "0.615"] in rows
    assert ["web/c", "20", "160", "10.0%", "12.5%", "2.000"] in rows
    run("report", recipe, "--out", tmp_path / "report.html")
    assert "12.5%" in (tmp_path / "report.html").read_text()
    loader.seek(5)
    (tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    shown = run("show", recipe, "--state", tmp_path / "state.json", "--step", 4, "--ids").stdout
    assert all(str(first) in shown for first in loader[4]["input_ids"][:, 0])


def test_unimax_evens_out_tokens_in_what_an_earlier_stage_left(tmp_path):
    lengths = {"short": varied(600, longest=12), "long": varied(150, longest=60, seed=1)}
    sources = {name: stored(tmp_path, numbered(each)) for name, each in lengths.items()}
    mixture = Mixture(sources, UniMax(4))
    stages = [Stage(mixture, steps=60), Stage(mixture, steps=45, seq_len=32, packing="split")]
    loader, served = load(stages, steps=None), Counter()
    for piece in (piece for step in range(60, 105) for row in loader.trace(step) for piece in row):
        served[piece.source] += piece.length
    assert served["short"] == pytest.approx(served["long"], rel=0.05)
