"""A folder of small files, several of which share each shard."""

import gzip
import json

import pytest
from support.caches import sentences, snapshot, texts_of
from support.commands import written

import tokenmill

OPTIONS = {"tokenizer": "bytes", "shard_bytes": 12_000, "workers": 1, "progress": False}


def save(path, texts):
    data = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(data, mtime=0) if path.suffix == ".gz" else data)


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz"])
def test_adding_or_removing_a_file_redoes_only_the_shards_near_it(tmp_path, suffix):
    source, out, texts = tmp_path / "data", tmp_path / "out", sentences(200)
    for number, text in enumerate(texts):
        save(source / f"{number:03}{suffix}", [text])
    assert texts_of(tokenmill.build(source, out, **OPTIONS)) == texts
    for change in (
        lambda: save(source / f"020a{suffix}", ["new"]),
        (source / f"005{suffix}").unlink,
    ):
        before = written(out)
        change()
        cache = tokenmill.build(source, out, overwrite=True, **OPTIONS)
        assert len(written(out) - before) <= 3 < 20 < len(before) < 60
    assert texts_of(cache) == [*texts[:5], *texts[6:21], "new", *texts[21:]]
    tokenmill.build(source, tmp_path / "fresh", **OPTIONS)
    assert snapshot(out) == snapshot(tmp_path / "fresh")
