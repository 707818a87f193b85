"""Which files a folder or a glob stands for, their splits, and sources in memory."""

import glob
import os
from collections import deque

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support.caches import texts_of
from support.hub_server import card
from support.source_files import encoded, save

import tokenmill
from tokenmill import TokenmillError, TokenmillWarning
from tokenmill.prepare.sources.listing import list_sources
from tokenmill.prepare.sources.records import ReadOptions

pytestmark = pytest.mark.filterwarnings("ignore:Passed over")

CLUTTER = ["README.md", "LICENSE", "_SUCCESS", ".git/a.jsonl", "dataset_info.json", ".DS_Store"]


def lay_out(folder, *names):
    """Files whose one document is their own name."""
    for name in names:
        save(folder / name, [name] if name.endswith((".jsonl", ".parquet")) else name)
    return folder


@pytest.mark.parametrize("data", ["a.jsonl", "a.parquet", "a.txt", "a.py"])
def test_what_describes_the_data_is_passed_over_and_reported(tmp_path, build, data):
    lay_out(tmp_path, data, *CLUTTER)
    shell_glob = tuple(str(path) for path in tmp_path.glob("[!.]*"))
    for source in (tmp_path, tmp_path / "*", shell_glob):
        with pytest.warns(TokenmillWarning, match=r"README\.md.*_SUCCESS.*dataset_info\.json"):
            assert build.texts(source) == [data]
    assert build.texts(tmp_path / "README.md") == ["README.md"]


def test_scripts_beside_data_and_data_inside_a_source_tree(tmp_path, build):
    data = lay_out(tmp_path / "data", "a.jsonl", "b.parquet", "c.txt", "get.py", "x.png", "y.part")
    assert build.texts(data) == ["a.jsonl", "b.parquet", "c.txt"]
    code = ["Makefile", "pkg/__init__.py", "pkg/dev.c", "pkg/train.py", "test/test_a.py"]
    tree = lay_out(tmp_path / "tree", *code, "f.json", "package.json", "pkg/__pycache__/a.pyc")
    assert build.splits(tree) == {"train": code}
    assert build.texts(tree, format="text") == sorted([*code, "f.json"])
    assert build.texts(tree / "**/*.py") == [name for name in code if name.endswith(".py")]


def test_a_tools_folder_is_passed_over_however_it_is_reached(tmp_path, build):
    data = ["a.jsonl", "citation/b.jsonl", "wiki.db/c.jsonl"]
    lay_out(tmp_path, *data, "_temporary/0/a.jsonl")
    for source in (tmp_path, tmp_path / "*", tmp_path / "**/*.jsonl", list(tmp_path.iterdir())):
        with pytest.warns(TokenmillWarning, match="Passed over.*_temporary"):
            assert build.texts(source) == data
    assert build.texts(tmp_path / "_temporary") == ["_temporary/0/a.jsonl"]


def test_a_script_does_not_make_splits_of_plain_text_a_source_tree(tmp_path, build):
    lay_out(tmp_path, "train.txt", "val.txt", "prepare.py")
    assert build.splits(tmp_path) == {"train": ["train.txt"], "validation": ["val.txt"]}
    with pytest.warns(TokenmillWarning, match=r"such as prepare\.py, as train"):
        assert build.splits(list(tmp_path.iterdir()))["validation"] == ["val.txt"]


def test_format_is_for_files_whose_names_do_not_tell(tmp_path, build):
    save(tmp_path / "part-00000", encoded("jsonl", ["a"]))
    save(tmp_path / "part-00001.gz", encoded("jsonl.gz", ["b"]))
    lay_out(tmp_path, "_SUCCESS", "get.py")
    assert "format=" in build.error(tmp_path / "part-00000")
    assert "format=" in build.error(tmp_path / "*0")
    assert build.texts(tmp_path, format="jsonl") == ["a", "b"]


def test_odd_paths_links_and_overlaps_read_each_file_once(tmp_path, build, monkeypatch):
    root = lay_out(tmp_path / ".hidden" / "test" / "set [2024]", "a.jsonl", "sub/b[1].jsonl")
    lay_out(tmp_path / "elsewhere", "c.jsonl")
    (root / "0-link.jsonl").symlink_to("a.jsonl")
    (root / "sub" / "loop").symlink_to(root)
    (root / "z").symlink_to(tmp_path / "elsewhere")
    monkeypatch.chdir(root / "sub")
    for source in (
        root,
        f"file://{root}",
        "..",
        root / "**" / "*.jsonl",
        [root / "sub" / "b[1].jsonl", root, root / "*.jsonl", "../a.jsonl"],
    ):
        cache = build(source)
        assert texts_of(cache) == ["a.jsonl", "sub/b[1].jsonl", "c.jsonl"]
        assert [cache.origin(i).file for i in (0, 2)] == ["a.jsonl", "z/c.jsonl"]
        assert list(build.manifest["splits"]) == ["train"]


def test_a_name_that_is_not_utf8(tmp_path, build):
    save(tmp_path / os.fsdecode(b"caf\xe9.txt"), "a")
    assert build(tmp_path).origin(0).file == "caf\\xe9.txt"


def test_sources_that_cannot_be_read(tmp_path, build):
    lay_out(tmp_path, "a.jsonl", "only/README.md")
    os.mkfifo(tmp_path / "pipe.jsonl")
    assert "missing.jsonl" in build.error([tmp_path / "a.jsonl", tmp_path / "missing.jsonl"])
    assert "No file or folder matches" in build.error(tmp_path / "*.parquet")
    assert "No file or folder matches" in build.error("")
    assert "README.md" in build.error(tmp_path / "only")
    assert "pipe" in build.error(tmp_path / "pipe.jsonl")
    (tmp_path / "gone.jsonl").symlink_to("nowhere")
    assert "gone.jsonl" in build.error(tmp_path)


@pytest.mark.parametrize(
    "option",
    [
        {"format": "xlsx"},
        {"encoding": "rot13"},
        {"documents": "page"},
        {"text_field": ""},
        {"max_depth": 10**6},
        {"max_document_bytes": 0},
        {"revision": "main"},
        {"config": "en"},
        {"source_id": "v1"},
    ],
)
def test_a_wrong_option_is_named(tmp_path, build, option):
    [name] = option
    assert name in build.error(save(tmp_path / "a.jsonl", ["a"]), **option).replace("-", "_")


def test_a_cache_among_its_sources_is_no_source(tmp_path):
    lay_out(tmp_path, "a.txt")
    for source in (tmp_path, tmp_path, tmp_path / "**" / "*"):
        cache = tokenmill.build(source, tmp_path / "cache", tokenizer="bytes", workers=1)
        assert texts_of(cache) == ["a.txt"]
        assert not list_sources(source, ReadOptions()).passed_over


@pytest.mark.parametrize(
    "layout",
    [
        {"train": ["TRAIN.jsonl"], "validation": ["dev.jsonl"], "test": ["test.jsonl"]},
        {"train": ["wiki.train.raw"], "validation": ["wiki.valid.raw"]},
        {"train": ["train/a.jsonl", "train/b.jsonl"], "validation": ["val/a.jsonl"]},
        {"train": ["de/c4-train.0.jsonl", "en/c4-train.0.jsonl"], "test": ["de/x_test1.jsonl"]},
        {"train": ["training_data/train.jsonl"], "test": ["training_data/test.jsonl"]},
        {
            "train_sft": ["data/train_sft-00000-of-00001.jsonl"],
            "test_gen": ["data/test_gen-00000-of-00001.jsonl"],
        },
        {"train": ["constraint.txt", "contest.txt", "devices.txt", "interval.txt", "train.txt"]},
        {"train": ["test.jsonl"]},
    ],
)
def test_splits_are_chosen_by_whole_words(tmp_path, build, layout):
    for name in (name for names in layout.values() for name in names):
        save(tmp_path / name, encoded("jsonl", [name]) if name.endswith("jsonl") else name)
    assert build.splits(tmp_path) == layout
    assert build.splits(tmp_path / "**" / "*.*") == layout


def test_one_split_can_be_chosen_or_all_merged(tmp_path, build):
    lay_out(tmp_path, "train.jsonl", "valid.jsonl")
    assert build.splits(tmp_path, split="train") == {"train": ["train.jsonl"]}
    assert build.splits(tmp_path, split="valid") == {"validation": ["valid.jsonl"]}
    assert build.splits(tmp_path, split="all") == {"train": ["train.jsonl", "valid.jsonl"]}
    assert "train, validation" in build.error(tmp_path, split="test")


def test_doubtful_splits_are_announced(tmp_path, build):
    with pytest.warns(TokenmillWarning, match=r"test\.jsonl is read as a split"):
        splits = build.splits(lay_out(tmp_path / "a", "0.jsonl", "1.jsonl", "test.jsonl"))
    assert splits == {"train": ["0.jsonl", "1.jsonl"], "test": ["test.jsonl"]}
    books = ["Emma.txt", "The Test.txt", "Ulysses.txt"]
    with pytest.warns(TokenmillWarning, match="all are read as training data"):
        assert build.splits(lay_out(tmp_path / "b", *books)) == {"train": books}


def test_a_copy_of_a_hub_dataset_has_configs(tmp_path, build):
    lay_out(tmp_path, "en/a.jsonl", "en/b.jsonl", "de/a.jsonl")
    configs = {"en": {"train": "en/a*", "held": "en/b*"}, "de": {"train": "de/*"}}
    save(tmp_path / "README.md", card(configs))
    assert build.splits(tmp_path, config="en") == {"train": ["en/a.jsonl"], "held": ["en/b.jsonl"]}


def test_a_card_that_gives_a_file_to_two_splits_or_to_another(tmp_path, build):
    data = lay_out(tmp_path / "data", "a.jsonl", "b.jsonl")
    save(data / "README.md", card({"en": {"train": "*.jsonl", "sample": "a.jsonl"}}))
    for split in (None, "all"):
        assert "two splits, sample and train" in build.error(data, config="en", split=split)
    assert build.texts(data, config="en", split="train") == ["a.jsonl", "b.jsonl"]

    def rebuild(train, test, **options):
        save(data / "README.md", card({"en": {"train": train, "test": test}}))
        options |= {"tokenizer": "bytes", "config": "en", "workers": 1}
        return texts_of(tokenmill.build(data, tmp_path / "cache", **options))

    assert rebuild("a.jsonl", "b.jsonl") == ["a.jsonl"]
    with pytest.raises(TokenmillError, match=r"a\.jsonl is now in another split"):
        rebuild("b.jsonl", "a.jsonl")
    assert rebuild("b.jsonl", "a.jsonl", overwrite=True) == ["b.jsonl"]


def test_many_small_files_make_few_shards(tmp_path, build):
    names = [f"{n:04}.txt" for n in range(2000)]
    assert build.texts(lay_out(tmp_path, *names)) == names
    assert len(list(build.out.rglob("*.ds"))) == 1


def dataset(*texts):
    return datasets.Dataset.from_dict({"text": list(texts)})


def test_a_save_to_disk_folder(tmp_path, build):
    splits = datasets.DatasetDict(train=dataset("a", "b", "c"), unsupervised=dataset("d"))
    splits.save_to_disk(tmp_path, num_shards={"train": 2, "unsupervised": 1})
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": "left in a cache file"})
    expected = {"train": ["a", "b", "c"], "unsupervised": ["d"]}
    assert build.splits(tmp_path) == build.splits(splits) == expected
    assert build.texts(tmp_path / "unsupervised") == ["d"]


@pytest.mark.parametrize(
    "make",
    [
        lambda texts: texts,
        lambda texts: iter(texts),
        lambda texts: np.array(texts),
        lambda texts: [{"Text": text, "other": object()} for text in texts],
        lambda texts: (text.encode() for text in [*texts, ""]),
        lambda texts: pa.table({"id": [1, 2], "text": texts}),
        lambda texts: pa.table({"id": [1, 2], "text": texts}).to_pandas(),
        lambda texts: dataset("left out", *texts[::-1]).select([2, 1]),
        lambda texts: dataset(*texts).with_format("numpy"),
        lambda texts: dataset("x", "y").with_transform(
            lambda batch: {"text": [texts["xy".index(key)] for key in batch["text"]]}
        ),
        lambda texts: dataset(*texts).to_iterable_dataset(),
    ],
)
def test_documents_in_memory(build, make):
    assert build.texts(make(["one text", "and another"])) == ["one text", "and another"]


def test_a_data_frames_other_columns_and_gaps_never_block_the_text(build):
    frame = pd.DataFrame({"text": ["a", None, "b", np.nan], "meta": [1, "x", {}, None]})
    for source in (frame, frame["text"]):
        assert build.texts(source) == ["a", "b"]
        assert build.manifest["dropped"] == {"empty": 2}
    ids = pd.DataFrame({"ids": [np.array([1, 2]), None, [3]]})
    assert [row.tolist() for row in build(ids, ids_field="ids")] == [[1, 2], [3]]


@pytest.mark.parametrize("name", ["held out", "../outside", "manifest.json"])
def test_a_split_whose_name_cannot_be_stored(build, name):
    assert f"split called {name!r}" in build.error(
        datasets.DatasetDict({name: dataset("a")}), split=name
    )
    assert [path.name for path in build.out.parent.iterdir()] == ["cache"]


def test_file_names_do_not_become_documents_in_silence(tmp_path, build):
    names = [str(path) for path in lay_out(tmp_path, "a.txt", "b.txt").iterdir()]
    assert build.texts(set(names)) == ["a.txt", "b.txt"]
    for source in (glob.iglob(f"{tmp_path}/*"), np.array(names), pd.Series(names), deque(names)):
        assert build.texts(source) == ["a.txt", "b.txt"]
    assert "gone.txt" in build.error(f"{tmp_path}/{name}.txt" for name in ("gone", "a"))
    for source in (names, iter(names)):
        assert "source_id is only for" in build.error(source, source_id="v1")
    assert build.texts(iter([names[0], "is a file"])) == [names[0], "is a file"]


def test_records_in_memory_follow_the_same_rules(build):
    assert build.texts(iter(["a \ud83d b", None, " "])) == ["a \ufffd b"]
    assert build.manifest["dropped"] == {"empty": 2}
    assert "record 2" in build.error(iter(["a", 7]))
    assert "'body'" in build.error(dataset("a").rename_column("text", "body"))
    assert "list of dicts" in build.error({"text": ["a"]})
    assert "int" in build.error(7)


def test_a_list_of_mistyped_paths_is_not_a_corpus(tmp_path, build):
    for source in (["dta"], ["my dta/*.jsonl"], ("my dta",), [str(tmp_path), "my dta"]):
        assert "dta" in build.error(source)
    assert "iter(texts)" in build.error(["one", "two"])
    assert build.texts(["dta"], source_id="one word") == ["dta"]
    assert build.texts(lay_out(tmp_path, "a.txt").glob("*.txt")) == ["a.txt"]


def test_an_iterator_is_never_read_twice_in_silence(build):
    rows = [{"ids": [1, 2]}]
    assert "vocab_size" in build.error(iter(rows), ids_field="ids", tokenizer=None)
    assert build(iter(rows), ids_field="ids", tokenizer=None, vocab_size=3)[0].tolist() == [1, 2]


def test_a_source_in_memory_is_reused_by_its_content_or_its_id(tmp_path):
    def build(source, name, **options):
        return texts_of(tokenmill.build(source, tmp_path / name, tokenizer="bytes", **options))

    def untouched():
        yield "a"
        raise AssertionError("the source was read")

    assert build(dataset("a"), "x") == build(iter(["a"]), "x") == ["a"]
    with pytest.raises(TokenmillError, match="overwrite=True"):
        build(iter(["b"]), "x")
    assert build(iter(["a"]), "y", source_id="v1") == build(untouched(), "y", source_id="v1")
    with pytest.raises(TokenmillError, match="overwrite=True"):
        build(iter(["b"]), "y", source_id="v2")
