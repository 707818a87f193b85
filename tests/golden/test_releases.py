"""What each release's own code stored still opens and resumes, and is reused only if it is right.

`fixtures/make.py` made these files. None may ever be made again.
"""

import itertools
import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from support.attributes import build, values
from support.caches import snapshot, texts_of
from support.commands import run
from support.conversations import scored_texts
from support.golden import digest

import tokenmill
from tokenmill import TokenmillError, TokenmillWarning

FIXTURES = Path(__file__).parents[1] / "fixtures"
FIRST, SECOND = "4b0058a", "d3b8181"
RELEASES = FIRST, SECOND, "0.3.0"
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Go into a copy of a release's folder."""
    return lambda name: monkeypatch.chdir(shutil.copytree(FIXTURES / name, tmp_path / name))


def saved_run(name):
    return json.loads(Path(f"{name}.json").read_text())


def loader_of(name):
    if name != "stream":
        return tokenmill.load_recipe(f"{name}.toml")
    stream = tokenmill.Stream("data/text.jsonl", tokenizer="bytes", window_tokens=64)
    return tokenmill.Loader(stream, seq_len=16, global_batch_size=2, steps=12)


def assert_reused(source, out, **options):
    before = snapshot(out)
    build(source, out, **options)
    assert snapshot(out) == before


@pytest.mark.parametrize("release", RELEASES)
def test_every_cache_is_sound_and_the_text_is_whole(enter, release):
    enter(release)
    for manifest in Path().glob("*/manifest.json"):
        run("verify", manifest.parent)
    lines = Path("data/text.jsonl").read_text().splitlines()
    found = {}
    for split in ("train", "validation"):
        cache = tokenmill.open_cache("text", split)
        found |= {cache.origin(n).record: text for n, text in enumerate(texts_of(cache))}
    assert found == {number: json.loads(line)["text"] for number, line in enumerate(lines, 1)}
    assert_reused("data/text.jsonl", "text", line_ends=True, validation_fraction=0.3)


@pytest.mark.parametrize(
    ("release", "name"),
    [
        *itertools.product(RELEASES, ["one-cache", "masked-pairs", "mixture", "stream"]),
        (SECOND, "stages"),
    ],
)
def test_a_run_starts_and_resumes_with_the_same_batches(enter, release, name):
    enter(release)
    saved = saved_run(name)
    assert digest(itertools.islice(loader_of(name), 6)) == saved["before"]
    resumed = loader_of(name)
    resumed.load_state_dict(saved["state"])
    assert digest(resumed) == saved["after"]


def test_a_state_that_lists_no_remainder_keeps_its_past_and_gets_its_shares(enter):
    """That run took the remainder's rows for as full as a whole epoch's, and gave `a` too few."""
    enter(SECOND)
    saved = saved_run("remainder")
    first = loader_of("remainder")
    first.load_state_dict(saved["state"])
    first.seek(22)
    loader = loader_of("remainder")
    loader.load_state_dict(first.state_dict())
    assert digest(loader[step] for step in range(18)) == saved["before"]

    def tokens(steps):
        ids = np.concatenate([loader[step]["input_ids"].ravel() for step in steps])
        return ids[(ids > 0) & (ids < 10_000)].tolist(), np.count_nonzero(ids)

    own, total = tokens(range(18, 28))
    assert len(own) / total == pytest.approx(0.5, abs=0.05)
    served = tokens(range(29))[0]
    assert Counter(served[: 60 * 90]) == Counter(range(10, 10 + 60 * 90))


def test_attributes_open_and_a_stored_nan_in_a_list_is_null(enter):
    enter(SECOND)
    cache = tokenmill.open_cache("scored")
    assert values(cache, "score") == [n % 5 for n in range(20)]
    assert values(cache, "tags") == [["a", "b"][: n % 3] for n in range(20)]
    assert values(cache, "duplicate")[17:] == [True] * 3
    assert np.isnan(values(cache, "spans")[0][0][2])
    for condition in ("spans[1][3] >= 0.5", "list_max([s[3] FOR s IN spans]) >= 0.5"):
        assert cache.where(condition).documents.tolist() == [1, 5, 9, 13, 17]
    assert cache.select([2, 3]).where("spans[2][3] IS NULL").documents.tolist() == [2, 3]


def test_small_files_that_were_grouped_in_order_are_reused_until_one_changes(enter):
    enter(FIRST)
    assert_reused("data/small", "small", shard_bytes=5800)
    build("data/small", "fresh", shard_bytes=5800)
    assert snapshot("fresh") != snapshot("small")
    shutil.copy("data/small/0.jsonl.gz", "data/small/3.jsonl.gz")
    with pytest.raises(TokenmillError, match=r"3\.jsonl\.gz has changed"):
        build("data/small", "small", shard_bytes=5800)


def test_a_cache_that_holds_its_padding_is_not_reused(enter):
    enter(FIRST)
    options = {"tokenizer": None, "ids_field": "input_ids"}
    assert tokenmill.open_cache("padded")[0].tolist() == [5, 6, 0, 0]
    with pytest.raises(TokenmillError, match="overwrite"):
        build("data/padded.jsonl", "padded", **options)
    assert build("data/padded.jsonl", "padded", overwrite=True, **options)[0].tolist() == [5, 6]


@pytest.mark.parametrize(("suffix", "cap"), [("", {}), ("-capped", {"max_documents": 3})])
def test_conversations_are_reused_only_if_their_masks_are_right(enter, suffix, cap):
    enter(SECOND)
    options = {"messages_field": "messages", "chat_template": TEMPLATE, "fields": ["n"], **cap}
    assert_reused("data/chat.jsonl", f"chat{suffix}", **options)
    source, out = "data/chat-unscored.jsonl", f"chat-unscored{suffix}"
    assert len(scored_texts(tokenmill.open_cache(out))) == 2
    with pytest.raises(TokenmillError, match="made other documents"):
        build(source, out, **options)
    assert len(scored_texts(build(source, out, overwrite=True, **options))) == 1


def test_text_is_reused_only_if_the_tokenizer_lost_none(enter):
    enter(SECOND)
    options = {"tokenizer": "data/letters.json", "eos": "</s>"}
    assert_reused(["data/sound.jsonl"], "sound", **options)
    both = ["data/sound.jsonl", "data/lost.jsonl"]
    with pytest.raises(TokenmillError, match="the tokenizer does not know"):
        build(both, "lost", **options)
    with pytest.warns(TokenmillWarning, match="Bad records left out"):
        rebuilt = build(both, "lost", on_error="skip", overwrite=True, **options)
    assert rebuilt.fingerprint == tokenmill.open_cache("sound").fingerprint
