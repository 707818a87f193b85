"""What choosing by score costs on many documents: percentiles, groups and upsampling."""

import os
import time

import harness
from harness import Sample

DOCUMENTS = 50_000_000
GROUPS = 400
RECIPE = """
seq_len = 2048
global_batch_size = 32
tokens = "200M"
data = "{}"
groups = "topic"
upsample = "percentile"
"""


def make_many(path):
    """Documents of 2 to 9 tokens, in topics of unequal sizes. Half the scores are whole numbers."""
    import numpy as np
    import pyarrow as pa

    import tokenmill
    from tokenmill.cache.documents import ORIGINS, Documents
    from tokenmill.cache.stored.commits import CommitRecord
    from tokenmill.cache.stored.spec import CacheSpec
    from tokenmill.cache.writing.cache_writer import CacheWriter
    from tokenmill.cache.writing.shard_writer import ShardWriter
    from tokenmill.storage.local import LocalFolder
    from tokenmill.tokenization.vocabulary import Vocabulary

    if os.path.exists(f"{path}/attributes/added"):
        return
    random = np.random.default_rng(0)
    vocabulary, commits = Vocabulary(size=2), []
    writer = CacheWriter(LocalFolder(path), CacheSpec.of({}, vocabulary, {}, line_ends=False))
    for number in range(DOCUMENTS // 10**6):  # importing so many tiny documents takes far longer
        lengths = random.integers(2, 10, 10**6)
        tokens = np.ones(lengths.sum(), np.uint16)
        with ShardWriter(writer.folder, "train", vocabulary.dtype) as shard:
            shard.add(Documents(tokens, lengths, {ORIGINS: np.arange(10**6)}))
            shards = {"train": shard.commit()}
        commits.append(CommitRecord(key=str(number), shards=shards, records=[("ids", 10**6)]))
    writer.finish(commits, {})
    codes = (random.random(DOCUMENTS, np.float32) ** 2 * GROUPS).astype(np.int16)
    scores = random.standard_normal(DOCUMENTS, np.float32) + codes % 5
    scores[::2] = scores[::2].round()
    topics = pa.DictionaryArray.from_arrays(codes, [f"topic-{n}" for n in range(GROUPS)])
    tokenmill.annotate(path, {"score": scores, "topic": topics})


def largest_error(path, topics):
    """How far any percentile of some topics lies outside the places that its score has."""
    import numpy as np

    import tokenmill

    worst, groups = 0.0, tokenmill.open_cache(path).groups("topic")
    for topic in topics:
        table = groups[topic].attributes(["score", "tokens", "percentile"])
        scores, lengths, found = (column.to_numpy() for column in table.columns)
        order = np.lexsort((found, scores))
        places = (lengths[order].cumsum() - lengths[order] / 2) / lengths.sum()
        worst = max(worst, float(np.abs(places - found[order]).max()))
    return worst


def first_batch(path):
    """Seconds from importing tokenmill to the first batch of a mixture of all the groups."""
    started = time.perf_counter()
    import tokenmill

    groups = tokenmill.open_cache(path).groups("topic")
    assert len(groups) == GROUPS
    mixture = tokenmill.Mixture(groups, tokenmill.Temperature(3.3), max_epochs=4)
    next(iter(tokenmill.Loader(mixture, seq_len=2048, global_batch_size=32, steps=1000)))
    return time.perf_counter() - started


def first_upsampled_batch(recipe):
    started = time.perf_counter()
    import tokenmill

    next(iter(tokenmill.load_recipe(recipe)))
    return time.perf_counter() - started


def percentiles(bench, path):
    def annotate(*flags):
        words = "percentile", "score", "--by", "topic", "--overwrite"
        run = bench.tokenmill("annotate", path, *words, *flags)
        return Sample(run.seconds, run.total_memory)

    title = f"Percentiles of {DOCUMENTS:,} documents in {GROUPS} groups; MB of all processes"
    contenders = {"one process": lambda: annotate("--workers", "1"), "every core": annotate}
    seconds = bench.compare(title, "seconds", contenders, repeats=1)
    bench.target("seconds, in one process", seconds["one process"], at_most=30)
    bench.target("MB, in one process", bench.memory["one process"], at_most=500)
    error = bench.call(largest_error, path, ["topic-0", "topic-57", "topic-399"]).value
    bench.target("the largest error in three groups", error, at_most=0.001)


def starts(bench, title, function, argument):
    home = bench.scratch("scores-home")

    def start():
        run = bench.call(function, argument, env={"TOKENMILL_HOME": str(home)})
        return Sample(run.value, run.memory)

    contenders = {"the first time": start, "again": start}
    medians = bench.compare(title, "seconds", contenders, repeats=1)
    bench.scratch(home.name)
    return medians.values()


def main(bench):
    path = bench.work / "caches" / "scored"
    path.parent.mkdir(exist_ok=True)
    bench.call(make_many, path)
    if bench.wants("percentiles"):
        percentiles(bench, path)
    if bench.wants("groups"):
        first, again = starts(bench, f"A first batch of {GROUPS} groups", first_batch, path)
        bench.target("seconds, the first time", first, at_most=20)
        bench.target("seconds, after that", again, at_most=2)
    if bench.wants("upsample"):
        (recipe := bench.work / "upsampled.toml").write_text(RECIPE.format(path))
        starts(bench, "The same, with each group upsampled", first_upsampled_batch, recipe)


if __name__ == "__main__":
    harness.run(main)
