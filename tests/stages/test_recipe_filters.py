"""A recipe's filters and exclusions hold under its stages and a command's flags."""

import json

import pytest
from support.caches import cache_of
from support.rows import numbered, varied
from support.seeing import command

import tokenmill

LENGTHS = varied(90, 40)
HEAD = 'data = "web"\nseq_len = 16\nglobal_batch_size = 1\n'
# Each key, as a recipe and as a stage have it, and the documents that both leave.
FILTERS = {
    "where": ('"document % 3 > 0"', '"tokens > 20"', lambda n: n % 3 and LENGTHS[n] > 20),
    "without": ('"document % 3 = 0"', '"tokens <= 20"', lambda n: n % 3 and LENGTHS[n] > 20),
    "select": ("[1, 2, 3, 4]", "[3, 4, 5]", lambda n: n in (3, 4)),
}


@pytest.fixture
def recipe(tmp_path):
    cache_of(tmp_path / "web", numbered(LENGTHS), pad_id=0)
    return tmp_path / "run.toml"


@pytest.mark.parametrize("own_data", ["", 'data = "web"'])
@pytest.mark.parametrize("key", FILTERS)
def test_a_stages_filter_adds_to_the_recipes(recipe, key, own_data):
    outer, inner, keeps = FILTERS[key]
    recipe.write_text(f"{HEAD}{key} = {outer}\n[[stages]]\n{key} = {inner}\n{own_data}")
    loader = tokenmill.load_recipe(recipe)
    read = {p.document for step in range(len(loader)) for row in loader.trace(step) for p in row}
    assert read == set(filter(keeps, range(90)))


def test_flags_add_to_them_and_the_plan_gives_the_whole_condition(recipe):
    exclusion = 'transforms = [{name = "exclude", documents = [1]}]'
    stage = '[[stages]]\nwhere = "tokens > 20"'
    recipe.write_text(f'{HEAD}{exclusion}\nwhere = "document % 3 > 0"\n{stage}')
    flags = "--where", "document < 50", "--transforms", '["goldfish"]'
    kept = [LENGTHS[n] for n in range(50) if n % 3 and LENGTHS[n] > 20]
    plan = json.loads(command("plan", recipe, *flags, "--json"))
    (source,) = plan["sources"].values()
    assert (source["documents"], source["stored_tokens"]) == (len(kept), sum(kept))
    assert len(plan["exclusions"]) == 1
    assert (
        "where('document % 3 > 0').where('document < 50').where('tokens > 20'): "
        f"{len(kept)} documents of the cache's 90, with {sum(kept)} tokens"
    ) in command("plan", recipe, *flags)


def test_a_cap_by_source_holds_for_a_stage_with_its_own_sources(recipe):
    recipe.write_text(
        'seq_len = 16\nglobal_batch_size = 4\nsources = {a = "web", b = "web"}\n'
        'max_epochs = {a = 1, b = 1}\nstages = [{steps = 900, sources = {a = "web"}}]'
    )
    with pytest.raises(tokenmill.TokenmillError, match="would pass over a"):
        tokenmill.load_recipe(recipe)


def test_every_where_flag_holds(recipe, tmp_path):
    recipe.write_text(HEAD)
    flags = "--where", "document < 9 OR document > 80", "--where", "document % 2 = 0"
    (source,) = json.loads(command("plan", recipe, *flags, "--json"))["sources"].values()
    command("copy", tmp_path / "web", "--out", tmp_path / "kept", *flags)
    assert source["documents"] == len(tokenmill.open_cache(tmp_path / "kept")) == 9


def test_a_cap_is_not_dropped_for_a_stage_with_data(recipe):
    recipe.write_text(f"{HEAD}max_epochs = 1\nstages = [{{steps = 900, data = 'web'}}]")
    with pytest.raises(tokenmill.TokenmillError, match="max_epochs caps only sources"):
        tokenmill.load_recipe(recipe)


def test_a_sample_is_not_silently_nested_in_one_that_is_left_out(recipe):
    recipe.write_text(f"{HEAD}sample = 0.4\nwithout = {{sample = 0.3}}")
    with pytest.raises(tokenmill.TokenmillError, match="both have no seed"):
        tokenmill.load_recipe(recipe)
    recipe.write_text(f"{HEAD}sample = {{fraction = 0.4, seed = 1}}\nwithout = {{sample = 0.3}}")
    web = tokenmill.open_cache(recipe.parent / "web")
    independent = web.sample(0.4, seed=1).without(web.sample(0.3))
    assert tokenmill.load_recipe(recipe).counts().tokens == independent.num_tokens


def test_the_recipes_schedule_does_not_replace_a_stages_weights(recipe):
    head = 'seq_len = 16\nglobal_batch_size = 1\nsources = {a = "web", b = "other"}\n'
    cache_of(recipe.parent / "other", numbered(LENGTHS[:50]), pad_id=0)
    schedule, stage = "schedule = {2 = {b = 1}}\n", "[[stages]]\nsteps = 4\nweights = {a = 1}\n"
    recipe.write_text(head + schedule + stage)
    with pytest.raises(tokenmill.TokenmillError, match="Move the schedule into the stages"):
        tokenmill.load_recipe(recipe)
    recipe.write_text(head + stage + schedule)
    loader = tokenmill.load_recipe(recipe)
    assert [loader.trace(step)[0][0].source for step in range(4)] == ["a", "a", "b", "b"]
