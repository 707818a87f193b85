"""Shuffled batches from stored tokens, on one core. Peers also get workers, on every core.

Sections: shuffled, resume, objectives, mixture, checksums, cold.
"""

import itertools
import os
import sys
import time
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import harness
from harness import CORES

SECONDS = 2.0
SHAPES = [(32, 2048), (256, 128)]
EOS = 50256


def rate(batches, ids_of=lambda batch: batch, cold=False, seconds=SECONDS):
    """Million tokens a second, and one row to check."""
    clock = time.perf_counter
    batches = iter(batches)
    first = ids_of(next(batches))
    for length in (0 if cold else seconds / 2, seconds):
        count, started = 0, clock()
        while (elapsed := clock() - started) < length:
            for _ in range(4):
                next(batches)
            count += 4
    return count * first.shape[0] * first.shape[1] / elapsed / 1e6, first[0].tolist()


def endless(make):
    return itertools.chain.from_iterable(make() for _ in itertools.count())


def in_workers(data, workers, **options):
    from torch.utils.data import DataLoader

    loader = DataLoader(data, num_workers=workers, persistent_workers=workers > 0, **options)
    return endless(lambda: loader)


def ours(cache, rows, length, settings=None, cold=False):
    import tokenmill

    data = tokenmill.Mixture(cache) if isinstance(cache, dict) else cache
    usual = {"seq_len": length, "global_batch_size": rows, "packing": "concat", "epochs": None}
    return rate(tokenmill.Loader(data, **usual | (settings or {})), input_ids, cold)


def ours_with_new_pages(*arguments):
    """As on a corpus that is too large for any page of tokens or ends to be kept."""
    folder = "cache.reading" if find_spec("tokenmill.cache.reading") else "cache"  # in the release
    import_module(f"tokenmill.{folder}.paged_array").MEMORY_BYTES = 0
    return ours(*arguments)


def input_ids(batch):
    return batch["input_ids"]


def stored_rows(path, length):
    import numpy as np

    tokens = np.asarray(np.memmap(path, np.uint16, "r"))  # a plain array is quicker to index
    return tokens[: len(tokens) // length * length].reshape(-1, length)


def with_grain(path, rows, length, threads=0, cold=False):
    import grain

    data = grain.MapDataset.source(stored_rows(path, length)).shuffle(seed=0).repeat().batch(rows)
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=4 * threads)
    return rate(data.to_iter_dataset(options), cold=cold)


def with_datasets(path, rows, length, workers=0):
    import datasets
    import pyarrow as pa

    folder = f"{path}.datasets-{length}"
    if not os.path.exists(folder):
        column = pa.FixedSizeListArray.from_arrays(stored_rows(path, length).ravel(), length)
        datasets.Dataset(pa.table({"input_ids": column})).save_to_disk(folder)
    data = datasets.load_from_disk(folder).shuffle(seed=0, keep_in_memory=True).with_format("numpy")
    if workers:
        slices = [slice(start, start + rows) for start in range(0, len(data) - rows + 1, rows)]
        batches = in_workers(data, workers, batch_size=None, sampler=slices)
    else:
        batches = endless(lambda: data.iter(rows, drop_last_batch=True))
    return rate(batches, input_ids)


def with_litdata(path, rows, length, workers=0):
    import litdata
    import torch
    from litdata.streaming import Cache, TokensLoader

    folder = f"{path}.litdata"
    if not os.path.exists(f"{folder}/index.json"):
        os.makedirs(folder, exist_ok=True)
        writer = Cache(folder, chunk_size=2**23, item_loader=TokensLoader())
        for number, tokens in enumerate(stored_rows(path, 2**16)):
            writer[number] = torch.from_numpy(tokens.astype("int32"))
        writer.done(), writer.merge()
    data = litdata.StreamingDataset(folder, item_loader=TokensLoader(length), shuffle=True)
    return rate(in_workers(data, workers, batch_size=rows, drop_last=True))


def with_nanogpt(path, rows, length):
    """Its way of loading: a new memory map, random offsets, and stacked inputs and targets."""
    import numpy as np
    import torch

    def batch():
        tokens = np.memmap(path, np.uint16, "r")
        offsets = torch.randint(len(tokens) - length, (rows,))
        return [
            torch.stack([torch.from_numpy(tokens[o : o + length].astype("int64")) for o in starts])
            for starts in (offsets, offsets + 1)
        ]

    return rate(iter(batch, None), lambda pair: pair[0])


def with_zephon(path, rows, length, threads=0):
    """Its quickest source: a list of rows that are already views of a memory map."""
    import numpy as np
    from zephon import Pipeline
    from zephon.io import Dataset, InMemoryShard
    from zephon.work import StaticMixtureWorkSource

    shard = InMemoryShard([{"input_ids": row} for row in stored_rows(path, length)])
    order = {"shuffle_within_shard": True, "exhausted_policy": "repeat", "stop_after_passes": None}
    source = StaticMixtureWorkSource([Dataset.from_dict("a", {0: shard})], {"a": 1.0}, **order)
    options = {"runner": "inline", "prefetch_batches": 0, "default_stage_prefetch": 0}
    if threads:
        options = {"runner": "threads", "max_workers": threads}
    batches = Pipeline(source).batch(rows).options(**options)
    return rate(np.stack([row.payload["input_ids"] for row in each.records]) for each in batches)


def with_olmo_core(path, rows, length, workers=0):
    from olmo_core.data import DataCollator, NumpyFSLDataLoader, NumpyFSLDataset

    ids = {"pad_token_id": EOS, "eos_token_id": EOS, "vocab_size": EOS + 1}
    loader = NumpyFSLDataLoader(
        NumpyFSLDataset(path, sequence_length=length, **ids),
        collator=DataCollator(pad_token_id=EOS),
        global_batch_size=rows * length,
        work_dir=f"{path}.olmo-core",
        num_threads=0,
        num_workers=workers,
    )

    def epoch():
        loader.reset()
        loader.reshuffle(in_memory=True)
        return loader

    return rate(endless(epoch), input_ids)


def with_megatron(prefix, rows, length, workers=0):
    """`GPTDataset` with no attention mask, and with its positions and loss mask made only once."""
    from types import SimpleNamespace

    import numpy as np
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from megatron.core.datasets.utils import Split

    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=length,
        tokenizer=SimpleNamespace(vocab_size=EOS + 1, eod=EOS, unique_identifiers="gpt2"),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
        path_to_cache=f"{prefix}.megatron",
    )
    stored = IndexedDataset(prefix)
    documents = np.arange(len(stored), dtype=np.int32)
    data = GPTDataset(stored, prefix, documents, None, Split.train, config)
    batches = in_workers(data, workers, batch_size=rows, drop_last=True)
    return rate(batches, lambda batch: batch["tokens"])


def first_batch(cache, step):
    """Milliseconds from opening the cache to the first batch, the median of many seeds."""
    import statistics

    import tokenmill

    times = []
    for seed in range(31):
        settings = {"seq_len": 2048, "global_batch_size": 32, "epochs": None, "seed": seed}
        earlier = tokenmill.Loader(cache, **settings)
        earlier.seek(step)
        state = earlier.state_dict()
        started = time.perf_counter()
        loader = tokenmill.Loader(cache, **settings)
        if step:
            loader.load_state_dict(state)
        next(iter(loader))
        times.append(1000 * (time.perf_counter() - started))
    return statistics.median(times)


def flat_file(bench, cache):
    """A cache's ids in one file, for the peers. Megatron's index is beside it."""
    import tokenmill

    path = bench.work / "flat" / tokenmill.open_cache(cache).fingerprint / "tokens.bin"
    if not path.with_suffix(".idx").exists():
        tokenmill.export_tokens(cache, path, format="megatron", overwrite=True, progress=False)
    return path


class Timer:
    """Makes contenders, which by default run on one core, and keeps a row from each."""

    def __init__(self, bench):
        self.bench = bench
        self.rows = {}

    def __call__(self, function, *arguments, python=sys.executable, before=None, one_core=True):
        def contender():
            if before:
                before()
            run = self.bench.call(function, *arguments, python=python, one_core=one_core)
            self.rows.setdefault(function, run.value[1])
            return harness.Sample(run.value[0], run.memory)

        return contender


def shuffled(bench):
    import numpy as np

    cache = bench.cache("prose")
    flat, others = flat_file(bench, cache), bench.peer("builders")
    loaders = {  # each one's function, data, interpreter and way to use more cores
        "Grain": (with_grain, flat, bench.peer("grain"), "threads"),
        "datasets": (with_datasets, flat, others, "workers"),
        "LitData": (with_litdata, flat, others, "workers"),
        "Zephon": (with_zephon, flat, bench.peer("zephon"), "threads"),
        "OLMo-core": (with_olmo_core, flat, bench.peer("olmo-core"), "workers"),
    }
    if base := harness.newer_python():
        python = bench.peer("megatron", base)
        loaders["Megatron"] = with_megatron, flat.with_suffix(""), python, "workers"
    else:
        print("- Megatron was not run: it needs python3.12 or later on the PATH")
    for (rows, length), over_grain, over_all in zip(SHAPES, (2, 10), (3, 12), strict=True):
        timed = Timer(bench)
        peers = {"nanoGPT's loop": timed(with_nanogpt, flat, rows, length, python=others)}
        for name, (function, data, python, helpers) in loaders.items():
            job = function, data, rows, length
            peers[name] = timed(*job, python=python)
            peers[f"{name}, {CORES} {helpers}"] = timed(*job, CORES, python=python, one_core=False)
        packings = "concat", "best_fit"
        mine = {name: timed(ours, cache, rows, length, {"packing": name}) for name in packings}
        found = bench.compare(f"{rows} rows of {length:,}", "M tokens/s", mine | peers)
        stored = flat.read_bytes()
        firsts = (row[: [*row, EOS].index(EOS) + 1] for row in timed.rows.values())
        real = [np.array(first, np.uint16).tobytes() in stored for first in firsts]
        bench.agree("starting rows with the same stored ids", True, *real)
        fastest = max(found[name] for name in peers)
        ratio = found["concat"] / max(found[name] for name in peers if "Grain" in name)
        bench.target("concat over Grain", ratio, at_least=over_grain)
        bench.target("concat over the fastest peer", found["concat"] / fastest, at_least=over_all)
        if length == 2048:
            bench.target("best_fit over the fastest peer", found["best_fit"] / fastest, at_least=2)


def resume(bench):
    cache = bench.cache("prose")
    steps = {"at step 0": 0, "resumed at step 10^9": 10**9}
    contenders = {
        name: lambda step=step: bench.call(first_batch, cache, step, one_core=True).value
        for name, step in steps.items()
    }
    start, late = bench.compare("The first batch of an endless run", "ms", contenders).values()
    bench.target("resumed over step 0", late / start, at_most=2)


def objectives(bench):
    import json

    import tokenmill

    def halves():
        for file in bench.files("prose"):
            for text in (json.loads(line)["text"] for line in file.read_bytes().splitlines()):
                yield {"prompt": text[: len(text) // 2], "text": text[len(text) // 2 :]}

    cache, with_masks, timed = bench.cache("prose"), bench.scratch("halves"), Timer(bench)
    options = {"tokenizer": harness.GPT2, "prompt_field": "prompt", "progress": False}
    tokenmill.build(halves(), with_masks, **options)
    # GPT-2 has no sentinels, and any ids cost the same.
    infilling = {"name": "fill_in_the_middle", "prefix": 1, "middle": 2, "suffix": 3}
    spans = {"name": "span_corruption", "sentinels": list(range(200))}
    cases = {
        "plain rows": (cache, {}),
        "loss masks": (with_masks, {}),
        "FillInTheMiddle": (cache, {"packing": infilling}),
        "SpanCorruption": (cache, {"objective": spans}),
        "MaskedLM": (bench.cache("prose", harness.BERT), {"objective": "masked_lm"}),
        "Goldfish": (cache, {"transforms": ["goldfish"]}),
        "SkipRepetitive": (cache, {"transforms": ["skip_repetitive"]}),
        "source_ids and token_bytes": (cache, {"extras": ["source_ids", "token_bytes"]}),
    }
    contenders = {name: timed(ours, data, 32, 2048, each) for name, (data, each) in cases.items()}
    found = bench.compare("Objectives, 32 rows of 2,048", "M tokens/s", contenders)
    for name in ("loss masks", "FillInTheMiddle", "SpanCorruption"):
        bench.target(f"{name} over plain rows", found[name] / found["plain rows"], at_least=1 / 9)


def mixture(bench):
    import tokenmill

    cache, timed = bench.cache("prose"), Timer(bench)
    documents = [{"ids": ids[:-1]} for ids in tokenmill.open_cache(cache)]
    parts = {f"part-{number}": bench.scratch(f"part-{number}") for number in range(20)}
    options = {"tokenizer": harness.GPT2, "ids_field": "ids", "progress": False}
    for number, path in enumerate(parts.values()):
        tokenmill.build(documents[number::20], path, **options)
    for rows, length in SHAPES:
        sources = {"one cache": cache, "20 sources": parts}
        contenders = {name: timed(ours, data, rows, length) for name, data in sources.items()}
        title = f"A mixture, {rows} rows of {length:,}"
        one, many = bench.compare(title, "M tokens/s", contenders).values()
        bench.target("20 sources over one cache", many / one, at_least=0.5)


def checksums(bench):
    cache, timed = bench.cache("code"), Timer(bench)
    flat, grain = flat_file(bench, cache), bench.peer("grain")
    for rows, length in SHAPES:
        job = ours_with_new_pages, cache, rows, length
        contenders = bench.beside_release("checked", timed(*job)) | {
            "verify_checksums=False": timed(*job, {"verify_checksums": False}),
            "Grain": timed(with_grain, flat, rows, length, python=grain),
        }
        title = f"The code with every page new, {rows} rows of {length:,}"
        found = bench.compare(title, "M tokens/s", contenders)
        bench.target("checked, over Grain", found["checked"] / found["Grain"], at_least=1)
        if length == 128:
            bench.against_release(found, "checked", at_least=2)


def cold(bench):
    def evict():
        for path in [flat, *Path(cache).rglob("*.ds*")]:
            with open(path, "rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    cache, timed = bench.cache("code"), Timer(bench)
    flat, python = flat_file(bench, cache), bench.peer("grain")
    mine = timed(ours, cache, 32, 2048, None, True, before=evict)
    contenders = bench.beside_release("tokenmill", mine)
    for threads in (0, 16):
        contender = timed(with_grain, flat, 32, 2048, threads, True, python=python, before=evict)
        contenders[f"Grain, {threads} threads"] = contender
    title = f"The first {SECONDS:g} seconds with nothing in the page cache, 32 rows of 2,048"
    found = bench.compare(title, "M tokens/s", contenders)
    theirs = max(speed for name, speed in found.items() if "Grain" in name)
    bench.target("over Grain", found["tokenmill"] / theirs, at_least=1.1)


def main(bench):
    for section in (shuffled, resume, objectives, mixture, checksums, cold):
        if bench.wants(section.__name__):
            section(bench)


if __name__ == "__main__":
    harness.run(main)
