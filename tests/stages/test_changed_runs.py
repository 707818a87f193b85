"""Stages that read several caches, and stages that are changed on resuming."""

import json
import pickle

import pytest
from support.caches import cache_of
from support.rows import listed, numbered, varied
from support.seeing import command

import tokenmill
from tokenmill import Exclude, Loader, Mixture, Ramp, Stage, TokenmillError

SHAPE = {"seq_len": 16, "global_batch_size": 4}
HEAD = "seq_len = 16\nglobal_batch_size = 4\n"


@pytest.fixture
def web(tmp_path):
    return cache_of(tmp_path / "web", numbered(varied(60, 40)), pad_id=0)


def state_at(loader, step):
    loader.seek(step)
    return json.loads(json.dumps(loader.state_dict()))


def uses_in(loader, steps, document):
    rows = ((step, *each) for step in steps for each in enumerate(loader.trace(step)))
    return [(step, n) for step, n, row in rows if any(p.document == document for p in row)]


def test_find_keeps_the_documents_of_two_caches_apart(web, tmp_path):
    code = cache_of(tmp_path / "code", numbered(varied(20), first=30_000), pad_id=0)
    stages = [Stage(web, steps=30), Stage(code, steps=10), Stage(Mixture({"web": web}), steps=30)]
    loader = Loader(stages, **SHAPE)
    assert loader.find(3, source=code) == uses_in(loader, range(30, 40), 3) != []
    assert loader.find(3, source=web) == uses_in(loader, [*range(30), *range(40, 70)], 3)
    with pytest.raises(TokenmillError, match="several under one name"):
        loader.find(3)
    recipe = tmp_path / "run.toml"
    recipe.write_text(HEAD + 'stages = [{data = "web", steps = 30}, {data = "code", steps = 10}]')
    count = len(uses_in(loader, range(30), 3))
    assert f"uses it in {count} row" in command("show", recipe, "--document", 3)


def test_a_stage_with_a_ramp_can_be_cut_short(web):
    options = {"seq_len": 16, "global_batch_size": Ramp(size=8, increment=2, share=0.5)}
    plain = Loader(web, steps=40, **options)
    stages = [Stage(web, steps=12), Stage(web, steps=3, seq_len=32, global_batch_size=2)]
    branch, later = Loader(stages, **options), Loader(stages, **options)
    branch.load_state_dict(state_at(plain, 12))
    later.load_state_dict(state_at(branch, 13))
    assert [listed(later[n]) for n in range(12)] == [listed(plain[n]) for n in range(12)]
    assert listed(later[14]) == listed(branch[14])
    other = Loader(stages, seq_len=16, global_batch_size=Ramp(size=9, increment=3, share=0.5))
    with pytest.raises(TokenmillError, match="global_batch_size"):
        other.load_state_dict(state_at(plain, 12))


@pytest.mark.filterwarnings("ignore:The run never uses")
def test_a_second_name_for_a_cache_does_not_move_the_first(web):
    def load(weights, state=None):
        mixture = Mixture(dict.fromkeys(weights, web), weights, allow_changes=True)
        loader = Loader([Stage(web, steps=3), Stage(mixture, steps=8)], **SHAPE)
        if state:
            loader.load_state_dict(state)
        return loader

    first = load({"web": 1})
    second = load({"added": 0, "web": 1}, state_at(first, 6))
    third = pickle.loads(pickle.dumps(load({"added": 0, "web": 1}, state_at(second, 8))))
    for loader in (second, third):
        assert [listed(loader[n]) for n in range(11)] == [listed(first[n]) for n in range(11)]
    with pytest.raises(TokenmillError, match="Without the source 'a'"):
        load({"b": 1}, state_at(load({"a": 1, "b": 1}), 6))


def test_renaming_a_source_does_not_end_its_exclusion(web):
    def load(name, *transforms):
        mixture = Mixture({name: web}, allow_changes=True)
        return Loader(mixture, steps=9, transforms=transforms, **SHAPE)

    state = state_at(load("old", Exclude([3])), 4)
    with pytest.raises(TokenmillError, match="'new' reads the cache of 'old'"):
        load("new").load_state_dict(state)


def test_a_recipes_cap_holds_for_a_stage_with_its_own_sources(web, tmp_path):
    recipe = tmp_path / "run.toml"
    recipe.write_text(HEAD + 'max_epochs = 1\nstages = [{steps = 900, sources = {web = "web"}}]')
    with pytest.raises(TokenmillError, match="would pass over web"):
        tokenmill.load_recipe(recipe)


@pytest.mark.parametrize("documents", [[[1], 2], {"where": "tokens > 3"}])
def test_documents_that_are_no_list_are_refused(documents):
    with pytest.raises(TokenmillError, match="Exclude takes"):
        Exclude(documents)


def test_a_plan_counts_each_stages_cache_on_its_own(web, tmp_path):
    cache_of(tmp_path / "code", numbered([16] * 80, first=30_000), pad_id=0)
    recipe, state = tmp_path / "run.toml", tmp_path / "state.json"
    recipe.write_text(HEAD + 'stages = [{data = "web", steps = 3}, {data = "code", steps = 10}]')
    state.write_text(json.dumps(state_at(tokenmill.load_recipe(recipe), 8)))
    plan = json.loads(command("plan", recipe, "--state", state, "--json"))
    rows = {name: each["run"]["rows"] for name, each in plan["sources"].items()}
    assert rows == {"web": 12, "code": 40} and plan["sources"]["code"]["epochs"] == 0.5
    assert plan["before_saved_step"]["code"] == {"epochs": 0.25, "tokens": 320}


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ("[stages.anneal]\nsteps = 3", "double brackets"),
        ("stages = [{steps = 3}, {weights = {web = -1}}]", "In stage 2 of 2: weights needs"),
        ("stages = [{steps = 3}, {weights = {}}]", "In stage 2 of 2: weights must"),
    ],
)
def test_a_wrong_stage_in_a_recipe_is_named(web, tmp_path, stages, message):
    (tmp_path / "run.toml").write_text(HEAD + 'sources = {web = "web"}\n' + stages)
    with pytest.raises(TokenmillError, match=message):
        tokenmill.load_recipe(tmp_path / "run.toml")


@pytest.mark.parametrize("first_steps", [1, 2, 5])
def test_a_later_stage_with_epochs_can_be_cut_short(web, tmp_path, first_steps):
    caches = {"web": web, "code": cache_of(tmp_path / "code", numbered(varied(40), first=30_000))}
    first = Stage(Mixture(caches, {"web": 5, "code": 2}), steps=first_steps)
    plain = Loader([first, Stage(Mixture(caches), epochs=1)], **SHAPE)
    stages = [first, Stage(Mixture(caches), steps=9), Stage(Mixture(caches), epochs=1)]
    branch, later = Loader(stages, **SHAPE), Loader(stages, **SHAPE, drop_last=False)
    branch.load_state_dict(state_at(plain, cut := first_steps + 9))
    later.load_state_dict(state_at(branch, cut + 1))
    later = pickle.loads(pickle.dumps(later))
    assert [later.trace(n) for n in range(cut)] == [plain.trace(n) for n in range(cut)]
    rows = [row for step in range(len(later)) for row in later.trace(step)]
    served = [(p.source, p.document, p.start) for row in rows for p in row]
    assert len(served) == len(set(served))
    assert sum(p.length for row in rows for p in row) == web.num_tokens + caches["code"].num_tokens


def test_a_later_stage_cannot_take_up_epochs_halfway(web):
    def load(**length):
        return Loader([Stage(web, steps=2), Stage(Mixture({"web": web}), **length)], **SHAPE)

    with pytest.raises(TokenmillError, match="halfway"):
        load(epochs=1).load_state_dict(state_at(load(steps=9), 4))


def test_stages_that_end_documents_with_different_tokens_get_a_warning(tmp_path):
    one, other = (cache_of(tmp_path / str(n), [[7] * 63 + [n]] * 4, after=(n,)) for n in (1, 2))
    with pytest.warns(tokenmill.TokenmillWarning, match="stage 1 with 1, stage 2 with 2"):
        Loader([Stage(one, steps=2), Stage(other, steps=2)], **SHAPE)[0]
    with pytest.warns(tokenmill.TokenmillWarning, match="'a' with 1, 'b' with 2") as caught:
        Loader([Stage(one, steps=1), Stage(Mixture({"a": one, "b": other}), steps=2)], **SHAPE)[0]
    assert len(caught) == 1
