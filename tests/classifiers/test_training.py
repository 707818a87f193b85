"""`train_classifier`, and scoring with its model."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
from support.caches import cache_of, sentences, snapshot, write_jsonl
from support.commands import run

import tokenmill
from tokenmill import Classifier, TokenmillError

EOS = 4999
IDS = {"size": 5000, "eos_id": EOS, "after": (EOS,), "special_ids": (EOS,)}


def labelled(path, documents, **attributes):
    cache = cache_of(path, [np.append(each, EOS) for each in documents], per_shard=500, **IDS)
    return tokenmill.annotate(cache, attributes, progress=False) if attributes else cache


def topical(path, count, seed=0, shares=(0.5, 0.3, 0.2)):
    """Each topic has ids of its own, among noise. `density` is how much of a document they are."""
    random = np.random.RandomState(seed)
    topics, densities = random.choice(3, count, p=shares), random.uniform(0.1, 0.6, count)
    documents = [random.randint(100, 300, random.randint(40, 120)) for _ in range(count)]
    for document, topic, density in zip(documents, topics, densities, strict=True):
        own = random.rand(len(document)) < density
        document[own] = 10 * topic + random.randint(10, size=own.sum())
    names = np.array(["web", "code", "art"])[topics].tolist()
    return labelled(path, documents, topic=names, density=densities)


def train(cache, expression, out, **keywords):
    return tokenmill.train_classifier(cache, expression, out, progress=False, **keywords)


def column(cache, name):
    return np.array(cache.attributes([name])[name].to_pylist())


def scored(cache, model, **keywords):
    annotator = {"found": Classifier(model, **keywords)}
    tokenmill.annotate(cache, annotator, overwrite=True, progress=False)
    return column(cache, "found")


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    return topical(tmp_path_factory.mktemp("taught") / "cache", 2000)


@pytest.fixture
def unseen(tmp_path):
    return topical(tmp_path / "unseen", 300, seed=1)


def test_it_learns_true_or_false(taught, unseen, tmp_path):
    report = train(taught, "topic = 'art'", tmp_path / "model")
    assert (report.documents, report.held_out_documents, report.left_out) == (1800, 200, {})
    assert report.auc > 0.99 and report.accuracy > 0.95 and report.rmse is None
    found = scored(unseen, tmp_path / "model")
    assert np.mean((found > 0.5) == (column(unseen, "topic") == "art")) > 0.95
    assert scored(unseen, tmp_path / "model", label="false") == pytest.approx(1 - found)


def test_it_learns_a_class(taught, unseen, tmp_path):
    report = train(taught, "topic", tmp_path / "model")
    assert report.labels == ["art", "code", "web"] and report.accuracy > 0.95
    assert np.mean(scored(unseen, tmp_path / "model") == column(unseen, "topic")) > 0.95
    shares = [scored(unseen, tmp_path / "model", label=label) for label in report.labels]
    assert sum(shares) == pytest.approx(1)


def test_it_learns_a_number_of_any_scale(taught, unseen, tmp_path):
    report = train(taught, "5000 + 1000 * density", tmp_path / "model")
    errors = scored(unseen, tmp_path / "model") - (5000 + 1000 * column(unseen, "density"))
    assert report.correlation > 0.9 and report.auc is None
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(report.rmse, rel=0.2)


def test_it_learns_the_order_of_tokens_all_through_long_documents(tmp_path):
    random = np.random.RandomState(0)
    rises = random.rand(200) < 0.5
    documents = [
        np.append(random.randint(100, 110, 5000), np.tile([1, 2, 3] if each else [3, 2, 1], 700))
        for each in rises
    ]
    cache = labelled(tmp_path / "cache", documents, rises=rises)
    assert train(cache, "rises", tmp_path / "whole").auc == 1
    assert train(cache, "rises", tmp_path / "start", max_tokens=200).auc < 0.8


def test_a_token_learns_from_those_that_are_spelt_like_it(tmp_path, hub):
    """Each document is one token, so no held-out token is ever seen in training."""
    tokenizer = hub("openai-community/gpt2")
    words = tokenizers.Tokenizer.from_pretrained(tokenizer).get_vocab()
    records = [
        {"text": word, "ing": word.endswith("ing")}
        for word in sorted(words)
        if word.isascii() and word.isalpha() and word.endswith(("ing", "ed"))
    ]
    source = write_jsonl(tmp_path / "words.jsonl", records)
    cache = tokenmill.build(source, tmp_path / "cache", tokenizer=tokenizer, fields=["ing"])
    assert train(cache.where("tokens = 2"), "ing", tmp_path / "model").auc > 0.95


def slow_outputs(folder, document):
    """A model's outputs, from the description of its folder."""
    settings = json.loads((folder / "classifier.json").read_text())
    weights, rows = np.load(folder / "weights.npy"), []
    for start, first in enumerate(document):
        state = (first + 1) * 0x9E3779B1 % 2**32
        rows.append(first)
        for token in document[start + 1 : start + settings["order"]]:
            state = (state ^ token) * 0x9E3779B1 % 2**32
            rows.append(IDS["size"] + (state >> 32 - settings["bits"]))
    return weights[rows].sum(axis=0, dtype=float) / max(len(rows), 1) + settings["bias"]


def test_scores_equal_a_slow_twins(taught, tmp_path):
    random = np.random.RandomState(0)
    documents = [random.randint(0, 300, n).tolist() for n in (0, 1, 2, 3, 1024, 1025, 1026, 2500)]
    cache = labelled(tmp_path / "cache", documents)
    train(taught, "density", number := tmp_path / "number")
    expected = [slow_outputs(number, each)[0] for each in documents]
    assert scored(cache, number) == pytest.approx(expected, abs=1e-5)
    expected = [slow_outputs(number, each[:7])[0] for each in documents]
    assert scored(cache, number, max_tokens=7) == pytest.approx(expected, abs=1e-5)
    train(taught, "topic", classes := tmp_path / "classes")
    odds = np.exp([slow_outputs(classes, each) for each in documents])
    assert scored(cache, classes, label="code") == pytest.approx(odds[:, 1] / odds.sum(axis=1))


def test_the_seed_alone_decides_the_model(taught, tmp_path):
    def files(cache, name, **keywords):
        train(cache, "density > 0.3", tmp_path / name, **keywords)
        return snapshot(tmp_path / name)

    first = files(taught, "first", workers=1)
    assert sorted(first) == ["classifier.json", "weights.npy"]
    assert files(taught, "threads", workers=3) == first
    assert files(taught.repeat(3), "repeated") == first
    assert files(taught, "seed", seed=1) != first


def test_copies_do_not_leak_into_the_held_out_documents(tmp_path):
    """The labels are noise, so only a model that has seen a document can tell its label."""
    random = np.random.RandomState(0)
    documents, noise = list(random.randint(0, EOS, (1000, 30))), random.rand(1000) < 0.5
    cache = labelled(tmp_path / "cache", documents * 3, noise=np.tile(noise, 3))
    report = train(cache.repeat(2), "noise", tmp_path / "model")
    assert report.left_out == {"copy": 5000}
    assert 0.35 < report.auc < 0.65
    near = train(cache, "noise::INT + document / 1e6", tmp_path / "near")  # no two labels are equal
    assert near.held_out_documents == 300 and abs(near.correlation) < 0.3


def test_a_sample_keeps_a_rare_class_and_the_views_odds(tmp_path):
    cache = topical(tmp_path / "cache", 6000, shares=(0.49, 0.49, 0.02))
    report = train(cache, "topic = 'art'", tmp_path / "model", sample_tokens=40_000)
    assert 300 < report.documents + report.held_out_documents < 400 and report.auc > 0.98
    assert report.documents + report.held_out_documents + sum(report.left_out.values()) == 6000
    train(cache, "document % 50 = 0", tmp_path / "noise", sample_tokens=40_000)
    assert 0.01 < scored(cache, tmp_path / "noise").mean() < 0.04


def test_nulls_and_erased_documents_are_left_out_of_a_union(unseen, tmp_path):
    tokenmill.erase(topical(tmp_path / "other", 300, seed=2), list(range(10)), progress=False)
    union = tokenmill.open_cache([tmp_path / "unseen", tmp_path / "other"])
    report = train(union, "CASE WHEN document >= 100 THEN topic END", tmp_path / "model")
    assert report.left_out == {"no label": 100, "erased": 10}


def test_what_cannot_be_learnt_or_used_is_refused(taught, tmp_path):
    model = tmp_path / "model"
    refusals = {
        "density > 2": "nothing to learn",
        "CASE WHEN document < 5 THEN topic END": r"at least 20 .* got 5 .* no label: 1,995",
        "CASE WHEN document < 0 THEN topic END": "got 0",
        "document::VARCHAR": "more than 256 classes",
        "[density]": "must give one value",
        "densty": "Did you mean 'density'",
    }
    for expression, message in refusals.items():
        with pytest.raises(TokenmillError, match=message):
            train(taught, expression, model)
    assert not model.exists()
    train(taught, "density", model)
    with pytest.raises(TokenmillError, match="already holds a model"):
        train(taught, "topic", model)
    train(taught, "topic", model, overwrite=True)
    with pytest.raises(TokenmillError, match="holds other files"):
        train(taught, "topic", tmp_path, overwrite=True)
    damaged = shutil.copytree(model, tmp_path / "damaged")
    (damaged / "weights.npy").write_bytes((model / "weights.npy").read_bytes()[:-1] + b"!")
    with pytest.raises(TokenmillError, match="does not match its checksum"):
        scored(taught, damaged)


def test_another_vocabulary_of_the_same_size_is_refused(taught, tmp_path):
    one, other = (
        cache_of(tmp_path / name, list(taught), digest=name, **IDS) for name in ("one", "other")
    )
    train(one, "tokens > 80", tmp_path / "model")
    for cache in other, cache_of(tmp_path / "small", [[1, 2]], size=300):
        with pytest.raises(TokenmillError, match="trained on another vocabulary"):
            scored(cache, tmp_path / "model")


def test_a_model_at_a_url(taught, unseen, tmp_path):
    train(taught, "density", "memory://models/density")
    train(taught, "density", tmp_path / "model")
    assert (scored(unseen, "memory://models/density") == scored(unseen, tmp_path / "model")).all()


def test_the_commands_need_no_torch_and_decode_nothing(tmp_path):
    records = [{"text": text, "river": "río" in text} for text in sentences(2000)]
    source, model = write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "model"
    cache = tokenmill.build(source, tmp_path / "cache", tokenizer="bytes", fields=["river"])
    done = run("train-classifier", tmp_path / "cache", "--expression", "river", "--out", model)
    assert "on 200 held out: AUC " in done.stdout
    script = f"""
import sys
from tokenmill.cli.app import main

sys.argv[1:] = ["annotate", {str(tmp_path / "cache")!r}, "classifier", {str(model)!r}]
sys.modules["tokenmill.tokenization.decoder"] = decoder = type(sys)("decoder")
decoder.HEAD_BYTES = decoder.PieceTable = decoder.decoder_for = None
sys.modules["torch"] = sys.modules["transformers"] = None
main()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "classifier is the probability of 'true'" in done.stdout, done.stderr
    assert np.mean((column(cache, "classifier") > 0.5) == column(cache, "river")) > 0.9
    failed = run("annotate", tmp_path / "cache", "classifier", model, "more", ok=False)
    assert "takes one model" in failed.stderr
