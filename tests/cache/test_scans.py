"""Many look-ups at once in files that are too large to keep in memory."""

import numpy as np
import pytest
from support.caches import cache_of

import tokenmill
from tokenmill.cache.reading import paged_array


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
