"""Batches straight from raw text, against `datasets`.

Sections: speed, start, memory.
"""

import time
from itertools import islice
from pathlib import Path

import harness
from harness import Sample

ROWS, SEQ_LEN = 32, 2048


def our_batches(files, tokenizer):
    import tokenmill

    stream = tokenmill.Stream(files, tokenizer=tokenizer)
    return tokenmill.Loader(stream, seq_len=SEQ_LEN, global_batch_size=ROWS)


def their_batches(files, tokenizer):
    """Tokenizing and grouping in one batched `map` on every core, with no shuffle or labels."""
    import datasets
    import numpy as np
    import pyarrow as pa
    from tokenizers import Tokenizer

    engine = Tokenizer.from_file(f"{tokenizer}/tokenizer.json").compile()
    eos = np.array([engine.token_to_id("<|endoftext|>")])
    tail = np.empty(0, np.int64)

    def rows(table):
        nonlocal tail
        found = engine.encode_batch(table["text"].to_pylist(), encode_special_tokens=True)
        parts = (part for each in found for part in (np.from_dlpack(each.ids_dlpack), eos))
        ids = np.concatenate([tail, *parts])
        ids, tail = np.split(ids, [len(ids) // SEQ_LEN * SEQ_LEN])
        return pa.table({"input_ids": pa.FixedSizeListArray.from_arrays(ids, SEQ_LEN)})

    dataset = datasets.load_dataset("json", data_files=files, split="train", streaming=True)
    tables = dataset.with_format("arrow").map(rows, batched=True).iter(ROWS, drop_last_batch=True)
    return (
        {"input_ids": table["input_ids"].combine_chunks().flatten().to_numpy()} for table in tables
    )


BATCHES = {"tokenmill": our_batches, "datasets": their_batches}


def one_pass(name, files, tokenizer):
    """Tokens, and the seconds that the loop takes. Each side has loaded its tokenizer by then."""
    batches = BATCHES[name](files, tokenizer)
    started = time.perf_counter()
    tokens = sum(batch["input_ids"].size for batch in batches)
    return tokens, time.perf_counter() - started


def first_batch(name, files, tokenizer):
    """When the first batch arrives, by the clock that all processes share."""
    batches = iter(BATCHES[name](files, tokenizer))
    next(batches)
    return time.time()


def memory_by_step(files, tokenizer):
    """Resident MB after every 16th batch."""
    sizes = []
    for _ in islice(our_batches(files, tokenizer), 0, None, 16):
        status = Path("/proc/self/status").read_text()
        sizes.append(int(status.partition("VmRSS:")[2].split()[0]) * 1024 / 1e6)
    return sizes


def main(bench):
    prose = bench.files("prose"), (tokenizer := bench.cache("prose") / "tokenizer")
    pythons = {name: bench.peer("builders" if name == "datasets" else "fresh") for name in BATCHES}
    if bench.wants("speed"):
        counts = {}

        def speed(name):
            run = bench.call(one_pass, name, *prose, python=pythons[name])
            counts[name], seconds = run.value
            return Sample(counts[name] / seconds / 1e6, run.memory)

        found = bench.compare(
            f"Streaming the prose with GPT-2, {ROWS} rows of {SEQ_LEN:,}",
            "M tokens/s",
            {name: lambda name=name: speed(name) for name in BATCHES},
        )
        bench.agree("their number of tokens", *counts.values())
        bench.target("against datasets", found["tokenmill"] / found["datasets"], at_least=1.2)

    if bench.wants("start"):

        def delay(name):
            started = time.time()
            return bench.call(first_batch, name, *prose, python=pythons[name]).value - started

        found = bench.compare(
            "From the start of the process to the first batch",
            "seconds",
            {name: lambda name=name: delay(name) for name in BATCHES},
        )
        bench.target("seconds to the first batch", found["tokenmill"], at_most=3)

    if bench.wants("memory"):
        sizes = bench.call(
            memory_by_step, bench.files("code"), tokenizer, python=pythons["tokenmill"]
        ).value
        peaks = [max(sizes[len(sizes) * n // 4 : len(sizes) * (n + 1) // 4]) for n in range(4)]
        bench.compare(
            "Memory over one pass of the code",
            "peak MB",
            {f"quarter {n}": lambda peak=peak: peak for n, peak in enumerate(peaks, 1)},
            repeats=1,
        )
        bench.target(
            "the second half's peak over the first's", max(peaks[2:]) / max(peaks[:2]), at_most=1.15
        )


if __name__ == "__main__":
    harness.run(main)
