"""A classifier over token ids beside fastText: held-out AUC, and the speed of scoring.

Sections: accuracy, speed. The Hub model's labels take about 6 minutes of a core, and are kept in
the work folder.
"""

import hashlib
import json
import os
import random
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import harness
from harness import CORES, GPT2, Sample

TEACHER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PASSAGES, CHARACTERS = 6000, 1000
TEACHER_PASSAGES, TEACHER_CHARACTERS = 5000, 160
TEST_EVERY = 4  # neither side trains on these passages
# fastText is credited with the best of these on the test passages themselves.
SETTINGS = [
    {"wordNgrams": 1, "lr": 0.2, "epoch": 10},
    {"wordNgrams": 1, "lr": 0.5, "epoch": 25},
    {"wordNgrams": 2, "lr": 0.5, "epoch": 10},
    {"wordNgrams": 2, "lr": 1.0, "epoch": 25},
    {"wordNgrams": 2, "lr": 1.0, "epoch": 50},
    {"wordNgrams": 3, "lr": 1.0, "epoch": 25},
    {"wordNgrams": 1, "lr": 1.0, "epoch": 25, "minn": 3, "maxn": 5},
]
SMALL = {"dim": 16, "bucket": 2**20, "thread": 1, "verbose": 0}


def records(files):
    for file in files:
        with open(file, encoding="utf-8") as lines:
            yield from map(json.loads, lines)


def write_records(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def passages(files, count, characters):
    """Distinct passages as (id, text), each from another document, in a random order."""
    rng, found = random.Random(0), {}
    for record in records(files):
        if (spare := len(record["text"]) - characters) >= 0:
            start = rng.randint(0, spare)
            found[record["text"][start : start + characters]] = str(record["id"])
    return [(found[text], text) for text in rng.sample(list(found), min(count, len(found)))]


def build(bench, name, rows):
    import tokenmill

    source = write_records(bench.work / "classifiers" / f"{name}.jsonl", rows)
    fields = [key for key in rows[0] if key != "text"] or None
    out = bench.scratch(f"classifiers/{name}")
    cache = tokenmill.build(source, out, tokenizer=GPT2, fields=fields, progress=False)
    assert len(cache) == len(rows)
    return cache


def positive_probabilities(file):
    from transformers import pipeline

    texts = [record["text"] for record in records([file])]
    found = pipeline("text-classification", TEACHER)(texts, batch_size=16, top_k=None)
    return [next(each["score"] for each in own if each["label"] == "POSITIVE") for own in found]


def sentiment(bench):
    """Model-labelled: whether a Hub model finds a short passage of prose positive."""
    drawn = passages(bench.files("prose"), TEACHER_PASSAGES, TEACHER_CHARACTERS)
    texts = {" ".join(text.split()[1:-1]) for _, text in drawn} - {""}
    rows = [{"text": text} for text in sorted(texts, key=lambda text: (len(text), text))]
    file = write_records(bench.work / "classifiers" / "teacher.jsonl", rows)
    kept = bench.work / f"sentiment-{hashlib.sha256(file.read_bytes()).hexdigest()[:16]}.json"
    if not kept.exists():
        print(f"Labelling {len(rows):,} passages with {TEACHER}", file=sys.stderr)
        kept.write_text(json.dumps(bench.call(positive_probabilities, file).value))
    pairs = zip(rows, json.loads(kept.read_text()), strict=True)
    labelled = [row | {"label": probability > 0.5} for row, probability in pairs]
    return random.Random(0).sample(labelled, len(labelled))


def gopher(bench):
    """Whether a passage of prose passes Gopher's rules."""
    import tokenmill

    drawn = passages(bench.files("prose"), PASSAGES, CHARACTERS)
    rows = [{"text": text} for _, text in drawn if text.strip()]
    cache = build(bench, "rules", rows)
    tokenmill.annotate(cache, tokenmill.Quality("gopher"), progress=False)
    verdicts = cache.attributes(["gopher"])["gopher"].to_pylist()
    return [row | {"label": verdict} for row, verdict in zip(rows, verdicts, strict=True)]


def source(bench):
    """Whether a passage of code is from a driver. In a corpus of none, whether it has a `def`."""
    drawn = passages(bench.files("code")[:2], PASSAGES, CHARACTERS)
    drawn = [(name, text) for name, text in drawn if text.strip()]
    if any("/drivers/" in name for name, _ in drawn):
        return [{"text": text, "label": "/drivers/" in name} for name, text in drawn]
    return [{"text": text, "label": "def " in text} for _, text in drawn]


TASKS = {"A Hub model's sentiment": sentiment, "Gopher's verdict": gopher, "Source": source}


def auc(scores, labels):
    import numpy as np

    scores, labels = np.array(scores), np.array(labels)
    return float(np.mean(np.sign(scores[labels][:, None] - scores[~labels]) + 1) / 2)


def as_it_is(text):
    return text.replace("\n", " ")


def in_pieces(text):
    """In lower case, with each mark a word. That is slow, and much more accurate."""
    return " ".join(re.findall(r"[^\W_]+|\S", text.lower()))


CHOICES = [(in_pieces, each) for each in SETTINGS] + [(as_it_is, SETTINGS[3])]


def train_fasttext(rows, file, prepare, settings):
    import fasttext

    lines = (f"__label__{row['label']} {prepare(row['text'])}\n" for row in rows)
    with open(file, "w", encoding="utf-8") as out:
        out.writelines(lines)
    return fasttext.train_supervised(str(file), **SMALL | settings)


def probability(model, line):
    return float(dict(zip(*model.predict(line, k=-1), strict=True)).get("__label__True", 0))


def fasttext_auc(folder, training, test, number, choice):
    prepare, settings = choice
    model = train_fasttext(training, f"{folder}/fasttext-{number}.txt", prepare, settings)
    scores = [probability(model, prepare(row["text"])) for row in test]
    return auc(scores, [row["label"] for row in test])


def accuracy(bench):
    import tokenmill

    lines, gaps = [], []
    for name, task in TASKS.items():
        rows = task(bench)
        test, training = rows[::TEST_EVERY], [r for n, r in enumerate(rows) if n % TEST_EVERY]
        taught, tested = build(bench, "training", training), build(bench, "test", test)
        model = bench.scratch("classifiers/model")
        tokenmill.train_classifier(taught, "label", model, progress=False)
        tokenmill.annotate(tested, tokenmill.Classifier(model), progress=False)
        ours = auc(*tested.attributes(["classifier", "label"]).to_pydict().values())
        tried = bench.call(fasttext_aucs, model.parent).value
        prepare, settings = CHOICES[tried.index(max(tried))]
        best = f"{max(tried):.3f} | {prepare.__name__}, {settings}"
        lines.append(f"| {name} | {len(rows):,} | {ours:.3f} | {best} | {tried[-1]:.3f} |")
        gaps.append(ours - max(tried))
    print("\n### Held-out AUC\n")
    print("| Task | Passages | tokenmill | fastText's best | Its settings | On plain text |")
    print("|---|--:|--:|--:|---|--:|", *lines, "", sep="\n")
    bench.target("the worst AUC beside fastText's best", min(gaps), at_least=-0.01)


def fasttext_aucs(folder):
    """For each of CHOICES, from the files that `build` has left in the folder."""
    training, test = (list(records([f"{folder}/{name}.jsonl"])) for name in ("training", "test"))
    with ProcessPoolExecutor(CORES) as pool:
        attempt = partial(fasttext_auc, folder, training, test)
        return list(pool.map(attempt, range(len(CHOICES)), CHOICES))


def fasttext_rates(path, prepare, file):
    """The MB of a file that one core scores in a second: in all, and in `predict` alone."""
    import fasttext

    model, predicting, began = fasttext.load_model(path), 0, time.process_time()
    for record in records([file]):
        line, started = globals()[prepare](record["text"]), time.process_time()
        model.predict(line)
        predicting += time.process_time() - started
    return [
        os.path.getsize(file) / 1e6 / each for each in (time.process_time() - began, predicting)
    ]


def speed(bench):
    """Both read documents whole. fastText is timed on one file, and credited with every core."""
    import tokenmill

    rows, cache, megabytes = source(bench), bench.cache("code"), bench.megabytes("code")
    model = bench.scratch("classifiers/model")
    tokenmill.train_classifier(build(bench, "training", rows), "label", model, progress=False)

    def ours():
        stored = bench.scratch("classifiers/attributes")
        words = "annotate", cache, "classifier", model, "--attributes-dir", stored
        run = bench.tokenmill(*words, python=bench.peer("fresh"))
        return Sample(megabytes / run.seconds, run.memory)

    def theirs(prepare, settings):
        path = model.parent / "fasttext.bin"
        train_fasttext(rows, path.with_suffix(".txt"), prepare, settings).save_model(str(path))
        rates = bench.call(fasttext_rates, path, prepare.__name__, bench.files("code")[0]).value
        return [CORES * rate for rate in rates]

    ours()  # compiles, and reads the cache into memory
    (fast,) = bench.compare("Scoring the code", "MB/s", {"tokenmill": ours}).values()
    peers = {"its most accurate settings": (in_pieces, SETTINGS[5]), "plain text": CHOICES[-1]}
    for name, choice in peers.items():
        whole, alone = theirs(*choice)
        print(f"- fastText with {name}: {whole:.1f} MB/s, and {alone:.1f} in `predict` alone")
        bench.target(f"against fastText with {name}", fast / whole, at_least=15)
        bench.target("against its `predict` alone", fast / alone, at_least=15)


def main(bench):
    for section in accuracy, speed:
        if bench.wants(section.__name__):
            section(bench)


if __name__ == "__main__":
    harness.run(main)
