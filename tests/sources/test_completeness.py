"""Sources whose documents would be lost or read twice, however they are named."""

import glob
import json
import shutil

import fsspec
import numpy as np
import pytest
from support.caches import texts_of
from support.hub_server import card, serve_hub
from support.source_files import COMPRESSORS, encoded, save, tar

import tokenmill
from tokenmill import TokenmillError

pytestmark = pytest.mark.filterwarnings("ignore:Passed over", "ignore:Shards are missing")

LOGIN = b"\n<!-- sso -->\n<!DOCTYPE html>\n<html><body>Sign in, please</body></html>\n"


def shards(folder, numbers, total, suffix="jsonl"):
    rows = {n: [{"text": f"{n}/{total}", "input_ids": [n + 1]}] for n in numbers}
    return [save(folder / f"part-{n:05}-of-{total:05}.{suffix}", rows[n]) for n in numbers]


def spellings(folder, pattern):
    """A folder, a glob for all that it holds, and that glob as a shell or Python expands it."""
    full = f"{folder}/{pattern}"
    return [folder, full, f"{folder}/**/{pattern}", glob.glob(full), glob.iglob(full)]


@pytest.mark.parametrize("numbers", [[0, 1, 3], [0, 1, 2], [1, 2, 3]])
def test_a_missing_shard(tmp_path, build, numbers):
    shards(tmp_path, numbers, 4)
    save(tmp_path / "other.csv", ["other"])
    [missing] = {0, 1, 2, 3} - {*numbers}
    for source in spellings(tmp_path, "*.jsonl") + spellings(tmp_path, "part-*"):
        assert f"missing, 1 of 4: part-0000{missing}-of-00004.jsonl" in build.error(source)


def test_a_glob_that_picks_shards_needs_only_those(tmp_path, build):
    paths = shards(tmp_path, [0, 1, 2, 10, 12], 20)
    for source in (tmp_path / "*-0000*-of*", tmp_path / "*-0000[0-2]-*", paths[:3]):
        assert build.texts(source) == ["0/20", "1/20", "2/20"]
    assert "1 of 20: part-00003" in build.error(tmp_path / "*-0000[0-3]-*")
    assert "1 of 20: part-00011" in build.error(tmp_path / "*-0001*-of*")


def test_two_sets_of_shards(tmp_path, build):
    shards(tmp_path, [0], 1)
    shards(tmp_path, [0, 1], 2)
    for source in spellings(tmp_path, "*.jsonl"):
        assert "two different sets" in build.error(source)
    assert build.texts(glob.glob(f"{tmp_path}/*2.jsonl")) == ["0/2", "1/2"]
    assert len(build([tmp_path / "*1.jsonl", tmp_path / "*2.jsonl"])) == 3


def test_a_delta_table_under_an_expanded_glob(tmp_path, build):
    def log(*names, **more):
        actions = (json.dumps({"add": {"path": f"{name}.parquet", **more}}) for name in names)
        save(tmp_path / f"_delta_log/{0:020}.json", "\n".join(actions))

    for name in "ab":
        save(tmp_path / f"{name}.parquet", [name])
    log("b")
    for source in spellings(tmp_path, "*.parquet"):
        assert build.texts(source) == ["b"]
    log("a", "b", "c")
    for source in spellings(tmp_path, "*.parquet"):
        assert "lacks c.parquet" in build.error(source)
    assert build.texts(tmp_path / "[ab].parquet") == ["a", "b"]
    log("a", "b", deletionVector={"cardinality": 1})
    for source in spellings(tmp_path, "*.parquet"):
        assert "deletes single rows" in build.error(source)
    (tmp_path / "a.parquet").unlink()
    log("b", deletionVector={"cardinality": 1})
    assert "deletes single rows" in build.error(glob.glob(f"{tmp_path}/*.parquet"))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("part-00002-of-00003.jsonl", "missing, 1 of 3"),
        ("part-00000-of-00001.jsonl", "two different sets"),
        ("part-00000-of-00003.jsonl.gz", "named like copies"),
        ("b.jsonl.lz4", "named like data"),
    ],
)
def test_a_bucket_gets_the_same_checks(tmp_path, build, name, cause):
    fs, root = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    fs.pipe({f"{root}/part-00000-of-00003.jsonl": encoded("jsonl", ["a"]), f"{root}/{name}": b"{}"})
    try:
        for source in (root, f"{root}/*.jsonl*", f"{root}/**/*"):
            assert cause in build.error(f"memory://{source}")
        assert build.texts(f"memory://{root}/*00000-of-00003.jsonl") == ["a"]
    finally:
        fs.rm(root, recursive=True)


def test_every_command_checks_a_glob(tmp_path):
    paths, out = shards(tmp_path, [0, 2], 3, "parquet"), tmp_path / "out"
    for source in (tmp_path / "*.parquet", paths):
        with pytest.raises(TokenmillError, match="part-00001"):
            tokenmill.Stream(source, tokenizer="bytes")
        with pytest.raises(TokenmillError, match="part-00001"):
            tokenmill.train_tokenizer(source, out)
        with pytest.raises(TokenmillError, match="part-00001"):
            tokenmill.import_tokens(source, out, format="parquet")


def test_a_card_holds_files_out_of_any_glob(tmp_path, build):
    paths = [save(tmp_path / f"{name}.jsonl", [name]) for name in "abc"]
    save(tmp_path / "README.md", card({"x": {"train": "[ac].*", "held": "b.*"}}))
    for source in spellings(tmp_path, "*.jsonl"):
        assert build.splits(source) == {"train": ["a", "c"], "held": ["b"]}
    assert build.splits(paths[:2]) == {"train": ["a"], "held": ["b"]}


@pytest.mark.filterwarnings("ignore:.* has no file of these splits")
def test_a_copy_that_lacks_its_training_files_does_not_train_on_the_rest(tmp_path, build):
    save(tmp_path / "b.jsonl", ["b"])
    save(tmp_path / "README.md", card({"x": {"train": "a.*", "test": "b.*"}}))
    assert "lists a train split" in build.error(tmp_path)
    assert build.splits(tmp_path, split="test") == {"test": ["b"]}


@pytest.mark.parametrize(
    "template", ["x-0000{}-of-00002.jsonl", "x-0000{}-of-00002.txt", "part-{}.txt", "{}a.csv"]
)
def test_an_empty_data_file(tmp_path, build, template):
    save(tmp_path / template.format(0), "a" if "txt" in template else ["a"])
    empty = save(tmp_path / template.format(1), "")
    for source in spellings(tmp_path, "*"):
        assert f"{empty} is empty" in build.error(source, on_error="skip")


def test_an_empty_partition_of_a_finished_job_and_an_empty_document(tmp_path, build):
    files = {"part-0.jsonl": "", "part-1.jsonl": ["a"], "_SUCCESS": "", "1.txt": "", "2.txt": "b"}
    for name, content in files.items():
        save(tmp_path / name, content)
    assert build.texts(tmp_path) == build.texts(tmp_path / "*.*") == ["b", "a"]


@pytest.mark.parametrize(
    "name", ["e.jsonl.lz4", "part-0.b.jsonl.br", "sub/e.parquet.part", "e.avro", "e.7z", "part-1"]
)
def test_data_that_cannot_be_read(tmp_path, build, name):
    members = {"part-0.jsonl": encoded("jsonl", ["a"]), name: b"\x04\x22\x4d\x18"}
    for path, data in members.items():
        save(tmp_path / "data" / path, data)
    for source in (tmp_path / "data", tmp_path / "data/*", save(tmp_path / "a.tar", tar(members))):
        assert f"{name} is named like data" in build.error(source)
    assert build.texts(tmp_path / "data/*.jsonl") == ["a"]


def test_what_follows_a_file_is_passed_over_but_not_the_bulk_of_a_folder(tmp_path, build):
    save(tmp_path / "a.jsonl", ["a"])
    for name in ("a.jsonl.lz4", "a.jsonl.offsets", "b.jsonl.bak", "run.log"):
        save(tmp_path / name, "x")
    assert build.texts(tmp_path) == ["a"]
    save(tmp_path / "AA/wiki_00", "text " * 300_000)
    assert "passed over, such as AA/wiki_00" in build.error(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ["a.jsonl", "a.jsonl.gz"],
        ["a.jsonl", "a.parquet"],
        ["a.csv.zst", "a.jsonl.gz"],
        ["jsonl/a.jsonl", "parquet/a.parquet"],
        ["a.zip", "a/b.jsonl"],
        ["train.jsonl", "data/train-00000-of-00001.parquet"],
        ["a.jsonl", "a-00000-of-00001.parquet"],
    ],
)
def test_copies_in_two_forms(tmp_path, build, names):
    paths = [save(tmp_path / "data" / name, ["a"]) for name in names]
    archive = tar({name: path.read_bytes() for name, path in zip(names, paths, strict=True)})
    for source in (
        tmp_path / "data",
        tmp_path / "data/*",
        paths,
        save(tmp_path / "x.tar", archive),
    ):
        assert "named like copies" in build.error(source)
    one_each = [f"{tmp_path}/data/**/*.{name.rpartition('.')[2]}" for name in names]
    assert build.texts(one_each[0]) == ["a"]
    assert build.texts(one_each) == ["a", "a"]


@pytest.mark.parametrize(
    "page",
    [LOGIN, b'<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>', b"404: Not Found"],
)
def test_a_page_in_place_of_the_data(tmp_path, build, page):
    for name in ("corpus.txt", "corpus.jsonl", "corpus.csv", "corpus.txt.gz"):
        path = save(tmp_path / name, COMPRESSORS["gz"](page) if "gz" in name else page)
        for documents in ("file", "line"):
            assert "it is a web page" in build.error(path, documents=documents, on_error="skip")
    assert build.texts(tmp_path / "corpus.txt", format="text") == [page.decode()]
    assert build.texts(save(tmp_path / "a.html", page)) == [page.decode()]
    assert build.texts(save(tmp_path / "a.txt", b"Write " + page)) == ["Write " + page.decode()]


@pytest.mark.parametrize("suffix", ["tar", "zip"])
@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("b.jsonl", b"", "is empty"),
        ("b.txt", LOGIN, "it is a web page"),
        ("b.txt", bytes(5000), "NUL bytes"),
    ],
    ids=["empty", "page", "zeros"],
)
def test_a_failed_download_in_an_archive(tmp_path, build, suffix, name, data, cause):
    folder = save(tmp_path / "data" / name, data).parent
    save(folder / "a.jsonl", ["a"])
    for source in (folder, shutil.make_archive(tmp_path / "x", suffix, folder)):
        message = build.error(source, on_error="skip")
        assert name in message and cause in message


def test_what_only_looks_like_a_failed_download_in_an_archive(tmp_path, build):
    job = {"a/part-0.jsonl": b"", "a/_SUCCESS": b"", "1.txt": b"", "2.txt": b"b"}
    assert build.texts(save(tmp_path / "job.tar", tar(job))) == ["b"]
    captions = {f"{n}.txt": b"404 Not Found" if n == 0 else b"a" for n in range(100)}
    assert len(build(save(tmp_path / "captions.tar", tar(captions)))) == 100
    page = save(tmp_path / "page.tar", tar({"a.txt": LOGIN}))
    assert build.texts(page, format="text") == [LOGIN.decode()]


def test_an_import_refuses_the_same_ids_in_two_forms(tmp_path):
    ids = np.array([1, 9], np.uint16)
    np.save(save(tmp_path / "ids/a.bin", ids.tobytes()).with_suffix(".npy"), ids)
    options = {"format": "raw", "dtype": "uint16", "eos_id": 9, "progress": False}
    with pytest.raises(TokenmillError, match="named like copies"):
        tokenmill.import_tokens(tmp_path / "ids", tmp_path / "out", **options)
    assert len(tokenmill.import_tokens(tmp_path / "ids/*.npy", tmp_path / "out", **options)) == 1


def test_an_import_refuses_a_page_and_an_empty_shard(tmp_path):
    options = {"format": "raw", "dtype": "uint16", "eos_id": 9, "progress": False}
    page = save(tmp_path / "page/train.bin", LOGIN.ljust(2048))
    with pytest.raises(TokenmillError, match="it is a web page"):
        tokenmill.import_tokens(page, tmp_path / "out", **options)
    save(tmp_path / "ids/train_0.bin", np.array([1, 9], np.uint16).tobytes())
    save(tmp_path / "ids/train_1.bin", b"")
    with pytest.raises(TokenmillError, match=r"train_1\.bin is empty"):
        tokenmill.import_tokens(tmp_path / "ids", tmp_path / "out", **options)


@pytest.fixture(scope="module")
def publish(tmp_path_factory):
    """Puts files whose one document is their own name on a loopback Hub, and gives the URL."""
    with serve_hub(tmp_path_factory.mktemp("hub")) as server:

        def commit(repository, *names):
            server.commit(repository, {n: encoded(n.partition(".")[2], [n]) for n in names})
            return f"hf://datasets/{repository}"

        yield commit


@pytest.mark.parametrize(
    ("repository", "names", "cause"),
    [
        ("me/gap", ["data/train-00000-of-00003.jsonl", "data/train-00002-of-00003.jsonl"], "1 of"),
        ("me/two", ["data/train-00000-of-00001.jsonl", "data/train-00000-of-00002.jsonl"], "sets"),
        ("me/twins", ["a.jsonl", "a.jsonl.gz"], "copies"),
        ("me/mixed", ["train/a.jsonl", "train/test.jsonl"], "split is unclear"),
    ],
)
def test_a_hub_dataset_gets_the_same_checks(build, publish, repository, names, cause):
    url = publish(repository, *names)
    assert cause in build.error(url) and cause in build.error(f"{url}/**/*.jsonl*")


@pytest.mark.filterwarnings("ignore:.* split of its own")
def test_a_hub_dataset_with_no_card_keeps_the_files_that_name_no_split(build, publish):
    cache = build(publish("me/plain", "a.jsonl", "b.jsonl", "validation.jsonl"))
    assert texts_of(cache) == ["a.jsonl", "b.jsonl"] and "validation" in cache.splits
