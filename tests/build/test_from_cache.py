"""A cache as the source of a build, against a build from the raw text."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import conversations
from support.caches import cache_of, sentences, snapshot, texts_of, write_jsonl
from support.commands import run
from support.conversations import assistant, scored_texts, user
from support.prose import passages
from support.tokenizers import AWKWARD

import tokenmill
from tokenmill import TokenmillError
from tokenmill.tokenization.loading import load_tokenizer

QUIET = {"progress": False, "workers": 1}


def build(source, out, **options):
    return tokenmill.build(source, out, **QUIET | options)


def records(count=300, seed=0):
    texts = sentences(count, seed)
    return [{"text": text, "id": f"{seed}-{n}", "score": n % 5} for n, text in enumerate(texts)]


def contents(cache):
    """All that is true of each document, in every split."""
    found = {}
    for name in cache.splits:
        split = tokenmill.open_cache(cache, name)
        found[name] = split.fingerprint, split.attributes().to_pylist()
    return found


@pytest.fixture(scope="module")
def bpe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bpe") / "tokenizer"
    texts = [*sentences(500), *passages(50)[:100]]
    tokenmill.train_tokenizer(iter(texts), folder, vocab_size=600, progress=False)
    return folder


@pytest.fixture
def raw(tmp_path):
    for number in range(2):
        write_jsonl(tmp_path / f"raw/{number}.jsonl", records(seed=number))
    return tmp_path / "raw"


@pytest.mark.parametrize("clean", [None, ["lowercase", "min-length:40", "keep:score>=2"]])
def test_it_equals_a_build_from_the_raw_text(raw, tmp_path, bpe, clean):
    kept = {"fields": "id,score", "validation_fraction": 0.1, "validation_key": "id"}
    old = build(raw, tmp_path / "old", tokenizer=bpe, line_ends=True, **kept)
    wanted = build(raw, tmp_path / "wanted", tokenizer="bytes", line_ends=True, clean=clean, **kept)
    new = build(old, tmp_path / "new", tokenizer="bytes", clean=clean, shard_bytes=3000)
    assert new.splits == ("train", "validation")
    assert contents(new) == contents(wanted)
    manifests = (
        json.loads((tmp_path / n / "manifest.json").read_text()) for n in ("new", "wanted")
    )
    assert next(manifests)["dropped"] == next(manifests)["dropped"]


@given(
    texts=st.lists(
        st.lists(st.sampled_from([*AWKWARD, "\ufffd", "<|endoftext|>"]), max_size=9).map("".join),
        max_size=6,
    ),
    allow_special=st.booleans(),
)
def test_awkward_text_and_spelled_special_tokens_come_through(
    tmp_path_factory, bpe, texts, allow_special
):
    folder, texts = tmp_path_factory.mktemp("awkward"), ["one", *texts]
    old = build(iter(texts), folder / "old", tokenizer=bpe, allow_special=allow_special)
    assert texts_of(build(old, folder / "new", tokenizer="bytes")) == list(filter(str.strip, texts))
    assert build(old, folder / "same").fingerprint == old.fingerprint


@pytest.mark.parametrize("name", ["openai-community/gpt2", "FacebookAI/roberta-base"])
def test_real_tokenizers_switch_both_ways(tmp_path, hub, bpe, name):
    texts = [*passages(200)[:150], " a <|endoftext|> b </s> <mask> c  ", *sentences(20)]
    theirs = build(iter(texts), tmp_path / "theirs", tokenizer=hub(name))
    ours = build(iter(texts), tmp_path / "ours", tokenizer=bpe)
    assert build(theirs, tmp_path / "a", tokenizer=bpe).fingerprint == ours.fingerprint
    assert build(ours, tmp_path / "b", tokenizer=name).fingerprint == theirs.fingerprint


def test_a_view_of_a_union_with_workers_or_as_a_job_array(raw, tmp_path, bpe):
    kept = {"fields": "id,score", "validation_fraction": 0.1}
    for number in range(2):
        build(raw / f"{number}.jsonl", tmp_path / f"old/{number}", tokenizer="bytes", **kept)
    wanted = build(raw, tmp_path / "wanted", tokenizer=bpe, clean="keep:score>=3", **kept)
    view = tokenmill.open_cache(tmp_path / "old/*").where("score >= 3")
    options = {"tokenizer": bpe, "shard_bytes": 4000}
    assert contents(build(view, tmp_path / "view", **options)) == contents(wanted)
    for share in range(2):
        array = build(view, tmp_path / "array", share=share, shares=2, **options)
        assert (array is None) == (share == 0)
    flags = ["--tokenizer", bpe, "--shard-bytes", 4000, "--where", "score >= 3", "--workers", 2]
    run("build", tmp_path / "old/*", "--out", tmp_path / "command", *flags)
    assert snapshot(tmp_path / "command") == snapshot(tmp_path / "view")
    assert snapshot(tmp_path / "array") == snapshot(tmp_path / "view")


def test_its_own_tokenizer_keeps_the_ids_around_each_document(raw, tmp_path):
    old = build(raw, tmp_path / "old", tokenizer="bytes", add_bos=True)
    assert build(tmp_path / "old", tmp_path / "same").fingerprint == old.fingerprint
    bare = build(old, tmp_path / "bare", add_eos=False)
    assert bare[0].tolist() == old[0][:-1].tolist()


def test_a_rerun_reuses_it_and_notices_changes(raw, tmp_path, bpe):
    old = build(raw, tmp_path / "old", tokenizer="bytes")
    build(old, tmp_path / "new", tokenizer=bpe)
    before = snapshot(tmp_path / "new")
    shutil.move(tmp_path / "old", tmp_path / "moved")
    build(tmp_path / "moved", tmp_path / "new", tokenizer=bpe)
    assert snapshot(tmp_path / "new") == before
    with pytest.raises(TokenmillError, match="clean was not set"):
        build(tmp_path / "moved", tmp_path / "new", tokenizer=bpe, clean="lowercase")
    with pytest.raises(TokenmillError, match="the tokenizer differs"):
        build(tmp_path / "moved", tmp_path / "new")
    with pytest.raises(TokenmillError, match="lies inside"):
        build(tmp_path / "moved", tmp_path / "moved", tokenizer=bpe, overwrite=True)


@pytest.fixture
def annotated(raw, tmp_path):
    cache = build(raw, tmp_path / "old", tokenizer="bytes", fields="id,score")
    tokenmill.annotate(cache, {"size": lambda texts: list(map(len, texts))}, **QUIET)
    spans = [[[0, 1, 1.0]]] * len(cache)
    return tokenmill.annotate(cache, {"first": spans}, **QUIET)


def test_attributes_of_unchanged_text_go_along(annotated, tmp_path, bpe):
    new = build(annotated, tmp_path / "new", tokenizer=bpe, clean="min-length:30")
    names = ["id", "score", "size", "first"]
    assert new.attributes(names) == annotated.where("size >= 30").attributes(names)


def test_attributes_of_the_old_text_are_not_passed_off(annotated, tmp_path):
    new = build(annotated, tmp_path / "new", clean="remove-spans:first")
    assert texts_of(new) == [text[1:] for text in texts_of(annotated)]
    assert new.attributes().column_names[4:] == ["id", "score", "old_size"]
    assert new.attributes("old_size")[0] == annotated.attributes("size")[0]
    with pytest.raises(TokenmillError, match="old_size"):
        new.where("size > 3")
    tokenmill.annotate(new, {"size": lambda texts: list(map(len, texts))}, **QUIET)
    again = build(new, tmp_path / "again", clean="lowercase")
    assert again.attributes().column_names[4:] == ["id", "score", "old_old_size", "old_size"]


def test_spans_do_not_outlive_a_lossy_new_tokenizer(annotated, tmp_path, hub):
    bert = hub("google-bert/bert-base-uncased")
    new = build(annotated, tmp_path / "new", tokenizer=bert)
    assert new.attributes().column_names[4:] == ["id", "score", "size"]


def test_a_function_gets_the_attributes(annotated, tmp_path):
    step = tokenmill.CleaningFunction(lambda r: f"{r['id']} {r['text']}", name="tag", version=1)
    assert texts_of(build(annotated, tmp_path / "new", clean=step))[3].startswith("0-3 3 ")


@pytest.mark.parametrize(("clean", "name"), [([], "duplicate"), (["lowercase"], "old_duplicate")])
def test_a_cluster_whose_keeper_is_dropped_gets_another(tmp_path, clean, name):
    text, other = passages(200)[:2]
    rows = [{"text": text, "id": 0}, {"text": f"{text} more", "id": 1}, {"text": other, "id": 2}]
    old = build(rows, tmp_path / "old", tokenizer="bytes", fields="id")
    tokenmill.annotate(old, tokenmill.NearDuplicates(), **QUIET)
    (lost,) = old.where("NOT duplicate AND id < 2").attributes("id")["id"].to_pylist()
    new = build(old, tmp_path / "new", clean=[f"keep:id!={lost}", *clean])
    assert new.attributes(name)[0].to_pylist() == [False, False]


@pytest.mark.parametrize("name", ["google-bert/bert-base-cased", "google-t5/t5-small"])
def test_a_lossy_tokenizer_is_refused_unless_allowed(tmp_path, hub, name):
    old = build(iter(["One  mill.\nTwo mills"]), tmp_path / "old", tokenizer=hub(name))
    with pytest.raises(TokenmillError, match=r"comes back as.*allow_lossy=True"):
        build(old, tmp_path / "new", tokenizer="bytes")
    new = build(old, tmp_path / "new", tokenizer="bytes", allow_lossy=True)
    assert texts_of(new) == ["One mill. Two mills"]


@pytest.mark.parametrize(
    "normalizer", [{"type": "NFC"}, {"type": "Strip", "strip_left": False, "strip_right": True}]
)
def test_a_byte_level_tokenizer_that_normalizes_is_lossy(tmp_path, bpe, normalizer):
    shutil.copytree(bpe, tmp_path / "tokenizer")
    file = tmp_path / "tokenizer/tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"normalizer": normalizer}))
    old = build(iter(["plain text"]), tmp_path / "old", tokenizer=file.parent)
    with pytest.raises(TokenmillError, match="allow_lossy"):
        build(old, tmp_path / "new", tokenizer="bytes")


def test_loss_masks_follow_the_text(tmp_path, bpe):
    texts = sentences(60)
    pairs = [{"prompt": f"{a}?\n", "text": b} for a, b in zip(texts[::2], texts[1::2], strict=True)]
    pairs = [pair for pair in pairs if "\n" not in pair["text"]]
    options = {"prompt_field": "prompt", "add_bos": True}
    as_bytes = build(pairs, tmp_path / "bytes", tokenizer="bytes", **options)
    as_bpe = build(pairs, tmp_path / "bpe", tokenizer=bpe, prompt_field="prompt")
    assert build(as_bytes, tmp_path / "a", tokenizer=bpe).fingerprint == as_bpe.fingerprint
    back = build(as_bpe, tmp_path / "b", tokenizer="bytes", add_bos=True, clean="max-length:900")
    assert back.fingerprint == as_bytes.fingerprint
    with pytest.raises(TokenmillError, match="loss mask"):
        build(as_bpe, tmp_path / "c", clean="lowercase")


def test_a_mask_of_several_runs_and_an_unscored_end(tmp_path, bpe):
    tokenizer = load_tokenizer("bytes")
    parts = ["水车 mill", " grain", " río", " stone", " old"]
    ids = [*"".join(parts).encode(), tokenizer.vocabulary.eos_id]
    mask = [*(n % 2 for n, part in enumerate(parts) for _ in part.encode()), 0]
    old = cache_of(tmp_path / "old", [np.array(ids)], masks=[mask], tokenizer=tokenizer)
    assert scored_texts(build(old, tmp_path / "new", tokenizer=bpe)) == [" grain", " stone"]


@pytest.mark.parametrize("loss_on", ["assistant", "all"])
def test_conversations_are_refused(tmp_path, bpe, loss_on):
    old = conversations.build([[user("Hi"), assistant("Ho")]], tmp_path / "old", loss_on=loss_on)
    copy = tokenmill.copy_cache(old, tmp_path / "copy", **QUIET)
    with pytest.raises(TokenmillError, match="conversations in its own model's chat template"):
        build(copy, tmp_path / "new", tokenizer=bpe)


def test_ids_that_are_more_than_text_are_bad_documents(tmp_path, bpe):
    tokenizer = load_tokenizer("bytes")
    eos = tokenizer.vocabulary.eos_id
    ids = [[*b"good", eos], [*b"one", eos, *b"two", eos], [*"cut 水".encode()[:-1], eos]]
    old = cache_of(tmp_path / "old", list(map(np.array, ids)), tokenizer=tokenizer)
    with pytest.raises(TokenmillError, match=r"Document 1 .*record 2\).* special token"):
        build(old, tmp_path / "new", tokenizer=bpe)
    with pytest.raises(TokenmillError, match=r"Document 2 .* part of some character"):
        build(old, tmp_path / "new", allow_special=True)
    with pytest.warns(UserWarning, match="left out: 2"):
        assert texts_of(build(old, tmp_path / "new", on_error="skip")) == ["good"]
    assert "ids, record 3: its tokens hold only a part" in run("info", tmp_path / "new").stdout
    new = build(old, tmp_path / "all", allow_special=True, allow_lossy=True)
    assert [each.tolist() for each in new] == [*ids[:2], [*"cut \ufffd".encode(), eos]]


def test_a_cache_of_ids_needs_a_tokenizer_attached(tmp_path, bpe):
    old = build([{"ids": list(b"mill")}], tmp_path / "old", ids_field="ids")
    with pytest.raises(TokenmillError, match="attach-tokenizer"):
        build(old, tmp_path / "new", tokenizer=bpe)
    assert build(old, tmp_path / "ids", ids_field="ids")[0].tolist() == list(b"mill")
    tokenmill.attach_tokenizer(tmp_path / "old", tokenizer="bytes")
    new = build(tmp_path / "old", tmp_path / "new", tokenizer=bpe)
    assert new.decode(new[0][:-1]) == "mill"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": "id"}, "All its attributes go along"),
        ({"validation_fraction": 0.1}, "Its splits go along"),
        ({"max_tokens": 100}, "a view"),
        ({"text_field": "body"}, "leave out text_field"),
        ({"clean": "join:2"}, "reorder --join"),
        ({"clean": "keep:scor>1"}, "Did you mean 'score'"),
        ({"clean": "keep:score>9"}, "gave no document. Dropped: 600 keep:score>9"),
    ],
)
def test_what_cannot_work_on_a_cache_is_refused(raw, tmp_path, options, message):
    old = build(raw, tmp_path / "old", tokenizer="bytes", fields="score")
    with pytest.raises(TokenmillError, match=message):
        build(old, tmp_path / "new", **options)


def test_rows_and_mixed_sources_are_refused(raw, tmp_path):
    old = build(raw, tmp_path / "old", tokenizer="bytes")
    rows = tokenmill.reorder(old, tmp_path / "rows", by="random", seq_len=64, **QUIET)
    with pytest.raises(TokenmillError, match="rows that were cut anywhere"):
        build(rows, tmp_path / "new")
    with pytest.raises(TokenmillError, match="There is no cache at"):
        build([old, raw], tmp_path / "new")
    with pytest.raises(TokenmillError, match="only for a source that is a cache"):
        build(raw, tmp_path / "new", tokenizer="bytes", where="tokens > 1")


def test_search_knows_what_a_later_build_did_to_the_text(tmp_path):
    old = build(iter(["The Old Mill"]), tmp_path / "old", tokenizer="bytes")
    new = build(old, tmp_path / "new", clean="lowercase")
    assert len(tokenmill.search(new, "Old Mill", progress=False)) == 1


def test_given_values_keep_their_names_after_an_edit(annotated, tmp_path):
    tokenmill.annotate(annotated, {"licence": ["free"] * len(annotated)}, **QUIET)
    assert "licence" in build(annotated, tmp_path / "new", clean="nfkc").attributes().column_names


def test_spans_in_text_that_has_since_changed_are_refused(tmp_path):
    rows = [{"text": f"{n}  {passages(50)[0]} {n}", "cut": [[0, 2, 1]]} for n in range(3)]
    options = {"tokenizer": "bytes", "fields": "cut"}
    cleaned = build(rows, tmp_path / "cleaned", clean="lowercase", **options)
    with pytest.raises(TokenmillError, match="the step lowercase has changed"):
        build(cleaned, tmp_path / "new", clean="remove-spans:cut")
    filtered = build(rows, tmp_path / "filtered", clean="min-length:3", **options)
    assert len(build(filtered, tmp_path / "fine", clean="remove-spans:cut")) == 3
    unique = tokenmill.dedup(filtered, tmp_path / "unique", min_span=30, **QUIET)
    with pytest.raises(TokenmillError, match="dedup has cut"):
        build(unique, tmp_path / "new", clean="remove-spans:cut")


def test_joined_files_are_refused(raw, tmp_path):
    old = build(raw, tmp_path / "old", tokenizer="bytes", fields="score")
    options = {"by": "score", "join": "score", "separator": old.decode([old.mask_id])}
    joined = tokenmill.reorder(old, tmp_path / "joined", **options, **QUIET)
    with pytest.raises(TokenmillError, match="joined files"):
        build(joined, tmp_path / "new")


def test_a_union_whose_members_differ_in_attributes(raw, tmp_path):
    one = build(raw / "0.jsonl", tmp_path / "one", tokenizer="bytes", fields="score")
    other = build(raw / "1.jsonl", tmp_path / "other", tokenizer="bytes")
    with pytest.raises(TokenmillError, match="allow_missing_attributes"):
        build([one, other], tmp_path / "new")
    new = build([one, other], tmp_path / "new", allow_missing_attributes=True)
    assert new.attributes("score")[0].null_count == len(other)
    assert new.origin(len(one)) == other.origin(0)


def test_a_cache_among_files_is_not_the_source(raw):
    first = build(raw / "*", raw / "0-cache", tokenizer="bytes")
    for source in (raw / "*", sorted(raw.iterdir()), raw):
        assert build(source, raw / "0-cache", tokenizer="bytes").fingerprint == first.fingerprint


def test_a_cache_that_is_named_beside_files_is_not_left_out_in_silence(raw, tmp_path):
    build([{"text": "some text"}], tmp_path / "old", tokenizer="bytes")
    with pytest.warns(tokenmill.TokenmillWarning, match="old is not read"):
        build([raw, tmp_path / "old"], tmp_path / "new", tokenizer="bytes")


def test_erased_documents_stay_out_and_a_keyed_sample_stays_put(raw, tmp_path, bpe):
    old = build(raw, tmp_path / "old", tokenizer="bytes", fields="id", validation_fraction=0.1)
    before = old.sample(0.5, key="id").fingerprint
    gone = tokenmill.open_cache(old, "validation").attributes("id")["id"][0].as_py()
    tokenmill.erase(tmp_path / "old", f"id LIKE '0-1%' OR id = '{gone}'", progress=False)
    old = tokenmill.open_cache(tmp_path / "old")
    assert old.sample(0.5, key="id").fingerprint == before
    new = build(old, tmp_path / "new", tokenizer=bpe)
    left = {row["id"] for _, rows in contents(new).values() for row in rows}
    every = {row["id"] for seed in range(2) for row in records(seed=seed)}
    assert left == {each for each in every if not each.startswith("0-1")} - {gone}


@pytest.mark.parametrize("around", [False, True])
def test_special_tokens_at_the_ends_of_a_text_stay_in_it(tmp_path, around):
    tokenizer = load_tokenizer("bytes")
    ids = tokenizer.vocabulary
    bos, eos = (tokenizer.decode([id_]) for id_ in (ids.bos_id, ids.eos_id))
    text = f"{bos}keep SECRET and this{eos}"
    spans = [[text.index("SECRET"), text.index(" and"), 1]]
    raw = write_jsonl(tmp_path / "raw.jsonl", [{"text": text, "marked": spans}])
    ends = {"tokenizer": "bytes", "allow_special": True, "add_bos": around, "add_eos": around}
    old = build(raw, tmp_path / "old", fields="marked", **ends)
    assert tokenmill.search(old, f"{bos}keep") and tokenmill.search(old, f"this{eos}")
    for name, clean in ("same", None), ("cut", "remove-spans:marked"):
        expected = build(raw, tmp_path / f"raw-{name}", clean=clean, **ends)
        again = build(old, tmp_path / name, clean=clean, **ends)
        assert build(again, tmp_path / f"{name}-2", **ends)[0].tolist() == expected[0].tolist()


def test_what_is_remembered_of_a_tokenizer_changes_nothing(raw, tmp_path, bpe, monkeypatch):
    monkeypatch.setenv("TOKENMILL_HOME", str(home := tmp_path / "home"))
    build(raw, tmp_path / "old", tokenizer=bpe)
    expected = build(raw, tmp_path / "direct", tokenizer="bytes").fingerprint
    for state in "unknown", "remembered", "damaged":
        if state == "damaged":
            [decoder], [loss] = (home / "decoders").iterdir(), (home / "lost-text").iterdir()
            for memo in decoder, loss:
                memo.write_bytes(b"AAAA" + memo.read_bytes())
        run("build", tmp_path / "old", "--out", tmp_path / state, "--tokenizer", "bytes")
        assert tokenmill.open_cache(tmp_path / state).fingerprint == expected
