import gzip
import json
import os
import stat
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.caches import sentences, snapshot, texts_of, write_jsonl

import tokenmill
from tokenmill import TokenmillError, TokenmillWarning
from tokenmill.prepare.build.capped import WorkersAhead

TEXTS = sentences(300)


def build(source, out, **settings):
    defaults = {"tokenizer": "bytes", "workers": 1, "progress": False}
    return tokenmill.build(source, out, **defaults | settings)


def manifest(out):
    return json.loads((out / "manifest.json").read_text())


@pytest.fixture
def data(tmp_path):
    write_jsonl(tmp_path / "data/b.jsonl", TEXTS[100:])
    write_jsonl(tmp_path / "data/a.jsonl", TEXTS[:100])
    return tmp_path / "data"


def test_documents_keep_source_order_and_origins(data, tmp_path):
    cache = build(data, tmp_path / "out", shard_bytes=3000)
    assert [list(document) for document in cache] == [[*t.encode(), cache.eos_id] for t in TEXTS]
    assert cache.num_tokens == sum(len(text.encode()) + 1 for text in TEXTS)
    expected = [("a.jsonl", n + 1) for n in range(100)] + [("b.jsonl", n + 1) for n in range(200)]
    assert [cache.origin(i) for i in range(300)] == expected
    assert cache.decode(cache[-1][:-1]) == TEXTS[-1]


def test_bytes_do_not_depend_on_workers_or_location(data, tmp_path):
    large = "".join(json.dumps({"text": text * 20}) + "\n" for text in sentences(2000, seed=1))
    (data / "c.jsonl.gz").write_bytes(gzip.compress(large.encode(), 0))
    settings = {"shard_bytes": 2**14, "validation_fraction": 0.1}
    build(data, tmp_path / "one", **settings)
    build(data.rename(tmp_path / "moved"), tmp_path / "three", workers=3, **settings)
    assert snapshot(tmp_path / "one") == snapshot(tmp_path / "three")
    stored = b"".join(filter(None, snapshot(tmp_path / "one").values()))
    assert str(tmp_path).encode() not in stored


def test_fingerprint_ignores_shard_cuts_and_sees_order(data, tmp_path):
    whole = build(data, tmp_path / "whole")
    assert build(data, tmp_path / "cut", shard_bytes=999).fingerprint == whole.fingerprint
    swapped = write_jsonl(tmp_path / "s.jsonl", [TEXTS[1], TEXTS[0], *TEXTS[2:]])
    others = [
        build(swapped, tmp_path / "swapped"),
        build(data, tmp_path / "lines", line_ends=True),
        build(data, tmp_path / "bos", add_bos=True),
    ]
    assert len({cache.fingerprint for cache in [whole, *others]}) == 4


def test_validation_is_chosen_by_text(tmp_path):
    texts = sentences(2000)
    source = write_jsonl(tmp_path / "twice.jsonl", texts + texts[::-1])
    train = build(source, tmp_path / "out", validation_fraction=0.1, shard_bytes=50_000)
    validation = tokenmill.open_cache(tmp_path / "out", split="validation")
    kept, held = texts_of(train), texts_of(validation)
    assert sorted(kept + held) == sorted(texts * 2)
    assert not set(kept) & set(held)
    assert abs(len(held) / 2 - 200) < 4 * (2000 * 0.1 * 0.9) ** 0.5
    assert [texts[validation.origin(i).record - 1] for i in range(9)] == held[:9]


@given(
    lines=st.lists(st.sampled_from(["", "a", "bcd", "efghijk", None]), max_size=12),
    documents=st.none() | st.integers(1, 8),
    tokens=st.none() | st.integers(2, 30),
    shard_bytes=st.sampled_from([20, 10**6]),
)
@pytest.mark.filterwarnings("ignore::tokenmill.TokenmillWarning")
def test_a_cap_keeps_a_prefix(tmp_path_factory, lines, documents, tokens, shard_bytes):
    folder, lines = tmp_path_factory.mktemp("cap"), ["z", *lines]
    rows = ["{cut" if line is None else json.dumps({"text": line}) for line in lines]
    (folder / "a.jsonl").write_text("\n".join(rows))
    kept, drops, used = [], 0, 0
    for line in lines:
        if (
            len(kept) == documents
            or used == tokens
            or (line and used + len(line) >= (tokens or 999))
        ):
            break
        drops += not line
        if line:
            kept.append(line)
            used += len(line) + 1
    caps = {"max_documents": documents, "max_tokens": tokens, "shard_bytes": shard_bytes}
    for _ in range(2):
        assert texts_of(build(folder / "a.jsonl", folder / "out", on_error="skip", **caps)) == kept
    assert sum(manifest(folder / "out")["dropped"].values()) == drops


def test_a_cap_ends_an_endless_source_and_ignores_what_follows(tmp_path):
    def endless():
        yield from TEXTS[:5]
        while True:
            yield {"other": "x" * 1000}
            yield "y" * 100_000

    assert texts_of(build(endless(), tmp_path / "out", max_documents=5)) == TEXTS[:5]


def test_a_bad_line_is_named_or_counted(tmp_path):
    lines = [json.dumps({"text": text}) for text in TEXTS[:100]]
    lines[40] = lines[40][:-3]
    (source := tmp_path / "a.jsonl").write_text("\n".join(lines))
    with pytest.raises(TokenmillError, match=r"a\.jsonl, line 41: .*on_error='skip'"):
        build(source, tmp_path / "out", shard_bytes=1500)
    with pytest.warns(TokenmillWarning, match="record 41 of a.jsonl"):
        cache = build(source, tmp_path / "out", shard_bytes=1500, on_error="skip")
    assert texts_of(cache) == TEXTS[:40] + TEXTS[41:100]
    assert manifest(tmp_path / "out")["dropped"] == {"bad record": 1}
    with pytest.raises(TokenmillError, match="on_error='skip'"):
        build(source, tmp_path / "out", shard_bytes=1500)


def test_ids_are_stored_unchanged_and_checked(tmp_path):
    rows = np.random.RandomState(0).randint(0, 70_000, (20, 128)).tolist()
    source = write_jsonl(tmp_path / "ids.jsonl", [{"ids": row} for row in rows])
    cache = build(source, tmp_path / "bare", tokenizer=None, ids_field="ids")
    assert [document.tolist() for document in cache] == rows
    assert (cache.vocab_size, cache.eos_id) == (np.max(rows) + 1, None)
    with pytest.raises(TokenmillError, match="needs a tokenizer"):
        cache.decode([1])
    with pytest.raises(TokenmillError, match=r"line 1: id \d+ is outside the vocabulary"):
        build(source, tmp_path / "small", ids_field="ids")
    ended = build([{"ids": [1, 2]}], tmp_path / "ended", ids_field="ids", add_eos=True)
    assert ended[0].tolist() == [1, 2, ended.eos_id]


def test_files_follow_the_umask(data, tmp_path):
    before = os.umask(0o002)
    try:
        build(data, tmp_path / "out")
    finally:
        os.umask(before)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "out").rglob("*")}
    assert modes == {0o664, 0o775}


def test_builds_from_a_script_with_no_guard_that_has_used_threads(data, tmp_path):
    script = f"""
import tokenizers, torch, tokenmill
print("started")
torch.ones(256, 256) @ torch.ones(256, 256)
model = tokenizers.models.WordLevel({{"a": 0}}, unk_token="a")
tokenizers.Tokenizer(model).encode_batch(["a"] * 100)
print(len(tokenmill.build({str(data)!r}, "out", tokenizer="bytes", workers=2, shard_bytes=3000)))
"""
    (tmp_path / "script.py").write_text(script)
    for arguments in (["script.py"], ["-c", script]):  # like a notebook, `-c` has no main file
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True)
        assert done.stdout.split() == [b"started", b"300"], done.stderr
        (tmp_path / "out").rename(tmp_path / f"out{len(arguments)}")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tokenizer": None}, "tokenizer="),
        ({"workers": 0}, "workers must be"),
        ({"validation_fraction": 1}, "validation_fraction"),
        ({"validation_fraction": float("nan")}, "validation_fraction"),
        ({"validation_fraction": 0.999999}, "lower validation_fraction="),
        ({"max_documents": 0}, "max_documents"),
        ({"max_tokens": 1}, "max_tokens="),
        ({"on_error": "ignore"}, "stop, skip"),
        ({"executor": "spark"}, "local, ray"),
        ({"share": 1}, "shares="),
        ({"share": 2, "shares": 2}, "count from 0"),
        ({"share": 0, "shares": 2, "max_documents": 5}, "in order"),
        ({"text_field": "body", "on_error": "skip"}, "no document.*text"),
    ],
)
def test_wrong_settings_are_explained(data, tmp_path, settings, message):
    with pytest.raises(TokenmillError, match=message):
        build(data, tmp_path / "out", **settings)
    assert not (tmp_path / "out/manifest.json").exists()


@pytest.mark.parametrize("cap", [{"max_documents": 900}, {"max_tokens": 50_000}])
def test_workers_go_ahead_of_a_capped_build_and_change_nothing(tmp_path, monkeypatch, cap):
    monkeypatch.setattr("tokenmill.prepare.build.capped._LEAST_SECONDS", 0)
    taken, ahead = [], WorkersAhead.__call__
    monkeypatch.setattr(WorkersAhead, "__call__", lambda *a: taken.append(ahead(*a)) or taken[-1])
    # Long records come first, so that workers overshoot, as far as a bad record.
    first = [{"text": "a", "unread": "b" * 999}] * 40
    write_jsonl(tmp_path / "a.jsonl", [*first, *sentences(2000), {"other": 1}, *sentences(900)])
    for workers in (1, 2):
        options = {"tokenizer": "bytes", "shard_bytes": 20_000, "workers": workers}
        tokenmill.build(tmp_path / "a.jsonl", tmp_path / str(workers), **options, **cap)
    assert sum(taken) > 10
    assert snapshot(tmp_path / "2") == snapshot(tmp_path / "1")
