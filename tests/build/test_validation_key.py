"""`validation_key`: a field's raw value decides which side a document is on."""

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash
from support.commands import run
from support.source_files import WITH_FIELDS, Builder, save
from support.streams import loader_of, one_pass, plain, stream_of

import tokenmill
from tokenmill import TokenmillError, TokenmillWarning

ROWS = [{"text": f"Page  {i}", "url": f"site{i % 20}", "id": i // 3} for i in range(120)]
BY_URL = {"validation_fraction": 0.3, "validation_key": "url"}


@pytest.fixture
def build(tmp_path):
    return Builder(tmp_path)


def expected(key, rows=ROWS):
    sides = {"train": [], "validation": []}
    for row in rows:
        held_out = xxhash.xxh3_64_intdigest(str(row[key]).encode()) / 2**64 < 0.3
        sides["validation" if held_out else "train"].append(row["text"])
    assert all(sides.values())
    return sides


@pytest.mark.parametrize("suffix", WITH_FIELDS)
@pytest.mark.parametrize("key", ["url", "id"])
def test_every_format_gives_the_same_sides(build, tmp_path, suffix, key):
    source = save(tmp_path / f"a.{suffix}", ROWS)
    assert build.splits(source, validation_fraction=0.3, validation_key=key) == expected(key)


def test_no_other_column_is_read(build, tmp_path):
    rows = [{"text": f"text {n}", "key": n, "other": f"unread {n}"} for n in range(50)]
    path = tmp_path / "a.parquet"
    options = {"compression": "none", "write_page_checksum": True}
    pq.write_table(pa.Table.from_pylist(rows), path, **options)
    path.write_bytes(path.read_bytes().replace(b"unread 25", b"broken 25"))
    held_out = {"validation_fraction": 0.3, "validation_key": "key"}
    assert build.splits(path, **held_out) == build.splits(rows, **held_out)


def test_integers_that_pandas_made_floats(build):
    frame = pd.DataFrame([*ROWS, {"text": ""}])
    assert frame["id"].dtype == float
    assert build.splits(frame, validation_fraction=0.3, validation_key="id") == expected("id")


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_dotted_key_that_a_function_edits(build, tmp_path, suffix):
    def edit(record):
        record["meta"]["url"] = "gone"
        return record["text"]

    source = save(tmp_path / f"a.{suffix}", [{"text": r["text"], "meta": r} for r in ROWS])
    clean = tokenmill.CleaningFunction(edit, name="edit", version=1)
    sides = build.splits(source, validation_fraction=0.3, validation_key="meta.url", clean=clean)
    assert sides == expected("url")


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.tar", "a.txt", None])
def test_cleaning_moves_no_document_if_the_text_is_the_key(build, tmp_path, name):
    source = texts = [row["text"] for row in ROWS]
    options = {"validation_fraction": 0.3}
    if name:
        source = save(tmp_path / name, "\n".join(texts) if name == "a.txt" else texts)
        options |= {"documents": "line"} if name == "a.txt" else {}
    assert build.splits(source, **options) == expected("text")
    options["clean"] = ["collapse-spaces", "lowercase"]
    cleaned = {s: [t.replace("Page ", "page") for t in own] for s, own in expected("text").items()}
    assert build.splits(source, **options, validation_key="text") == cleaned
    assert build.splits(source, **options) != cleaned


def test_joining_never_mixes_the_sides(build, tmp_path):
    sides = build.splits(save(tmp_path / "a.jsonl", ROWS), **BY_URL, clean="join:3")
    assert {s: "\n".join(own).split("\n") for s, own in sides.items()} == expected("url")
    assert max(text.count("\n") for text in sides["train"]) == 2


def test_ready_made_ids(build, tmp_path):
    rows = [{"ids": list(row["text"].encode()), "url": row["url"]} for row in ROWS]
    source = save(tmp_path / "a.parquet", rows)
    assert build.splits(source, ids_field="ids", **BY_URL) == expected("url")


@pytest.mark.parametrize("odd", [{}, {"url": None}, {"url": ""}, {"url": float("nan")}])
def test_a_record_with_no_key_is_a_bad_one(build, tmp_path, odd):
    source = save(tmp_path / "a.jsonl", [*ROWS, {"text": " "}, {"text": "lost"} | odd])
    message = build.error(source, **BY_URL)
    assert "line 122: it has no value of 'url'" in message
    assert "validation_key=" in message
    with pytest.warns(TokenmillWarning, match="Bad records left out: 1"):
        assert build.splits(source, **BY_URL, on_error="skip") == expected("url")
    assert build.manifest["dropped"] == {"bad record": 1, "empty": 1}


def test_a_key_with_no_fraction_is_refused(tmp_path):
    options = {"tokenizer": "bytes", "validation_key": "url"}
    with pytest.raises(tokenmill.TokenmillError, match="without a validation_fraction="):
        tokenmill.build(ROWS, tmp_path / "c", **options)
    with pytest.raises(tokenmill.TokenmillError, match="without a validation_fraction="):
        tokenmill.Stream(ROWS, **options)


def test_refusals(build):
    for key, problem in [("", "must name a field"), (3, "a string"), (["url"], "a string")]:
        assert problem in build.error(ROWS, **BY_URL | {"validation_key": key})


def test_a_finished_cache_is_reused_only_with_the_same_keys(tmp_path):
    source = save(tmp_path / "a.parquet", ROWS)
    words = ["build", source, "--out", tmp_path / "out", "--tokenizer", "bytes", "--workers", 1]
    run(*words, "--validation-fraction", 0.3, "--validation-key", "url")

    def again(**options):
        tokenmill.build(source, tmp_path / "out", tokenizer="bytes", workers=1, **BY_URL | options)

    again()
    for key in ("id", None):
        with pytest.raises(TokenmillError, match="validation_key was 'url'"):
            again(validation_key=key)
    save(source, [row | {"url": row["url"] + "/"} for row in ROWS])
    with pytest.raises(TokenmillError, match="has changed"):
        again()


@pytest.mark.parametrize("clean", [None, "join:3"])
def test_a_stream_gives_the_same_sides(tmp_path, clean):
    source = save(tmp_path / "a.jsonl", ROWS)
    for split, texts in expected("url").items():
        stream = stream_of(source, **BY_URL, split=split, clean=clean, window_tokens=200)
        assert sorted("\n".join(one_pass(stream).elements()).split("\n")) == sorted(texts)


def test_a_streams_state_needs_the_same_key(tmp_path):
    source = save(tmp_path / "a.jsonl", ROWS)

    def loader(**options):
        return loader_of(stream_of(source, **BY_URL | options, window_tokens=200), seq_len=8)

    first, resumed = loader(), loader()
    next(iter(first))
    resumed.load_state_dict(first.state_dict())
    assert plain(resumed) == plain(loader())[1:]
    with pytest.raises(TokenmillError, match="validation_key was 'url'"):
        loader(validation_key="id").load_state_dict(first.state_dict())
