"""Streams over small files, and ways to read their batches back as text."""

import threading
from collections import Counter

import numpy as np

import tokenmill
from support.caches import sentences, write_jsonl

EOS = 256


def write_corpus(folder, counts=(90, 40, 130)):
    """Files whose every text starts with its file's letter. Returns all the texts, in order."""
    texts = []
    for number, count in enumerate(counts):
        own = [chr(ord("A") + number) + text for text in sentences(count, seed=number)]
        write_jsonl(folder / f"part-{number:02}.jsonl", own)
        if not own:  # with no bytes at all, it would be taken for a failed export
            (folder / f"part-{number:02}.jsonl").write_text("\n")
        texts += own
    return texts


def stream_of(source, **options):
    return tokenmill.Stream(source, **{"tokenizer": "bytes", "window_tokens": 3000} | options)


def loader_of(data, **options):
    return tokenmill.Loader(data, **{"seq_len": 64, "global_batch_size": 12} | options)


def plain(batches):
    """Batches in a form that `==` compares."""
    return [{key: np.asarray(array).tolist() for key, array in batch.items()} for batch in batches]


def joined(loaders):
    """The global batches of some ranks, which must all have the same number."""
    return [
        {key: [row for batch in step for row in batch[key]] for key in step[0]}
        for step in zip(*map(plain, loaders), strict=True)
    ]


def rows_of(batches):
    return [tuple(row) for batch in batches for row in np.asarray(batch["input_ids"]).tolist()]


def texts_in(batches):
    """The documents of the `bytes` tokenizer, if no row cuts one or the rows are in order."""
    ids = np.array([i for row in rows_of(batches) for i in row if i <= EOS])
    documents = np.split(ids, np.flatnonzero(ids == EOS) + 1)[:-1]
    return [bytes(document[:-1].tolist()).decode() for document in documents]


def one_pass(stream, **options):
    """How often each document occurs in an epoch."""
    options = {"seq_len": 512, "packing": "best_fit", "drop_last": False} | options
    return Counter(texts_in(loader_of(stream, **options)))


def producers():
    return [thread for thread in threading.enumerate() if thread.name == "tokenmill-prefetch"]
