"""Pins what a build stores: the same input must keep its fingerprint and its shards."""

from pathlib import Path

import tokenmill

V1 = Path(__file__).parents[1] / "fixtures" / "v1"


def stored(folder):
    """The shards, their tables and the list of sources: all that a reader's batches rest on."""
    paths = [*folder.glob("train/*"), *folder.glob("validation/*"), folder / "sources.json"]
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def test_a_build_stores_what_the_first_release_did(tmp_path, recwarn):
    options = {"line_ends": True, "validation_fraction": 0.3, "on_error": "skip"}
    tokenmill.build(V1 / "data", tmp_path, tokenizer="bytes", shard_bytes=128, **options)
    assert stored(tmp_path) == stored(V1 / "cache")
    for split in ("train", "validation"):
        new, old = (tokenmill.open_cache(each, split) for each in (tmp_path, V1 / "cache"))
        assert new.fingerprint == old.fingerprint
