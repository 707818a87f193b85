"""Overrides, `extends`, named views, lists of documents, and the recipe in a checkpoint."""

import json
import shutil
import tomllib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.caches import sentences
from support.commands import run
from support.rows import listed

import tokenmill
from tokenmill import BestFit, Loader, Mixture, Stage, TokenmillError, UniMax, load_recipe
from tokenmill.integrations.torch import dataloader

BASE = """
seq_len = 32
global_batch_size = 4
steps = 12
packing = "best_fit"
[sources]
web = "caches/web"
"code.py" = {path = "caches/code", where = "score > 0"}
[weights]
web = 0.7
"code.py" = 0.3
"""
SHAPE = {"seq_len": 32, "global_batch_size": 4, "steps": 12, "packing": "best_fit"}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    for seed, name in enumerate(("web", "code")):
        records = [{"text": t, "score": n % 5} for n, t in enumerate(sentences(60, seed))]
        tokenmill.build(records, folder / "caches" / name, tokenizer="bytes", fields="score")
    (folder / "run.toml").write_text(BASE)
    return folder


@pytest.fixture
def web(project):
    return tokenmill.open_cache(project / "caches/web")


@pytest.fixture
def code(project):
    return tokenmill.open_cache(project / "caches/code").where("score > 0")


def same(loader, other):
    return len(loader) == len(other) and all(
        listed(loader[step]) == listed(other[step]) for step in range(len(loader))
    )


def recipe(project, text, name="variant.toml"):
    (path := project / name).parent.mkdir(exist_ok=True)
    path.write_text(text)
    return path


def test_overrides_change_any_key(project, web, code):
    overrides = {
        "weights.web": np.float64(0.2),
        "weights.code.py": 0.8,
        "sources.web.where": "score < 3",
        'sources."code.py".where': None,
        "packing.max_pieces": 2,
        "tokens": 640,
    }
    sources = {"web": web.where("score < 3"), "code.py": project / "caches/code"}
    expected = Loader(
        Mixture(sources, {"web": 0.2, "code.py": 0.8}),
        **SHAPE | {"steps": 5, "packing": BestFit(max_pieces=2)},
    )
    assert same(load_recipe(project / "run.toml", overrides=overrides), expected)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"weights.wbe": 1}, "Did you mean 'web'"),
        ({"seq_length": 1}, "Did you mean 'seq_len'"),
        ({"seed": None}, "no key 'seed' to remove"),
        ({"steps.first": 1}, "steps is not a table"),
        ({"sources.news.where": "true"}, "either a path or sources"),
        ({"weights": UniMax(2)}, "as a recipe would"),
        ({"stages": [{"steps": 1}], "stages.0.steps": 2}, "counted from 1"),
    ],
)
def test_an_override_that_would_do_nothing_is_refused(project, overrides, message):
    with pytest.raises(TokenmillError, match=message):
        load_recipe(project / "run.toml", overrides=overrides)


def test_what_is_planned_with_set_is_what_an_adapter_trains(project):
    from tokenmill.integrations.megatron import dataloader as megatron_dataloader

    flags = ["--set", "weights.web=0.1", "--set", "steps=20", "--set", "sources.web.where=score=1"]
    plan = json.loads(run("plan", project / "run.toml", *flags, "--json").stdout)
    usage = megatron_dataloader(f"{project / 'run.toml'} {' '.join(flags)}").loader.usage()
    assert {name: each["run"]["rows"] for name, each in plan["sources"].items()} == {
        name: each.rows for name, each in usage.items()
    }
    assert (plan["steps"], plan["sources"]["web"]["documents"]) == (20, 12)


def test_a_recipe_extends_one_in_another_folder(project, web, code):
    child = recipe(
        project,
        """
        extends = "../run.toml"
        tokens = 1280
        packing = {name = "windows", stride = 16}
        sources.web.sample = 0.5
        sources.more = "../caches/code"
        weights.more = 1
        """,
        "sweep/child.toml",
    )
    sources = {"web": web.sample(0.5), "code.py": code, "more": project / "caches/code"}
    mixture = Mixture(sources, {"web": 0.7, "code.py": 0.3, "more": 1})
    expected = Loader(mixture, **SHAPE | {"steps": 10, "packing": tokenmill.Windows(stride=16)})
    assert same(load_recipe(child), expected)
    with pytest.raises(TokenmillError, match="extends itself"):
        load_recipe(recipe(project, 'extends = "variant.toml"'))


def test_a_rule_replaces_the_weights_that_it_extends(project, web, code):
    child = recipe(project, 'extends = "run.toml"\nweights = {name = "unimax", max_epochs = 2}')
    expected = Loader(Mixture({"web": web, "code.py": code}, UniMax(2)), **SHAPE)
    assert same(load_recipe(child), expected)


def test_a_named_view_serves_sources_and_stages(project, web, code):
    path = recipe(
        project,
        """
        seq_len = 32
        global_batch_size = 4
        [views.good]
        where = "score >= 2"
        [views.best]
        view = "good"
        without = "score = 2"
        [[stages]]
        steps = 3
        sources.a = {path = "caches/web", view = "good"}
        sources.b = {path = "caches/code", view = "best"}
        [[stages]]
        steps = 3
        data = "caches/web"
        without = {view = "good"}
        """,
    )
    first = Mixture({"a": web.where("score >= 2"), "b": code.where("score > 2")})
    stages = [Stage(first, steps=3), Stage(web.where("score < 2"), steps=3)]
    assert same(load_recipe(path), Loader(stages, seq_len=32, global_batch_size=4))
    with pytest.raises(TokenmillError, match="Did you mean 'good'"):
        load_recipe(path, overrides={"stages.1.sources.a.view": "godo"})


NUMBERS = [3, 17, 40, 41]
LISTS = {
    "plain": b"3\n17\n40\n41",
    "windows": "3\r\n\r\n17\r\n 40 \r\n41\r\n".encode("utf-8-sig"),
    "utf-16": "3\r\n17\r\n40\r\n41\r\n".encode("utf-16"),
    "json": b"[3, 17,\n 40, 41]",
    "csv": b'Chosen in May\n\nnote,Document\n"a, b",3\nc,17.0\n,,\nd,40\ne,"41"\n',
    "semicolons": b"document;score\r3;0,5\r17;1\r40;2\r41;3\r",
}


def selected(project, name):
    keys = f'data = "caches/web"\nseq_len = 8\nglobal_batch_size = 1\nselect = "{name}"'
    loader = load_recipe(recipe(project, keys))
    return sorted(
        {piece.document for step in range(len(loader)) for piece in loader.trace(step)[0]}
    )


@pytest.mark.parametrize("form", [*LISTS, "parquet", "npy"])
def test_documents_are_listed_in_a_file(project, form):
    with (project / "list").open("wb") as file:
        if form == "parquet":
            pq.write_table(pa.table({"document": NUMBERS}), file)
        elif form == "npy":
            np.save(file, NUMBERS)
        else:
            file.write(LISTS[form])
    assert selected(project, "list") == NUMBERS


@pytest.mark.parametrize(
    "text", ["3,17\n40,41\n", "1,024\n", "3\n1.5\n", "", "[true]", "source,document\na,1\nb,2\n"]
)
def test_an_ambiguous_list_is_refused(project, text):
    (project / "list").write_text(text)
    with pytest.raises(TokenmillError, match=r"list|several sources"):
        selected(project, "list")


def test_a_checkpoint_needs_only_the_caches(project, tmp_path):
    (tmp_path / "ids.txt").write_text("\n".join(map(str, range(30))))
    path = tmp_path / "gone.toml"
    path.write_text(
        f"extends = {json.dumps(str(project / 'run.toml'))}\nsources.web.select = 'ids.txt'\n"
        "storage_options = {secret = 'hunter2'}"
    )
    loader = load_recipe(path, overrides={"weights.web": 0.1, "seed": 7})
    data = dataloader(loader, check_isolation=False)
    data.seek(6)
    checkpoint = tmp_path / "checkpoint"
    checkpoint.mkdir()
    (checkpoint / "tokenmill_state.json").write_text(saved := json.dumps(data.state_dict()))
    flags = ["--set", "weights.web=0.1", "--set", "seed=7"]
    commands = [["show", "--step", 5], ["plan", "--json"], ["search", "the", "--json"]]
    state = ["--state", checkpoint / "tokenmill_state.json"]
    expected = [run(name, path, *rest, *flags, *state).stdout for name, *rest in commands]
    path.unlink()
    (tmp_path / "ids.txt").unlink()

    assert [run(name, checkpoint, *rest).stdout for name, *rest in commands] == expected
    assert "hunter2" not in saved and tomllib.loads(loader.recipe)["seed"] == 7
    assert same(load_recipe(recipe(tmp_path, loader.recipe)), loader)
    moved = shutil.copytree(project / "caches/web", tmp_path / "moved")
    assert (
        run("show", checkpoint, "--step", 5, "--set", f"sources.web.path={moved}").stdout
        == expected[0]
    )
    (tmp_path / "plain.json").write_text(json.dumps(loader.state_dict()))
    assert "holds no recipe" in run("plan", tmp_path / "plain.json", ok=False).stderr
