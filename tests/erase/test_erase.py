import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from support.caches import snapshot, texts_of, write_jsonl
from support.commands import run, written
from support.erasing import built, erase, new_machine, records, traces_of
from support.object_stores import options, s3_server

import tokenmill
from tokenmill import TokenmillError, open_cache

ROWS = records(120)
QUIET = {"workers": 1, "progress": False}
HELD_OUT = {"validation_fraction": 0.2}


@pytest.fixture
def cache(tmp_path):
    built(tmp_path / "c", ROWS, **HELD_OUT)
    return tmp_path / "c"


def texts_left(folder):
    """The texts of both splits, but for the erased ones, which read as nothing."""
    texts = [t for split in ("train", "validation") for t in texts_of(open_cache(folder, split))]
    return sorted(filter(None, texts))


def texts_but(gone):
    return sorted(row["text"] for row in ROWS if row not in gone)


def test_no_byte_of_the_folder_has_their_text_or_values(cache, tmp_path):
    tokenmill.annotate(cache, [tokenmill.NearDuplicates()], **QUIET)
    tokenmill.annotate(cache, {"start": lambda texts: [text[:20] for text in texts]}, **QUIET)
    tokenmill.annotate(
        cache,
        {"end": lambda texts: [[t[-20:]] for t in texts]},
        attributes_dir=tmp_path / "more",
        **QUIET,
    )
    gone = [row for row in ROWS if "site3" in row["url"]]
    for leftover in ".unfinished/a.tmp", "attributes/.unfinished/annotate-1/b.attributes":
        (cache / leftover).parent.mkdir(parents=True)
        (cache / leftover).write_text(gone[0]["text"])
    assert all(
        len(traces_of(row, cache)) >= 4 and traces_of(row, tmp_path / "more") for row in gone
    )
    before = open_cache(cache, attributes_dir=tmp_path / "more")
    values, fingerprint = before.attributes().to_pylist(), before.fingerprint

    after = erase(cache, "url LIKE '%site3%'", attributes_dir=tmp_path / "more")
    assert not [
        path for row in gone for each in (cache, tmp_path / "more") for path in traces_of(row, each)
    ]
    assert not list(cache.rglob("*.keys")) and "site3" not in str(snapshot(cache).values())
    assert texts_left(cache) == texts_but(gone) and after.fingerprint == fingerprint
    for old, new in zip(values, after.attributes().to_pylist(), strict=True):
        kept = ("document", "tokens", "file", "record") if "site3" in old["url"] else old
        assert new == {name: value if name in kept else None for name, value in old.items()}
    assert not tokenmill.search(cache, gone[0]["text"][:12])
    run("verify", cache, "--attributes-dir", tmp_path / "more")
    manifest = json.loads((cache / "manifest.json").read_text())
    [record] = manifest["erased"]["erasures"]
    assert manifest["version"] == 4 and record["documents"] == len(gone)


def test_another_attributes_dir_reads_as_null(cache, tmp_path):
    tokenmill.annotate(
        cache, {"n": lambda texts: list(map(len, texts))}, attributes_dir=tmp_path / "more", **QUIET
    )
    erase(cache, [1])
    values = open_cache(cache, attributes_dir=tmp_path / "more").attributes("n")["n"].to_pylist()
    assert values[0] and values[1] is None


def test_loss_masks_go_too(tmp_path):
    labels = {10: [-100] + [10] * 39, 11: [-100, 11] * 20, 12: [-100] + [12] * 39}
    rows = [{"ids": [token] * 40, "labels": own} for token, own in labels.items()]
    tokenmill.build(rows, tmp_path / "c", ids_field="ids", **QUIET)
    cache = erase(tmp_path / "c", [1])
    [mask] = (tmp_path / "c").rglob("*.mask")
    assert mask.read_bytes() == (b"\0" + b"\1" * 39).join([b"", b"\0" * 40, b""])
    assert cache.loss_mask(2).sum() == 39 and not cache.loss_mask(1).any()


def test_numbers_hits_and_views_name_documents(cache):
    train, validation = texts_of(open_cache(cache)), texts_of(open_cache(cache, "validation"))
    shards = written(cache)
    erase(cache, [3])
    assert len(written(cache) - shards) == len(shards - written(cache)) == 1
    erase(cache, np.array([2]), split="validation")
    erase(
        cache, [hit for text in (train[5], validation[0]) for hit in tokenmill.search(cache, text)]
    )
    erase(cache, open_cache(cache).select([3, 8]))
    assert open_cache(cache).erased.tolist() == [3, 5, 8]
    assert open_cache(cache, "validation").erased.tolist() == [0, 2]
    erasures = json.loads((cache / "manifest.json").read_text())["erased"]["erasures"]
    assert [each["documents"] for each in erasures] == [1, 1, 2, 1]
    assert len(list(cache.glob("erased-*"))) == 1


@pytest.mark.parametrize("keep_copies", [False, True])
def test_the_same_text_goes_in_every_split(tmp_path, keep_copies):
    write_jsonl(tmp_path / "raw/train.jsonl", ["same", "sane", "same"])
    write_jsonl(tmp_path / "raw/validation.jsonl", ["other", "same"])
    tokenmill.build(tmp_path / "raw", tmp_path / "c", tokenizer="bytes", **QUIET)
    erase(tmp_path / "c", [0], keep_copies=keep_copies)
    assert texts_left(tmp_path / "c") == ["other", *["same"] * 2 * keep_copies, "sane"]


def test_mistakes_change_nothing(cache, tmp_path):
    other, before = built(tmp_path / "other", records(9, 1)), snapshot(cache)
    for documents, message in [
        ([10**6], "There is no document"),
        ([0.5], "list of their numbers"),
        (3, "erase takes a condition"),
        (None, "erase takes a condition"),
        ("colour = 1", "no attribute 'colour'"),
        (other, "holds no document"),
        (tokenmill.search(other, "<1:3>"), "another cache"),
    ]:
        with pytest.raises(TokenmillError, match=message):
            erase(cache, documents)
    with pytest.raises(TokenmillError, match=r"erase\(cache, view\)"):
        erase(open_cache(cache).where("score > 0.5"), [])
    erase(cache, "score > 2")
    assert snapshot(cache) == before


def test_tokens_in_place_are_refused(tmp_path):
    np.array([5, 6, 9, 7, 9], "<u2").tofile(tmp_path / "tokens.bin")
    tokenmill.import_tokens(
        tmp_path / "tokens.bin", tmp_path / "c", format="raw", eos_id=9, in_place=True, **QUIET
    )
    with pytest.raises(TokenmillError, match="reads its tokens in place"):
        erase(tmp_path / "c", [0])


def test_a_rebuild_does_not_bring_them_back(cache, tmp_path, monkeypatch):
    tokenmill.annotate(cache, tokenmill.NearDuplicates(best="score"), **QUIET)
    erase(cache, "score > 0.8")
    before = snapshot(cache)
    new_machine(monkeypatch, tmp_path)
    built(cache, ROWS, **HELD_OUT)
    built(cache, ROWS, **HELD_OUT, overwrite=True)
    tokenmill.annotate(cache, tokenmill.NearDuplicates(best="score"), **QUIET)
    with pytest.raises(TokenmillError, match="could bring them back"):
        built(cache, ROWS, overwrite=True)
    assert snapshot(cache) == before
    (cache / "manifest.json").unlink()
    with pytest.raises(TokenmillError, match="could bring them back"):
        built(cache, ROWS, **HELD_OUT, overwrite=True)


def test_jobs_leave_them_out(cache, tmp_path):
    gone = [row for row in ROWS if row["score"] > 0.8]
    len(open_cache(cache).where("score > 0.5"))  # so that this view goes on holding their places
    erase(cache, "score > 0.8")
    for name, job in {
        "copy": tokenmill.copy_cache,
        "dedup": tokenmill.dedup,
        "reorder": lambda *given, **options: tokenmill.reorder(*given, by="length", **options),
        "build": lambda *given, **options: tokenmill.build(*given, tokenizer="bytes", **options),
    }.items():
        made = job(open_cache(cache), tmp_path / name, **QUIET)
        assert len(made) + len(open_cache(tmp_path / name, "validation")) == 120 - len(gone)
        assert texts_left(tmp_path / name) == texts_but(gone)
    assert f"{len(gone)} erased documents" in run("info", tmp_path / "copy").stdout
    files = tokenmill.export_tokens(
        cache, f"{tmp_path}/out/", format="parquet", where="score > 0.5", **QUIET
    )
    scores = [
        s
        for f in files
        if str(f).endswith(".parquet")
        for s in pq.read_table(f)["score"].to_pylist()
    ]
    assert sorted(scores) == sorted(row["score"] for row in ROWS if 0.5 < row["score"] <= 0.8)


def test_annotators_give_them_null(cache, tmp_path):
    erased = erase(cache, [0, 1, 2])
    tokenmill.annotate(cache, [tokenmill.NearDuplicates(), tokenmill.RepeatedLines()], **QUIET)
    tokenmill.annotate(cache, {"rank": tokenmill.Percentile("score")}, **QUIET)
    tokenmill.annotate(cache, {"n": lambda texts: list(map(len, texts))}, **QUIET)
    tokenmill.annotate(erased, {"given": [f"secret {n}" for n in range(len(erased))]}, **QUIET)
    side = write_jsonl(tmp_path / "side/rows.jsonl", [row | {"extra": 1} for row in ROWS])
    tokenmill.annotate(cache, side, fields=["extra"], on=["file", "record"], **QUIET)
    for name in "duplicate", "repeated_lines", "rank", "n", "given", "extra":
        [file] = (cache / "attributes/train" / name).glob("*")
        values = pq.read_table(file)[name].to_pylist()
        assert values[:3] == [None] * 3 and None not in values[3:]
    assert not any(erased.attributes("duplicate")["duplicate"].to_pylist())


def test_the_command_shows_and_asks(cache):
    before, text = snapshot(cache), texts_of(open_cache(cache))[4]
    for answer in "", "n\n":
        refused = run("erase", cache, "--documents", "4", input=answer, ok=False)
        assert text[:10] in refused.stdout and "Nothing was erased" in refused.stderr
    assert snapshot(cache) == before
    done = run("erase", cache, "--phrase", text[:10], input="y\n").stdout
    assert "Erased 1 document" in done and "old versions" in done
    assert "1 document with" in run("info", cache).stdout
    assert "erased" in run("show", cache, "--document", "4").stdout
    plan = run("plan", cache, "--seq-len", 64, "--global-batch-size", 2).stdout
    assert "Erased from" in plan


@pytest.mark.parametrize("flag", ["--phrase", "--documents"])
def test_a_repeated_flag_erases_all_that_it_names(tmp_path, flag):
    built(tmp_path / "c", ROWS)
    value = {"--phrase": "<0:{}>", "--documents": "{}"}
    flags = [part for n in (3, 17) for part in (flag, value[flag].format(n))]
    assert "its history" in run("erase", tmp_path / "c", *flags, "--yes").stdout
    assert open_cache(tmp_path / "c").erased.tolist() == [3, 17]


def test_verify_finds_an_erasure_that_was_stopped(cache, tmp_path):
    shutil.copytree(cache / "train", tmp_path / "old")
    erase(cache, [4])
    shutil.copytree(tmp_path / "old", cache / "train", dirs_exist_ok=True)
    assert "was stopped" in run("verify", cache, ok=False).stderr
    run("erase", cache)
    run("verify", cache)


def test_in_a_bucket_and_in_workers(cache, tmp_path):
    import fsspec

    gone = [row for row in ROWS if "site3" in row["url"]]
    with s3_server("moto", tmp_path) as port:
        bucket = fsspec.filesystem("s3", **options(port))
        bucket.put(str(cache), "corpus/c", recursive=True)
        erase("s3://corpus/c", "url LIKE '%site3%'", storage_options=options(port), workers=2)
        bucket.invalidate_cache()
        bucket.get("corpus/c", str(tmp_path / "back"), recursive=True)
    assert texts_left(tmp_path / "back") == texts_but(gone)
    assert not [path for row in gone for path in traces_of(row, tmp_path / "back")]


def test_the_condition_of_a_copy_is_erased_too(cache, tmp_path):
    recipe, copy, again = tmp_path / "run.toml", tmp_path / "copy", tmp_path / "again"
    condition = f"url = '{ROWS[7]['url']}' OR score > 0.5"
    recipe.write_text(
        'data = "kept"\nseq_len = 16\nglobal_batch_size = 2\n[caches.kept]\ncommand = "copy"\n'
        f'source = "c"\nout = "copy"\nwhere = "{condition}"\n'
    )
    tokenmill.prepare_recipe(recipe, **QUIET)
    tokenmill.copy_cache(copy, again, **QUIET)
    for each in copy, again:
        assert each / "lineage.json" in traces_of(ROWS[7], each)
        erase(each, f"url = '{ROWS[7]['url']}'")
        assert not traces_of(ROWS[7], each)
        assert "removed by erase" in run("info", each).stdout
    assert len(tokenmill.load_recipe(recipe))


def test_a_folder_of_a_recipes_caches_is_named_as_that(tmp_path):
    for name in "ab":
        write_jsonl(tmp_path / "raw" / name / "rows.jsonl", records(5, ord(name)))
    (recipe := tmp_path / "run.toml").write_text(
        'data = "web"\nseq_len = 16\nglobal_batch_size = 2\n'
        '[caches.web]\neach = "raw/*"\nout = "web"\ntokenizer = "bytes"\n'
    )
    tokenmill.prepare_recipe(recipe, **QUIET)
    with pytest.raises(TokenmillError, match=r"holds a cache for each.*'\S*/web/\*'"):
        erase(tmp_path / "web", [7])
    assert erase(f"{tmp_path}/web/*", [7]).erased.tolist() == [7]
