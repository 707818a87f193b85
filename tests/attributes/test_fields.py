"""`build(fields=...)`, and attributes through rebuilds, rewrites and exports."""

import datetime
import json
import shutil
import subprocess
import sys
import tracemalloc

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.attributes import build, values
from support.source_files import WITH_FIELDS, save

import tokenmill
from tokenmill import TokenmillError, TokenmillWarning, annotate, open_cache

ROWS = [
    {"text": f"text {n} " * (n % 7 + 1) * (n != 3), "n": n, "zip": f"0{n}", "unused": "x"}
    for n in range(60)
]
KEPT = [row for row in ROWS if row["text"]]
QUIET = {"workers": 1, "progress": False}


@pytest.mark.parametrize("suffix", WITH_FIELDS)
def test_every_format(tmp_path, suffix):
    rows = [row | {"n": None} if row["n"] == 5 else row for row in ROWS]
    source = save(tmp_path / f"a.{suffix}", rows)
    cache = build(source, tmp_path / "cache", fields=["n", "zip"])
    expected = [{"n": row["n"], "zip": row["zip"]} for row in rows if row["text"]]
    assert cache.attributes(["n", "zip"]).to_pylist() == expected
    assert cache.fingerprint == build(source, tmp_path / "plain").fingerprint
    assert json.loads((tmp_path / "cache/manifest.json").read_text())["version"] == 1


@pytest.mark.parametrize("kind", ["parquet", "arrow", "list", "pandas"])
def test_every_type_and_nested_fields(tmp_path, kind):
    meta = {"url": "a.example", "ok": True, "tags": ["x", "y"], "day": datetime.date(2024, 5, 1)}
    meta["at"] = datetime.datetime(2024, 5, 1, 12, 30, tzinfo=datetime.UTC)
    rows = [{"text": "a", "meta": meta, "Score": 0.1}, {"text": "b", "meta": None, "Score": None}]
    source = {"list": rows, "pandas": pd.DataFrame(rows)}.get(kind)
    source = save(tmp_path / f"a.{kind}", rows) if source is None else source
    cache = build(source, tmp_path / "cache", fields=[*(f"meta.{k}" for k in meta), "s=score"])
    first = meta | {"s": 0.1}
    assert cache.attributes(list(first)).to_pylist() == [first, dict.fromkeys(first)]


@pytest.mark.parametrize("shard_bytes", [1, None])
@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("a.jsonl:1", "b.jsonl:2.5", [1.0, 2.5]),
        ("a.jsonl:null", 'b.jsonl:["x"]', [None, ["x"]]),
        ("a.csv:1", "b.parquet:2.5", [1.0, 2.5]),
        ("a.csv:1", 'b.jsonl:"x"', ["1", "x"]),
        ("a.csv:1.50", 'b.csv:"x"', ["1.5", "x"]),
        ("a.csv:true", "b.csv:false", [True, False]),
        ("a.jsonl:1", 'b.jsonl:"2"', "b.jsonl, (line|record) 1: its 'v' is '2', of type string"),
        ("a.jsonl:true", "b.parquet:2", "b.parquet, (row|record) 1"),
        ("a.jsonl:9007199254740993", "b.jsonl:0.5", "a.jsonl, (line|record) 1.*does not fit"),
        ("a.jsonl:1", 'b.csv:"x"', "b.csv, record 1"),
        ("a.jsonl:1", 'b.jsonl:{"k": 1}', "b.jsonl, line 1.*with a dot: 'k'"),
    ],
)
def test_a_type_that_changes(tmp_path, shard_bytes, first, second, expected):
    for name, value in (each.split(":", 1) for each in (first, second)):
        save(tmp_path / "raw" / name, [{"text": name, "v": json.loads(value)}])
    arguments = {"out": tmp_path / "cache", "fields": "v", "shard_bytes": shard_bytes}
    if isinstance(expected, str):
        with pytest.raises(TokenmillError, match=expected):
            build(tmp_path / "raw", **arguments)
    else:
        assert repr(values(build(tmp_path / "raw", **arguments), "v")) == repr(expected)


def test_plain_fields_need_no_slow_import(tmp_path):
    rows = [{"text": "a", "i": -(2**63), "x": 1, "s": "é", "b": True}, {"text": "b", "x": 0.5}]
    program = (
        "import sys, tokenmill;"
        "tokenmill.build(*sys.argv[1:], tokenizer='bytes', fields='i,x,s,b', workers=1);"
        "assert not {'pandas', 'pyarrow.compute'} & set(sys.modules)"
    )
    paths = save(tmp_path / "a.jsonl", rows), tmp_path / "cache"
    subprocess.run([sys.executable, "-c", program, *paths], check=True)
    found = open_cache(paths[1]).attributes([*"ixsb"]).to_pylist()
    assert found == [{name: row.get(name) for name in "ixsb"} for row in rows]


def test_lists_in_examples(tmp_path):
    rows = [{"text": "a", "ids": [1]}, {"text": "b", "ids": [2, 3]}]
    for n, row in enumerate(rows):
        save(tmp_path / f"raw/{n}.tfrecord", [row])
    for size in (1, 10**6):
        cache = build(tmp_path / "raw", tmp_path / str(size), fields="ids", shard_bytes=size)
        assert values(cache, "ids") == [[1], [2, 3]]


def test_names(tmp_path):
    for fields, message in [(["a.n", "b.n"], "Two attributes"), (["tokens"], "NAME=FIELD")]:
        with pytest.raises(TokenmillError, match=message):
            build(ROWS, tmp_path / "cache", fields=fields)
    with pytest.warns(TokenmillWarning, match="No record has a value of 'scroe'"):
        cache = build(ROWS, tmp_path / "cache", fields="n,scroe")
    with pytest.raises(TokenmillError, match="had a value of 'scroe'"):
        cache.where("NOT coalesce(scroe > 3, false)")
    assert len(annotate(cache, {"scroe": range(59)}, overwrite=True).where("scroe < 3")) == 3


@pytest.mark.parametrize("field", ["page", "meta.page"])
def test_a_column_that_repeats_a_large_value_is_refused_early(tmp_path, monkeypatch, field):
    monkeypatch.setattr("tokenmill.prepare.sources.values._MOST_KEPT", 2**23)
    page = pa.DictionaryArray.from_arrays([0] * 2000, ["x" * 2**16])
    table = pa.table({"text": ["a"] * 2000, "page": page})
    table = table.append_column("meta", pa.StructArray.from_arrays([page], ["page"]))
    pq.write_table(table, tmp_path / "a.parquet", store_schema=False)
    with pytest.raises(TokenmillError, match=f"128 records in a row hold over .* in '{field}'"):
        build(tmp_path / "a.parquet", tmp_path / "cache", fields=field)


@pytest.mark.parametrize("wrap", [str, str.encode, lambda text: [text]])
def test_a_large_value_that_rows_share_is_refused_before_it_is_copied(tmp_path, wrap):
    cache, shared = build(ROWS, tmp_path / "cache"), wrap("é" * 20_000_000)
    tracemalloc.start()
    with pytest.raises(TokenmillError, match="over 2 GB of text"):
        annotate(cache, {"page": [shared] * 59})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6


@pytest.mark.parametrize(
    "options",
    [
        {"validation_fraction": 0.3, "shard_bytes": 300, "workers": 2},
        {"clean": ["min-length:20", "join:3", "keep:n>10"]},
        {"max_documents": 9},
    ],
)
def test_each_document_has_its_own_record(tmp_path, options):
    build(save(tmp_path / "a.jsonl", ROWS), tmp_path / "cache", fields="n", **options)
    for split in open_cache(tmp_path / "cache").splits:
        cache = open_cache(tmp_path / "cache", split)
        assert [n + 1 for n in values(cache, "n")] == values(cache, "record")
    assert not list(tmp_path.rglob(".unfinished"))


def test_a_rebuild_leaves_nothing_stale(tmp_path):
    source, out = save(tmp_path / "a.parquet", ROWS), tmp_path / "cache"
    old = annotate(build(source, out, fields="n"), {"mine": range(59)})
    assert build(source, out, fields="n").attributes().column_names[4:] == ["n", "mine"]

    damaged = min(out.glob("attributes/train/n/*"))
    damaged.write_bytes(b"")
    with pytest.raises(TokenmillError, match=damaged.name):
        build(source, out, fields="n")
    repaired = build(source, out, fields="n", overwrite=True)
    assert values(repaired, "mine") == list(range(59))
    assert values(repaired, "n") == [row["n"] for row in KEPT]

    save(source, [row | {"n": -row["n"]} for row in ROWS])
    with pytest.raises(TokenmillError, match="has changed"):
        build(source, out, fields="n")
    with pytest.raises(TokenmillError, match="would lose"):
        build(source, out, fields="n", overwrite=True)
    shutil.rmtree(out / "attributes/added")
    new = build(source, out, fields="n", overwrite=True)
    assert new.fingerprint == old.fingerprint
    assert new.attributes().column_names[4:] == ["n"]
    assert values(new, "n") == [-row["n"] for row in KEPT]
    with pytest.raises(TokenmillError, match="rebuilt while open"):
        annotate(old, {"late": range(59)})
    assert build(source, out, overwrite=True).attributes().num_columns == 4
    assert not list(out.rglob("*.parquet"))


def test_a_stopped_build_goes_on(tmp_path):
    save(tmp_path / "raw/a.jsonl", ROWS)
    save(tmp_path / "raw/b.jsonl", "{")
    arguments = {"out": tmp_path / "cache", "fields": "n", "shard_bytes": 1}
    with pytest.raises(TokenmillError, match="not valid JSON"):
        build(tmp_path / "raw", **arguments)
    min(tmp_path.rglob("*.attributes")).unlink()
    save(tmp_path / "raw/b.jsonl", [{"text": "b", "n": 60}])
    assert values(build(tmp_path / "raw", **arguments), "n") == [*(r["n"] for r in KEPT), 60]


def test_a_rebuild_keeps_its_shards(tmp_path):
    save(tmp_path / "raw/a.jsonl", ROWS)
    arguments = {"fields": "n", "shard_bytes": 1, "validation_fraction": 0.3, "overwrite": True}
    build(tmp_path / "raw", tmp_path / "cache", **arguments)
    shards = {path: path.stat().st_ino for path in tmp_path.rglob("*.ds")}
    save(tmp_path / "raw/b.jsonl", [{"text": "b", "n": 0.5}])
    for name in ("cache", "fresh"):
        build(tmp_path / "raw", tmp_path / name, **arguments)
    assert shards == {path: path.stat().st_ino for path in shards}
    assert len({(tmp_path / n / "manifest.json").read_bytes() for n in ("cache", "fresh")}) == 1


@pytest.mark.parametrize(
    ("command", "options"),
    [
        (tokenmill.copy_cache, {}),
        (tokenmill.dedup, {}),
        (tokenmill.dedup, {"min_span": 4, "against_splits": False}),
        (tokenmill.reorder, {"by": "random"}),
        (tokenmill.reorder, {"by": "random", "seq_len": 16}),
    ],
)
def test_rewrites_carry_them(tmp_path, command, options):
    # Cutting the middle of the second joins two halves into a repeat, so it is divided.
    texts = ["abcd MNOP", "1234abMNOPcd5678", *(row["text"] for row in KEPT * 2)]
    rows = [{"text": text, "n": n} for n, text in enumerate(texts)]
    save(tmp_path / "raw/train.jsonl", rows)
    save(tmp_path / "raw/validation.jsonl", rows[:30])
    source = build(tmp_path / "raw", tmp_path / "cache", fields="n")
    words = [f"word {n}" for n in values(source, "n")]
    source = annotate(source, {"word": words}, attributes_dir=tmp_path / "mine")
    options = options | QUIET | {"shard_tokens": 200, "attributes_dir": tmp_path / "mine"}
    result = command(tmp_path / "cache", tmp_path / "out", **options)
    assert values(result, "word") == [f"word {record - 1}" for record in values(result, "record")]
    if "min_span" in options:
        assert values(result, "n").count(1) == 2
    for split in result.splits:
        cache = open_cache(shutil.copytree(tmp_path / "out", tmp_path / split), split)
        assert [n + 1 for n in values(cache, "n")] == values(cache, "record")
    annotate(source, {"word": words[::-1]}, overwrite=True)
    with pytest.raises(TokenmillError, match="the input's attributes differ"):
        command(tmp_path / "cache", tmp_path / "out", **options)


def test_a_parquet_export_has_them(tmp_path):
    cache = build(ROWS, tmp_path / "cache", fields="zip", validation_fraction=0.3)
    annotate(cache, {"mine": range(len(cache))})
    options = QUIET | {"format": "parquet", "file_tokens": 400}
    tokenmill.export_tokens(tmp_path / "cache", tmp_path / "out", **options)
    train, validation = (
        pa.concat_tables(map(pq.read_table, sorted(tmp_path.glob(f"out/data/{split}-*"))))
        for split in ("train", "validation")
    )
    assert train.drop_columns("input_ids") == cache.attributes(["zip", "mine"])
    assert train["input_ids"].to_pylist() == [ids.tolist() for ids in cache]
    assert validation.schema == train.schema  # as `datasets` needs
    assert validation["mine"].null_count == len(validation)
