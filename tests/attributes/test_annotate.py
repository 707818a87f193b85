"""`annotate`: arrays, tables, files and functions become attributes, whole or not at all."""

import datetime
import gzip
import json
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.attributes import build, values
from support.source_files import save

from tokenmill import TokenmillError, TokenmillWarning, annotate, open_cache
from tokenmill.prepare.annotate import destination

TEXTS = [f"text {n} é " * (n % 5 + 1) for n in range(40)]
IDS = [f"id-{n}" for n in range(40)]


@pytest.fixture
def cache(tmp_path):
    save(tmp_path / "raw/a.jsonl", ["", *TEXTS[:25]])
    save(tmp_path / "raw/b.jsonl", TEXTS[25:])
    return build(tmp_path / "raw", tmp_path / "cache")


def test_every_cache_has_four(cache):
    assert cache.attributes().to_pylist() == [
        {"document": n, "tokens": len(cache[n]), **cache.origin(n)._asdict()} for n in range(40)
    ]
    with pytest.raises(TokenmillError, match="Did you mean 'tokens'"):
        cache.attributes(["token"])


@pytest.mark.parametrize(
    ("given", "kind", "expected"),
    [
        (np.arange(40, dtype="f2"), pa.float32(), list(range(40))),
        (np.arange(40).reshape(40, 1), pa.int64(), list(range(40))),
        (np.array(IDS), pa.string(), IDS),
        (np.ma.masked_less(np.arange(40), 1), pa.int64(), [None, *range(1, 40)]),
        ([1, 2.5, None, 4] * 10, pa.float64(), None),
        ([True, None] * 20, pa.bool_(), None),
        ([2**63, 1] * 20, pa.uint64(), None),
        ([["a", "b"], [], None, [None]] * 10, pa.list_(pa.string()), None),
        ([datetime.date(2024, 2, 29)] * 40, pa.date32(), None),
        (
            [datetime.datetime(2024, 1, 1, 5, tzinfo=datetime.UTC)] * 40,
            pa.timestamp("us", "UTC"),
            None,
        ),
        ([None] * 40, pa.null(), None),
        (pd.Series(IDS, dtype="category"), pa.string(), IDS),
        (pa.chunked_array([IDS[:3], IDS[3:]], pa.large_string()), pa.string(), IDS),
    ],
)
def test_arrays(cache, tmp_path, given, kind, expected):
    manifest = (tmp_path / "cache/manifest.json").read_bytes()
    annotate(tmp_path / "cache", {"my value": given})
    for each in (cache, pickle.loads(pickle.dumps(cache))):  # it was open all along
        assert each.attributes("my value").schema.types == [kind]
        assert values(each, "my value") == (expected or given)
    assert (tmp_path / "cache/manifest.json").read_bytes() == manifest
    assert not list(tmp_path.rglob(".unfinished"))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"a": range(40), "b": range(39)}, "39 values for 40 documents"),
        ({"a": range(40), "b": 3}, "a list or an array"),
        ({"a": range(40), "A": range(40)}, "Two attributes"),
        ({"Tokens": range(40)}, "of its own"),
        ({"a": [1] * 30 + ["x"] * 10}, r"Document 30 .*b.jsonl, record 6.*'x'"),
        ({"a": [0.5] * 39 + [True]}, "Document 39"),
        ({"a": [0.5] * 39 + [2**53 + 1]}, "Document 39.*does not fit"),
        (np.arange(40), "arrays by name"),
        (lambda texts: texts, "Name the attribute"),
        ({"a": lambda texts: [1]}, "1 values for"),
        ({"a": lambda texts: 1 / 0}, "ZeroDivisionError"),
    ],
)
def test_refusals_add_nothing(cache, given, message):
    with pytest.raises(TokenmillError, match=message):
        annotate(cache, given, workers=1)
    assert cache.attributes().num_columns == 4


def test_only_overwrite_replaces_and_other_tools_read_the_files(cache, tmp_path):
    annotate(cache, {"score": np.zeros(40)})
    with pytest.raises(TokenmillError, match="already has an attribute 'score'"):
        annotate(cache, {"other": IDS, "score": np.ones(40)})
    assert cache.attributes().column_names[4:] == ["score"]
    annotate(cache, pd.DataFrame({"score": np.arange(40)}), overwrite=True)
    folder, rows = tmp_path / "cache/attributes/train/score", [(n, n) for n in range(40)]
    assert duckdb.sql(f"FROM '{folder}/*.parquet'").fetchall() == rows
    assert list(pd.read_parquet(folder).itertuples(index=False)) == rows


def test_writers_at_once_lose_nothing(cache):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda n: annotate(cache, {f"c{n}": [n] * 40}), range(6)))
    assert [values(cache, f"c{n}") for n in range(6)] == [[n] * 40 for n in range(6)]


@pytest.mark.parametrize("on", [None, "document"])
def test_a_rival_may_tidy_away_any_folder_that_is_still_empty(cache, monkeypatch, on):
    def tidied(path, *arguments, **keywords):
        make(path, *arguments, **keywords)
        name = os.fspath(path)
        is_shared = "/cache/attributes/" in name and "/annotate-" not in name  # as a spill is not
        if is_shared and name not in seen:
            seen.add(name)
            os.rmdir(path)

    make, seen = os.mkdir, set()
    monkeypatch.setattr(os, "mkdir", tidied)
    annotate(cache, {"n": list(range(40))} | ({on: list(range(40))} if on else {}), on=on)
    assert {".unfinished", "n"} <= {os.path.basename(name) for name in seen}
    assert values(cache, "n") == list(range(40))


def test_a_writer_whose_files_a_rival_has_replaced_adds_nothing(cache, monkeypatch):
    def overtaken(*arguments):
        monkeypatch.undo()
        annotate(cache, {"n": [2] * 40}, overwrite=True)
        destination.add_attributes(*arguments)

    monkeypatch.setattr(destination, "add_attributes", overtaken)
    with pytest.raises(TokenmillError, match="deleted by another command"):
        annotate(cache, {"n": [1] * 40}, overwrite=True)
    assert values(cache, "n") == [2] * 40


def test_a_forgotten_field_is_joined_from_the_sources(tmp_path):
    rows = [{"text": text * (n != 3), "meta": {"n": n}} for n, text in enumerate(TEXTS)]
    save(tmp_path / "raw/a.jsonl", rows[:25])
    save(tmp_path / "raw/more/a.parquet", rows[25:])
    cache = build(tmp_path / "raw", tmp_path / "cache")
    with pytest.warns(TokenmillWarning, match="1 row matched no document"):
        annotate(cache, tmp_path / "raw", on="file,record", fields="meta.n")
    assert values(cache, "n") == [n for n in range(40) if n != 3]


def test_no_flipped_byte_gives_a_value(cache, tmp_path):
    annotate(cache, {"id": IDS})
    folder = tmp_path / "cache/attributes"
    for path in (min(folder.rglob("*.parquet")), *folder.rglob("*.json")):
        data = path.read_bytes()
        for at in range(0, len(data), 13):
            path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
            with pytest.raises(TokenmillError, match=path.name):
                cache.attributes()
        path.write_bytes(data)


def test_another_folder(cache, tmp_path):
    before = sorted((tmp_path / "cache").rglob("*"))
    mine = annotate(cache, {"id": IDS}, attributes_dir=tmp_path / "mine")
    annotate(mine, {"n": range(40)})
    assert sorted((tmp_path / "cache").rglob("*")) == before
    copy = shutil.copytree(tmp_path / "cache", tmp_path / "copy")
    opened = pickle.loads(pickle.dumps(open_cache(copy, attributes_dir=tmp_path / "mine")))
    assert (values(opened, "id"), values(opened, "n")) == (IDS, list(range(40)))

    other = build(iter(TEXTS[::-1]), tmp_path / "other")
    with pytest.raises(TokenmillError, match="holds no attributes of the cache"):
        open_cache(tmp_path / "other", attributes_dir=tmp_path / "mine")
    for overwrite in False, True:
        with pytest.raises(TokenmillError, match="of another cache"):
            annotate(other, {"id": IDS}, attributes_dir=tmp_path / "mine", overwrite=overwrite)
    assert (values(opened, "id"), values(opened, "n")) == (IDS, list(range(40)))


def test_the_folder_of_another_caches_fields_is_refused(cache, tmp_path):
    other = build([{"text": "a", "id": "x"}], tmp_path / "other", fields=["id"])
    with pytest.raises(TokenmillError, match="of another cache"):
        annotate(cache, {"id": IDS}, attributes_dir=tmp_path / "other/attributes", overwrite=True)
    assert values(other, "id") == ["x"]


def test_joining_on_an_attribute(cache, tmp_path):
    annotate(cache, {"id": IDS})
    rows = [{"id": f"id-{n}", "a": {"score": n, "spans": [[0, n, 0.5]]}} for n in range(42, 1, -1)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "side.parquet")
    (tmp_path / "side.jsonl.gz").write_bytes(
        gzip.compress("\n".join(map(json.dumps, rows)).encode())
    )
    for given in (tmp_path / "side.parquet", tmp_path / "side.jsonl.gz", rows, pd.DataFrame(rows)):
        with pytest.warns(TokenmillWarning, match="2 of 40 documents have no row.*3 rows matched"):
            annotate(cache, given, on="id", overwrite=True)
        assert values(cache, "score") == [None, None, *range(2, 40)]
        assert values(cache, "spans")[5] == [[0, 5, 0.5]]
    for given, message in [
        ({"id": ["id-1", "id-1"], "x": [1, 2]}, "several rows for id 'id-1'"),
        ({"id": ["nobody"], "x": [1]}, "No key matches"),
        ({"id": [1], "x": [1]}, "of type string in the cache"),
        ({"key": [1], "x": [1]}, "no column 'id'"),
        (save(tmp_path / "empty.jsonl", []), "no record of attributes"),
    ]:
        with pytest.raises(TokenmillError, match=message):
            annotate(cache, given, on="id")


def test_joining_on_file_and_record(cache, tmp_path):
    table = cache.attributes(["file", "record"]).append_column("n", [np.arange(40)])
    annotate(cache, table.take(np.arange(40)[::-1]))
    annotate(cache, {"document": np.arange(40)[::-1], "m": np.arange(40)[::-1]})
    # These line up with the sources, whose first record is empty.
    for name, numbers in ("a", range(-1, 25)), ("b", range(25, 40)):
        path = save(tmp_path / f"side/{name}.jsonl", [{"id": "x", "q": {"k": n}} for n in numbers])
        path.rename(path.with_suffix(".signals.jsonl"))
    with pytest.warns(TokenmillWarning, match="1 row matched no document"):
        annotate(cache, tmp_path / "side", on=["file", "record"], fields=["line=q.k"])
    assert values(cache, "n") == values(cache, "m") == values(cache, "line") == list(range(40))
    with pytest.raises(TokenmillError, match="41 rows for 40 documents"):
        annotate(cache, tmp_path / "side")
    with pytest.raises(TokenmillError, match=r"no field 'q\.kk'"):
        annotate(cache, tmp_path / "side", on=["file", "record"], fields=["q.kk"])


def test_a_function_sees_every_split(tmp_path):
    build(iter(TEXTS), tmp_path / "cache", validation_fraction=0.3)
    annotate(tmp_path / "cache", lambda texts: {"text": texts, "n": [*map(len, texts)]}, workers=1)
    for split in ("train", "validation"):
        cache = open_cache(tmp_path / "cache", split)
        texts = [TEXTS[record - 1] for record in values(cache, "record")]
        assert (values(cache, "text"), values(cache, "n")) == (texts, [*map(len, texts)])


def test_a_function_goes_on_under_its_version(cache, tmp_path):
    seen, broken = [], True

    def copy(texts):
        if broken and TEXTS[30] in texts:
            raise RuntimeError
        seen.extend(texts)
        return texts

    with pytest.raises(TokenmillError, match="RuntimeError"):
        annotate(cache, copy, version=1, workers=1)
    broken = False
    assert seen
    for _ in range(2):
        annotate(cache, copy, version=1, workers=1)
    assert seen == values(cache, "copy") == TEXTS
    with pytest.raises(TokenmillError, match="already has"):
        annotate(cache, copy, version=2, workers=1)
    assert not list(tmp_path.rglob(".unfinished"))


def test_a_job_array(cache):
    given = {"n": lambda texts: [*map(len, texts)]}
    done = [annotate(cache, given, version=1, share=n, shares=2, workers=1) for n in (0, 1)]
    assert done[0] is None
    assert values(done[1], "n") == [*map(len, TEXTS)]


def test_reading_batches_imports_no_pyarrow(cache, tmp_path):
    annotate(cache, {"id": IDS})
    program = (
        "import sys, tokenmill; tokenmill.Loader(sys.argv[1], seq_len=8, global_batch_size=2)[0];"
        "assert not {'pyarrow', 'duckdb'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "cache"], check=True)


def test_two_functions_that_return_one_name(cache):
    def scores(texts):
        return {"score": [1] * len(texts)}

    with pytest.raises(TokenmillError, match="Two attributes would be called 'score'"):
        annotate(cache, {"edu": scores, "toxic": scores}, workers=1)
