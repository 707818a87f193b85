"""A repository laid out like allenai/c4, on a loopback Hub."""

import gzip
import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from support.caches import sentences, texts_of
from support.hub_server import card, serve_hub
from support.streams import loader_of, one_pass, plain, stream_of, texts_in

import tokenmill
from tokenmill import TokenmillError
from tokenmill.storage import retries
from tokenmill.stream import frozen

C4 = "hf://datasets/allenai/c4"
SHARDS = {"train": (5, 1024), "validation": (2, 8)}


def packed(texts):
    records = ({"text": t, "timestamp": "2019-04-25T12:57:54Z", "url": "x"} for t in texts)
    return gzip.compress("".join(json.dumps(r) + "\n" for r in records).encode(), 0, mtime=0)


def shard_texts(split, number):
    return [f"{split} {number} {text}" for text in sentences(30, seed=number)]


def repository():
    configs = {
        name: {split: f"{name}/c4-{split}.*.json.gz" for split in SHARDS}
        for name in ("en", "realnewslike")
    }
    files = {"README.md": card(configs)}
    for split, (count, total) in SHARDS.items():
        files[f"realnewslike/c4-{split}.00000-of-00001.json.gz"] = packed(["another config"])
        for number in range(count):
            name = f"en/c4-{split}.{number:05}-of-{total:05}.json.gz"
            files[name] = packed(shard_texts(split, number))
    return files


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve_hub(tmp_path_factory.mktemp("hub")) as server:
        server.commit("allenai/c4", repository())
        yield server


@pytest.mark.parametrize("split", SHARDS)
def test_both_splits_causal_and_masked(server, split, tmp_path):
    texts = Counter(t for number in range(SHARDS[split][0]) for t in shard_texts(split, number))
    options = {"config": "en", "split": split, "tokenizer": "bytes", "add_bos": True}
    stream = stream_of(C4, **options)
    cache = tokenmill.build(C4, tmp_path / "cache", workers=1, progress=False, **options)
    in_order = {"shuffle": False, "drop_last": False}
    assert plain(loader_of(stream, **in_order)) == plain(loader_of(cache, **in_order))
    assert Counter(texts_of(cache)) == texts

    masked = {"objective": tokenmill.MaskedLM(), "packing": "truncate", "seq_len": 512}
    batches = list(loader_of(stream, drop_last=False, **masked))
    inputs, labels = (np.concatenate([b[key] for b in batches]) for key in ("input_ids", "labels"))
    restored = [{"input_ids": np.where(labels < 0, inputs, labels)}]
    assert Counter(texts_in(restored)) == texts
    assert 0.13 < (labels >= 0).sum() / (restored[0]["input_ids"] < 256).sum() < 0.17
    assert 0.7 < (inputs[labels >= 0] == 259).mean() < 0.9


def test_passing_failures_are_retried_and_lasting_ones_reported(server, monkeypatch):
    monkeypatch.setattr(retries, "PAUSES", (0,) * 6)
    texts = sentences(200)
    stream = stream_of(server.put("web.json.gz", packed(texts)))
    server.fail("web", 503, "drop", "cut", 429)
    assert one_pass(stream) == Counter(texts)
    assert not server.faults
    server.fail("web", *[503] * 7)
    with pytest.raises(TokenmillError, match=r"web\.json\.gz: it still failed"):
        one_pass(stream)


def test_resume_from_the_hub_a_local_copy_and_a_later_commit(server, tmp_path, monkeypatch):
    monkeypatch.setattr(frozen, "END_BYTES", 1)  # so that only the Hub's hashes can tell
    files = repository()
    began = server.commit("me/c4", files)
    source = "hf://datasets/me/c4/en/c4-train.*"
    loader = loader_of(stream_of(source))
    batches = iter(loader)
    list(islice(batches, 15))
    state, rest = loader.state_dict(), plain(batches)

    def resumed(*source, **options):
        loader = loader_of(stream_of(*source, **options))
        loader.load_state_dict(state)
        return plain(loader)

    for name in files:
        if name.startswith("en/"):
            (tmp_path / name.removeprefix("en/")).write_bytes(files[name])
    assert resumed(tmp_path / "c4-train.0000*") == rest  # a few shards, on purpose
    server.commit("me/c4", files | {"README.md": b"Only the card is new."})
    assert resumed(source) == rest
    name = "en/c4-train.00003-of-01024.json.gz"
    server.commit("me/c4", files | {name: files[name].replace(b"grain", b"brain")})
    with pytest.raises(TokenmillError, match=f"source has changed.*revision='{began}'"):
        resumed(source)
    assert resumed(source, revision=began) == rest
