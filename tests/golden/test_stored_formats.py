"""What users stored with each format version still opens, and gives the same batches.

No file under `fixtures` may ever be made again: a new version gets a folder of its own.
"""

import itertools
import json
import shutil
from pathlib import Path

import pytest
from support.caches import snapshot, texts_of
from support.commands import run
from support.golden import digest, listed

import tokenmill

ROWS = {"seq_len": 16, "global_batch_size": 2, "steps": 12}
LOADERS = {
    "cache": lambda folder: tokenmill.Loader(folder / "cache", **ROWS),
    "pairs": lambda folder: tokenmill.Loader(
        folder / "cache", **ROWS, packing=tokenmill.SentencePairs(), objective=tokenmill.MaskedLM()
    ),
    "recipe": lambda folder: tokenmill.load_recipe(folder / "run.toml"),
    "stream": lambda folder: tokenmill.Loader(
        tokenmill.Stream(folder / "data/part-0.jsonl", tokenizer="bytes", window_tokens=64), **ROWS
    ),
}


@pytest.fixture(params=["v1"])
def folder(request, tmp_path):
    return shutil.copytree(
        Path(__file__).parents[1] / "fixtures" / request.param, tmp_path / "copy"
    )


def test_the_cache_holds_its_sources(folder):
    found = {}
    for split in ("train", "validation"):
        cache = tokenmill.open_cache(folder / "cache", split=split)
        found |= {tuple(cache.origin(i)): text for i, text in enumerate(texts_of(cache))}
        assert cache.decode(cache[0][:-1]) == texts_of(cache)[0]
    assert found == {
        (path.name, number): text
        for path in (folder / "data").iterdir()
        for number, line in enumerate(path.read_bytes().splitlines(), 1)
        if isinstance(text := json.loads(line)["text"], str) and text
    }
    run("verify", folder / "cache")


def test_the_command_that_built_the_cache_reuses_it(folder):
    before = snapshot(folder)
    flags = "--tokenizer bytes --line-ends --validation-fraction 0.3 --on-error skip"
    run("build", folder / "data", "--out", folder / "cache", "--shard-bytes", 128, *flags.split())
    assert snapshot(folder) == before


@pytest.mark.filterwarnings("ignore:steps=12 takes more")
@pytest.mark.parametrize("name", LOADERS)
def test_a_saved_state_resumes_with_the_batch_that_came_next(folder, name):
    saved = json.loads((folder / "states" / f"{name}.json").read_text())
    loader = LOADERS[name](folder)
    loader.load_state_dict(saved["state"])
    assert listed(next(iter(loader))) == saved["next batch"]


def long_schedule(folder):
    schedule = {step: {"a": 1, "b": step % 5} for step in range(1500)}
    mixture = tokenmill.Mixture({"a": folder / "scored", "b": folder / "masked"}, schedule=schedule)
    return tokenmill.Loader(mixture, seq_len=16, global_batch_size=2, steps=1500)


@pytest.mark.parametrize("name", ["stages", "long schedule"])
def test_a_state_of_version_2_resumes_with_the_batches_that_came_next(name):
    """The stages also pin attributes, views, a remainder and an exclusion."""
    folder = Path(__file__).parents[1] / "fixtures/v2/stages"
    saved = json.loads((folder / "states.json").read_text())[name]
    loader = (
        tokenmill.load_recipe(folder / "run.toml") if name == "stages" else long_schedule(folder)
    )
    loader.load_state_dict(saved["state"])
    assert digest(itertools.islice(loader, 5)) == saved["rest"]
