"""Many look-ups at once in files that are too large to keep in memory."""

import itertools
import os

import numpy as np
import pytest
from support.caches import cache_of

import tokenmill
from tokenmill.cache.reading import checked_files, paged_array


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
@pytest.mark.parametrize("per_shard", [700, 5000])
def test_a_scan_gives_what_memory_gives(tmp_path, monkeypatch, packing, per_shard):
    lengths = np.random.RandomState(0).randint(1, 9, 12_000)
    cache_of(tmp_path / "c", [[n % 999] * k for n, k in enumerate(lengths)], per_shard=per_shard)

    def traces():
        options = {"seq_len": 4, "global_batch_size": 3000, "shuffle": False, "packing": packing}
        loader = tokenmill.Loader(tmp_path / "c", **options)
        return [loader.trace(step) for step in range(len(loader))]

    kept = traces()
    monkeypatch.setattr(paged_array, "MEMORY_BYTES", 0)
    assert traces() == kept


@pytest.mark.parametrize("per_shard", [700, 5000])
@pytest.mark.parametrize("shuffle", [True, False])
def test_many_short_rows_know_where_their_documents_begin(
    tmp_path, monkeypatch, per_shard, shuffle
):
    monkeypatch.setattr(paged_array, "MEMORY_BYTES", 0)
    lengths = np.random.RandomState(0).randint(1, 9, 12_000)
    lengths[-1] += -lengths.sum() % 4  # so that no row is padded
    cache = cache_of(tmp_path, [list(range(k)) for k in lengths], per_shard=per_shard)
    for batch in tokenmill.Loader(cache, seq_len=4, global_batch_size=3000, shuffle=shuffle):
        assert np.array_equal(batch["position_ids"][:, 1:] == 0, batch["input_ids"][:, 1:] == 0)


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="this system takes no advice")
def test_a_disk_is_told_of_each_read_once_and_before_it(tmp_path, monkeypatch):
    cache = cache_of(tmp_path, list(np.ones((1000, 4096), np.uint16)))
    advised, read, pread = [], [], os.pread

    def advise(descriptor, start, size, _):
        assert (descriptor, start) not in read
        advised.append((descriptor, start))

    def record(descriptor, size, start):
        read.append((descriptor, start))
        return pread(descriptor, size, start)

    monkeypatch.setattr(checked_files, "_blocks_read", itertools.count().__next__)
    monkeypatch.setattr(checked_files, "_ADVISED_AHEAD", 70)
    monkeypatch.setattr(checked_files, "_NETWORK_SECONDS", 60)
    monkeypatch.setattr(os, "posix_fadvise", advise)
    monkeypatch.setattr(os, "pread", record)
    tokenmill.Loader(cache, seq_len=64, global_batch_size=200)[0]
    assert len(advised) > 70 and advised == read[-len(advised) :]
