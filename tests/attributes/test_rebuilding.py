"""No command that replaces a cache loses its added attributes, and `verify` notices a loss."""

import shutil

import numpy as np
import pytest
from support.attributes import build, values
from support.caches import snapshot
from support.seeing import command
from support.source_files import save

import tokenmill
from tokenmill import TokenmillError, annotate, open_cache
from tokenmill.cache.writing import cache_writer

ROWS = [{"text": f"text {n} " * (n % 7 + 1), "n": n} for n in range(30)]
COSTLY = [n / 4 for n in range(30)]
QUIET = {"workers": 1, "progress": False}


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "raw/a.parquet", ROWS)


@pytest.fixture
def out(source, tmp_path):
    annotate(build(source, tmp_path / "cache"), {"costly": COSTLY})
    return tmp_path / "cache"


@pytest.mark.parametrize("job", ["settings", "source", "import", "copy", "dedup", "reorder"])
def test_other_documents_are_refused_before_any_work(source, out, tmp_path, job, monkeypatch):
    other = build(source, tmp_path / "other")
    np.array([5, 6, 1, 7, 1], "u2").tofile(tmp_path / "a.bin")
    raw = {"format": "raw", "dtype": "uint16", "eos_id": 1, "vocab_size": 9}
    options = QUIET | {"overwrite": True}
    replace = {
        "settings": lambda: build(source, out, clean="min-length:20", overwrite=True),
        "source": lambda: build(save(source, ROWS[::-1]), out, overwrite=True),
        "import": lambda: tokenmill.import_tokens(tmp_path / "a.bin", out, **raw, **options),
        "copy": lambda: tokenmill.copy_cache(other.where("tokens > 9"), out, **options),
        "dedup": lambda: tokenmill.dedup(other, out, min_span=4, **options),
        "reorder": lambda: tokenmill.reorder(other, out, by="random", **options),
    }[job]
    before = snapshot(out)
    with monkeypatch.context() as patch:
        patch.setattr(cache_writer.CacheWriter, "_publish_spec", None)
        with pytest.raises(TokenmillError, match=r"would lose .*'costly'.*attributes/added"):
            replace()
    assert snapshot(out) == before
    shutil.rmtree(out / "attributes/added")
    assert replace().attributes().num_columns == 4
    assert not list(out.rglob("*.parquet"))


@pytest.mark.parametrize("change", [{"fields": "n"}, {"shard_bytes": 1}])
def test_the_same_documents_keep_them(source, out, change):
    annotate(out, {"second": range(30)})
    cache = build(source, out, overwrite=True, **change)
    assert (values(cache, "costly"), values(cache, "second")) == (COSTLY, list(range(30)))
    assert "is sound" in command("verify", out)


def test_a_new_copy_of_the_same_documents_keeps_them(out, tmp_path):
    annotate(tokenmill.copy_cache(out, tmp_path / "copy", **QUIET), {"own": COSTLY[::-1]})
    annotate(out, {"later": range(30)})
    copy = tokenmill.copy_cache(out, tmp_path / "copy", overwrite=True, **QUIET)
    assert (values(copy, "own"), values(copy, "later")) == (COSTLY[::-1], list(range(30)))


def test_a_cache_is_put_back_if_only_the_work_shows_the_loss(source, out, tmp_path):
    before = snapshot(out)
    with pytest.raises(TokenmillError, match="has its own 'costly'"):
        build(source, out, fields="costly=n", overwrite=True)
    with pytest.raises(TokenmillError, match="holds other documents"):
        build(save(source, ROWS[::-1]), out, fields="n", overwrite=True)
    assert snapshot(out) == before

    annotate(build(iter(ROWS), tmp_path / "listed"), {"costly": COSTLY})
    assert values(build(iter(ROWS), tmp_path / "listed", overwrite=True), "costly") == COSTLY
    with pytest.raises(TokenmillError, match="holds other documents"):
        build(iter(ROWS[::-1]), tmp_path / "listed", overwrite=True)
    assert values(open_cache(tmp_path / "listed"), "costly") == COSTLY


def test_they_outlast_a_rebuild_that_is_stopped(source, out, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(cache_writer, "carry_over", stop)
        with pytest.raises(KeyboardInterrupt):
            build(source, out, fields="n", overwrite=True)
    with pytest.raises(TokenmillError, match="would lose"):
        build(source, out, clean="min-length:20", overwrite=True)
    assert values(build(source, out, fields="n"), "costly") == COSTLY


@pytest.mark.parametrize("lost", ["*-0.json", "*-1.json", "*.json"])
def test_verify_notices_a_lost_list(out, lost):
    annotate(out, {"second": range(30)})
    assert "is sound" in command("verify", out)
    for path in out.glob(f"attributes/added/{lost}"):
        path.unlink()
    with pytest.raises(TokenmillError, match=r"(?s)is damaged.*list is missing.*annotate"):
        command("verify", out)


def test_verify_passes_over_what_a_refused_annotate_left(out, tmp_path):
    with pytest.raises(TokenmillError, match="29 rows for 30"):
        annotate(out, save(tmp_path / "short.jsonl", [{"x": n} for n in range(29)]))
    assert "is sound" in command("verify", out)
