"""Recipes and commands take a list or a glob of caches, and treat it as one cache of them all."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.caches import sentences
from support.seeing import command, recipe, text_cache

import tokenmill
from tokenmill import TokenmillError

TEXTS = {"web-9": sentences(20, 1), "web-10": [*sentences(30, 2), "a needle"]}
RUN = {"seq_len": 32, "global_batch_size": 2}
FLAGS = "--seq-len", 32, "--global-batch-size", 2
QUIET = "--workers", 1, "--no-progress"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The members, and `whole`, one cache of the same documents."""
    folder = tmp_path_factory.mktemp("unions")
    for name, texts in TEXTS.items():
        text_cache(folder / name, {f"{name}.jsonl": texts})
    text_cache(folder / "whole", {"a.jsonl": TEXTS["web-9"] + TEXTS["web-10"]})
    for text in folder.glob("*-text"):
        shutil.rmtree(text)
    return folder


@pytest.fixture
def folder(built, tmp_path):
    """A copy to change. Its name must not be taken for a glob."""
    return shutil.copytree(built, tmp_path / "run [1]")


@pytest.fixture(params=[["web-9", "web-10"], ["web-*"]], ids=["paths", "glob"])
def members(folder, request):
    return [folder / name for name in request.param]


@pytest.mark.parametrize("path", [["web-9", "web-10"], "web-*", ["web-?", "web-1*"]])
@pytest.mark.parametrize("place", ["data", "source", "table", "stage"])
def test_a_recipes_union_gives_the_batches_of_one_cache(folder, path, place):
    def batches(path):
        keys = {
            "data": {"data": path},
            "source": {"sources": {"web": path}},
            "table": {"sources": {"web": {"path": path, "where": "document % 3 > 0"}}},
            "stage": {"stages": [{"data": path}]},
        }
        return list(tokenmill.load_recipe(recipe(folder / "run.toml", **RUN, **keys[place])))

    np.testing.assert_equal(batches(path), batches("whole"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data": []}, "data is an empty list"),
        ({"data": ["web-9", 3]}, "Each of data must be a path"),
        ({"data": "gone-*"}, "No folder matches"),
        ({"sources": {"web": "web-9", "extras": ["source_ids"]}}, "Move it above"),
    ],
)
def test_mistakes_in_a_recipes_union(folder, keys, message):
    with pytest.raises(TokenmillError, match=message):
        tokenmill.load_recipe(recipe(folder / "run.toml", **RUN, **keys))


def test_info_covers_each_member_and_the_union(folder, members):
    where = "--where", "tokens > 40"
    whole = json.loads(command("info", folder / "whole", *where, "--json"))
    union = json.loads(command("info", *members, *where, "--json"))
    for key in ("documents", "tokens", "fingerprint"):
        assert union["splits"]["train"][key] == whole["splits"]["train"][key]
    assert union["view"] == whole["view"]
    for name, member in zip(TEXTS, union["members"], strict=True):
        alone = json.loads(command("info", folder / name, *where, "--json"))
        assert member == alone | {"location": str(folder / name)}
    text = command("info", *members)
    assert text.startswith("".join(command("info", folder / name) for name in TEXTS))
    assert "The union of 2 caches\n  train: 51 documents" in text


def test_info_describes_caches_that_make_no_union(folder):
    text_cache(folder / "other", {"a.jsonl": ["text"]}, add_bos=True)
    text = command("info", folder / "web-9", folder / "other")
    assert "train: 1 document," in text and "cannot be read as one union" in text


def test_verify_names_every_damaged_member(folder, members):
    assert command("verify", *members).count("is sound") == 2
    (folder / "web-9/manifest.json").write_text("{")
    shard = next(folder.glob("web-10/train/*.ds"))
    shard.write_bytes(shard.read_bytes()[::-1])
    with pytest.raises(TokenmillError) as raised:
        command("verify", *members)
    assert "web-9/manifest.json" in str(raised.value)
    assert f"{shard.name} does not match" in str(raised.value)


def test_verify_checks_the_unions_own_index(folder, members):
    indexes = "--index-dir", folder / "indexes"
    command("plan", *members, *FLAGS, "--packing", "best_fit", "--no-compare", *indexes)
    next((folder / "indexes").rglob("0.json")).write_text("{}")
    with pytest.raises(TokenmillError, match="The union is sound, but its indexes are damaged"):
        command("verify", *members, *indexes)


def test_looking_at_a_unions_run(folder, members):
    ours, whole = (
        json.loads(command("plan", *caches, *FLAGS, "--json"))
        for caches in (members, [folder / "whole"])
    )
    assert list(ours["sources"].values()) == list(whole["sources"].values())
    assert "a needle" in command("show", *members, "--document", 50)
    assert "document 50" in command("search", *members, "a needle", *QUIET)
    command("report", *members, *FLAGS, "--out", folder / "report.html")
    assert str(folder) not in (folder / "report.html").read_text()


def test_a_recipe_is_not_a_member(folder):
    path = recipe(folder / "run.toml", data="web-9", **RUN)
    with pytest.raises(TokenmillError, match="one recipe, or any number of caches"):
        command("plan", folder / "web-10", path)


@pytest.mark.parametrize("words", [["copy"], ["dedup"], ["reorder", "--by", "length"]])
def test_rewriting_a_union(folder, members, words):
    command(*words, *members, "--out", folder / "ours", *QUIET)
    command(*words, folder / "whole", "--out", folder / "theirs", *QUIET)
    ours, theirs = (tokenmill.open_cache(folder / name) for name in ("ours", "theirs"))
    assert ours.fingerprint == theirs.fingerprint


def test_exporting_a_union(folder, members):
    for name, caches in {"ours": members, "theirs": [folder / "whole"]}.items():
        command("export", *caches, "--format", "megatron", "--out", folder / name, *QUIET)
    for suffix in ("bin", "idx"):
        assert (folder / f"ours.{suffix}").read_bytes() == (
            folder / f"theirs.{suffix}"
        ).read_bytes()


def test_annotating_a_union_from_a_file(folder, members):
    keys = [(f"{name}.jsonl", n + 1) for name, texts in TEXTS.items() for n in range(len(texts))]
    files, records = zip(*keys, strict=True)
    table = pa.table({"file": files, "record": records, "score": range(51)})
    pq.write_table(table, folder / "scores.parquet")
    command("annotate", *members, folder / "scores.parquet", *QUIET)
    scores = tokenmill.open_cache(folder / "web-10").attributes("score")["score"]
    assert scores.to_pylist() == list(range(20, 51))
