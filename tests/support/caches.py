"""Small caches and source files for tests."""

import json
from pathlib import Path

import numpy as np

import tokenmill
from tokenmill.cache.documents import LINE_ENDS, LOSS_MASK, ORIGINS, Documents
from tokenmill.cache.stored.commits import CommitRecord
from tokenmill.cache.stored.spec import CacheSpec
from tokenmill.cache.writing.cache_writer import CacheWriter
from tokenmill.cache.writing.shard_writer import ShardWriter
from tokenmill.storage.local import LocalFolder
from tokenmill.tokenization.vocabulary import Vocabulary


def cache_of(
    path, documents, *, per_shard=None, line_ends=None, masks=None, tokenizer=None, **vocabulary
):
    """A cache of exactly these ids, with `per_shard` documents in a shard.

    `line_ends` has, for each document, offsets from its start. Other keywords go to Vocabulary.
    """
    files = tokenizer.files if tokenizer else {}
    ids = tokenizer.vocabulary if tokenizer else Vocabulary(**{"size": 2**16, **vocabulary})
    cache = CacheWriter(
        LocalFolder(path), CacheSpec.of({}, ids, files, line_ends=line_ends is not None)
    )
    per_shard = per_shard or len(documents)
    commits = []
    for first in range(0, len(documents), per_shard):
        run = documents[first : first + per_shard]
        lengths = np.array([len(document) for document in run])
        columns = {ORIGINS: np.arange(len(run))}
        if line_ends is not None:
            starts = np.cumsum(lengths) - lengths
            lines = [start + end for i, start in enumerate(starts) for end in line_ends[first + i]]
            columns[LINE_ENDS] = np.array(lines, np.int64)
        if masks is not None:
            columns[LOSS_MASK] = np.concatenate(masks[first : first + per_shard])
        with ShardWriter(cache.folder, "train", ids.dtype) as writer:
            writer.add(Documents(np.concatenate(run), lengths, columns))
            shards = {"train": writer.commit()}
        commits.append(CommitRecord(key=str(first), shards=shards, records=[("ids", len(run))]))
    cache.finish(commits, files)
    return tokenmill.open_cache(path)


def write_jsonl(path, texts):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps(t if isinstance(t, dict) else {"text": t}) + "\n" for t in texts)
    path.write_text("".join(lines), encoding="utf-8")
    return path


def texts_of(cache):
    """The documents of a cache built with the `bytes` tokenizer, read without tokenmill's help."""
    return [bytes(int(i) for i in document if i < 256).decode() for document in cache]


def snapshot(folder):
    """Every file and folder below a folder, to compare caches byte for byte."""
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in Path(folder).rglob("*")
    }


def sentences(count, seed=0):
    """Distinct texts of varied lengths, some with several lines."""
    words = ["mill", "grain", "stone", "flour", "wheel", "río", "水车", "turns", "slowly.", "old\n"]
    random = np.random.RandomState(seed)
    return [f"{i} " + " ".join(random.choice(words, random.randint(1, 40))) for i in range(count)]
