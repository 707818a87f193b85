"""Shuffled batches from stored tokens, on one core. Peers also get workers, on every core.

Sections: shuffled, resume, masked, objectives, mixture, many_sources, checksums, cold, start,
scale.
"""

import itertools
import os
import sys
import time
from pathlib import Path

import harness
from harness import BERT, CORES

SECONDS = 2.0
SHAPES = [(32, 2048), (256, 128)]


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


def ours(
    caches, rows, length, packing="concat", masked=False, cold=False, new_pages=False, checked=True
):
    import tokenmill

    if new_pages:  # as on a corpus that is too large for any page of tokens or ends to be kept
        from tokenmill.cache.reading import paged_array

        paged_array.MEMORY_BYTES = 0
    if not checked:
        caches = tokenmill.open_cache(caches, verify_checksums=False)
    if isinstance(caches, list):
        weights = {str(number): number + 1 for number in range(len(caches))}
        caches = tokenmill.Mixture(dict(zip(weights, caches, strict=True)), weights)
    loader = tokenmill.Loader(
        caches,
        seq_len=length,
        global_batch_size=rows,
        packing=packing,
        objective=tokenmill.MaskedLM() if masked else None,
        epochs=None,
    )
    return rate(loader, lambda batch: batch["input_ids"], cold)


def with_settings(cache, settings):
    import tokenmill

    loader = tokenmill.Loader(
        cache, **{"seq_len": 2048, "global_batch_size": 32, "epochs": None} | settings
    )
    return rate(loader, lambda batch: batch["input_ids"])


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
    return rate(batches, lambda batch: batch["input_ids"])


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


def with_collator(path, rows, length, with_masks, as_lists):
    import numpy as np
    from transformers import AutoTokenizer, DataCollatorForLanguageModeling

    tokenizer = AutoTokenizer.from_pretrained(BERT)
    collate = DataCollatorForLanguageModeling(
        tokenizer, return_tensors="np" if with_masks else "pt"
    )
    ids = stored_rows(path, length)[: 16 * rows].astype(np.int64)
    columns = {"input_ids": ids}
    if with_masks:
        columns["special_tokens_mask"] = np.isin(ids, tokenizer.all_special_ids)
    examples = [
        {key: column[row].tolist() if as_lists else column[row] for key, column in columns.items()}
        for row in range(len(ids))
    ]
    groups = itertools.cycle(examples[start : start + rows] for start in range(0, len(ids), rows))
    return rate(map(collate, groups), lambda batch: batch["input_ids"])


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
    """A cache's ids in one file, for the peers."""
    import tokenmill

    cache = tokenmill.open_cache(cache)
    path = bench.work / "flat" / f"{cache.fingerprint}.bin"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        with open(path.with_suffix(".part"), "wb") as file:
            file.writelines(cache)
        path.with_suffix(".part").rename(path)
    return path


def ids_cache(bench, name, documents):
    import tokenmill

    path = bench.scratch(name)
    tokenmill.build(documents, path, tokenizer=harness.GPT2, ids_field="ids", progress=False)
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
    flat, grain = flat_file(bench, cache), bench.peer("grain")
    others = bench.peer("builders")
    for (rows, length), over_grain, over_all in zip(SHAPES, (2, 10), (3, 12), strict=True):
        timed = Timer(bench)
        peers = {
            "Grain, ids only": timed(with_grain, flat, rows, length, python=grain),
            "datasets, ids only": timed(with_datasets, flat, rows, length, python=others),
            "LitData, ids only": timed(with_litdata, flat, rows, length, python=others),
            "nanoGPT's loop": timed(with_nanogpt, flat, rows, length, python=others),
        }
        for name, function, python in (
            (f"Grain, {CORES} threads", with_grain, grain),
            (f"datasets, {CORES} workers", with_datasets, others),
            (f"LitData, {CORES} workers", with_litdata, others),
        ):
            peers[name] = timed(function, flat, rows, length, CORES, python=python, one_core=False)
        mine = {name: timed(ours, cache, rows, length, name) for name in ("concat", "best_fit")}
        found = bench.compare(f"{rows} rows of {length:,}", "M tokens/s", mine | peers)
        stored = flat.read_bytes()
        real = [np.array(row, np.uint16).tobytes() in stored for row in timed.rows.values()]
        bench.agree("holding rows of the same stored ids", True, *real)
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


def masked(bench):
    cache, timed = bench.cache("prose", BERT), Timer(bench)
    flat, python = flat_file(bench, cache), bench.peer("trl")
    contenders = {"tokenmill, with reading": timed(ours, cache, 256, 128, "concat", True)}
    for name, form in {
        "dicts of lists": (False, True),
        "NumPy rows and masks": (True, False),
        "lists and masks": (True, True),
    }.items():
        contenders[f"collator, {name}"] = timed(with_collator, flat, 256, 128, *form, python=python)
    mine, usual, *_ = bench.compare("Masking 256 rows of 128", "M tokens/s", contenders).values()
    bench.target("over transformers' collator on dicts of lists", mine / usual, at_least=20)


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
        "Goldfish": (cache, {"transforms": ["goldfish"]}),
        "SkipRepetitive": (cache, {"transforms": ["skip_repetitive"]}),
        "source_ids and token_bytes": (cache, {"extras": ["source_ids", "token_bytes"]}),
    }
    contenders = {name: timed(with_settings, *case) for name, case in cases.items()}
    found = bench.compare("Objectives, 32 rows of 2,048", "M tokens/s", contenders)
    for name in ("loss masks", "FillInTheMiddle", "SpanCorruption"):
        bench.target(f"{name} over plain rows", found[name] / found["plain rows"], at_least=1 / 9)


def mixture(bench):
    import tokenmill

    cache, timed = bench.cache("prose"), Timer(bench)
    documents = [{"ids": ids[:-1]} for ids in tokenmill.open_cache(cache)]
    parts = [ids_cache(bench, f"part-{number}", documents[number::20]) for number in range(20)]
    for rows, length in SHAPES:
        sources = {"one cache": cache, "20 sources": parts}
        contenders = {name: timed(ours, data, rows, length) for name, data in sources.items()}
        title = f"A mixture, {rows} rows of {length:,}"
        one, many = bench.compare(title, "M tokens/s", contenders).values()
        bench.target("20 sources over one cache", many / one, at_least=0.5)


def long_schedule(caches, step):
    """Seconds to a first batch, from the start or from a state; and the state's MB."""
    import json

    import numpy as np

    import tokenmill

    random, sources = np.random.default_rng(0), {f"source-{n}": c for n, c in enumerate(caches)}
    entries = random.random((1000, len(sources))).tolist()
    schedule = {100 * n: dict(zip(sources, each, strict=True)) for n, each in enumerate(entries)}

    def make():
        mixture = tokenmill.Mixture(sources, schedule=schedule)
        return tokenmill.Loader(mixture, seq_len=2048, global_batch_size=32, steps=100_000)

    earlier = make()
    earlier.seek(step)
    state, started = earlier.state_dict(), time.perf_counter()
    loader = make()
    if step:
        loader.load_state_dict(state)
    next(iter(loader))
    return time.perf_counter() - started, len(json.dumps(state)) / 1e6


def many_sources(bench):
    import tokenmill

    documents = [{"ids": ids[:-1]} for ids in tokenmill.open_cache(bench.cache("prose"))]
    parts = [ids_cache(bench, f"small-{number}", documents[number::500]) for number in range(500)]
    contenders = {f"{n} sources": Timer(bench)(ours, parts[:n], *SHAPES[0]) for n in (50, 500)}
    few, many = bench.compare("Many sources, 32 rows of 2,048", "M tokens/s", contenders).values()
    print(f"- 500 sources over 50: {many / few:.2f}")
    for step in (0, 50_000, 99_000):
        seconds, megabytes = bench.call(long_schedule, parts, step).value
        bench.target(f"seconds to step {step:,} of 1,000 entries", seconds, at_most=1)
        print(f"- its state: {megabytes:.2f} MB")


def checksums(bench):
    cache, timed = bench.cache("code"), Timer(bench)
    flat, grain = flat_file(bench, cache), bench.peer("grain")
    for rows, length in SHAPES:
        new_pages = ours, cache, rows, length, "concat", False, False, True
        contenders = {
            "checked": timed(*new_pages, True),
            "verify_checksums=False": timed(*new_pages, False),
            "Grain, ids only": timed(with_grain, flat, rows, length, python=grain),
        }
        title = f"The code with every page new, {rows} rows of {length:,}"
        checked, _, theirs = bench.compare(title, "M tokens/s", contenders).values()
        bench.target("checked, over Grain", checked / theirs, at_least=1)


def cold(bench):
    def evict():
        for path in [flat, *Path(cache).rglob("*.ds*")]:
            with open(path, "rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    cache, timed = bench.cache("code"), Timer(bench)
    flat, python = flat_file(bench, cache), bench.peer("grain")
    contenders = {"tokenmill": timed(ours, cache, 32, 2048, "concat", False, True, before=evict)}
    for threads in (0, 16):
        contender = timed(with_grain, flat, 32, 2048, threads, True, python=python, before=evict)
        contenders[f"Grain, {threads} threads"] = contender
    title = f"The first {SECONDS:g} seconds with nothing in the page cache, 32 rows of 2,048"
    mine, *theirs = bench.compare(title, "M tokens/s", contenders).values()
    bench.target("over Grain", mine / max(theirs), at_least=1)


def start(bench):
    loader = f"tokenmill.Loader({str(bench.cache('code'))!r}, seq_len=2048, global_batch_size=32)"
    programs = {"a first batch": f"import tokenmill; {loader}[0]", "import numpy": "import numpy"}
    contenders = {
        name: lambda code=code: bench.command(sys.executable, "-c", code).seconds
        for name, code in programs.items()
    }
    mine, bare = bench.compare("A new process", "seconds", contenders, repeats=9).values()
    bench.target("a first batch over importing NumPy", mine / bare, at_most=3)


def scale(bench):
    prose, timed = bench.cache("prose"), Timer(bench)
    tiny = [{"ids": row} for row in stored_rows(flat_file(bench, prose), 16)[:1_000_000]]
    caches = {
        "prose": prose,
        "code, ten times the text": bench.cache("code"),
        "a million documents of 17 tokens": ids_cache(bench, "tiny", tiny),
    }
    contenders = {name: timed(ours, cache, 32, 2048) for name, cache in caches.items()}
    found = bench.compare("Other corpora, 32 rows of 2,048", "M tokens/s", contenders)
    for name in list(caches)[1:]:
        bench.target(f"{name}, over prose", found[name] / found["prose"], at_least=1)


def main(bench):
    for section in (
        shuffled,
        resume,
        masked,
        objectives,
        mixture,
        many_sources,
        checksums,
        cold,
        start,
        scale,
    ):
        if bench.wants(section.__name__):
            section(bench)


if __name__ == "__main__":
    harness.run(main)
