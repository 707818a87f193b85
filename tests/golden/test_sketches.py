"""Saved states hold sketches, and a later release must work out the same ones."""

import hashlib
import json

from support.caches import cache_of

import tokenmill


def test_a_views_sketch(tmp_path):
    cache = cache_of(tmp_path, [[n + 1] * 3 for n in range(200)])
    cache = tokenmill.annotate(cache, {"copies": [n % 6 for n in range(200)]}, progress=False)
    state = tokenmill.Loader(cache.repeat("copies"), seq_len=8, global_batch_size=2).state_dict()
    sketch = json.loads(state["course"])["data"]["cache"]["sketch"]
    assert hashlib.sha256(sketch.encode()).hexdigest()[:16] == "f91869fcf2a7b2e1"
