"""A cache in place is, to every reader, the cache that a copying import makes."""

import gzip
import json
import pickle
import shutil
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import commands, object_stores
from support.caches import snapshot
from support.token_files import (
    EOS,
    exported,
    flat,
    imported,
    lists,
    put,
    save,
    save_datatrove,
    save_llmc,
    save_megatron,
    save_raw,
    some_documents,
)

import tokenmill
from tokenmill import TokenmillError
from tokenmill.convert import inputs

pytestmark = pytest.mark.filterwarnings("error::tokenmill.TokenmillWarning")
FORMATS = ("megatron", "raw", "llmc", "datatrove")
DOCUMENTS = some_documents()
LONG = [[*range(10 + n, 3000 + 7 * n), EOS] for n in range(20)]  # 7 pages of uint16


def in_place(source, out, format, **options):
    return imported(source, out, format, **{"eos_id": EOS, "in_place": True} | options)


def batches(data):
    loader = tokenmill.Loader(data, seq_len=64, global_batch_size=16, drop_last=False)
    return [{name: array.tolist() for name, array in batch.items()} for batch in loader]


def same_as_a_copy(source, folder, format, **options):
    """Import in both ways, and return the cache in place."""
    before = snapshot(source)
    ours = in_place(source, folder / "in-place", format, **options)
    copy = in_place(source, folder / "copy", format, in_place=False, **options)
    assert ours.splits == copy.splits
    for split in copy.splits:
        one, other = (tokenmill.open_cache(folder / name, split) for name in ("in-place", "copy"))
        assert (one.fingerprint, lists(one)) == (other.fingerprint, lists(other))
        assert one.origin(-1) == other.origin(-1)
    assert not [*folder.glob("in-place/*/*.ds"), *folder.glob("in-place/*/*.mask")]
    assert not (folder / "in-place/.unfinished").exists()
    assert snapshot(source) == before
    return ours


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def token_file(source):
    return next(path for path in source.iterdir() if path.suffix in (".bin", ".ds"))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("wide", "vocab_size"), [(False, None), (True, 5000), (False, 70_000)])
def test_any_width_gives_a_copys_batches(tmp_path, real_blocks, format, wide, vocab_size):
    source = save(format, tmp_path / "in", LONG, wide=wide)
    dtype = ("uint32" if wide else "uint16") if format == "raw" else None
    options = {"vocab_size": vocab_size, "dtype": dtype, "shard_tokens": 25_000}
    cache = same_as_a_copy(source, tmp_path, format, **options)
    assert lists(cache) == LONG
    unchecked = tokenmill.open_cache(tmp_path / "in-place", verify_checksums=False)
    assert batches(cache) == batches(tmp_path / "copy") == batches(unchecked)


@settings(max_examples=15)
@given(
    files=st.lists(st.lists(st.integers(8, 11), max_size=60), min_size=1, max_size=3),
    shard=st.integers(20, 90),
    dtype=st.sampled_from(["<u2", "<u4"]),
    opened=st.booleans(),
)
def test_llmc_documents_span_files(fresh, files, shard, dtype, opened):
    folder, files = fresh(), [[EOS] * opened + [8, 8, EOS, 8], *files]
    for number, tokens in enumerate(files):
        save_llmc(folder / f"in/web_train_{number}.bin", tokens, dtype)
    save_llmc(folder / "in/web_val_0.bin", [EOS, 1, 2], dtype)
    cache = same_as_a_copy(folder / "in", folder, "llmc", shard_tokens=shard)
    assert flat(lists(cache)) == flat(files)[opened:] + [EOS] * opened


@settings(max_examples=15)
@given(
    documents=st.lists(st.lists(st.lists(st.integers(8, 11), max_size=9), max_size=7), max_size=14),
    dtype=st.sampled_from(["u1", "<i2", "<u2", "<i4", "<i8"]),
)
def test_megatron_types_lines_and_empty_documents(fresh, documents, dtype):
    folder, documents = fresh(), [*documents, [[1]]]
    save_megatron(folder / "in/a", documents, dtype)
    save_megatron(folder / "in/more/b", [[[]]], dtype)
    save_megatron(folder / "in/more/c", [[[2, 3]]])
    cache = same_as_a_copy(folder / "in", folder, "megatron", shard_tokens=40, line_ends=True)
    assert lists(cache) == [*filter(None, map(flat, documents)), [2, 3]]


def test_numpy_headers_and_olmo_lists(tmp_path):
    save_raw(tmp_path / "in/a.npy", flat(DOCUMENTS))
    ends = list(accumulate(map(len, DOCUMENTS)))
    rows = "".join(f"{a},{b},id\n" for a, b in zip([0, *ends], ends, strict=False))
    put(tmp_path / "in/a.csv.gz", gzip.compress(rows.encode()))
    np.save(tmp_path / "in/b.npy", np.array(flat(DOCUMENTS), ">u4"))
    np.save(tmp_path / "in/c.npy", np.array([70_000, EOS], "<i8"))  # which widens all the others
    cache = same_as_a_copy(tmp_path / "in", tmp_path, "raw", shard_tokens=100)
    assert lists(cache) == [*DOCUMENTS, *DOCUMENTS, [70_000, EOS]]


def test_loss_masks_stay_in_place_too(tmp_path):
    mask = [n < 200 or n % 3 > 0 for n in range(len(flat(DOCUMENTS)))]
    for name in "ab":
        save_datatrove(tmp_path / f"in/{name}.ds", DOCUMENTS)
    loss = put(tmp_path / "in/b.ds.loss", bytes(mask))
    cache = same_as_a_copy(tmp_path / "in", tmp_path, "datatrove", shard_tokens=100)
    assert flat(cache.loss_mask(n).tolist() for n in range(60)) == [True] * len(mask) + mask
    assert batches(cache) == batches(tmp_path / "copy")
    flip(loss, -1)
    with pytest.raises(TokenmillError, match=r"b\.ds\.loss has changed"):
        batches(tmp_path / "in-place")


@pytest.mark.parametrize("format", FORMATS)
def test_tokens_are_read_once(tmp_path, monkeypatch, real_blocks, format):
    documents, read, counts = LONG * 40, inputs.FileArray.read, []

    def counted(array, start, stop):
        counts.append(len(values := read(array, start, stop)))
        return values

    monkeypatch.setattr(inputs.FileArray, "read", counted)
    in_place(save(format, tmp_path / "in", documents), tmp_path / "out", format)
    tokens = sum(map(len, documents))
    assert tokens < sum(counts) < 1.3 * tokens  # the first few also show how documents are divided
    assert sum(path.stat().st_size for path in tmp_path.glob("out/**/*.*")) < 0.01 * 2 * tokens


DAMAGE = {
    "has changed": lambda path: flip(path, 50_000),
    "bytes and should have": lambda path: path.write_bytes(path.read_bytes()[:-2]),
    "bytes and should": lambda path: path.write_bytes(path.read_bytes() + bytes(2)),
    "is missing": lambda path: path.unlink(),
}


@pytest.mark.parametrize("format", ["megatron", "llmc"])
@pytest.mark.parametrize("problem", DAMAGE)
def test_a_damaged_file_is_an_error_that_names_it(tmp_path, real_blocks, format, problem):
    file, out = token_file(save(format, tmp_path / "in", LONG)), tmp_path / "out"
    in_place(tmp_path / "in", out, format)
    sound = file.read_bytes()
    DAMAGE[problem](file)
    cache = tokenmill.open_cache(out)
    with pytest.raises(TokenmillError, match=f"{file} .*{problem}.*tokenmill relocate") as caught:
        batches(cache)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    with pytest.raises(TokenmillError, match=f"^{file} "):
        tokenmill.copy_cache(out, tmp_path / "copy", progress=False)
    put(tmp_path / "restored", sound).replace(file)
    assert lists(cache) == LONG


def test_a_change_in_the_bytes_that_a_narrower_type_drops_is_found(tmp_path):
    source = save("megatron", tmp_path / "in", DOCUMENTS, wide=True)
    cache = in_place(source, tmp_path / "out", "megatron")
    flip(source / "corpus.bin", 2)
    with pytest.raises(TokenmillError, match=r"corpus\.bin has changed"):
        cache[0]


def test_verify_names_each_changed_file_and_no_other(tmp_path, real_blocks):
    for number in range(3):
        save_llmc(tmp_path / f"in/web_{number}.bin", flat(LONG)[:-5])
    in_place(tmp_path / "in", tmp_path / "out", "llmc")
    flip(tmp_path / "in/web_0.bin", 50_000)
    flip(tmp_path / "in/web_2.bin", 50_000)
    message = commands.run("verify", tmp_path / "out", ok=False).stderr
    assert [f"web_{n}.bin has changed" in message for n in range(3)] == [True, False, True]


def test_attributes_views_unions_copies_and_exports(tmp_path):
    cache = same_as_a_copy(save("llmc", tmp_path / "in", DOCUMENTS), tmp_path, "llmc")
    tokenmill.annotate(cache, {"score": np.arange(30)}, progress=False)
    view = tokenmill.open_cache(tmp_path / "in-place").where("score >= 20")
    assert lists(view) == DOCUMENTS[20:]
    more = in_place(save("llmc", tmp_path / "more", DOCUMENTS[::-1]), tmp_path / "second", "llmc")
    union = tokenmill.open_cache([more, view])
    assert lists(pickle.loads(pickle.dumps(union))) == DOCUMENTS[::-1] + DOCUMENTS[20:]
    exported(view, tmp_path / "best.bin", "raw")
    assert np.fromfile(tmp_path / "best.bin", "<u2").tolist() == flat(DOCUMENTS[20:])

    tokenmill.copy_cache(view, tmp_path / "best", progress=False)
    shutil.rmtree(tmp_path / "in")
    assert lists(tokenmill.open_cache(tmp_path / "best")) == DOCUMENTS[20:]
    assert json.loads((tmp_path / "best/manifest.json").read_text())["version"] == 1


@pytest.mark.parametrize("out", ["caches/web", "data/cache"])
def test_moved_together_the_two_still_open(tmp_path, out):
    source = save("raw", tmp_path / "old/data", DOCUMENTS)
    (tmp_path / "link").symlink_to(tmp_path / "old")
    in_place(source, tmp_path / "link" / out, "raw")
    before = snapshot(tmp_path / "old")
    in_place(source, tmp_path / "old" / out, "raw")
    assert snapshot(tmp_path / "old") == before
    assert not any(str(tmp_path).encode() in data for data in before.values() if data)

    (tmp_path / "deeper").mkdir()
    (tmp_path / "old").rename(tmp_path / "deeper/new")
    (tmp_path / "shortcut").symlink_to(tmp_path / "deeper/new" / out)
    assert lists(tokenmill.open_cache(tmp_path / "shortcut")) == DOCUMENTS


@pytest.mark.parametrize("how", ["relocate", "import"])
def test_the_user_can_say_where_the_files_went(tmp_path, how):
    source, out = save("megatron", tmp_path / "in", DOCUMENTS), tmp_path / "out"
    tokenmill.annotate(in_place(source, out, "megatron"), {"score": np.arange(30)}, progress=False)
    manifest = (out / "manifest.json").read_bytes()
    moved = source.rename(tmp_path / "moved")
    with pytest.raises(TokenmillError, match=r"in/corpus\.bin is missing"):
        lists(tokenmill.open_cache(out))
    if how == "import":
        in_place(moved, out, "megatron")
    else:
        with pytest.raises(TokenmillError, match=f"{tmp_path}/corpus.bin is missing"):
            tokenmill.relocate_tokens(out, tmp_path)
        commands.run("relocate", out, "--to", moved)
    assert lists(tokenmill.open_cache(out).where("score < 3")) == DOCUMENTS[:3]
    assert (out / "manifest.json").read_bytes() == manifest
    assert not (out / ".unfinished").exists()


def test_no_command_touches_the_users_files(tmp_path):
    source, out = save("megatron", tmp_path / "in", DOCUMENTS), tmp_path / "out"
    in_place(source, out, "megatron", shard_tokens=100)
    edited = [*DOCUMENTS[:-1], [*DOCUMENTS[-1][:-2], 1, EOS]]
    before = snapshot(save("megatron", source, edited))
    with pytest.raises(TokenmillError, match=r"corpus\.bin has changed.*overwrite=True"):
        in_place(source, out, "megatron", shard_tokens=100)
    cache = in_place(source, out, "megatron", shard_tokens=100, overwrite=True)
    assert lists(cache) == edited
    with pytest.raises(TokenmillError, match=r"reads .*corpus\.bin in place"):
        exported(cache.select([0]), source / "corpus", "megatron", overwrite=True)

    for name in (out, tmp_path / "plain"):
        in_place(source, name, "megatron", in_place=False, overwrite=True)
    assert snapshot(out) == snapshot(tmp_path / "plain")
    assert snapshot(source) == before


def test_the_cache_may_not_hold_its_own_sources(tmp_path):
    source = save("datatrove", tmp_path / "in", DOCUMENTS)
    in_place(source, tmp_path / "out", "datatrove", in_place=False)
    shard = next(tmp_path.glob("out/train/*.ds"))
    (tmp_path / "link.bin").symlink_to(shard)
    before = snapshot(tmp_path)
    for given_, out, format in [
        (source, source, "datatrove"),
        (shard, tmp_path / "out", "datatrove"),
        (tmp_path / "link.bin", tmp_path / "out", "raw"),
    ]:
        with pytest.raises(TokenmillError, match="lies inside the cache's folder"):
            in_place(given_, out, format, overwrite=True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("format", "options", "name"),
    [
        ("megatron", {"add_eos": True}, "add_eos=True"),
        ("raw", {"pad_id": 0}, "pad_id=0"),
        ("parquet", {}, "in_place=True is only for"),
        ("mistral", {}, "in_place=True is only for"),
    ],
)
def test_what_would_change_tokens_is_refused_by_name(tmp_path, format, options, name):
    with pytest.raises(TokenmillError, match=name):
        in_place(save(format, tmp_path / "in", DOCUMENTS), tmp_path / "out", format, **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("blocks", [3, 12])
def test_an_interruption_changes_no_byte(tmp_path, monkeypatch, blocks):
    source, read, left = save("raw", tmp_path / "in", DOCUMENTS), inputs.FileArray.read, blocks

    def interrupted(array, start, stop):
        nonlocal left
        if (left := left - (stop - start == 23)) < 0:
            raise KeyboardInterrupt
        return read(array, start, stop)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(inputs.FileArray, "read", interrupted)
        in_place(source, tmp_path / "out", "raw", shard_tokens=100)
    with pytest.raises(TokenmillError, match="not finished"):
        tokenmill.open_cache(tmp_path / "out")
    for name in ("out", "straight"):
        in_place(source, tmp_path / name, "raw", shard_tokens=100)
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "straight")


def test_a_job_array_makes_the_same_cache(tmp_path):
    source = save("megatron", tmp_path / "in", DOCUMENTS)
    in_place(source, tmp_path / "straight", "megatron", shard_tokens=100)
    for share in range(2):
        in_place(source, tmp_path / "out", "megatron", shard_tokens=100, share=share, shares=2)
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "straight")


def test_files_and_caches_in_a_bucket(tmp_path, real_blocks):
    source = save("llmc", tmp_path / "in", LONG)
    with object_stores.s3_server("moto", tmp_path) as port:
        client, keys = object_stores.client(port), {"storage_options": object_stores.options(port)}
        client.upload_file(str(source / "corpus.bin"), "corpus", "a/data/corpus.bin")
        expected = batches(in_place(source, tmp_path / "copy", "llmc", in_place=False))
        for files, out in [
            ("s3://corpus/a/data", "s3://corpus/a/cache"),
            ("s3://corpus/a/data", tmp_path / "on-disk"),
            (source, "s3://corpus/of-a-disk"),
        ]:
            in_place(files, out, "llmc", **keys)
            cache = pickle.loads(pickle.dumps(tokenmill.open_cache(out, **keys)))
            assert batches(cache) == expected
        assert not any(b"dummy" in data for data in snapshot(tmp_path / "on-disk").values() if data)

        with pytest.raises(TokenmillError, match="in place, so an export may not replace it"):
            exported(
                tmp_path / "on-disk",
                "s3a://corpus/a/data/corpus.bin",
                "raw",
                overwrite=True,
                **keys,
            )

        for entry in client.list_objects_v2(Bucket="corpus", Prefix="a/")["Contents"]:
            client.copy({"Bucket": "corpus", "Key": entry["Key"]}, "corpus", "b/" + entry["Key"])
            client.delete_object(Bucket="corpus", Key=entry["Key"])
        assert lists(tokenmill.open_cache("s3://corpus/b/a/cache", **keys)) == LONG
        with pytest.raises(TokenmillError, match=r"s3://corpus/a/data/corpus\.bin is missing"):
            lists(tokenmill.open_cache(tmp_path / "on-disk", **keys))
        tokenmill.relocate_tokens(tmp_path / "on-disk", "s3://corpus/b/a/data", **keys)
        assert lists(tokenmill.open_cache(tmp_path / "on-disk", **keys)) == LONG
        with pytest.raises(TokenmillError, match="one disk or in one bucket"):
            in_place(
                [source, "s3://corpus/b/a/data"], tmp_path / "both", "llmc", split="all", **keys
            )
