"""What 0.3.0 newly stored opens whole, in another folder and on a machine that has no indexes.

`fixtures/makers` made these files. The answers come from the sources in `data`, or were saved then.
"""

import gzip
import itertools
import json
import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from support.attributes import build, values
from support.caches import snapshot, texts_of
from support.commands import run
from support.golden import digest

import tokenmill
from tokenmill import TokenmillError

FIXTURE = Path(__file__).parents[1] / "fixtures" / "0.3.0"
QUIET = {"workers": 1, "progress": False}
PILE = ["caches/pile/old", "caches/pile/new"]
FOOTER = "all sacks are weighed at the door"
ERASED = [5, 9, 13, *range(16, 64)]
EOS, PAD = 256, 258
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))
    monkeypatch.setenv("TOKENMILL_HOME", str(tmp_path / "home"))


def saved(name):
    return json.loads(Path(f"{name}.json").read_text())


def records(name):
    return list(map(json.loads, Path(f"data/{name}.jsonl").read_text().splitlines()))


def pages():
    return records("pile/old/pages") + records("pile/new/pages")


def texts(rows):
    return [row["text"] for row in rows]


def written():
    """Each file, with a mark that changes even if the same bytes are written again."""
    files = (path for path in Path().rglob("*") if path.is_file())
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}


def statuses():
    return Counter(step.status for step in tokenmill.prepare_recipe("corpus.toml", **QUIET))


def assert_resumes(make_loader, stored):
    assert digest(itertools.islice(make_loader(), 6)) == stored["before"]
    resumed = make_loader()
    resumed.load_state_dict(stored["state"])
    assert digest(resumed) == stored["after"]


def test_the_caches_in_folders_are_sound():
    """`test_releases.py` verifies those at the top."""
    run("verify", "caches/clean", "caches/joined")
    run("verify", *PILE, "--attributes-dir", "shared")


@pytest.mark.parametrize("name", ["in-place", "in-place-copy"])
def test_tokens_in_place_and_their_copy_decode_with_the_attached_tokenizer(name):
    cache, wanted = tokenmill.open_cache(name), texts(records("tokens"))
    assert [each.tolist() for each in cache] == [[*text.encode(), EOS] for text in wanted]
    assert [cache.decode(each[:-1]) for each in cache] == wanted


def test_tokens_in_place_are_read_from_beside_the_cache():
    assert saved("in-place/manifest")["version"] == 3
    assert len(tokenmill.open_cache("in-place")[0])
    Path("data/tokens").rename("moved")
    with pytest.raises(TokenmillError, match="relocate"):
        tokenmill.open_cache("in-place")[0]
    tokenmill.relocate_tokens("in-place", "moved")
    assert texts_of(tokenmill.open_cache("in-place")) == texts(records("tokens"))


def test_a_loss_mask_in_place():
    cache = tokenmill.open_cache("in-place-masked")
    assert [each.tolist() for each in cache] == [[5, 6, 9], [7, 9], [1, 2, 3, 9]]
    assert [cache.loss_mask(n).tolist() for n in range(3)] == [[0, 1, 1], [0, 1], [0, 1, 1, 1]]


def test_a_unions_attributes():
    pile, source = tokenmill.open_cache(PILE), pages()
    assert texts_of(pile) == texts(source)
    for name in ("id", "topic", "score"):
        assert values(pile, name) == [page[name] for page in source]
    assert pile.where("duplicate").documents.tolist() == [31]
    # A member is ranked among the tokens that there were when it came.
    for number, percentile in enumerate(values(pile, "percentile")):
        among = source if number >= 20 else source[:20]
        sizes = {page["score"]: len(page["text"]) + 1 for page in among}
        own = source[number]["score"]
        below = sum(size for score, size in sizes.items() if score < own) + sizes[own] / 2
        assert percentile == pytest.approx(below / sum(sizes.values()), abs=1e-6)


def test_spans_mark_the_same_text_and_still_edit_it():
    pile, source = tokenmill.open_cache(PILE), texts(pages())
    assert values(pile, "marks") == [row["marks"] for row in records("marks")]
    marked = [
        [text[int(start) : int(end)].strip() for start, end, _ in spans or ()]
        for text, spans in zip(source, values(pile, "repeated_lines"), strict=True)
    ]
    assert marked == [[FOOTER] * (n > 0 and n % 4 == 0) for n in range(31)] + [[source[5]]]
    cleaned = [source[0], *(text.removesuffix(FOOTER).strip() for text in source[1:31])]
    assert [text.strip() for text in texts_of(tokenmill.open_cache("caches/clean"))] == cleaned
    again = tokenmill.build(pile, "again", clean=["remove-spans:repeated_lines"], **QUIET)
    assert texts_of(again) == texts_of(tokenmill.open_cache("caches/clean"))


def test_stored_band_keys_find_the_copies_in_a_new_snapshot():
    build([{"text": pages()[7]["text"]}, {"text": "a page like no other in the pile"}], "next")
    shutil.copytree(".", "../damaged")
    tokenmill.annotate([*PILE, "next"], tokenmill.NearDuplicates(), **QUIET)
    assert tokenmill.open_cache([*PILE, "next"]).where("duplicate").documents.tolist() == [31, 32]

    # The keys were read, and not worked out again.
    (keys,) = Path("../damaged", PILE[0]).glob("attributes/band-keys/*/*/*.keys")
    keys.write_bytes(keys.read_bytes()[::-1])
    damaged = [f"../damaged/{name}" for name in (*PILE, "next")]
    with pytest.raises(TokenmillError, match="missing or damaged"):
        tokenmill.annotate(damaged, tokenmill.NearDuplicates(), **QUIET)


def test_lineage_names_each_step_and_its_release():
    lineage = json.loads(run("info", "caches/clean", "--json").stdout)["lineage"]
    steps = [(step["name"], step["version"], step["documents"]) for step in lineage["steps"]]
    assert steps == [("build", "0.3.0", count) for count in (20, 12, 31)]
    assert lineage["steps"][-1]["settings"]["clean"] == ["remove-spans:repeated_lines"]
    made = {(step["name"], step["version"]) for step in lineage["attributes"]}
    assert {("near_duplicates", "0.3.0"), ("percentile", "0.3.0")} <= made


def test_a_joined_cache_knows_each_files_place():
    joined, source = tokenmill.open_cache("caches/joined"), records("pile/new/pages")
    assert values(joined, "topic") == ["grain", "river", "stone"]
    for number, topic in enumerate(values(joined, "topic")):
        own = {record: page for record, page in enumerate(source, 1) if page["topic"] == topic}
        assert values(joined, "id")[number] == [page["id"] for page in own.values()]
        tokens = []
        for record, page in own.items():
            assert tuple(joined.origin(number, token=len(tokens))) == ("pages.jsonl", record)
            tokens += [*page["text"].encode(), EOS]
        assert joined[number].tolist() == tokens
    with pytest.raises(TokenmillError, match="joined"):
        build(joined, "refused")


def test_prepare_redoes_nothing():
    """A machine that has not seen the raw files compares them once."""
    before = snapshot(".")
    tokens = {path: mark for path, mark in written().items() if "prepared" not in path.parts}
    assert statuses() == {"done": 6, "unchecked": 2}
    assert snapshot(".") == before
    assert tokens.items() <= written().items()
    before = written()
    assert statuses() == {"done": 8}
    assert written() == before


def test_stamps_and_the_list_of_members_suffice_without_the_raw_files():
    shutil.rmtree("data")
    before = written()
    assert statuses() == {"done": 8}
    assert written() == before
    ours = tokenmill.load_recipe("corpus.toml")
    theirs = tokenmill.Loader(tokenmill.open_cache(PILE), seq_len=16, global_batch_size=2, steps=12)
    assert digest(ours) == digest(theirs)
    with pytest.raises(TokenmillError, match="clean was not set and is now 'lowercase'"):
        tokenmill.load_recipe("corpus.toml", overrides={"caches.pile.clean": "lowercase"})


def test_a_cache_that_a_function_cleaned_is_reused_until_the_function_is_edited():
    wanted = [text.upper() for text in texts(records("tokens"))]
    assert texts_of(tokenmill.open_cache("shouted")) == wanted
    cleaning, step = saved("cleaning"), "function:cleaning.py:shout@1"
    if cleaning["python"] != list(sys.version_info[:2]):
        pytest.skip("a function's digest is of its bytecode, which another Python made")
    Path("cleaning.py").write_text(cleaning["code"])
    before = snapshot("shouted")
    build("data/tokens.jsonl", "shouted", clean=[step])
    assert snapshot("shouted") == before
    Path("cleaning.py").write_text(cleaning["code"].replace("upper", "swapcase"))
    flags = "--out", "shouted", "--tokenizer", "bytes", "--clean", step
    assert "--overwrite" in run("build", "data/tokens.jsonl", *flags, ok=False).stderr


def test_a_trained_classifier_gives_the_same_scores():
    packed = Path("model/weights.npy.gz")
    Path("model/weights.npy").write_bytes(gzip.decompress(packed.read_bytes()))
    packed.unlink()
    model, scores = tokenmill.Classifier("model"), saved("scores")
    assert values(tokenmill.open_cache(PILE, attributes_dir="shared"), "river") == scores
    before = written()
    tokenmill.annotate(PILE, {"river": model}, attributes_dir="shared", **QUIET)
    assert written() == before

    fresh = values(tokenmill.annotate(build(pages(), "fresh"), {"river": model}, **QUIET), "river")
    assert fresh == pytest.approx(scores, rel=1e-5)
    is_river = np.array([page["topic"] == "river" for page in pages()])
    assert np.array(fresh)[is_river].min() > np.array(fresh)[~is_river].max()


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("in-place", "fingerprint"),
        ("union", "sketch"),
        ("keyed-sample", "sketch"),
        ("upsampled", "curve"),
        ("groups", "curve"),
        ("unimax", "planned"),
        ("nested", "planned"),
        ("growing", "unions"),
        ("growing", "remainders"),
        ("before-growing", "later_exclusions"),
        ("infilling", "separator"),
    ],
)
def test_a_run_starts_and_resumes_with_the_same_batches(name, field):
    assert field in saved(name)["state"]["course"]
    assert_resumes(lambda: tokenmill.load_recipe(f"{name}.toml"), saved(name))


def test_a_stream_of_whole_conversations_resumes():
    def loader():
        options = {"messages_field": "messages", "chat_template": TEMPLATE, "window_tokens": 256}
        stream = tokenmill.Stream("data/chat.jsonl", tokenizer="bytes", **options)
        return tokenmill.Loader(stream, seq_len=48, global_batch_size=2, steps=12)

    assert '"whole":true' in saved("chat-stream")["state"]["course"]
    assert_resumes(loader, saved("chat-stream"))


def variant():
    return tokenmill.load_recipe("variants/grain.toml", overrides={"seed": 5, "weights.stone": 2})


def test_a_recipe_that_extends_another_and_has_overrides():
    assert_resumes(variant, saved("variant"))
    whole = {"seed": 5, "weights": {"grain": 3, "river": 2, "stone": 2}}
    assert_resumes(lambda: tokenmill.load_recipe("groups.toml", overrides=whole), saved("variant"))


def test_an_adapters_state_resumes_elsewhere_and_its_recipe_gives_the_run():
    """The recipe's paths are absolute. The stored file has /FIXTURE for their folder."""
    state = saved("checkpoint/tokenmill_state")
    assert_resumes(variant, saved("variant") | {"state": state})

    file = Path("checkpoint/tokenmill_state.json")
    file.write_text(file.read_text().replace("/FIXTURE", str(Path.cwd())))
    recipe = json.loads(saved("checkpoint/tokenmill_state")["course"])["recipe"]
    Path("checkpoint/run.toml").write_text(recipe)
    assert_resumes(lambda: tokenmill.load_recipe("checkpoint/run.toml"), saved("variant"))
    assert "grain" in run("plan", "checkpoint").stdout


def test_erased_documents_stay_gone_and_the_others_are_whole():
    assert saved("erased/manifest")["version"] == 4
    build("data/erased.jsonl", "erased", fields=["topic", "score"])
    cache = tokenmill.open_cache("erased")
    assert cache.erased.tolist() == ERASED
    for number, record in enumerate(records("erased")):
        tokens = [*record["text"].encode(), EOS]
        assert cache[number].tolist() == ([PAD] * len(tokens) if number in ERASED else tokens)
    assert values(cache, "score") == [None if n in ERASED else n for n in range(64)]
    assert [n for n, each in enumerate(values(cache, "percentile")) if each is None] == ERASED


def places(loader):
    rows = (row for step in range(len(loader)) for row in loader.trace(step))
    return digest({"row": [(p.document, p.start, p.length) for p in row]} for row in rows)


def assert_keeps_its_order(loader, stored):
    """Its places are those from before the erasures, and hold the source's text or padding."""
    assert places(loader) == stored["places"]
    source, padded = texts(records("erased")), 0
    for step in range(len(loader)):
        for row, served in zip(loader.trace(step), loader[step]["input_ids"], strict=True):
            wanted = []
            for piece in row:
                tokens = [*source[piece.document].encode(), EOS][piece.start :][: piece.length]
                wanted += [PAD] * piece.length if piece.document in ERASED else tokens
            assert served.tolist() == wanted + [PAD] * (16 - len(wanted))  # an epoch's last row
            padded += wanted.count(PAD)
    assert padded
    assert digest(loader[step] for step in range(6)) == stored["before"]
    assert digest(loader[step] for step in range(6, len(loader))) == stored["after"]


RECORDED = ["recorded", "recorded-curve", "recorded-groups"]
UNRECORDED = ["sketched", "sketched-curve"]


@pytest.mark.parametrize("which", ["state", "later state"])
@pytest.mark.parametrize("name", RECORDED + UNRECORDED)
def test_a_state_from_before_or_after_the_erasures_keeps_its_order(name, which):
    loader = tokenmill.load_recipe(f"{name}.toml")
    if name in UNRECORDED:
        assert places(loader) != saved(name)["places"]
    loader.load_state_dict(saved(name)[which])
    assert loader.step == 6
    assert_keeps_its_order(loader, saved(name))


@pytest.mark.parametrize(
    ("name", "overrides"),
    [*((name, {}) for name in RECORDED), ("recorded", {"where": "score % 2 != 0"})],
)
def test_a_view_that_the_cache_recorded_keeps_its_order_with_no_state(name, overrides):
    assert_keeps_its_order(tokenmill.load_recipe(f"{name}.toml", overrides=overrides), saved(name))
