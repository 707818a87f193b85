"""Stored attributes, and the documents and fingerprints of views, never change."""

import json
import shutil
from pathlib import Path

from support.golden import listed

import tokenmill

FIXTURE = Path(__file__).parents[1] / "fixtures" / "attributes"


def view_of(cache):
    return cache.where("score >= 1 AND len(tags) > 0").sample(0.7, seed=1).repeat("score / 2")


def test_stored_attributes_open_and_a_views_state_resumes(tmp_path):
    cache = tokenmill.open_cache(shutil.copytree(FIXTURE / "cache", tmp_path / "cache"))
    assert cache.attributes(["score", "tags"]).to_pylist() == [
        {"score": n % 5, "tags": ["a", "b"][: n % 3]} for n in range(20)
    ]
    saved = json.loads((FIXTURE / "view.json").read_text())
    assert view_of(cache).documents.tolist() == saved["documents"]
    loader = tokenmill.Loader(view_of(cache), seq_len=8, global_batch_size=2)
    loader.load_state_dict(saved["state"])
    assert listed(next(iter(loader))) == saved["next batch"]
