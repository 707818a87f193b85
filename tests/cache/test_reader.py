import json
import multiprocessing
import pickle
import shutil
import subprocess
import sys

import pytest
from support.caches import sentences, snapshot, texts_of, write_jsonl

import tokenmill
from tokenmill import TokenmillError

TEXTS = sentences(200)


@pytest.fixture
def out(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    tokenmill.build(source, tmp_path / "out", tokenizer="bytes", workers=1, shard_bytes=5000)
    return tmp_path / "out"


def test_a_copy_needs_nothing_else_and_is_never_written_to(tmp_path):
    source = write_jsonl(tmp_path / "old/a.jsonl", TEXTS)
    tokenmill.build(["a seed"], tmp_path / "old/seed", tokenizer="bytes")
    cache = tokenmill.build(source, tmp_path / "old/out", tokenizer=tmp_path / "old/seed")
    loader = tokenmill.Loader(cache, seq_len=64, global_batch_size=4)
    batches = iter(loader)
    next(batches)
    state, expected = loader.state_dict(), [batch["input_ids"].tolist() for batch in batches]

    copy = shutil.copytree(tmp_path / "old/out", tmp_path / "new")
    shutil.rmtree(tmp_path / "old")
    for path in [*copy.rglob("*"), copy]:
        path.chmod(0o555)
    before = snapshot(copy), copy.stat().st_mtime_ns
    moved = tokenmill.Loader(copy, seq_len=64, global_batch_size=4)
    moved.load_state_dict(json.loads(json.dumps(state)))
    assert [batch["input_ids"].tolist() for batch in moved] == expected
    assert tokenmill.open_cache(copy).decode(list(b"text")) == "text"
    assert (snapshot(copy), copy.stat().st_mtime_ns) == before


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_cache_in_use_travels_cheaply(out, method):
    cache = tokenmill.open_cache(out)
    expected = [document.tolist() for document in cache]
    assert len(pickle.dumps(cache)) < 3000
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert [document.tolist() for document in pool.apply(list, [cache])] == expected


def test_a_short_or_missing_shard_is_refused(out):
    path = min(out.glob("train/*.ds"))
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(TokenmillError, match=rf"{path.name} has .* bytes and should have"):
        texts_of(tokenmill.open_cache(out))
    path.unlink()
    with pytest.raises(TokenmillError, match=f"{path.name} is missing"):
        texts_of(tokenmill.open_cache(out))


@pytest.mark.parametrize("touched", [False, True])
def test_overwriting_under_a_reader_is_an_error(out, tmp_path, touched):
    cache = tokenmill.open_cache(out)
    if touched:
        cache[0]
    source = write_jsonl(tmp_path / "a.jsonl", [text.upper() for text in TEXTS])
    tokenmill.build(source, out, tokenizer="bytes", workers=1, shard_bytes=5000, overwrite=True)
    with pytest.raises(TokenmillError, match="overwritten"):
        cache[-1]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.update(version=9, splits="changed"), "version 9.*Upgrade tokenmill"),
        (lambda m: m["vocabulary"].update(eos_id=3), "does not match its checksum"),
        (lambda m: m["files"].update({"tokenizer/../../x": "0"}), "cannot be parsed"),
    ],
)
def test_an_edited_manifest_is_refused(out, edit, message):
    manifest = json.loads((out / "manifest.json").read_text())
    edit(manifest)
    (out / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(TokenmillError, match=message):
        tokenmill.open_cache(out)


def test_mistakes_are_explained(out, tmp_path):
    for path in (tmp_path, tmp_path / "nowhere", tmp_path / "a.jsonl"):
        with pytest.raises(TokenmillError, match="There is no cache"):
            tokenmill.open_cache(path)
    with pytest.raises(TokenmillError, match="Its splits are: train"):
        tokenmill.open_cache(out, split="test")
    with pytest.raises(IndexError, match="has 200"):
        tokenmill.open_cache(out)[200]
    with pytest.raises(TokenmillError, match="ignored positions"):
        tokenmill.open_cache(out).decode([5, -100])


def test_reading_batches_imports_nothing_heavy(out):
    script = f"""
import sys, tokenmill
tokenmill.Loader({str(out)!r}, seq_len=8, global_batch_size=2)[0]
print(*sys.modules)
"""
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    heavy = "torch jax transformers tokenizers gigatoken pyarrow fsspec huggingface_hub rich typer"
    assert not set(modules) & set(heavy.split())
