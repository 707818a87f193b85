"""The recipes in `examples/recipes` run from raw text, on a small stand-in for their corpora."""

import json
import random
import re
import shutil
import tomllib
from collections import Counter
from pathlib import Path

import pytest
from support.caches import sentences, texts_of, write_jsonl
from support.commands import run

import tokenmill

EXAMPLES = Path(__file__).parents[2] / "examples" / "recipes"
TOPICS = {
    "farming": "wheat barley harvest plough meadow cattle orchard tractor furrow granary",
    "physics": "quantum photon lattice entropy neutron plasma vector tensor magnet prism",
}
GOOD = "therefore evidence suggests careful analysis explains"
POOR = "cheap bargain click winner bonus jackpot"
MENU = "Home and away and all the rest of our pages"


def page(number):
    """A page of one topic. A third are well written, and a few are too short to keep."""
    chance, topic = random.Random(number), [*TOPICS][number % 3 == 0]
    label = "hq" if number // 3 % 3 == 0 else "cc"
    words = f"{TOPICS[topic]} {GOOD if label == 'hq' else POOR} the of and with that".split()
    count = 1 if number % 50 == 7 else 8
    lines = [" ".join(chance.choices(words, k=12)) + "." for _ in range(count)]
    site = "spam" if number % 40 == 9 else "mill"
    text = "\n".join([MENU, *lines])
    return {"text": text, "url": f"https://{site}.example/{number}", "topic": topic, "label": label}


def save(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    save(folder / "raw/crawl/2026-10/0.jsonl", map(page, range(300)))
    save(folder / "raw/crawl/2026-11/0.jsonl", map(page, range(280, 600)))
    for seed, name in enumerate(("code", "papers")):
        write_jsonl(folder / f"raw/{name}/0.jsonl", sentences(400, seed))
    (folder / "blocklist.txt").write_text("spam.example\n")
    known = map(page, range(1000, 1400))
    known = tokenmill.build(known, folder / "known", tokenizer="bytes", fields="topic,label")
    tokenmill.train_classifier(known, "topic", folder / "models/topics", workers=1)
    tokenmill.train_classifier(known, "label", folder / "models/quality", workers=1)
    return folder


def prepared(folder, name, overrides):
    path = shutil.copy(EXAMPLES / name, folder)
    tokenmill.prepare_recipe(path, overrides=overrides, workers=1)
    return path


def test_smollm3_has_its_published_shares_and_boundaries(tmp_path):
    stages = tomllib.loads((EXAMPLES / "smollm3.toml").read_text())["stages"]
    for seed, name in enumerate({name: 0 for stage in stages for name in stage["weights"]}):
        write_jsonl(tmp_path / f"raw/smollm3/{name}/0.jsonl", sentences(300, seed))
    overrides = {"caches.smollm3.tokenizer": "bytes", "seq_len": 16}
    overrides |= {f"stages.{n}.steps": each["steps"] // 2000 for n, each in enumerate(stages, 1)}
    overrides |= {"stages.4.seq_len": 128, "stages.5.seq_len": 256}
    flags = [word for key, value in overrides.items() for word in ("--set", f"{key}={value}")]
    path = prepared(tmp_path, "smollm3.toml", overrides)
    plan = json.loads(run("plan", path, *flags, "--json", "--no-compare").stdout)["stages"]

    firsts = [0, 3_450_000, 4_198_000, 4_720_000, 4_740_000]
    assert [stage["first_step"] * 2000 for stage in plan] == firsts
    # Every stage has steps of 2.36 million tokens.
    assert {stage["run"]["rows"] * stage["seq_len"] * 256 // stage["steps"] for stage in plan} == {
        2_359_296
    }
    shares = [
        {
            name: each["run"]["tokens"] / stage["run"]["tokens"]
            for name, each in stage["sources"].items()
        }
        for stage in plan
    ]
    assert [len(each) for each in shares] == [41, 46, 56, 56, 57]
    for own, stage, planned in zip(shares, stages, plan, strict=True):
        total, slack = sum(stage["weights"].values()), 4 / planned["run"]["rows"] + 1e-4
        expected = {name: weight / total for name, weight in stage["weights"].items()}
        assert own == pytest.approx(expected, abs=slack)
    is_code = re.compile("stack-|pull|kaggle|jupyter|github").match
    code = [sum(share for name, share in own.items() if is_code(name)) for own in shares[:3]]
    assert code == pytest.approx([0.125, 0.143, 0.232], abs=0.001)


def test_dclm_keeps_the_best_tenth_of_clean_unique_pages(project):
    overrides = {"caches.crawl.tokenizer": "bytes", "seq_len": 128, "global_batch_size": 4}
    overrides |= {"caches.crawl.out": "dclm/crawl", "drop_last": False}
    loader = tokenmill.load_recipe(prepared(project, "dclm.toml", overrides), overrides=overrides)
    unique = tokenmill.open_cache(project / "caches/unique")
    urls = unique.attributes("url")["url"].to_pylist()
    numbers = [int(url.rpartition("/")[2]) for url in urls]
    assert len(set(numbers)) == len(numbers) > 400
    assert not any(number % 50 == 7 or number % 40 == 9 for number in numbers)
    assert sum(MENU in text for text in texts_of(unique)) == 1

    seen = loader.seen(attributes=["url"]).to_pydict()
    assert {page(int(url.rpartition("/")[2]))["label"] for url in seen["url"]} == {"hq"}
    assert sum(seen["tokens"]) == pytest.approx(unique.num_tokens / 10, rel=0.03)


def test_olmo3_upsamples_the_best_of_each_topic(project):
    overrides = {"caches.tokenizer": "bytes", "seq_len": 128, "global_batch_size": 8}
    overrides |= {"tokens": "700K"}
    loader = tokenmill.load_recipe(prepared(project, "olmo3.toml", overrides), overrides=overrides)
    usage = loader.usage()
    assert usage["web"].rows / (8 * len(loader)) == pytest.approx(0.78, abs=0.002)
    assert usage["web/farming"].rows / usage["web/physics"].rows == pytest.approx(
        2 ** (1 / 1.5), rel=0.08
    )

    web = tokenmill.open_cache(project / "caches/web")
    repeats = Counter()
    for row in loader.seen().to_pylist():
        if row["source"].startswith("web/"):
            text = web.decode(web[row["document"]])
            assert any(word in text for word in TOPICS[row["source"][4:]].split())
            assert row["tokens"] <= 7 * len(web[row["document"]])
            repeats[any(word in text for word in GOOD.split())] += row["tokens"]
    assert repeats[True] > 3 * repeats[False] > 0
