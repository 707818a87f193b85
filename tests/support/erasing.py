"""A corpus in which each record's text and values can be told from any other's."""

import random
import uuid
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import tokenmill
from support.caches import write_jsonl


def records(count, seed=0):
    draw = random.Random(seed)

    def word():
        return "".join(draw.choices("abcdefghijklmnopqrstuvwxyz", k=draw.randint(2, 9)))

    return [
        {
            "text": f"<{seed}:{n}> "
            + "\n".join(f"{word()} {word()}" for _ in range(draw.randint(2, 5)))
            + f" {draw.getrandbits(64):016x}",
            "url": f"https://site{n % 7}.example/{draw.getrandbits(64):x}",
            "score": draw.random(),
            "topic": draw.choice("ab"),
        }
        for n in range(count)
    ]


def built(out, rows, **options):
    source = write_jsonl(Path(f"{out}-raw") / "rows.jsonl", rows)
    settings = {"tokenizer": "bytes", "fields": ["url", "score", "topic"], "shard_bytes": 2000}
    return tokenmill.build(source, out, **settings | options, workers=1, progress=False)


def erase(cache, documents, **options):
    return tokenmill.erase(cache, documents, **options, progress=False)


def new_machine(monkeypatch, folder):
    """From here on, no index of an earlier step is found."""
    monkeypatch.setenv("TOKENMILL_HOME", str(folder / uuid.uuid4().hex))


def batches(loader):
    return [{key: array.tolist() for key, array in batch.items()} for batch in loader]


def traces_of(row, folder):
    """The files below a folder that have a record's text or values, in any byte or Parquet cell."""
    text = row["text"].encode()
    ids = np.frombuffer(text, np.uint8).astype("<u2")
    needles = [text[:12], text[-12:], ids[:12].tobytes(), ids[-12:].tobytes(), row["url"].encode()]
    needles += [np.float64(row["score"]).tobytes(), repr(row["score"]).encode()]
    found = []
    for path in (path for path in Path(folder).rglob("*") if path.is_file()):
        data = path.read_bytes()
        if data[:4] == data[-4:] == b"PAR1":
            data += repr(pq.read_table(path).to_pydict()).encode()
            with pq.ParquetFile(path) as file:  # a dictionary page may have values that no row has
                data += repr(file.metadata.to_dict()).encode()
            name = pq.read_schema(path).names[-1]
            for chunk in pq.read_table(path, read_dictionary=[name])[name].chunks:
                data += repr(getattr(chunk, "dictionary", chunk).to_pylist()).encode()
        if any(needle in data for needle in needles):
            found.append(path)
    return found
