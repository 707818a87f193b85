"""Best-fit packing: how full the rows are, and how fast they are planned and read.

Sections: prose, planning, histogram. The last needs the environment variable LENGTHS_CSV to name a
table with the columns `length` and `sequences`, such as the lengths of BERT's Wikipedia data.
"""

import os
import time

import harness

LENGTH = 2048


def ours(cache, index_dir):
    import tokenmill

    make = tokenmill.Loader  # imported before the clock starts, as for the peers
    started = time.perf_counter()
    loader = make(
        cache,
        seq_len=LENGTH,
        global_batch_size=32,
        packing="best_fit",
        drop_last=False,
        index_dir=index_dir,
    )
    for _ in loader:
        pass
    return time.perf_counter() - started, loader.counts().tokens, loader.counts().rows


def stored_documents(path):
    import numpy as np

    with np.load(path) as arrays:
        return arrays["tokens"].astype(np.int32), arrays["bounds"]


def with_trl(path):
    import datasets
    import pyarrow as pa
    import pyarrow.compute as pc
    from trl import pack_dataset

    tokens, bounds = stored_documents(path)
    data = datasets.Dataset(pa.table({"input_ids": pa.ListArray.from_arrays(bounds, tokens)}))
    started = time.perf_counter()
    packed = pack_dataset(data, LENGTH, "bfd_split", map_kwargs={"keep_in_memory": True})
    seconds = time.perf_counter() - started
    return seconds, pc.sum(pc.list_value_length(packed.data["input_ids"])).as_py(), len(packed)


def with_grain(path):
    import grain
    import numpy as np

    tokens, bounds = stored_documents(path)
    pieces = [
        {"ids": document[start : start + LENGTH]}
        for document in np.split(tokens, bounds[1:-1])
        for start in range(0, len(document), LENGTH)
    ]
    source = grain.MapDataset.source(pieces).to_iter_dataset(grain.ReadOptions(0, 0))
    packed = grain.experimental.BestFitPackIterDataset(
        source, length_struct={"ids": LENGTH}, num_packing_bins=128
    )
    started = time.perf_counter()
    filled = [int(np.count_nonzero(row["ids_segment_ids"])) for row in packed]
    return time.perf_counter() - started, sum(filled), len(filled)


def plan(histogram, documents, length, index_dir):
    """Pack documents that have lengths and no tokens. With no count, each length is used once."""
    from pathlib import Path

    import numpy as np

    import tokenmill
    from tokenmill.load.packing.packer import Corpus
    from tokenmill.tokenization.vocabulary import Vocabulary

    histogram = np.loadtxt(histogram, np.int64)
    lengths = np.repeat(np.arange(len(histogram), dtype=np.int32), histogram)
    np.random.default_rng(0).shuffle(lengths)

    class Lengths:
        num_documents = documents or len(lengths)
        num_tokens = 0

        def bounds(self, start, stop):
            chosen = lengths[np.arange(start, stop) % len(lengths)]
            self.num_tokens += int(chosen.sum())
            return np.cumsum(np.append(0, chosen))

    corpus = Corpus(store=Lengths(), vocabulary=Vocabulary(size=1), index_folder=Path(index_dir))
    started = time.perf_counter()
    rows = tokenmill.BestFit().make_packer(corpus, length).num_rows
    return time.perf_counter() - started, corpus.store.num_tokens, rows


def prose(bench):
    import numpy as np

    import tokenmill

    cache, path = bench.cache("prose"), bench.work / "documents.npz"
    documents = list(tokenmill.open_cache(cache))
    bounds = np.cumsum([0, *map(len, documents)], dtype=np.int32)
    np.savez(path, tokens=np.concatenate(documents), bounds=bounds)
    trl = bench.peer("trl")
    grain = bench.peer("grain")
    os.sync()  # or storing our index would wait for all that was just written
    calls = {
        "tokenmill, with an epoch of batches": lambda: bench.call(ours, cache, bench.scratch()),
        "TRL pack_dataset, bfd_split": lambda: bench.call(with_trl, path, python=trl),
        "Grain best fit, 128 bins": lambda: bench.call(with_grain, path, python=grain),
    }
    packed = {}

    def speed(name):
        run = calls[name]()
        seconds, *packed[name] = run.value
        return harness.Sample(packed[name][0] / seconds / 1e6, run.memory)

    contenders = {name: lambda name=name: speed(name) for name in calls}
    mine, theirs, _ = bench.compare("Packing the prose", "M tokens/s", contenders).values()
    bench.agree("their numbers of tokens", *(tokens for tokens, _ in packed.values()))
    fills = [100 * tokens / rows / LENGTH for tokens, rows in packed.values()]
    for name, fill in zip(packed, fills, strict=True):
        print(f"- {name}: {fill:.3f}% full")
    bench.target("fill over TRL's", fills[0] / fills[1], at_least=1)
    bench.target("speed over TRL's", mine / theirs, at_least=5)


def planning(bench):
    import numpy as np

    import tokenmill

    lengths = [len(ids) for ids in tokenmill.open_cache(bench.cache("prose"))]
    np.savetxt(bench.work / "lengths.txt", np.bincount(lengths), "%d")

    def contender():
        run = bench.call(plan, bench.work / "lengths.txt", 10**8, LENGTH, bench.scratch())
        return harness.Sample(100 / run.value[0], run.memory)

    title = "Planning 100 million documents as long as the prose's, with the index written"
    found = bench.compare(title, "M documents/s", {"tokenmill": contender})
    bench.scratch()
    bench.target("million documents a second", found["tokenmill"], at_least=5)
    bench.target("peak MB", bench.memory["tokenmill"], at_most=1000)


def histogram(bench):
    import numpy as np

    if not (path := os.environ.get("LENGTHS_CSV")):
        print("\nThe fill on a histogram was not measured: LENGTHS_CSV is not set.")
        return
    lengths, counts = np.loadtxt(path, np.int64, delimiter=",", skiprows=1).T
    table, longest = bench.work / "lengths.txt", int(lengths.max())
    np.savetxt(table, np.bincount(lengths, counts), "%d")
    _, tokens, rows = bench.call(plan, table, None, longest, bench.scratch()).value
    print(f"\n### {counts.sum():,} sequences of up to {longest}, in random order: {rows:,} rows\n")
    bench.target("percent full", 100 * tokens / rows / longest, at_least=99.94)


def main(bench):
    for section in (prose, planning, histogram):
        if bench.wants(section.__name__):
            section(bench)


if __name__ == "__main__":
    harness.run(main)
