import errno
import inspect
import os
import signal

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import commands
from support.caches import cache_of, sentences, snapshot
from support.token_files import (
    EOS,
    exported,
    flat,
    imported,
    lists,
    put,
    save,
    save_llmc,
    save_megatron,
    some_documents,
)

import tokenmill
from tokenmill import TokenmillError, TokenmillWarning
from tokenmill.cli.flags import with_flags
from tokenmill.cli.making import export, import_

pytestmark = pytest.mark.filterwarnings("error::tokenmill.TokenmillWarning")
FORMATS = ("megatron", "raw", "llmc", "datatrove", "parquet")
SEVERAL = ("llmc", "datatrove", "parquet")
DOCUMENTS = some_documents()


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    path = tmp_path_factory.mktemp("built")
    tokenmill.build(sentences(40), path, tokenizer="bytes", validation_fraction=0.2, workers=1)
    return path


def names(folder):
    return sorted(name for name, data in snapshot(folder).items() if data is not None)


@pytest.mark.parametrize("format", FORMATS)
def test_every_split_comes_back_with_its_fingerprint(tmp_path, built, format):
    several = {"file_tokens": 1000} if format in SEVERAL else {}
    files = exported(built, f"{tmp_path}/out/", format, **several)
    assert sorted(files) == sorted(tmp_path / "out" / name for name in names(tmp_path / "out"))
    imported(tmp_path / "out", tmp_path / "back", format, tokenizer=tmp_path / "out")
    for split in ("train", "validation"):
        before, after = (tokenmill.open_cache(path, split) for path in (built, tmp_path / "back"))
        assert lists(after) == lists(before)
        assert after.fingerprint == before.fingerprint
    assert sorted(os.listdir(tmp_path)) == ["back", "out"]


@pytest.mark.parametrize("format", FORMATS[:4])
@pytest.mark.parametrize("size", [2**16, 2**17])
def test_the_bytes_are_those_of_the_other_tool(tmp_path, format, size):
    documents = some_documents(largest=size)
    cache = cache_of(tmp_path / "cache", documents, per_shard=7, size=size, eos_id=EOS)
    suffix = ".ds" if format == "datatrove" else ".bin"
    exported(cache, tmp_path / f"ours/corpus{suffix}", format)
    theirs = snapshot(save(format, tmp_path / "theirs", documents, wide=size > 2**16))
    assert {k: v for k, v in snapshot(tmp_path / "ours").items() if "metadata" not in k} == theirs


def test_the_megatron_sample_comes_back_byte_for_byte(tmp_path, sample, real_blocks):
    files = [sample(f"meg-gpt2-openwebtext_text_document.{suffix}") for suffix in ("bin", "idx")]
    cache = imported(files[0].with_suffix(""), tmp_path / "cache", "megatron")
    assert (len(cache), cache.num_tokens) == (1000, 1_361_845)
    copies = exported(cache, tmp_path / "copy", "megatron")
    assert [path.name for path in copies] == ["copy.bin", "copy.idx"]
    assert [path.read_bytes() for path in copies] == [path.read_bytes() for path in files]


def test_megatron_sentences_and_int32_come_back_byte_for_byte(tmp_path):
    documents = [[d[:1], d[1:3], d[3:]] if len(d) > 4 else [d] for d in DOCUMENTS]
    save_megatron(tmp_path / "in/a", documents, "<i4")
    cache = imported(tmp_path / "in", tmp_path / "cache", "megatron", line_ends=True, eos_id=EOS)
    exported(cache, tmp_path / "out/a", "megatron", line_ends=True, dtype="int32")
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "in")


@pytest.mark.parametrize("tokens", [[EOS, 1, EOS, EOS, 2], [1, EOS, 2, EOS, 3], [EOS]])
def test_an_llmc_shard_cut_within_documents_comes_back(tmp_path, tokens):
    source = save_llmc(tmp_path / "a.bin", tokens)
    exported(imported(source, tmp_path / "cache", "llmc", eos_id=EOS), tmp_path / "b.bin", "llmc")
    assert (tmp_path / "b.bin").read_bytes() == source.read_bytes()


def test_llmc_files_are_even_and_start_with_the_end_token(tmp_path):
    cache = cache_of(tmp_path / "cache", [[1, 2, EOS]] * 21, eos_id=EOS)
    files = exported(cache, tmp_path / "out", "llmc", file_tokens=30)
    assert [np.fromfile(f, "<u2", offset=1024).tolist() for f in files] == [[EOS, 1, 2] * 7] * 3


@pytest.mark.parametrize("format", ["raw", "llmc"])
def test_boundaries_are_never_lost_in_silence(tmp_path, format):
    def stream(cache, **options):
        (path,) = exported(cache, tmp_path / "out.bin", format, overwrite=True, **options)
        return np.fromfile(path, "<u2", offset=1024 * (format == "llmc")).tolist()

    bare = cache_of(tmp_path / "bare", [[1, 2], [3, EOS], [4]], size=10)
    for options in ({}, {"add_eos": True}, {"eos_id": EOS}):
        with pytest.raises(TokenmillError, match="add_eos=True"):
            stream(bare, **options)
    with pytest.raises(TokenmillError, match="add_eos=True with eos_id="):
        stream(cache_of(tmp_path / "two", [[1, 2], [3]]))
    assert stream(bare, add_eos=False) == [1, 2, 3, EOS, 4]
    ended = {"raw": [1, 2, EOS, 3, EOS, 4, EOS], "llmc": [EOS, 1, 2, EOS, 3, EOS, 4]}
    assert stream(bare, add_eos=True, eos_id=EOS) == ended[format]
    unnamed = cache_of(tmp_path / "unnamed", [[1, 2, EOS], [3, EOS], [4, EOS]], size=10)
    assert stream(unnamed) == ended[format]
    inner = cache_of(tmp_path / "inner", [[3, 1, EOS, EOS], [EOS, 2, EOS]], eos_id=EOS)
    with pytest.raises(TokenmillError, match=r"inside documents \(2 in all\).*add_eos=False"):
        stream(inner)
    assert not list(tmp_path.glob(".tokenmill*"))
    assert sorted(stream(inner, add_eos=False)) == [1, 2, 3, *[EOS] * 4]


@pytest.mark.parametrize("packing", ["concat", "best_fit", "split"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_packed_rows_are_the_loaders(tmp_path, monkeypatch, real_blocks, packing, shuffle):
    cache = cache_of(tmp_path / "cache", DOCUMENTS, eos_id=EOS)
    settings = {"seq_len": 16, "packing": packing, "shuffle": shuffle, "seed": 3}
    rows = list(tokenmill.Loader(cache, global_batch_size=1, **settings))
    monkeypatch.setenv("RANK", "1")  # an export from within a job still gets every row
    monkeypatch.setenv("WORLD_SIZE", "2")
    exported(cache, tmp_path / "out", "parquet", file_tokens=130, **settings)
    table = pq.read_table(tmp_path / "out/data").to_pydict()
    for name in ("input_ids", "labels", "position_ids"):
        assert table[name] == [row[name][0].tolist() for row in rows]
    real = flat(row[:n] for row, n in zip(table["input_ids"], table["length"], strict=True))
    assert sorted(real) == sorted(flat(DOCUMENTS))


def test_rows_say_what_they_leave_out(tmp_path):
    cache = cache_of(tmp_path / "cache", [[1] * 7, [2] * 3])
    with pytest.warns(TokenmillWarning, match="leaves out 3 tokens"):
        exported(cache, tmp_path / "a.parquet", "parquet", seq_len=4, packing="truncate")
    assert lists(imported(tmp_path / "a.parquet", tmp_path / "back", "parquet")) == [
        [1] * 4,
        [2] * 3,
    ]


@pytest.mark.parametrize("out", ["folder", "one.ds"])
def test_datatroves_metadata_names_a_tokenizer_that_nanotron_can_load(tmp_path, built, out):
    from transformers import AutoTokenizer

    cache = tokenmill.open_cache(built)
    *_, metadata = exported(cache, tmp_path / out, "datatrove")
    name, width = metadata.read_text().splitlines()[0].split("|")
    assert (len(AutoTokenizer.from_pretrained(name).get_vocab()), width) == (cache.vocab_size, "2")
    exported(cache, tmp_path / out, "datatrove", tokenizer_name="org/model", overwrite=True)
    assert metadata.read_text().startswith("org/model|2\n")


def test_a_file_takes_one_split_and_says_so(tmp_path, built):
    with pytest.warns(TokenmillWarning, match="not validation"):
        exported(built, tmp_path / "train.bin", "raw")
    exported(built, tmp_path / "val.npy", "raw", split="validation")
    assert names(tmp_path) == ["train.bin", "val.npy"]
    held_out = flat(lists(tokenmill.open_cache(built, "validation")))
    assert np.fromfile(tmp_path / "val.npy", "<u2").tolist() == held_out


@pytest.mark.parametrize("format", FORMATS)
def test_only_overwrite_replaces_and_only_an_exports_files(tmp_path, built, format):
    out, clean = tmp_path / "out", tmp_path / "clean"
    name = {"tokenizer_name": "mine"} if format == "datatrove" else {}  # or it is the folder's
    for folder in (out, clean):
        put(folder / "data/notes.txt", b"mine")
    exported(built, out, format, **({"file_tokens": 500} if format in SEVERAL else {}))
    before = snapshot(out)
    with pytest.raises(TokenmillError, match=r"already there.*overwrite=True"):
        exported(built, out, format)
    assert snapshot(out) == before
    exported(built, out, format, overwrite=True, **name)
    exported(built, clean, format, **name)
    assert snapshot(out) == snapshot(clean)
    assert (out / "data/notes.txt").read_bytes() == b"mine"


def test_splits_may_share_a_folder_but_not_with_another_tokenizer(tmp_path, built):
    exported(built, tmp_path, "raw", split="train")
    exported(built, tmp_path, "raw", split="validation")
    (tmp_path / "val.bin").unlink()
    put(tmp_path / "tokenizer/tokenizer.json", b"{}")
    with pytest.raises(TokenmillError, match=r"tokenizer\.json is already there"):
        exported(built, tmp_path, "raw", split="validation")


@pytest.mark.parametrize("format", FORMATS)
def test_a_full_disk_leaves_what_was_there(tmp_path, built, monkeypatch, format):
    exported(built, f"{tmp_path}/old/", format)
    before = snapshot(tmp_path)
    for name in ("old", "new"):
        room = iter(range(3))

        def fsync(_, room=room):
            if next(room, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(os, "fsync", fsync)
        with pytest.raises(TokenmillError, match="No space left"):
            exported(built, f"{tmp_path}/{name}/", format, overwrite=True)
        assert snapshot(tmp_path) == before


@pytest.mark.parametrize("out", ["", "exported", "train/part.bin"])
def test_nothing_is_exported_into_a_cache(tmp_path, built, out):
    cache_of(tmp_path, DOCUMENTS, eos_id=EOS)
    before = snapshot(tmp_path)
    with pytest.raises(TokenmillError, match="lies inside, the cache"):
        exported(built, tmp_path / out, "raw", overwrite=True)
    assert snapshot(tmp_path) == before


def test_a_flipped_byte_is_not_exported(tmp_path):
    cache_of(tmp_path / "cache", DOCUMENTS, eos_id=EOS)
    shard = next(tmp_path.glob("cache/train/*.ds"))
    shard.write_bytes(bytes([shard.read_bytes()[0] ^ 1]) + shard.read_bytes()[1:])
    with pytest.raises(TokenmillError, match=shard.name):
        exported(tmp_path / "cache", tmp_path / "out", "raw")
    assert os.listdir(tmp_path) == ["cache"]


def test_a_killed_command_leaves_nothing_that_looks_finished(tmp_path):
    cache_of(tmp_path / "cache", some_documents(600), eos_id=EOS)
    words = "export", tmp_path / "cache", "--format=llmc", "--out", tmp_path / "out"
    process = commands.start(*words, "--file-tokens=1")
    commands.wait_until(lambda: next(tmp_path.glob(".tokenmill-*/*.bin"), None), process)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    assert not (tmp_path / "out").exists()
    assert commands.run(*words).stdout == f"{tmp_path}/out/train_00000.bin\n"
    assert sorted(os.listdir(tmp_path)) == ["cache", "out"]


@pytest.mark.parametrize(
    ("format", "options", "problem"),
    [
        ("mistral", {}, "must be one of"),
        ("raw", {"dtype": "uint16"}, "do not fit in uint16"),
        ("llmc", {"dtype": "int64"}, "must be one of uint16, uint32"),
        ("raw", {"seq_len": 8}, "format='parquet'"),
        ("parquet", {"packing": "best_fit"}, "seq_len="),
        ("parquet", {"seq_len": 0}, "seq_len"),
        ("raw", {"file_tokens": 5}, "file_tokens="),
        ("raw", {"eos_id": 1}, "end token is 9"),
        ("megatron", {"line_ends": True}, "made with line_ends=True"),
        ("raw", {"tokenizer_name": "gpt2"}, "is only for"),
        ("datatrove", {"tokenizer_name": "a|b"}, "must be one line"),
        ("raw", {"split": "test"}, "no split 'test'"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, format, options, problem):
    cache = cache_of(tmp_path / "cache", DOCUMENTS, size=2**17, eos_id=EOS)
    with pytest.raises(TokenmillError, match=problem):
        exported(cache, tmp_path / "out", format, **options)
    assert os.listdir(tmp_path) == ["cache"]


@pytest.mark.parametrize(
    ("command", "function"), [(import_, tokenmill.import_tokens), (export, tokenmill.export_tokens)]
)
def test_each_flag_is_a_keyword_with_the_same_default(command, function):
    flags, keywords = (inspect.signature(f).parameters for f in (with_flags(command), function))
    assert {n: p.default for n, p in flags.items()} == {n: p.default for n, p in keywords.items()}
