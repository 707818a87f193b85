import json
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.token_files import (
    EOS,
    FORMATS,
    flat,
    imported,
    lists,
    put,
    save,
    save_megatron,
    save_mistral,
    save_parquet,
    some_documents,
)

from tokenmill import TokenmillError

DOCUMENTS = some_documents(8)
WORDS = [struct.pack("<q", n) for n in (0, -1, 2**31 - 1, 2**40, 2**63 - 1, -(2**63))]


def refused(source, format, match, **options):
    out = source.parent / "out"
    with pytest.raises(TokenmillError, match=match):
        imported(source, out, format, **{"eos_id": EOS} | options)
    assert not out.exists()


@pytest.mark.parametrize("format", FORMATS)
@given(data=st.data())
def test_damage_is_refused_by_name_or_loses_no_token(fresh, real_blocks, format, data):
    source = save(format, fresh() / "in", DOCUMENTS)
    path = data.draw(st.sampled_from(sorted(source.iterdir())))
    old = path.read_bytes()
    at = data.draw(st.integers(0, 40) | st.integers(0, len(old) - 1))
    patch = data.draw(st.none() | st.sampled_from(WORDS) | st.binary(min_size=1, max_size=4))
    path.write_bytes(old[:at] if patch is None else old[:at] + patch + old[at + len(patch) :])
    tracemalloc.start()
    try:
        cache = imported(source, source.parent / "out", format, eos_id=EOS)
    except TokenmillError as error:
        assert path.name in str(error)
    else:  # nothing in these formats can show that an id has changed
        tokens = flat(lists(cache))
        if format == "raw":
            assert tokens == np.fromfile(path, "<u2").tolist()
        else:
            assert patch is not None
            assert len(tokens) == len(flat(DOCUMENTS)) or format == "parquet"
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 2**25


@pytest.mark.parametrize("written", FORMATS)
@pytest.mark.parametrize("claimed", FORMATS)
def test_another_format_is_refused(tmp_path, written, claimed):
    source = save(written, tmp_path / "in", DOCUMENTS)
    readable = {("megatron", "raw"), ("datatrove", "raw"), ("mistral", "parquet")}
    if written == claimed:
        refused(source, claimed, r"holds the id .* 0 to 259", tokenizer="bytes")
        refused(source, claimed, "max_document_tokens=", max_document_tokens=20)
    elif (written, claimed) in readable:
        with pytest.warns(match="Passed over"):
            assert lists(imported(source, tmp_path / "out", claimed, eos_id=EOS)) == DOCUMENTS
    else:
        refused(source, claimed, "format=")


@pytest.mark.parametrize("format", ["megatron", "datatrove", "mistral"])
@pytest.mark.parametrize("which", [0, 1])
def test_a_missing_or_foreign_companion_is_named(tmp_path, format, which):
    source = save(format, tmp_path / "in", DOCUMENTS)
    path = sorted(source.iterdir())[which]
    (save(format, tmp_path / "other", some_documents(8, seed=1)) / path.name).replace(path)
    refused(source, format, f"{path.name}.*do not belong together")
    path.unlink()
    refused(source, format, path.name)


@pytest.mark.parametrize("format", FORMATS)
def test_a_git_lfs_pointer_is_explained(tmp_path, format):
    source = save(format, tmp_path / "in", DOCUMENTS)
    min(source.iterdir()).write_bytes(b"version https://git-lfs.github.com/spec/v1\nsize 10\n")
    refused(source, format, "git lfs pull")


@pytest.mark.parametrize("metadata", [b"", b"gpt2|4\r\n12\r\n12 T"])
def test_half_of_a_wide_datatrove_file_does_not_pass_as_a_narrow_one(tmp_path, metadata):
    path = save("datatrove", tmp_path / "in", DOCUMENTS * 2, wide=True) / "corpus.ds"
    put(path, path.read_bytes()[: path.stat().st_size // 2])
    put(tmp_path / "in/corpus.ds.metadata", metadata)
    refused(path, "datatrove", "corpus.ds with")


@pytest.mark.parametrize(
    ("names", "problem"),
    [
        ([], "lists no files"),
        ([".."], "not beside it"),
        (["a\0b"], "not beside it"),
        (["*.parquet"], "not beside it"),
        (["../outside.parquet"], "not beside it"),
        (["docs-0.parquet", "/a/docs-0.parquet"], "listed twice"),
        ([None], r"files\[0\]\.file_name"),
    ],
)
def test_a_ledger_names_only_files_beside_it(tmp_path, names, problem):
    ledger = save_mistral(tmp_path / "in", [[[1]]])
    save_parquet(tmp_path / "outside.parquet", [[1]])
    ledger.write_text(json.dumps({"files": [{"file_name": n, "num_tokens": 1} for n in names]}))
    refused(ledger, "mistral", problem)


def test_what_is_not_tokens_is_refused(tmp_path):
    refused(put(tmp_path / "ledger.json", b"[" * 100_000), "mistral", "not a sound ledger")
    refused(save_megatron(tmp_path / "labels", [[[1, -100]]], "<i4"), "megatron", "id -100")
    refused(save_parquet(tmp_path / "a.parquet", [[1, None]]), "parquet", "null")
    refused(tmp_path / "a.parquet", "parquet", r"input_ids \(list", ids_field="ids")
    refused(save_parquet(tmp_path / "a.parquet", [None, []]), "parquet", "no tokens")
    refused(put(tmp_path / "a.bin", b""), "raw", "empty")
    refused(put(tmp_path / "a.bin.gz", b"\x1f\x8b\x09\0"), "raw", "Decompress")
    refused(save_parquet(tmp_path / "b.parquet", DOCUMENTS), "raw", "format='parquet'")
    for values in (np.array([1.0]), np.array([{}]), np.asfortranarray([[1, 2], [3, EOS]])):
        np.save(tmp_path / "a.npy", values)
        refused(tmp_path / "a.npy", "raw", "not a stream of whole numbers")
    np.save(tmp_path / "a.npy", np.arange(20))
    refused(put(tmp_path / "a.npy", (tmp_path / "a.npy").read_bytes()[:-8]), "raw", "header needs")


def test_a_broken_link_is_not_passed_over(tmp_path):
    (save("raw", tmp_path / "in", DOCUMENTS) / "more.bin").symlink_to("gone")
    refused(tmp_path / "in", "raw", r"more\.bin.*broken link")


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"eos_id": -1}, "eos_id"),
        ({"eos_id": "<eos>"}, "eos_id"),
        ({"eos_id": 2**31}, "below"),
        ({"eos_id": None, "add_eos": True}, "add_eos=True needs"),
        ({"vocab_size": 5}, "below vocab_size="),
        ({"vocab_size": 260, "tokenizer": "bytes"}, "Leave out vocab_size="),
        ({"eos_id": 999, "tokenizer": "bytes"}, "no id 999"),
        ({"dtype": "uint16"}, "only for format='raw'"),
        ({"split": "test"}, "no split 'test'"),
        ({"shard_tokens": 0}, "shard_tokens"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, options, problem):
    refused(save("megatron", tmp_path / "in", DOCUMENTS), "megatron", problem, **options)
