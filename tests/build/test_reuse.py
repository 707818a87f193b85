import os
import shutil

import pytest
from support.caches import sentences, snapshot, texts_of, write_jsonl
from support.commands import written

import tokenmill
from tokenmill import TokenmillError

TEXTS = sentences(300)


def build(source, out, **settings):
    defaults = {"tokenizer": "bytes", "workers": 1, "progress": False, "shard_bytes": 4000}
    return tokenmill.build(source, out, **defaults | settings)


@pytest.fixture
def data(tmp_path):
    for number, name in enumerate("abc"):
        write_jsonl(tmp_path / f"data/{name}.jsonl", TEXTS[100 * number : 100 * number + 100])
    return tmp_path / "data"


@pytest.fixture
def out(data, tmp_path):
    build(data, tmp_path / "out")
    return tmp_path / "out"


def same_as_fresh(data, out, **settings):
    build(data, out.with_name("fresh"), **settings)
    return snapshot(out) == snapshot(out.with_name("fresh"))


@pytest.mark.parametrize("overwrite", [False, True])
def test_moved_and_touched_sources_are_reused(data, out, tmp_path, overwrite):
    before = written(out), (out / "manifest.json").stat().st_mtime_ns
    moved = shutil.move(data, tmp_path / "elsewhere")
    os.utime(moved / "a.jsonl", (0, 0))
    assert texts_of(build(moved, out, overwrite=overwrite)) == TEXTS
    assert (written(out), (out / "manifest.json").stat().st_mtime_ns) == before


def test_untouched_sources_are_not_read_again(data, out, capsys):
    build(data, out, progress=True)
    assert "Comparing" not in capsys.readouterr().err
    (data / "a.jsonl").touch()
    build(data, out, progress=True)
    assert "Comparing" in capsys.readouterr().err


def test_an_edit_that_keeps_size_and_date_is_seen(data, out):
    path, before = data / "b.jsonl", written(out)
    stat = path.stat()
    path.write_bytes(path.read_bytes().replace(b"mill", b"hill", 1))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    with pytest.raises(TokenmillError, match=r"b\.jsonl has changed.*overwrite=True"):
        build(data, out)
    assert written(out) == before
    build(data, out, overwrite=True)
    assert len(before - written(out)) == 1
    assert same_as_fresh(data, out)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: (data / "c.jsonl").unlink(), "c.jsonl is gone"),
        (lambda data: write_jsonl(data / "d.jsonl", ["more"]), "d.jsonl is new"),
        (lambda data: write_jsonl(data / "c.jsonl", [*TEXTS[200:], "more"]), "c.jsonl has changed"),
    ],
)
def test_other_sources_are_refused_by_name(data, out, change, message):
    change(data)
    with pytest.raises(TokenmillError, match=message):
        build(data, out)
    build(data, out, overwrite=True)
    assert same_as_fresh(data, out)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"validation_fraction": 0.2}, "validation_fraction was not set and is now 0.2"),
        ({"max_documents": 7}, "max_documents"),
        ({"line_ends": True}, "line_ends"),
        ({"add_bos": True}, "special ids"),
        ({"allow_special": True}, "allow_special"),
        ({"tokenizer": "openai-community/gpt2"}, "the tokenizer differs"),
    ],
)
def test_other_settings_are_refused_by_name(data, out, hub, settings, message):
    if "tokenizer" in settings:
        hub(settings["tokenizer"])
    with pytest.raises(TokenmillError, match=message):
        build(data, out, **settings)
    build(data, out, overwrite=True, **settings)
    assert same_as_fresh(data, out, **settings)
    build(data, out, overwrite=True)
    shutil.rmtree(out.with_name("fresh"))
    assert same_as_fresh(data, out)


def test_a_capped_cache_depends_only_on_its_prefix(data, tmp_path):
    build(data, tmp_path / "out", max_documents=10)
    write_jsonl(data / "c.jsonl", ["changed"])
    assert texts_of(build(data, tmp_path / "out", max_documents=10)) == TEXTS[:10]
    write_jsonl(data / "a.jsonl", ["changed"])
    with pytest.raises(TokenmillError, match=r"a\.jsonl has changed"):
        build(data, tmp_path / "out", max_documents=10)


def test_an_iterable_is_compared_and_never_guessed_at(tmp_path):
    out = tmp_path / "out"
    build(iter(TEXTS), out)
    before = written(out)
    assert texts_of(build(iter(TEXTS), out)) == TEXTS
    assert written(out) == before
    with pytest.raises(TokenmillError, match="has changed"):
        build(iter(TEXTS[:-1]), out)
    assert texts_of(build(iter(TEXTS[:-1]), out, overwrite=True)) == TEXTS[:-1]


def test_overwrite_deletes_nothing_of_the_users(data, out):
    with pytest.raises(TokenmillError, match="not a tokenmill cache"):
        build(data / "a.jsonl", data, overwrite=True)
    (data / "manifest.json").write_text('{"name": "something else"}')
    before = snapshot(data)
    with pytest.raises(TokenmillError, match="not a tokenmill cache"):
        build(data / "a.jsonl", data, overwrite=True)
    assert snapshot(data) == before

    notes = [out / "notes.txt", out / "train/mine.ds", out / "tokenizer/notes.txt"]
    for path in notes:
        path.write_text("mine")
    build(data / "a.jsonl", out, overwrite=True)
    assert [path.read_text() for path in notes] == ["mine"] * 3


@pytest.mark.parametrize(
    ("pattern", "redone"),
    [("train/*.ds", 1), ("train/*.origins", 1), ("train/shards.bin", 0), ("tokenizer/*", 0)],
)
def test_overwrite_redoes_only_what_is_damaged(data, out, pattern, redone):
    before = written(out)
    path = min(out.glob(pattern))
    path.write_bytes(bytes([path.read_bytes()[0] ^ 1]) + path.read_bytes()[1:])
    build(data, out, overwrite=True)
    assert len(before - written(out)) == redone
    assert same_as_fresh(data, out)


@pytest.mark.parametrize("name", ["manifest.json", "receipts.json"])
def test_overwrite_replaces_damaged_records(data, out, name):
    (out / name).write_text("{")
    with pytest.raises(TokenmillError, match=f"{name}.*overwrite=True"):
        build(data, out)
    build(data, out, overwrite=True)
    assert same_as_fresh(data, out)


@pytest.mark.parametrize("remedy", ["repair", "remove", "skip"])
@pytest.mark.filterwarnings("ignore::tokenmill.TokenmillWarning")
def test_following_an_errors_advice_keeps_finished_work(data, tmp_path, remedy):
    out, good = tmp_path / "out", (data / "c.jsonl").read_text()
    (data / "c.jsonl").write_text("{broken\n" + good)
    with pytest.raises(TokenmillError, match="line 1"):
        build(data, out)
    with pytest.raises(TokenmillError, match="not finished"):
        tokenmill.open_cache(out)
    before = written(out)
    if remedy == "repair":
        (data / "c.jsonl").write_text(good)
    if remedy == "remove":
        (data / "c.jsonl").unlink()
    settings = {"on_error": "skip"} if remedy == "skip" else {}
    assert texts_of(build(data, out, **settings)) == TEXTS[: 200 if remedy == "remove" else 300]
    assert len(before) > 4
    assert before <= written(out)
    assert same_as_fresh(data, out, **settings)
