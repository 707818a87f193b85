"""The token store's reads, and its limits."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import psutil
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from support.caches import cache_of
from support.rows import joined, numbered, stored, varied, whole_run

import tokenmill
from tokenmill import Loader, MaskedLM, Mixture, TokenmillError
from tokenmill.cache.cache import open_dataset
from tokenmill.cache.reading import checked_files, paged_array
from tokenmill.cache.stored.commits import CommitRecord, add_up
from tokenmill.cache.stored.format import EMPTY_CHECKSUM, ENDS, PAGES, TOKENS, shard_row
from tokenmill.cache.stored.pages import page_checksums
from tokenmill.cache.stored.shards import Shard, ShardTable
from tokenmill.cache.stored.spec import CacheSpec
from tokenmill.tokenization.vocabulary import Vocabulary


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    documents = numbered(varied(40, longest=300), first=0)
    return stored(tmp_path_factory.mktemp("store"), documents, per_shard=3)


@given(st.lists(st.tuples(st.integers(0, 3000), st.integers(0, 40) | st.integers(0, 2000))))
def test_any_ranges_are_copied_across_shards(cache, spans):
    starts, lengths = np.array(spans, np.int64).reshape(-1, 2).T
    places = np.cumsum(lengths + 1) - lengths
    out = np.full((lengths + 1).sum(), 9999, np.uint16)
    open_dataset(cache).store.copy(starts, lengths, out, places)
    assert out.tolist() == [t for start, n in spans for t in [9999, *range(start, start + n)]]


def run_script(script, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_two_thousand_shards_need_few_files_and_no_heavy_library(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    cache_of(tmp_path, numbered([16] * 2000, first=0), per_shard=1)
    script = """
import resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
import numpy as np, tokenmill
loader = tokenmill.Loader(sys.argv[1], seq_len=20, global_batch_size=100, packing="concat")
ids = np.concatenate([batch["input_ids"].ravel() for batch in loader])
assert (np.sort(ids) == np.arange(32_000)).all()
print(*sys.modules)
"""
    imported = set(run_script(script, tmp_path).split())
    assert not imported & {"pyarrow", "tokenizers", "gigatoken", "fsspec", "torch", "rich"}


def test_the_number_of_open_files_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(checked_files, "OPEN_FILES", checked_files.Quota(6))
    sources = {name: stored(tmp_path, numbered([8] * 20), per_shard=1) for name in "ab"}
    loader = Loader(Mixture(sources), seq_len=8, global_batch_size=4, steps=10)
    assert sorted(joined(loader)["input_ids"].ravel()) == sorted(2 * list(range(10, 170)))
    assert 0 < sum(str(tmp_path) in file.path for file in psutil.Process().open_files()) <= 6


def test_more_than_two_to_the_32_tokens(tmp_path):
    """Two sparse shards, each with a document of 2**32 zeros and then 1 to 8."""
    rows = np.zeros(2, shard_row())
    rows["documents"], rows["tokens"], rows["checksums"] = 2, 2**32 + 8, [[1], [2]]
    ends = np.array([2**32, 2**32 + 8])
    last = page_checksums(np.arange(1, 9, dtype="<u2").tobytes())
    checksums = page_checksums(bytes(2**14)) * 2**19 + last + page_checksums(ends.tobytes())
    pages = ends[:1].tobytes() + np.array(checksums, "<u4").tobytes()
    rows["checksums"][:, 2:] = EMPTY_CHECKSUM, EMPTY_CHECKSUM, xxhash.xxh3_64_intdigest(pages)
    table = ShardTable("train", rows, np.dtype("<u2"))
    (tmp_path / "train").mkdir()
    for shard in range(2):
        ends.tofile(tmp_path / table.file(shard, ENDS).name)
        (tmp_path / table.file(shard, PAGES).name).write_bytes(pages)
        with open(tmp_path / table.file(shard, TOKENS).name, "wb") as file:
            file.seek(2 * 2**32)
            file.write(np.arange(1, 9, dtype="<u2").tobytes())
    commits = []
    for checksums in rows["checksums"].tolist():
        shard = Shard(documents=2, tokens=2**32 + 8, lines=0, checksums=(*checksums,), partial="1")
        commits.append(CommitRecord(key="", shards={"train": shard}, records=[("ids", 2)]))
    spec = CacheSpec.of({}, Vocabulary(size=10, pad_id=9), {})
    manifest, files = add_up(spec, commits, {}, None, {})
    for name, data in (files | {"manifest.json": manifest.encode()}).items():
        (tmp_path / name).write_bytes(data)
    huge = tokenmill.open_cache(tmp_path)
    for packing in ("concat", "best_fit", "split"):
        loader = whole_run(huge, 8, packing=packing, shuffle=True, index_dir=tmp_path / "index")
        assert loader.counts().rows == 2**30 + 2
        ((step, row),) = loader.find(3)
        assert loader[step]["input_ids"][row].tolist() == list(range(1, 9))
        assert max(piece.start for (piece,) in loader.trace(0) + loader.trace(1)) > 2**31


def test_memory_is_level_over_a_long_run(cache):
    batches = iter(Loader(cache, seq_len=512, global_batch_size=256, epochs=None))
    tracemalloc.start()
    peaks = []
    for _ in range(3):
        tracemalloc.reset_peak()
        for _ in zip(range(100), batches, strict=False):
            pass
        peaks.append(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
    assert peaks[2] < 1.1 * peaks[1] < 64e6


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_loader_in_use_survives_a_new_process(cache, method, tmp_path, monkeypatch):
    (tmp_path / "child.py").write_text(
        "def answer(loader, pipe):\n    pipe.send([batch['labels'].tolist() for batch in loader])"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "child", raising=False)
    from child import answer

    loader = Loader(
        cache, seq_len=64, global_batch_size=8, packing="best_fit", objective=MaskedLM()
    )
    expected = [batch["labels"].tolist() for batch in loader]
    loader.seek(2)
    assert len(pickle.dumps(loader)) < 4000
    context = multiprocessing.get_context(method)
    receiver, sender = context.Pipe()
    process = context.Process(target=answer, args=(loader, sender), daemon=True)
    process.start()
    sender.close()
    assert receiver.recv() == expected[2:]
    process.join()


def test_a_short_or_missing_shard_is_an_error(tmp_path):
    cache = cache_of(tmp_path, numbered([16] * 4), per_shard=1)
    short, missing, *_ = tmp_path.rglob("*.ds")
    sound = short.read_bytes()
    os.truncate(short, 30)
    with pytest.raises(TokenmillError, match=short.name):
        list(whole_run(cache, 8))
    short.write_bytes(sound), missing.unlink()
    with pytest.raises(TokenmillError, match=missing.name):
        list(whole_run(tmp_path, 8))


@pytest.mark.parametrize("packing", ["concat", "best_fit", "split", "truncate"])
def test_damaged_document_ends_are_an_error(tmp_path, packing):
    cache_of(tmp_path / "c", numbered([16] * 3))
    np.array([16, 33, 48]).tofile(next(tmp_path.rglob("*.ds.index")))
    with pytest.raises(TokenmillError, match=r"\.ds\.index"):
        list(whole_run(tmp_path / "c", 8, packing=packing, index_dir=tmp_path / "index"))


@pytest.mark.parametrize("memory", [0, 2**30])
@pytest.mark.parametrize("layout", ["transformers", "shifted"])
def test_hundreds_of_shards_give_the_batches_of_one(tmp_path, monkeypatch, memory, layout):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(paged_array, "MEMORY_BYTES", memory)
    documents = numbered(varied(900, longest=30))
    one, many = (stored(tmp_path, documents, per_shard=count) for count in (900, 3))
    for packing in ("concat", "best_fit"):
        options = {"seq_len": 24, "global_batch_size": 400, "steps": 3, "layout": layout}
        expected, found = (joined(Loader(c, packing=packing, **options)) for c in (one, many))
        assert all(np.array_equal(found[name], array) for name, array in expected.items())


@pytest.mark.parametrize("memory", [0, 2**30])
def test_a_row_reads_only_the_pages_that_it_needs(tmp_path, monkeypatch, memory):
    monkeypatch.setattr(paged_array, "MEMORY_BYTES", memory)
    cache = cache_of(tmp_path, list(np.ones((120_000, 2), np.uint16)), per_shard=60_000)
    loader, pread, read = Loader(cache, seq_len=8, global_batch_size=3), os.pread, []
    monkeypatch.setattr(os, "pread", lambda *request: read.append(request[1]) or pread(*request))
    assert (loader[0]["position_ids"] == [0, 1] * 4).all()
    assert 0 < sum(read) < 10 * 2**14 < 120_000 * 8  # of the document ends alone
