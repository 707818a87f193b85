"""JSON as pandas writes it, and texts with a JSON file beside each, as in WebDataset."""

import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.caches import texts_of
from support.source_files import COMPRESSORS, read_values, save, tar, zipped

from tokenmill.prepare.sources.formats import samples

pytestmark = pytest.mark.filterwarnings("ignore:Passed over")

ORIENTS = ["columns", "index", "split", "table", "records"]


@given(
    st.lists(st.none() | st.text('a"é\n{', min_size=1), min_size=1, max_size=12),
    st.sampled_from(ORIENTS),
    st.sampled_from([None, 2]),
    st.sampled_from([["text"], ["n", "text"], ["text", "col1"]]),
    st.sampled_from([lambda n: n, lambda n: 50 - 3 * n, "doc-{}".format]),
    st.integers(1, 200),
)
def test_a_frame_gives_its_rows_in_order(tmp_path, texts, orient, indent, columns, label, unit):
    numbers = range(len(texts))
    frame = pd.DataFrame({"text": texts, "n": numbers, "col1": 0.5}, [*map(label, numbers)])
    path = save(tmp_path / "a.json", frame[columns].to_json(orient=orient, indent=indent))
    assert read_values(path, unit_bytes=unit) == texts


@pytest.mark.parametrize("orient", ORIENTS)
def test_a_frames_other_columns_are_its_fields(tmp_path, build, orient):
    columns = {"text": [*"abc"], "n": [1, 2, 3], "meta": [{"body": c} for c in "xyz"]}
    frame = pd.DataFrame(columns | {"ids": [[1], [2, 3], [4]]})
    frame.to_json(path := tmp_path / "a.json.gz", orient=orient)
    cache = build(path, clean="keep:n>1", fields="n")
    assert texts_of(cache) == ["b", "c"] and cache.origin(0).record == 2
    assert cache.attributes()["n"].to_pylist() == [2, 3]
    assert build.texts(path, text_field="meta.body") == ["x", "y", "z"]
    assert [ids.tolist() for ids in build(path, ids_field="ids")] == [[1], [2, 3], [4]]
    assert "'text', 'n'" in build.error(path, text_field="body").replace("'index', ", "")


@pytest.mark.parametrize("orient", ["index", "split", "table", "records"])
def test_a_series(tmp_path, build, orient):
    pd.Series(["a", "b"], name="text").to_json(tmp_path / "a.json", orient=orient)
    assert build.texts(tmp_path) == ["a", "b"]


def test_a_frame_whose_rows_have_names(tmp_path, build):
    pd.DataFrame({"text": ["a", "b"], "n": [1, 2]}, ["x", "y"]).to_json(tmp_path / "a.json")
    assert build.texts(tmp_path) == ["a", "b"]


@pytest.mark.parametrize(
    "data",
    [
        '{"text": {"en": "a", "de": "b"}}',
        '{"question": {"text": "a", "n": 1}, "answer": {"text": "b", "n": 2}}',
        '{"text": {"0": "a"}}\n{"text": {"0": "b"}}',
        '[["a", 1], ["b", 2]]',
    ],
)
def test_what_may_not_be_a_frame_is_refused(tmp_path, build, data):
    assert "text_field=" in build.error(save(tmp_path / "a.json", data))


def test_a_record_that_reads_as_one_is_no_frame(tmp_path, build):
    path = save(tmp_path / "a.json", '{"text": {"en": "a", "de": "b"}, "id": {"en": 1, "de": 2}}')
    assert build.texts(path, text_field="text.de") == ["b"]


def sample_files(count):
    files = {}
    for n in range(count):
        meta = {"n": n, "text": f"copy {n}", "caption": f"caption {n}"}
        files |= {f"{n:03}.json": json.dumps(meta).encode(), f"{n:03}.txt": f"text {n}".encode()}
    return files | {"000.jpg": b"\xff", "000.cls": b"7"}


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("order", [sorted, reversed, lambda f: sorted(f, key=lambda n: n[::-1])])
def test_a_json_beside_each_text_gives_its_fields(tmp_path, build, count, order):
    files = sample_files(count)
    files = {name: files[name] for name in order(files)}
    numbers = [int(name[:3]) for name in files if name.endswith(".txt")]
    for name, data in {"a.tar.gz": COMPRESSORS["gz"](tar(files)), "b.zip": zipped(files)}.items():
        path = save(tmp_path / name, data)
        cache = build(path, fields="n")
        assert texts_of(cache) == build.texts(path) == [f"text {n}" for n in numbers]
        assert cache.attributes()["n"].to_pylist() == numbers
    assert build.texts(path, clean="keep:n=0", documents="line") == ["text 0"]
    assert sorted(build.texts(path, text_field="caption")) == [f"caption {n}" for n in range(count)]


def test_samples_that_are_unpacked(tmp_path, build):
    for name, data in sample_files(2).items():
        save(tmp_path / name, data)
    for source in (tmp_path, sorted(tmp_path.glob("*[nt]"))):
        assert build.texts(source) == ["text 0", "text 1"]
        assert build.texts(source, text_field="caption") == ["caption 0", "caption 1"]


def test_samples_past_what_is_held_in_memory(tmp_path, build, monkeypatch):
    monkeypatch.setattr(samples, "_WINDOW_BYTES", 4000)
    files = sample_files(9) | {"003.txt": b"long " * 1000, "004.txt": b"long " * 500}
    expected = [files[f"{n:03}.txt"].decode() for n in range(9)]
    assert build.texts(save(tmp_path / "a.tar", tar(files))) == expected
    apart = {name: files[name] for name in sorted(files, key=lambda name: name[4:])}
    assert "Unpack it" in build.error(save(tmp_path / "a.tar", tar(apart)))


def test_a_broken_json_matters_only_for_its_fields(tmp_path, build):
    path = save(tmp_path / "a.tar", tar(sample_files(2) | {"001.json": b"{"}))
    assert build.texts(path) == ["text 0", "text 1"]
    assert "'001.txt', the JSON file beside it" in build.error(path, fields="n")
