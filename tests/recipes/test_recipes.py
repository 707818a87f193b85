import dataclasses
import inspect
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.caches import sentences
from support.seeing import recipe, text_cache

import tokenmill
from tokenmill import Loader, Mixture, TokenmillError, load_recipe
from tokenmill.load.choices import CHOICES
from tokenmill.load.config import LoaderSettings

BASE = {"seq_len": 32, "global_batch_size": 4}
LONE = 'data = "web"\nseq_len = 32\nglobal_batch_size = 4\n'
MIXED = 'seq_len = 32\nglobal_batch_size = 4\nsteps = 5\n[sources]\nweb = "web"\n'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    for seed, name in enumerate(["web", "code"]):
        options = {"add_bos": True, "line_ends": True, "validation_fraction": 0.3}
        text_cache(folder / name, {"a.jsonl": sentences(40, seed)}, **options)
    return folder


def assert_same(ours, theirs):
    assert repr(ours).partition(">: ")[2] == repr(theirs).partition(">: ")[2]
    assert ours.state_dict() == theirs.state_dict()
    for step in range(6):
        np.testing.assert_equal(ours[step], theirs[step])


@pytest.mark.parametrize(
    ("keys", "keywords"),
    [
        ({}, {}),
        ({"layout": "shifted", "seed": 7, "epochs": 3, "drop_last": False},) * 2,
        ({"position_offset": 2, "shuffle": False, "steps": 9, "split": "validation"},) * 2,
        ({"epochs": math.inf}, {"epochs": None}),
        (
            {"global_batch_size": {0: 2, 3: 6, "1_000": 8}},
            {"global_batch_size": {0: 2, 3: 6, 1000: 8}},
        ),
        *(({"packing": name},) * 2 for name in ("best_fit", "split", "truncate")),
        (
            {"packing": {"name": "concat", "drop_cls": True}},
            {"packing": tokenmill.Concat(drop_cls=True)},
        ),
        (
            {"packing": {"name": "best_fit", "max_pieces": 2}},
            {"packing": tokenmill.BestFit(max_pieces=2)},
        ),
        ({"packing": {"name": "windows", "stride": 8}}, {"packing": tokenmill.Windows(stride=8)}),
        (
            {
                "packing": {"name": "sentence_pairs", "single_probability": 1},
                "objective": "masked_lm",
            },
            {
                "packing": tokenmill.SentencePairs(single_probability=1.0),
                "objective": tokenmill.MaskedLM(),
            },
        ),
        (
            {"objective": {"name": "masked_lm", "probability": 0.4, "whole_words": True}},
            {"objective": tokenmill.MaskedLM(probability=0.4, whole_words=True)},
        ),
        (
            {"objective": {"name": "causal_lm", "isolate_documents": False}},
            {"objective": tokenmill.CausalLM(isolate_documents=False)},
        ),
        ({"shuffle": {"block_tokens": 64}}, {"shuffle": tokenmill.BlockShuffle(block_tokens=64)}),
    ],
)
def test_a_recipe_gives_the_loader_that_python_would(folder, keys, keywords):
    path = recipe(folder / "run.toml", data="web", **BASE | keys)
    assert_same(load_recipe(path), Loader(folder / "web", **BASE | keywords))


def test_a_mixture_with_a_schedule_and_a_split(folder):
    options = {"weights": {"a.b": 3, "code": 1}, "schedule": {3: {"code": 1}}, "max_epochs": 9.5}
    sources = {"a.b": "web", "code": {"path": "code", "split": "validation"}}
    path = recipe(folder / "run.toml", **BASE, steps=8, sources=sources, **options)
    caches = {"a.b": folder / "web", "code": tokenmill.open_cache(folder / "code", "validation")}
    assert_same(load_recipe(path), Loader(Mixture(caches, **options), **BASE, steps=8))

    state = load_recipe(path).state_dict()
    changed = {**BASE, "steps": 8, "sources": sources}
    with pytest.raises(TokenmillError, match="another mixture"):
        load_recipe(recipe(path, **changed)).load_state_dict(state)
    load_recipe(recipe(path, **changed, allow_changes=True)).load_state_dict(state)
    with pytest.raises(TokenmillError, match="would pass over code"):
        load_recipe(recipe(path, **changed, max_epochs={"code": 0.01}))


def test_a_recipe_moves_with_its_caches_and_is_read_from_anywhere(folder, tmp_path, monkeypatch):
    shutil.copytree(folder / "web", tmp_path / "old/caches/web")
    (tmp_path / "old/runs").mkdir()
    keys = {**BASE, "packing": "best_fit"}
    recipe(tmp_path / "old/runs/a.toml", data="../caches/web", index_dir="indexes", **keys)
    (tmp_path / "old").rename(tmp_path / "new")
    monkeypatch.chdir(tmp_path)
    assert_same(load_recipe("new/runs/a.toml"), Loader(folder / "web", **keys))
    assert list(tmp_path.glob("new/runs/indexes/*/best-fit-*"))


def test_ranks_come_from_the_caller_or_the_environment(folder, monkeypatch):
    path = recipe(folder / "run.toml", data="web", **BASE)
    whole = load_recipe(path)[0]["input_ids"]
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    np.testing.assert_equal(load_recipe(path)[0]["input_ids"], whole[3:])
    np.testing.assert_equal(load_recipe(path, rank=1, world_size=2)[0]["input_ids"], whole[2:])


def test_a_recipe_as_windows_saves_it(folder):
    (folder / "RUN.TOML").write_bytes(f"# río\n\n{LONE}".replace("\n", "\r\n").encode("utf-8-sig"))
    assert_same(load_recipe(folder / "RUN.TOML"), Loader(folder / "web", **BASE))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LONE + "sead = 1", "no key 'sead'. Did you mean 'seed'?"),
        (LONE + "DROP-LAST = true", "Did you mean 'drop_last'?"),
        (LONE + "batch_size = 1", "Did you mean 'global_batch_size'?"),
        (LONE + "zzz = 1", "The choices are: data, seq_len"),
        (LONE + 'packing = "best-fit"', "Did you mean 'best_fit'?"),
        (LONE + 'objective = "MaskedLM"', "Did you mean 'masked_lm'?"),
        (LONE + 'packing = "windows"', "needs stride"),
        (LONE + "packing = {stride = 3}", "needs a name"),
        (LONE + "packing = [1]", "There is no packing [1]"),
        (
            LONE + 'packing = {name = "windows", strid = 3}',
            "'packing.strid'. Did you mean 'stride'?",
        ),
        (LONE + "shuffle = {lane = 3}", "Did you mean 'lanes'?"),
        (LONE + 'drop_last = "false"', "drop_last has the wrong type. Expected bool, got str"),
        (LONE + 'shuffle = "no"', "shuffle has the wrong type"),
        (
            LONE + 'objective = {name = "masked_lm", whole_words = "no"}',
            "whole_words has the wrong",
        ),
        (LONE + "epochs = 1.5", "epochs has the wrong type"),
        (LONE + "seed = -1", "at least 0"),
        (LONE + "rank = 1", "Pass it to load_recipe"),
        (LONE + "weights = {web = 1}", "weights goes with a [sources] table"),
        (LONE + '[packing]\nname = "split"\nsteps = 3', "Move it above the first table"),
        (LONE.replace("= 4", "= {0 = 4, soon = 8}"), "'soon' is not one"),
        (LONE.replace("= 4", "= {0 = 4, 10 = 8, 1_0 = 2}"), "each given once"),
        (LONE.replace("seq_len = 32", ""), "seq_len is missing"),
        (LONE.replace('"web"', '"gone"'), "There is no cache at"),
        (LONE.replace('"web"', "3"), "data must be a path"),
        ("seq_len = 32", "either data"),
        ("seq_len = 32\n[sources]", "[sources] is empty"),
        (MIXED + "seed = 3", "Move it above the first table"),
        (MIXED + "[weights]\nweb = 1\nseed = 3", "Move it above the first table"),
        (MIXED + '[weights]\nweb = 1\nlayout = "varlen"', "Move it above the first table"),
        (MIXED + "[weights]\nwbe = 1", "Did you mean 'web'?"),
        (MIXED + "[weights]\nweb = true", "weights.web has the wrong type"),
        (MIXED + 'code = "code"\n[weights]\nweb = 1\ncode = ""', "weights.code has the wrong"),
        (LONE + "epochs = 1\nsteps = 9", "Give one of them"),
        (MIXED + "[schedule]\n3 = {wbe = 1}", "'schedule.3.wbe'. Did you mean 'web'?"),
        (MIXED + 'code.py = "code"', "needs quotes"),
        (MIXED + 'code = {path = "code", spilt = "x"}', "Did you mean 'split'?"),
        (MIXED.replace("steps = 5", "weights = {web = 1}"), "Give the run steps=N"),
        (LONE + "seed = ", "line 4"),
        (LONE.encode("utf-16"), "saved as UTF-8"),
        ("a = " + "[" * 5000, "this is not"),
        ("#" * 2**22 + "\n", "larger than 4 MiB"),
    ],
    ids=lambda value: repr(value[-24:]),
)
def test_a_mistake_is_named_with_its_file(folder, text, message):
    path = folder / "wrong.toml"
    path.write_bytes(text if isinstance(text, bytes) else f"{text}\n".encode())
    with pytest.raises(TokenmillError, match=rf"wrong\.toml: .*{re.escape(message)}"):
        load_recipe(path)


def test_a_missing_recipe(folder):
    with pytest.raises(TokenmillError, match=r"gone\.toml: .*No such file"):
        load_recipe(folder / "gone.toml")


def test_a_recipe_takes_every_keyword_of_a_loader_a_mixture_and_a_stage(folder):
    def keywords(function):
        return inspect.signature(function).parameters.keys() - {"rank", "world_size"}

    def keys(text):
        (folder / "run.toml").write_text(text)
        with pytest.raises(TokenmillError, match="The choices are") as raised:
            load_recipe(folder / "run.toml")
        return set(re.findall(r"\w+", str(raised.value).partition("choices are:")[2]))

    assert keywords(Loader) | keywords(Mixture) <= keys("zzz = 1")
    assert keywords(tokenmill.Stage) | keywords(Mixture) <= keys("[[stages]]\nzzz = 1")
    assert keywords(tokenmill.open_cache) <= keys("sources.a = {path = 'a', zzz = 1}")


def test_a_recipes_defaults_are_the_loaders():
    parameters = inspect.signature(Loader).parameters
    for field in dataclasses.fields(LoaderSettings)[1:]:
        assert field.default == parameters[field.name].default


def test_the_manual_names_every_key():
    manual = (Path(__file__).parents[2] / "docs/reference/recipe-keys.md").read_text()
    keys = {*inspect.signature(Loader).parameters, *inspect.signature(Mixture).parameters}
    for name, kind in {
        **CHOICES["packing"],
        **CHOICES["objective"],
        "shuffle": tokenmill.BlockShuffle,
    }.items():
        keys |= {name, *(field.name for field in dataclasses.fields(kind))}
    assert not [key for key in keys if f"`{key}`" not in manual]
