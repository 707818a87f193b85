"""Folders that say which files belong to them, and archives that follow the rules of folders."""

import json
import shutil
import warnings

import datasets
import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.caches import sentences, texts_of
from support.hub_server import card
from support.source_files import COMPRESSORS, encoded, parquet, read_values, save, tar, zipped

import tokenmill
from tokenmill import TokenmillError, TokenmillWarning
from tokenmill.prepare.sources.formats import archives

pytestmark = pytest.mark.filterwarnings("ignore:Passed over")


def dataset(*texts):
    return datasets.Dataset.from_dict({"text": list(texts)})


def files_of(folder):
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@pytest.fixture
def upload(tmp_path):
    """Copies a folder to fsspec's file system in memory, and gives its URL."""
    fs, root = fsspec.filesystem("memory"), f"/{tmp_path.name}"

    def copy(folder):
        fs.pipe({f"{root}/{name}": data for name, data in files_of(folder).items()})
        return f"memory://{root}"

    yield copy
    fs.rm(root, recursive=True)


def test_a_dataset_saved_over_another(tmp_path, build, upload):
    dataset("old1", "old2").save_to_disk(tmp_path, num_shards=2)
    dataset("new").save_to_disk(tmp_path)
    expected = list(datasets.load_from_disk(tmp_path)["text"])
    url = upload(tmp_path)
    for source in (tmp_path, tmp_path / "*.arrow", list(tmp_path.iterdir()), url, f"{url}/*.arrow"):
        with pytest.warns(TokenmillWarning, match=r"not listed in state\.json"):
            assert build.texts(source) == expected == ["new"]
    with pytest.warns(TokenmillWarning, match="is read because it is named"):
        assert build.texts(sorted(tmp_path.glob("*2.arrow"))) == ["old1", "old2"]
    stream = tokenmill.Stream(tmp_path, tokenizer="bytes")
    [batch] = tokenmill.Loader(stream, seq_len=8, global_batch_size=1, packing="best_fit")
    assert batch["input_ids"][0, :4].tolist() == [*b"new", stream.eos_id]
    assert "two different sets" in build.error(save(tmp_path / "x/a.tar", tar(files_of(tmp_path))))
    (tmp_path / "data-00000-of-00001.arrow").unlink()
    assert "lacks data-00000-of-00001.arrow" in build.error(tmp_path)


def test_a_dataset_dict_saved_over_another(tmp_path, build):
    datasets.DatasetDict(train=dataset("a"), extra=dataset("b")).save_to_disk(tmp_path)
    datasets.DatasetDict(train=dataset("c"), test=dataset("d")).save_to_disk(tmp_path)
    assert build.splits(tmp_path) == {"train": ["c"], "test": ["d"]}
    (tmp_path / "test/data-00000-of-00001.arrow").unlink()
    with pytest.warns(TokenmillWarning, match="no file of these splits.*: test"):
        assert build.splits(tmp_path) == {"train": ["c"]}
    dataset("e").save_to_disk(tmp_path)
    assert "both a Dataset and a DatasetDict" in build.error(tmp_path)


def test_another_tools_state_file_is_no_catalog(tmp_path, build):
    save(tmp_path / "a.arrow", ["a"])
    save(tmp_path / "state.json", '{"step": 3}')
    save(tmp_path / "metadata/b.parquet", ["b"])
    assert build.texts(tmp_path) == ["a", "b"]


@pytest.mark.parametrize(
    ("template", "format", "first"),
    [
        ("train-{:05}-of-00003.parquet", "parquet", 0),
        ("train-{:05}-of-00003-0123456789abcdef.parquet", "parquet", 0),
        ("c4-train.{:05}-of-00003.json.gz", "jsonl.gz", 0),
        ("c4.tfrecord-{:05}-of-00003", "tfrecord", 0),
        ("shard_{}_of_3.jsonl", "jsonl", 1),
    ],
)
def test_a_gap_in_numbered_shards(tmp_path, build, template, format, first):
    paths = [
        save(tmp_path / template.format(first + n), encoded(format, [f"{n}"])) for n in range(3)
    ]
    with warnings.catch_warnings(action="error"):
        assert build.texts(tmp_path) == ["0", "1", "2"]
    paths[1].unlink()
    gap = paths[1].name.split("-0123")[0]
    for source in (tmp_path, tmp_path / "*", paths[::2]):
        assert gap in build.error(source)
    picking = template.replace("{:05}", "0000{}").format(f"[{first}{first + 2}]")
    with pytest.warns(TokenmillWarning, match=f"missing, 1 of 3: {gap}"):
        assert build.texts(tmp_path / picking) == ["0", "2"]
    with warnings.catch_warnings(action="error"):
        assert build.texts(paths[0]) == ["0"]


def test_gaps_stop_every_command_and_only_for_the_split_that_is_read(tmp_path, build):
    rows = [{"text": "a", "input_ids": [1, 2]}]
    save(tmp_path / "data/train-00000-of-00002.parquet", rows)
    save(tmp_path / "data/test-00000-of-00001.parquet", rows)
    save(tmp_path / "README.md", card({"en": {"train": "data/train-*", "test": "data/test-*"}}))
    out = tmp_path / "out"
    for run in (
        lambda: build(tmp_path, config="en"),
        lambda: tokenmill.Stream(tmp_path, tokenizer="bytes"),
        lambda: tokenmill.train_tokenizer(tmp_path, out),
        lambda: tokenmill.import_tokens(tmp_path, out, format="parquet"),
    ):
        with pytest.raises(TokenmillError, match="train-00001-of-00002"):
            run()
    assert build.texts(tmp_path, split="test") == ["a"]


@pytest.mark.parametrize(
    "names",
    [
        ["a/x-0-of-2.jsonl", "b/x-1-of-2.jsonl"],
        ["a/x-0-of-1.jsonl", "b/x-0-of-2.jsonl", "b/x-1-of-2.jsonl"],
        ["x-0-of-2.jsonl", "x-1-of-2.jsonl.gz"],
        ["best-100-of-50.jsonl", "part-1-of-3.txt"],
    ],
)
def test_what_is_no_gap(tmp_path, build, names):
    for name in names:
        save(tmp_path / name, [name] if "json" in name else name)
    assert build.texts(tmp_path) == names


def test_shards_of_two_writes(tmp_path, build):
    for name in ("00000-of-00001", "00000-of-00002", "00001-of-00002"):
        save(tmp_path / f"train-{name}.jsonl", [name])
    assert "two different sets" in build.error(tmp_path)
    assert build.texts(tmp_path / "*1.jsonl") == ["00000-of-00001"]


@pytest.mark.parametrize(
    "configs",
    [
        "- {config_name: default, data_files: [{split: train, path: data/*/*}]}",
        "- {config_name: full, default: true, data_files: 'data/**'}",
        "- {config_name: default, data_dir: data}",
        "- {config_name: default, data_files: [data/a/x.jsonl, data/b/*.jsonl]}",
    ],
)
def test_a_copy_of_a_hub_dataset_gives_its_default_config(tmp_path, build, upload, configs):
    copy = tmp_path / "copy"
    for name, text in {"data/a/x": "a", "data/b/x": "b", "sample/x": "a"}.items():
        save(copy / f"{name}.jsonl", [text])
    sample = "- {config_name: sample, data_files: sample/*}"
    save(copy / "README.md", f"---\nconfigs:\n{sample}\n{configs}\n---\n")
    expected = datasets.load_dataset(str(copy), split="train", streaming=True)
    for source in (copy, tmp_path, upload(copy)):
        with pytest.warns(TokenmillWarning, match=r"sample/x\.jsonl \(not in the config"):
            assert build.texts(source) == [row["text"] for row in expected] == ["a", "b"]
    assert build.texts(copy / "sample") == ["a"]
    shutil.rmtree(copy / "data")  # as a download of only the sample leaves it
    assert build.texts(copy) == ["a"]


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_a_glob_over_a_config_and_its_sample_gives_the_config(tmp_path, build, upload, suffix):
    copy = tmp_path / "copy"
    paths = [save(copy / f"{name}/a.{suffix}", [name]) for name in ("data", "sample")]
    save(copy / "README.md", card({"default": {"train": "data/*"}, "s": {"train": "sample/*"}}))
    for source in (f"{copy}/**/*.{suffix}", paths, f"{upload(copy)}/*/*", f"{tmp_path}/*/*/*"):
        assert build.texts(source) == ["data"]
    for source in (f"{copy}/[ds]*/*.{suffix}", [paths[0], f"{copy}/s*/*"]):
        with pytest.warns(TokenmillWarning, match="sample/a.* not in the config 'default'"):
            assert build.texts(source) == ["data", "sample"]
    with warnings.catch_warnings(action="error"):
        assert build.texts(f"{copy}/s*/*.{suffix}") == ["sample"]


def test_a_card_holds_files_out_and_may_leave_the_choice_open(tmp_path, build):
    for name in ("a", "b", "dev"):
        save(tmp_path / f"{name}.jsonl", [name])
    save(tmp_path / "README.md", card({"x": {"train": "a.*", "held": "b.*", "dev": "dev.*"}}))
    assert build.splits(tmp_path) == {"train": ["a"], "held": ["b"], "validation": ["dev"]}
    save(tmp_path / "README.md", card({"x": {"train": "a.*"}, "y": {"train": "b.*"}}))
    assert "several configs: x, y" in build.error(tmp_path)
    assert build.texts(tmp_path, config="y") == ["b"]
    with pytest.warns(TokenmillWarning, match="several configs"):
        assert build.texts(tmp_path / "[ab].jsonl") == ["a", "b"]
    save(tmp_path / "README.md", card({"x": {"train": "*.jsonl", "test": "b.*"}}))
    assert "b.jsonl in two splits" in build.error(tmp_path)


def commit(table, version, *, add=(), remove=(), **more):
    """A commit, by Delta's protocol."""
    actions = [{"add": {"path": path, **more}} for path in add]
    actions += [{"remove": {"path": path}} for path in remove]
    lines = "\n".join(map(json.dumps, [{"commitInfo": {}}, *actions]))
    return save(table / f"_delta_log/{version:020}.json", lines)


def test_a_delta_table(tmp_path, build, upload):
    table = tmp_path / "table"
    for number, name in enumerate(("old", "new", "uncommitted")):
        save(table / f"k=a b/{name}.parquet", [{"text": name, "input_ids": [number]}])
    first = commit(table, 0, add=["k=a%20b/old.parquet"])
    commit(table, 1, add=["k=a%20b/new.parquet"], remove=["k=a%20b/old.parquet"])
    url = upload(table)
    for source in (table, tmp_path, table / "k=a b", table / "*/*.parquet", url, f"{url}/k=a b"):
        assert build.texts(source) == ["new"]
    assert "Unpack" in build.error(save(tmp_path / "a.zip", zipped(files_of(table))))

    first.unlink()
    assert "version 0 of its Delta log is missing" in build.error(table)
    rows = [{"add": {"path": "k=a%20b/old.parquet", "size": 1}}, {"add": None}]
    save(table / f"_delta_log/{0:020}.checkpoint.parquet", parquet(rows))
    imported = tokenmill.import_tokens(table, tmp_path / "out", format="parquet", progress=False)
    assert [ids.tolist() for ids in imported] == [[1]]

    commit(table, 2, add=["gone.parquet"])
    assert "lacks gone.parquet" in build.error(table)
    commit(table, 2, add=["k=a%20b/new.parquet"], deletionVector={"cardinality": 1})
    assert "deletes single rows" in build.error(table)
    save(table / f"_delta_log/{2:020}.json", "{")
    assert "_delta_log cannot be read" in build.error(table)


def test_an_iceberg_table_is_read_only_if_all_its_files_count(tmp_path, build):
    def snapshot(version, *files):
        totals = {"data-files": len(files), "files-size": sum(f.stat().st_size for f in files)}
        summary = {f"total-{key}": str(value) for key, value in totals.items()}
        table = {"format-version": 2, "current-snapshot-id": 7}
        table["snapshots"] = [{"snapshot-id": 7, "summary": summary}]
        save(tmp_path / f"metadata/v{version}.metadata.json", json.dumps(table))

    old, new = (save(tmp_path / f"data/{name}.parquet", [name]) for name in ("a", "b"))
    snapshot(9, old, new)
    assert build.texts(tmp_path) == ["a", "b"]
    snapshot(10, new)
    for source in (tmp_path, tmp_path / "data", tmp_path / "**/*.parquet"):
        assert "Iceberg" in build.error(source)
    assert build.texts(new) == ["b"]


def test_a_hudi_table_is_refused(tmp_path, build):
    save(tmp_path / "a.parquet", ["a"])
    save(tmp_path / ".hoodie/hoodie.properties", "")
    assert "Hudi" in build.error(tmp_path)


NAMES = ["a.jsonl", "b.csv", "c.txt", "download.sh", "run.log", "x.py", "y.py", "z.md", "README.md"]


@given(st.sets(st.sampled_from(NAMES)), st.sampled_from([None, "jsonl", "text"]), st.booleans())
def test_an_archive_gives_what_its_folder_gives(tmp_path_factory, names, format, long_code):
    folder = tmp_path_factory.mktemp("folder")
    for name in {*names, "a.jsonl"}:
        table = name.endswith(("jsonl", "csv", "log"))
        data = encoded("csv" if "csv" in name else "jsonl", [name]) if table else name.encode()
        save(folder / name, data * (99 if long_code and not table else 1))
    expected, members = read_values(folder, format=format), files_of(folder)
    for name, data in {
        "a.tar.gz": COMPRESSORS["gz"](tar(members)),
        "a.zip": zipped(members),
    }.items():
        assert read_values(save(folder / name, data), format=format) == expected


def test_an_archive_whose_start_misleads_is_refused(tmp_path, build, monkeypatch):
    members = {"a.sh": b"a", "b.sh": b"b", "c.jsonl": encoded("jsonl", sentences(9))}
    path = save(tmp_path / "a.tar", tar(members))
    assert build.texts(path) == sentences(9)
    assert sum(build.manifest["dropped"].values()) == 2
    monkeypatch.setattr(archives, "_LOOK_AHEAD_BYTES", 1)
    assert "'a.sh' is part of the corpus" in build.error(path)


def test_an_archive_of_names_that_tell_nothing_is_text(tmp_path, build):
    assert build.texts(save(tmp_path / "a.tar", tar({"news/1": b"a", "news/2": b"b"}))) == [
        "a",
        "b",
    ]


@pytest.mark.parametrize("codec", ["gzip", "zstd", "snappy"])
def test_parquet_named_after_its_codec(tmp_path, build, codec):
    path = tmp_path / "data" / f"df.parquet.{codec}"
    path.parent.mkdir()
    pq.write_table(pa.table({"text": ["a"], "input_ids": [[7]]}), path, compression=codec)
    assert texts_of(build(path)) == texts_of(build(path.parent)) == ["a"]
    imported = tokenmill.import_tokens(path.parent, tmp_path / "out", format="parquet")
    assert imported[0].tolist() == [7]
    assert "Decompress" in build.error(save(path, COMPRESSORS["gz"](path.read_bytes())))
