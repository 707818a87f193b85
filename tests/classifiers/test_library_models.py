"""`Classifier` with Hugging Face and fastText models, against those libraries' own answers."""

import json
import os
import shutil
import subprocess
import sys

import fasttext
import numpy as np
import pytest
import torch
import transformers
from support.caches import sentences, write_jsonl
from support.commands import run
from support.ray_cluster import confined

import tokenmill
from tokenmill import Classifier, TokenmillError
from tokenmill.prepare.annotate import annotate, shared_pass
from tokenmill.prepare.annotators.classifier.transformer import TransformerModel

TEXTS = [*sentences(60), "mill " * 3000, " \n"]
WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    "mill",
    "grain",
    "stone",
    "flour",
    "old",
    ".",
]
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def build(path, texts=TEXTS):
    source = write_jsonl(path.with_suffix(".jsonl"), texts)
    return tokenmill.build(source, path, tokenizer="bytes", workers=1, progress=False)


def scored(cache, model, **keywords):
    annotator = {"found": Classifier(model, **keywords)}
    tokenmill.annotate(cache, annotator, workers=1, overwrite=True, progress=False)
    return cache.attributes(["found"])["found"].to_pylist()


@pytest.fixture
def cache(tmp_path):
    return build(tmp_path / "cache")


def tiny_model(folder, family="Bert", head="ForSequenceClassification", seed=0, **settings):
    torch.manual_seed(seed)
    small = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    small |= {"vocab_size": len(WORDS), "max_position_embeddings": 24, "initializer_range": 0.5}
    config = getattr(transformers, f"{family}Config")(**small, **settings)
    getattr(transformers, family + head)(config).save_pretrained(folder, max_shard_size="60kB")
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=24).save_pretrained(folder)
    return folder


def piped(model, texts, **keywords):
    pipeline = transformers.pipeline("text-classification", str(model), device="cpu")
    found = pipeline(texts, top_k=None, truncation=True, **keywords)
    return [{each["label"]: each["score"] for each in own} for own in found]


@pytest.mark.parametrize(
    "settings",
    [
        {"num_labels": 3},
        {"num_labels": 3, "problem_type": "multi_label_classification"},
        {"num_labels": 2, "problem_type": "regression"},
        {"family": "GPT2"},  # with no id for padding
        {"family": "GPT2", "pad_token_id": 0},
    ],
    ids=str,
)
def test_a_label_has_the_pipelines_score(cache, tmp_path, settings):
    model = tiny_model(tmp_path / "model", **settings)
    expected = piped(model, TEXTS[: len(cache)])
    found = scored(cache, model, label="LABEL_1")
    assert found == pytest.approx([each["LABEL_1"] for each in expected], abs=1e-4)
    assert np.std(found) > 0.01
    if settings.get("problem_type") == "regression":
        with pytest.raises(TokenmillError, match=r"several numbers.*label=.*'LABEL_0'"):
            scored(cache, model)
    else:
        assert scored(cache, model) == [max(each, key=each.get) for each in expected]


@pytest.mark.parametrize("problem", ["regression", None])
def test_one_output_is_stored_as_it_is(cache, tmp_path, problem):
    model = tiny_model(tmp_path / "model", num_labels=1, problem_type=problem)
    for keywords, limit in ({}, 24), ({"max_tokens": 6}, 6):
        expected = [each["LABEL_0"] for each in piped(model, TEXTS[: len(cache)], max_length=limit)]
        assert scored(cache, model, **keywords) == pytest.approx(expected, abs=1e-4)


def test_a_model_from_the_hub(tmp_path, hub):
    texts = ["A fine, warm film.", "Dull and far too long.", "It was good. " * 200]
    cache = build(tmp_path / "cache", texts)
    expected = [each["POSITIVE"] for each in piped(hub(SENTIMENT), texts)]
    assert scored(cache, SENTIMENT, label="POSITIVE") == pytest.approx(expected, abs=1e-5)
    with pytest.raises(TokenmillError, match="not a fastText model"):
        scored(cache, f"{SENTIMENT}/config.json")


def test_what_would_run_code_or_score_at_random_is_refused(cache, tmp_path):
    good = tiny_model(tmp_path / "good")

    def changed(name, *, without=(), **settings):
        folder = shutil.copytree(good, tmp_path / name, ignore=shutil.ignore_patterns(*without))
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | settings))
        return folder

    pickled = changed("pickled", without=["*.safetensors*"])
    torch.save({}, pickled / "pytorch_model.bin")
    headless = tiny_model(tmp_path / "headless", head="Model")
    (nameless := shutil.copytree(headless, tmp_path / "nameless") / "config.json").write_text(
        nameless.read_text().replace('"BertModel"', "")
    )
    refusals = {
        pickled: "a pickle can run code",
        pickled / "pytorch_model.bin": "not a fastText model",
        changed("code", auto_map={"AutoConfig": "own.Config"}): "code from its repository",
        changed("wordless", without=["tokenizer*", "vocab*"]): "no tokenizer",
        headless: "It is a BertModel",
        nameless.parent: "lack the weights classifier",
        tmp_path: "no config.json",
        tmp_path / "absent": "no such file or folder",
    }
    for model, message in refusals.items():
        with pytest.raises(TokenmillError, match=message):
            scored(cache, model)
    with pytest.raises(TokenmillError, match=r"no label 'good'.*'LABEL_0', 'LABEL_1'"):
        scored(cache, good, label="good")
    with pytest.raises(TokenmillError, match="at most 24 tokens"):
        scored(cache, good, max_tokens=25)


def test_it_resumes_and_knows_its_model_by_digest(cache, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(shared_pass, "_LEAST_UNIT", 64 * 2000)
    model, seen, scores = tiny_model(tmp_path / "model"), [], TransformerModel.scores

    def stopping(self, batch):
        seen.append(batch.first)
        if len(seen) == 3:
            raise KeyboardInterrupt
        return scores(self, batch)

    monkeypatch.setattr(TransformerModel, "scores", stopping)
    with pytest.raises(KeyboardInterrupt):
        tokenmill.annotate(cache, Classifier(model), workers=1)
    moved = model.rename(tmp_path / "moved")
    for _ in range(2):
        tokenmill.annotate(cache, Classifier(moved), workers=1)
    assert len(seen) == len(set(seen)) + 1
    said = capsys.readouterr().err
    assert "more than 24 of its tokens was truncated" in said
    digest = said.partition("from the model ")[2][:32]
    (added,) = (tmp_path / "cache/attributes/added").iterdir()
    assert f" {digest} max_tokens=24" in added.read_text()

    other, newer = tiny_model(tmp_path / "other", seed=1), build(tmp_path / "new", sentences(5, 1))
    with pytest.raises(TokenmillError, match="already has an attribute 'classifier'"):
        tokenmill.annotate(cache, Classifier(other), workers=1)
    with pytest.raises(TokenmillError, match=f"from the model {digest}.*could not be compared"):
        tokenmill.annotate([cache, newer], Classifier(other), workers=1)
    tokenmill.annotate([cache, newer], Classifier(moved), workers=1)
    assert newer.attributes(["classifier"])["classifier"].null_count == 0


def test_each_gpu_gets_a_worker_of_its_own(cache, tmp_path, monkeypatch):
    """The GPUs are made up, so the workers find none and score on the CPU."""

    class Devices(tokenmill.Annotator):
        names = ("pid", "device")

        def annotate(self, batch):
            device = os.environ.get("CUDA_VISIBLE_DEVICES")
            return {"pid": [os.getpid()] * len(batch), "device": [device] * len(batch)}

    model = tiny_model(tmp_path / "model")
    expected = scored(cache, model, label="LABEL_0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a,GPU-b")
    monkeypatch.setattr(shared_pass, "_LEAST_UNIT", 64 * 2000)
    monkeypatch.setattr(annotate, "_TOKENS_FOR_A_WORKER", 1)
    monkeypatch.setattr("tokenmill.prepare.jobs.options.usable_cores", lambda: 8)
    tokenmill.annotate(cache, [Classifier(model, label="LABEL_0"), Devices()], progress=False)
    found = cache.attributes(["pid", "device", "classifier"]).to_pydict()
    workers = set(zip(found["device"], found["pid"], strict=True))
    assert sorted(device for device, _ in workers) == ["GPU-a", "GPU-b"]
    assert found["classifier"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.alone
def test_on_ray_each_task_asks_for_a_gpu(cache, tmp_path):
    """Ray counts the GPUs that it is told of, whether or not they exist."""
    model = tiny_model(tmp_path / "model")
    script = """
import ray, tokenmill

class Gpus(tokenmill.Annotator):
    names = ["gpus"]

    def annotate(self, batch):
        return {"gpus": [len(ray.get_gpu_ids())] * len(batch)}

tokenmill.annotate("cache", [tokenmill.Classifier("model"), Gpus()], executor="ray")
"""
    env = confined(tmp_path / "home") | {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}'}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env, check=True)
    found = cache.attributes(["classifier", "gpus"]).to_pydict()
    assert set(found["gpus"]) == {1}
    assert found["classifier"] == scored(cache, model)


@pytest.mark.parametrize("loss", ["softmax", "hs", "ova"])
def test_fasttext_scores_are_the_librarys(cache, tmp_path, loss):
    lines = [f"__label__{t.split()[1]} {' '.join(t.split())}\n" for t in sentences(300, seed=1)]
    (tmp_path / "train.txt").write_text("".join(lines))
    settings = {"dim": 4, "bucket": 1000, "wordNgrams": 2, "lr": 1, "thread": 1, "verbose": 0}
    library = fasttext.train_supervised(str(tmp_path / "train.txt"), loss=loss, **settings)
    library.save_model(model := str(tmp_path / "model.bin"))
    texts = [text.replace("\n", " ") for text in TEXTS[: len(cache)]]
    expected = [dict(zip(*library.predict(text, k=-1), strict=True)) for text in texts]
    for label in "mill", "__label__mill":
        found = scored(cache, model, label=label)
        assert found == [each.get("__label__mill", 0) for each in expected]
    assert scored(cache, model) == [library.predict(text)[0][0][9:] for text in texts]
    with pytest.raises(TokenmillError, match="reads the whole text"):
        scored(cache, model, max_tokens=5)
    if loss == "softmax":
        flags = ("--label", "mill", "--name", "mill", "--workers", 2)
        done = run("annotate", tmp_path / "cache", "classifier", model, *flags)
        assert "mill is the probability of 'mill'" in done.stdout
        assert cache.attributes(["mill"])["mill"].to_pylist() == found


@pytest.mark.parametrize(
    "quantize", [None, {}, {"qout": True}, {"qout": True, "qnorm": True}], ids=str
)
def test_a_fasttext_file_is_refused_unless_it_is_whole(cache, tmp_path, quantize):
    (tmp_path / "train.txt").write_text("".join(f"__label__{n} {n} mill\n" for n in range(300)))
    library = fasttext.train_supervised(str(tmp_path / "train.txt"), dim=5, thread=1, verbose=0)
    if quantize is not None:
        library.quantize(**quantize)
    library.save_model(str(model := tmp_path / "model.ftz"))
    assert scored(cache, model)[0] == library.predict(TEXTS[0].replace("\n", " "))[0][0][9:]
    whole = model.read_bytes()
    for size in 30, 200, len(whole) // 2, len(whole) - 8:
        model.write_bytes(whole[:size])
        with pytest.raises(TokenmillError, match="cut short"):
            scored(cache, model)
