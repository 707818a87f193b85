"""Names that leave a split in doubt, lists of paths, and fields inside other fields."""

import json
import subprocess
import sys
import warnings

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.caches import texts_of
from support.source_files import WITH_FIELDS, arrow, encoded, parquet, read_values, save, tar

import tokenmill
from tokenmill import TokenmillWarning
from tokenmill.prepare.sources.listing import list_sources
from tokenmill.prepare.sources.records import ReadOptions
from tokenmill.prepare.sources.units import cut_into_units


def members(names):
    return {name: encoded("jsonl", [name]) if "json" in name else name.encode() for name in names}


def lay_out(folder, names):
    for name, data in members(names).items():
        save(folder / name, data)
    return folder


@pytest.mark.parametrize(
    "names",
    [
        ["heldout.jsonl", "train.jsonl"],
        ["held_out.txt", "train.txt"],
        ["Hold-Out/a.jsonl", "a.jsonl"],
        ["owtvalidation.jsonl", "owttrain.jsonl"],
        ["owtval.txt", "owttrain.txt"],
        ["wikiTest_3.jsonl", "wikiTrain_10.jsonl"],
        ["tst.jsonl", "trn.jsonl"],
        ["testA.jsonl", "train.jsonl"],
        ["myDev.jsonl", "train.jsonl"],
        ["newstest2014.txt", "train.txt"],
        ["testset.jsonl", "corpus.jsonl"],
        ["train/holdout.jsonl", "train/a.jsonl"],
        ["train.dev_to.jsonl", "train.wiki.jsonl"],
        ["test.dev_to.jsonl", "train.dev_to.jsonl"],
        ["train_and_test/a.jsonl", "train/a.jsonl"],
        ["train/dev_to.jsonl", "train/a.jsonl"],
        ["train/dev.to/a.jsonl", "train/example.org/a.jsonl"],
        ["train/test.jsonl", "train/a.jsonl"],
        ["train/test.jsonl", "train/a.jsonl", "validation/a.jsonl"],
        ["train/validation.txt", "train/a.txt", "test/a.txt"],
        ["test/train.jsonl", "train/a.jsonl"],
        ["heldout.txt", "a.txt", "b.txt", "c.txt"],
        ["test_set_2/heldout.txt", "a.py", "b.py", "c.py"],
        ["owtval.txt", "owttrain.txt", "a.txt", "b.txt", "c.txt", "d.txt"],
    ],
)
def test_a_near_miss_or_a_conflict_stops_the_build(tmp_path, build, names):
    folder, archive = lay_out(tmp_path / "a", names), save(tmp_path / "a.tar", tar(members(names)))
    for source in (folder, archive):
        message = build.error(source)
        assert names[0] in message and "split='all'" in message
        assert sorted(build.texts(source, split="all")) == sorted(names)
    assert build.texts(folder / names[0]) == names[:1]


@pytest.mark.parametrize(
    "layout",
    [
        {"train": ["devices.jsonl", "invalidation.jsonl", "latest.jsonl", "train.jsonl"]},
        {"train": ["contest.jsonl", "interval.jsonl", "medieval.jsonl", "protests.jsonl"]},
        {"train": ["heldout-0.jsonl", "heldout-1.jsonl"]},
        {"train": ["dev_to.train.jsonl"], "test": ["dev_to.test.jsonl"]},
        {"train": ["training_data/train.jsonl"], "test": ["training_data/test.jsonl"]},
        {"train": ["training_data/train/a.jsonl"], "validation": ["training_data/dev/a.jsonl"]},
        {
            "train": ["train/a.jsonl"],
            "validation": ["eval/validation.jsonl"],
            "test": ["eval/test.jsonl"],
        },
        {"train": ["holdout.py", "tests/a.py", "train_test_split.py"]},
        {"train": ["a.py", "b.py", "docs/validation.txt", "requirements/dev.txt", "test/in.txt"]},
        {"train": ["train/The Test.txt", "train/test_a.py"], "test": ["test/train.py"]},
        {
            "train": ["data/train-00000-of-00001.jsonl"],
            "heldout": ["data/heldout-00000-of-00001.jsonl"],
        },
    ],
)
def test_names_that_leave_no_doubt(tmp_path, build, layout):
    lay_out(tmp_path, [name for names in layout.values() for name in names])
    with warnings.catch_warnings(action="error"):
        assert build.splits(tmp_path) == layout


@pytest.mark.parametrize(
    "names",
    [
        ["all.jsonl", "test.jsonl", "train.jsonl"],
        ["input.txt", "val.txt", "train.txt"],
        ["wiki.jsonl", "wiki_test.jsonl", "wiki_train.jsonl"],
        ["en/wiki_full.jsonl", "en/wiki.dev.jsonl", "en/wiki.train.jsonl"],
    ],
)
def test_the_file_that_was_split_is_not_trained_on(tmp_path, build, names):
    folder = lay_out(tmp_path / "a", names)
    assert f"{names[0]} is named like the whole" in build.error(folder)
    assert build.texts([folder / name for name in names[1:]]) == names[2:]


@pytest.mark.filterwarnings("ignore:.* split of its own")
def test_another_corpus_beside_the_splits_joins_train(tmp_path, build):
    layout = {"train": ["0.jsonl", "books.jsonl", "train.jsonl"], "test": ["test.jsonl"]}
    assert build.splits(lay_out(tmp_path, layout["train"] + layout["test"])) == layout


@pytest.mark.filterwarnings("ignore:Passed over")
def test_an_index_beside_its_file_is_not_lost_data(tmp_path, build):
    assert build.texts(lay_out(tmp_path, ["a.jsonl", "a.jsonl.idx.info"])) == ["a.jsonl"]


DOCUMENTS, CODE = ["a.txt", "b.txt", "c.txt", "wiki.txt"], ["a.py", "b.py", "c.py", "test.py"]


@pytest.mark.parametrize("others", [DOCUMENTS, CODE])
@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("validation.txt", "validation"),
        ("Val_01.txt", "validation"),
        ("data/dev.txt", "validation"),
        ("validation/x.txt", "validation"),
        ("books_valid.txt", "validation"),
        ("test.txt", "test"),
        ("books.test.raw", "test"),
    ],
)
def test_text_that_is_named_as_a_split_is_held_out(tmp_path, build, others, name, split):
    folder = lay_out(tmp_path / "a", [name, *others])
    with pytest.warns(TokenmillWarning, match="is read as a split of its own"):
        assert build.splits(folder) == {"train": others, split: [name]}
    archive = save(tmp_path / "a.tar", tar(members([name, *others])))
    assert "split='all'" in build.error(archive)


@pytest.mark.filterwarnings("ignore:.* named .*like a held-out split", "ignore:.* of its own")
def test_a_title_is_a_split_only_beside_the_rest_of_its_corpus(tmp_path, build):
    titles = ["festival1.txt", "festival2.txt", "tests/a.txt", "turing_test.txt"]
    lay_out(tmp_path, [*DOCUMENTS, *titles, "wiki_test.txt"])
    expected = {"train": sorted(DOCUMENTS + titles), "test": ["wiki_test.txt"]}
    assert build.splits(tmp_path) == expected


def test_a_books_title_is_pointed_out(tmp_path, build):
    books = ["Emma.txt", "The Holdout.txt", "Ulysses.txt"]
    with pytest.warns(TokenmillWarning, match="all are read as training data"):
        assert build.texts(lay_out(tmp_path / "b", books)) == books


def test_an_open_file_gives_its_lines_only_if_it_is_plain_text(tmp_path, build):
    lay_out(tmp_path, ["a.jsonl", "some words.txt"])
    with open(tmp_path / "a.jsonl") as data, open(tmp_path / "some words.txt") as text:
        assert "Pass its path" in build.error(data)
        assert build.texts(text) == ["some words.txt"]


def test_paths_with_spaces_in_a_list(tmp_path, build, monkeypatch):
    monkeypatch.chdir(lay_out(tmp_path, ["My Data/a.txt"]))
    for source in ("My Data/*", "My Data", "My D*", "My Data/?.*"):
        assert build.texts([source]) == ["My Data/a.txt"]
    for source in ("My Dta/*", "My Dta", "Your Data/raw", "a b/notes.md", "~/No Such", "C:\\a b"):
        assert "No file or folder matches" in build.error([source])
    assert "some more" in build.error(["My Data/*", "some more"])
    for texts in (["Either/or, he said."], ["see src/main.py", "and then this"], ["a * b", "*"]):
        assert build.texts(texts) == texts


@pytest.mark.parametrize("suffix", WITH_FIELDS)
def test_a_dot_reaches_into_json_text(tmp_path, build, suffix):
    metas = [{"body": "a", "lang": "en"}, {"body": "b", "lang": "de"}, {"body": None}]
    rows = [{"text": "x", "meta": json.dumps(meta)} for meta in metas]
    path = save(tmp_path / f"a.{suffix}", rows)
    assert build.texts(path, text_field="meta.body") == ["a", "b"]
    assert build.texts(path, text_field="meta.body", clean="keep:meta.lang=de") == ["b"]
    assert build.texts(path, clean="keep:meta.lang=de") == ["x"]
    assert "'meta.lang'" in build.error(path, text_field="meta.bdy")


@pytest.mark.parametrize("write", [parquet, arrow])
def test_a_dot_reaches_into_arrows_maps_lists_and_json(tmp_path, build, write):
    table = pa.table(
        {
            "map": pa.array([[("text", "a")], [], None], pa.map_(pa.string(), pa.string())),
            "data": [[{"text": "b"}, {"text": "c"}], [], [{"text": "d"}]],
            "json": pa.array(['{"text": "e"}', "null", None], pa.json_()),
            "deep": [{"json": '{"text": "f"}'}, None, {"json": None}],
        }
    )
    path = save(tmp_path / f"a.{write.__name__}", write(table))
    expected = {"map": ["a"], "data": ["b", "c", "d"], "json": ["e"], "deep.json": ["f"]}
    for column, texts in expected.items():
        for source in (path, table):
            assert build.texts(source, text_field=f"{column}.text") == texts
    frame = pd.DataFrame(table.select(["data"]).to_pandas())
    assert build.texts(frame, text_field="data.text") == expected["data"]


@pytest.mark.parametrize("indent", [None, 2])
def test_json_that_wraps_its_records(tmp_path, build, indent):
    rows = [{"text": text, "keep": text != "b"} for text in "abcd"]
    path = save(tmp_path / "a.json", json.dumps({"version": 1, "data": rows}, indent=indent))
    cache = build(path, text_field="data.text", clean="keep:data.keep=true")
    assert texts_of(cache) == ["a", "c", "d"]
    assert [cache.origin(n).record for n in range(3)] == [1, 3, 4]
    assert build.texts(path, text_field="data.text", clean="join:2") == ["a\nb", "c\nd"]


@given(st.lists(st.lists(st.text("ab", min_size=1), max_size=3), min_size=1), st.integers(1, 99))
def test_lists_in_lines_give_each_element_once(tmp_path, lists, unit_bytes):
    rows = [{"data": [{"text": text} for text in texts]} for texts in lists]
    path = save(tmp_path / "a.jsonl", rows)
    values = read_values(path, unit_bytes=unit_bytes, text_field="data.text")
    assert values == [text for texts in lists for text in texts or [None]]


URLS = [{"text": str(n), "url": f"https://site{n}/?p=1", "mark": "*A%"[: n + 1]} for n in range(3)]


@pytest.mark.parametrize(
    "value", ["*site1*", "%site1%", "^https", "en|site*", r"site\d+", "site[12]", "site?", "'en'"]
)
def test_a_pattern_is_never_compared_literally(build, value):
    for sign in ("=", "!="):
        assert "looks like a pattern" in build.error(URLS, clean=f"keep:url{sign}{value}")


@pytest.mark.parametrize(
    ("condition", "kept"),
    [
        ("url!~*site1*", "02"),
        ("url~*site[01]/*|*2/?p=1", "012"),
        ("mark~[*]A", "1"),
        ("mark~[*]A[%]", "2"),
        ("mark=*", "0"),
        ("url!=https://site1/?p=1|[deleted]|100%|US$", "02"),
    ],
)
def test_wildcards_and_values_that_only_resemble_them(build, condition, kept):
    assert build.texts(URLS, clean=f"keep:{condition}") == [*kept]


def test_a_pattern_with_no_wildcard_does_not_keep_everything(build):
    assert "has no wildcard" in build.error(URLS, clean="keep:url!~site1")


def test_values_between_commas_are_not_taken_for_one(build):
    assert "Separate several values with |" in build.error(URLS, clean="keep:mark!=en,de")


def test_keep_reads_float32_and_binary_columns_as_they_print(tmp_path, build):
    scores, langs = pa.array([0.6, 0.7, 0.8], pa.float32()), [b"en", b"de", b"en"]
    table = pa.table({"text": [*"abc"], "score": scores, "lang": langs})
    path = save(tmp_path / "a.parquet", parquet(table))
    kept = {"score>=0.7": "bc", "score<=0.8": "abc", "score=0.7": "b", "lang!=en": "b"}
    for condition, texts in kept.items():
        assert build.texts(path, clean=f"keep:{condition}") == [*texts]


def test_reading_a_table_leaves_the_csv_module_alone(tmp_path):
    path = save(tmp_path / "a.csv", ["a" * 200_000])
    script = """if True:
        import csv, sys, tokenmill
        before = csv.field_size_limit()
        cache = tokenmill.build(sys.argv[1], sys.argv[1] + ".cache", tokenizer="bytes", workers=1)
        print(len(cache[0]), csv.field_size_limit() == before)
    """
    assert subprocess.check_output([sys.executable, "-c", script, path]) == b"200001 True\n"


@given(
    st.lists(st.tuples(st.sampled_from(["", "", "", " ", "a", " b"]), st.sampled_from("123"))),
    st.integers(1, 99),
)
def test_runs_of_blank_lines_keep_the_lines_and_their_numbers(tmp_path, lines, unit_bytes):
    data = "".join(text + {"1": "\n", "2": "\r\n", "3": "\r"}[end] for text, end in lines) + "z"
    expected = [(n, line) for n, line in enumerate(data.splitlines()) if line]
    options = ReadOptions(documents="line")
    files = list_sources(save(tmp_path / "a.txt", data), options).files
    found, first = [], 0
    for block in (
        b for unit in cut_into_units(files, unit_bytes, options) for b in unit.blocks(options)
    ):
        found += [(first + number, value) for number, value, _ in block.records().rows()]
        first += block.count
    assert found == expected


def test_a_bad_row_after_blank_lines_has_its_line(tmp_path, build):
    path = save(tmp_path / "a.csv", "id,text\r\n" + "\r\n" * 600_000 + "1,a,b\r\n")
    assert "line 600002 has 3 cells" in build.error(path)


@pytest.mark.parametrize("suffix", WITH_FIELDS)
def test_ids_may_be_written_as_text(tmp_path, suffix):
    options = {"ids_field": "text", "vocab_size": 10, "workers": 1}
    source = save(tmp_path / f"a.{suffix}", ["5 6 7", " 8\n", "[1, 2]", " "])
    cache = tokenmill.build(source, tmp_path / "ids", **options)
    assert [ids.tolist() for ids in cache] == [[5, 6, 7], [8], [1, 2]]
    for number, text in enumerate(["5 six", "5.0 6", "5 \u0666", "5 -6"]):
        source = save(tmp_path / f"b.{suffix}", ["5", text])
        with pytest.raises(tokenmill.TokenmillError, match=r"whole numbers|id -6 is outside"):
            tokenmill.build(source, tmp_path / str(number), **options)
