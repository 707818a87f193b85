"""What a change of length costs, and what ranks gain by sharing the work on an index.

Sections: remainder, ranks, loading.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import harness
from harness import CORES, Sample
from loading import rate

DOCUMENTS = 50_000_000
# The remainder reads lengths and no tokens. Documents of 8 tokens in rows of 16 make as many pieces
# as documents of 1,024 in rows of 2,048, and fit on a disk.
MEAN_LENGTH, FIRST_LENGTH = 8, 16


def make_many(path):
    import numpy as np

    import tokenmill

    if not os.path.exists(path):
        random = np.random.default_rng(0)
        with open(raw := f"{path}.bin", "wb") as file:
            for _ in range(50):
                ends = (1 + random.geometric(1 / (MEAN_LENGTH - 1), DOCUMENTS // 50)).cumsum()
                ids = np.ones(ends[-1], np.uint16)
                ids[ends - 1] = 0
                ids.tofile(file)
        tokenmill.import_tokens(raw, path, format="raw", dtype="uint16", eos_id=0, vocab_size=2)
        os.remove(raw)


def two_stages(path, packing, first, later, **options):
    """Half an epoch in one shape, and then the rest in another. Each is rows and their length."""
    import tokenmill

    cache = tokenmill.open_cache(path)
    stages = [
        tokenmill.Stage(cache, global_batch_size=rows, seq_len=length, **end)
        for (rows, length), end in [(first, {"tokens": cache.num_tokens // 2}), (later, {})]
    ]
    return tokenmill.Loader(stages, packing=packing, **options)


def last_batch(path, packing, index_dir):
    """Seconds to a batch of the second stage. The first has run, so its own index is there."""
    import tokenmill

    tokenmill.Loader(
        path, seq_len=FIRST_LENGTH, global_batch_size=512, packing=packing, index_dir=index_dir
    )
    started = time.perf_counter()
    shapes = (512, FIRST_LENGTH), (128, 4 * FIRST_LENGTH)
    two_stages(path, packing, *shapes, index_dir=index_dir)[-1]
    return time.perf_counter() - started


def many_lengths(bench):
    path = bench.work / "caches" / "many-lengths"
    path.parent.mkdir(exist_ok=True)
    bench.call(make_many, path)
    return path


def remainder(bench):
    path = many_lengths(bench)
    for packing in ("concat", "best_fit"):

        def start(fresh, packing=packing):
            folder = bench.scratch("indexes") if fresh else bench.work / "indexes"
            run = bench.call(last_batch, path, packing, folder)
            return Sample(run.value, run.memory)

        contenders = {"with no index": lambda: start(True), "again": lambda: start(False)}
        title = f"A later stage's batch from {DOCUMENTS:,} documents, {packing}"
        seconds = bench.compare(title, "seconds", contenders)["with no index"]
        bench.target("seconds to index and pack the remainder", seconds, at_most=30)
        bench.target("MB", bench.memory["with no index"], at_most=500)
    bench.scratch("indexes")


def start_rank(path, rank, index_dir):
    import tokenmill

    shape = {"seq_len": FIRST_LENGTH, "global_batch_size": 64 * CORES, "packing": "best_fit"}
    tokenmill.Loader(path, **shape, rank=rank, world_size=CORES, index_dir=index_dir)[0]


def ranks(bench):
    path = many_lengths(bench)

    def start(shared):
        folder = bench.scratch("indexes")
        calls = [(path, rank, folder / str(0 if shared else rank)) for rank in range(CORES)]
        with ThreadPoolExecutor(CORES) as pool:
            return max(pool.map(lambda call: bench.call(start_rank, *call).seconds, calls))

    contenders = {"one index_dir": lambda: start(True), "one each": lambda: start(False)}
    bench.compare(f"{CORES} ranks that start best_fit together", "seconds", contenders)
    bench.scratch("indexes")


def load(path, packing, stage):
    """One stage's speed. It starts again before it would end, so no other stage is timed."""
    loader = two_stages(path, packing, (32, 2048), (8, 8192))
    cut = next(step for step in range(len(loader)) if loader.seek(step) or loader.seq_len > 2048)
    steps = range(cut, len(loader)) if stage else range(cut)

    def batches():
        while True:
            loader.seek(steps.start)
            yield from (batch for _, batch in zip(steps, loader, strict=False))

    return rate(batches(), lambda batch: batch["input_ids"])[0]


def loading(bench):
    for name in ("prose", "code"):
        cache = bench.cache(name)
        for packing in ("concat", "best_fit"):
            contenders = {
                label: lambda call=(load, cache, packing, stage): (
                    bench.call(*call, one_core=True).value
                )
                for stage, label in enumerate(["32 rows of 2,048", "then 8 rows of 8,192"])
            }
            title = f"Two stages of the {name}, {packing}"
            first, later = bench.compare(title, "M tokens/s", contenders).values()
            bench.target("the later stage over the first", later / first, at_least=0.7)


def main(bench):
    for section in (remainder, ranks, loading):
        if bench.wants(section.__name__):
            section(bench)


if __name__ == "__main__":
    harness.run(main)
