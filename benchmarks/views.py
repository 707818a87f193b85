"""What attributes and views cost: keeping fields, indexing a condition, and loading a view.

Sections: fields, index, loading.
"""

import json
import os
import time

import harness
from harness import GPT2, Sample
from loading import SHAPES, rate

DOCUMENTS = 50_000_000
CONDITION = "score >= 0.5 AND language = 'en'"


def with_fields(bench, name):
    """A corpus whose records also have a score and a URL."""
    folder = bench.work / "fields" / name
    folder.mkdir(parents=True, exist_ok=True)
    for source in bench.files(name):
        if not (path := folder / source.name).exists():
            with open(source, "rb") as lines, open(path.with_suffix(".part"), "w") as out:
                for number, line in enumerate(lines):
                    url = f"https://site-{number % 997}.example/{source.stem}/{number}"
                    more = {"score": number * 0.618 % 5, "meta": {"url": url}}
                    print(json.dumps(json.loads(line) | more), file=out)
            path.with_suffix(".part").rename(path)
    return folder


def fields(bench):
    for name in ("prose", "code"):

        def build(*flags, source=with_fields(bench, name)):  # noqa: B008
            run = bench.tokenmill(
                "build", source, "--out", bench.scratch(), "--tokenizer", GPT2, *flags
            )
            return Sample(run.seconds, run.memory)

        contenders = {"no fields": build, "two fields": lambda: build("--fields", "score,meta.url")}
        plain, kept = bench.compare(f"Building the {name}", "seconds", contenders).values()
        bench.target("two fields over none", kept / plain, at_most=1.15)


def make_many(path):
    """Make documents of two tokens with a score and a language, and count those for CONDITION."""
    import numpy as np
    import pyarrow as pa

    import tokenmill

    random = np.random.default_rng(0)
    scores, codes = random.random(DOCUMENTS, np.float32), random.integers(0, 10, DOCUMENTS, np.int8)
    if not os.path.exists(f"{path}/attributes/added"):
        np.tile(np.array([1, 0], np.uint16), DOCUMENTS).tofile(raw := f"{path}.bin")
        cache = tokenmill.import_tokens(
            raw, path, format="raw", dtype="uint16", eos_id=0, vocab_size=2
        )
        os.remove(raw)
        languages = pa.DictionaryArray.from_arrays(codes, ["de", *["en"] * 9])
        tokenmill.annotate(cache, {"score": scores, "language": languages})
    return int(np.count_nonzero((scores >= 0.5) & (codes > 0)))


def first_batch(path, condition):
    """Seconds from importing tokenmill to a first batch, and the documents held."""
    started = time.perf_counter()
    import tokenmill

    data = tokenmill.open_cache(path)
    data = data.where(condition) if condition else data
    tokenmill.Loader(data, seq_len=2048, global_batch_size=32)[0]
    return time.perf_counter() - started, len(data)


def index(bench):
    path, home, held = bench.work / "caches" / "many", bench.work / "view-home", []
    path.parent.mkdir(exist_ok=True)
    expected = bench.call(make_many, path).value

    def start(condition, fresh=False):
        if fresh:
            bench.scratch(home.name)
        run = bench.call(first_batch, path, condition, env={"TOKENMILL_HOME": str(home)})
        held.extend([run.value[1]] if condition else [])
        return Sample(run.value[0], run.memory)

    contenders = {
        "a new view": lambda: start(CONDITION, fresh=True),
        "the view again": lambda: start(CONDITION),
        "the whole cache": lambda: start(None),
    }
    title = f"A new process's first batch from {DOCUMENTS:,} documents"
    new, again, whole = bench.compare(title, "seconds", contenders).values()
    bench.agree("how many documents meet the condition", expected, *held)
    bench.target("seconds to index the condition", new, at_most=5)
    bench.target("MB to index it", bench.memory["a new view"], at_most=500)
    bench.target("a later start over the cache's", again / whole, at_most=1.1)
    bench.scratch(home.name)


def load(path, condition, rows, length, packing):
    import tokenmill

    data = tokenmill.open_cache(path)
    data = data.where(condition) if condition else data
    shape = {"seq_len": length, "global_batch_size": rows}
    loader = tokenmill.Loader(data, **shape, packing=packing, epochs=None)
    return rate(loader, lambda batch: batch["input_ids"], seconds=1.0)[0]


def loading(bench):
    for name in ("prose", "code"):
        cache = bench.cache(name)
        for shape in [(*each, "concat") for each in SHAPES] + [(*SHAPES[0], "best_fit")]:
            contenders = {
                label: lambda call=(load, cache, condition, *shape): (
                    bench.call(*call, one_core=True).value
                )
                for label, condition in {"cache": None, "view": "document % 2 = 0"}.items()
            }
            title = "Every other document of the {}, {} rows of {:,}, {}".format(name, *shape)
            whole, view = bench.compare(title, "M tokens/s", contenders).values()
            bench.target("the view over the cache", view / whole, at_least=0.7)


def main(bench):
    for section in (fields, index, loading):
        if bench.wants(section.__name__):
            section(bench)


if __name__ == "__main__":
    harness.run(main)
