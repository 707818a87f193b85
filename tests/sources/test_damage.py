"""Damaged, mislabelled and oversized input: a quick error that names the file."""

import struct
import subprocess
import sys
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.caches import sentences, snapshot
from support.source_files import (
    COMPRESSORS,
    EVERY_FORMAT,
    WRITERS,
    checked,
    encoded,
    parquet,
    read_values,
    save,
    tar,
)

import tokenmill
from tokenmill import TokenmillError
from tokenmill.prepare.sources.content import zstd
from tokenmill.prepare.sources.listing import list_sources
from tokenmill.prepare.sources.records import BadRecord, ReadOptions
from tokenmill.prepare.sources.units import cut_into_units

pytestmark = pytest.mark.filterwarnings("ignore:Bad records left out", "ignore:Data files with")

TEXTS = sentences(20)
# Where a file may end after any record, a cut cannot always be noticed.
OPEN_ENDED = ("jsonl", "csv", "tsv", "tfrecord")
# The others store text with no checksum.
CHECKSUMMED = [s for s in EVERY_FORMAT if s.endswith(("gz", "bz2", "xz", "tfrecord", "_record"))]
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_every_frame_is_read_and_a_damaged_one_is_an_error(tmp_path, build, compression):
    data = encoded("jsonl", TEXTS)
    pieces = (data[:1], b"", data[1:500], data[500:])
    frames = [COMPRESSORS[compression](piece) for piece in pieces]
    path = save(tmp_path / f"a.jsonl.{compression}", b"".join(frames) + bytes(8))
    assert build.texts(path) == TEXTS
    save(path, b"".join(frames[:3]) + b"?" + frames[3][1:])
    assert path.name in build.error(path, on_error="skip")


def test_zstd_with_a_long_window_and_skippable_frames(tmp_path, build):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    data = packer.compress(encoded("jsonl", TEXTS)) + packer.flush()
    with pytest.raises(zstd.ZstdError):
        zstd.decompress(data)
    skippable = struct.pack("<II", 0x184D2A50, 4) + b"size"
    assert build.texts(save(tmp_path / "a.jsonl.zst", skippable + data)) == TEXTS


@pytest.mark.parametrize("suffix", [s for s in EVERY_FORMAT if s not in OPEN_ENDED[:3]])
def test_a_truncated_file_is_an_error_even_when_skipping(tmp_path, build, suffix):
    data = encoded(suffix, TEXTS).rstrip(b"\0")
    path = save(tmp_path / f"a.{suffix}", data[: len(data) * 2 // 3])
    message = build.error(path, on_error="skip")
    assert path.name in message and "truncated" in message


@pytest.mark.parametrize("suffix", ["arrow", "tar", "jsonl.gz", "parquet", "array_record", "zip"])
def test_a_file_cut_between_records_or_before_its_first_byte(tmp_path, build, suffix):
    whole = encoded(suffix, TEXTS)
    save(tmp_path / "good.jsonl", TEXTS)
    for data in (b"", whole[:1024] if suffix == "tar" else whole[:-8]):
        if (suffix, bool(data)) != ("array_record", True):  # it ends in padding
            path = save(tmp_path / f"a.{suffix}", data)
            assert path.name in build.error(tmp_path, on_error="skip")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_a_table_that_is_cut_in_its_last_cell_is_not_silent(
    tmp_path, build, recwarn, name, encoding
):
    whole = "text\r\nThe wheel turns.\r\nThe stone grinds.\r\n"
    build.texts(save(tmp_path / name, whole.encode(encoding)), encoding=encoding)
    assert not [each for each in recwarn if each.category is tokenmill.TokenmillWarning]
    with pytest.warns(tokenmill.TokenmillWarning, match=f"{name}, which may mean .* cut off"):
        texts = build.texts(save(tmp_path / name, whole[:-10].encode(encoding)), encoding=encoding)
    assert texts == ["The wheel turns.", "The stone"]


def test_a_bad_tfrecord_checksum(tmp_path, build):
    data = encoded("tfrecord", ["one", "two"]).replace(b"two", b"too")
    message = build.error(save(tmp_path / "a.tfrecord", data), on_error="skip")
    assert "a.tfrecord" in message and "record 2 fails its checksum" in message


def test_a_bad_parquet_checksum(tmp_path, build):
    data = parquet(pa.table({"text": ["two"]}), write_page_checksum=True, compression="none")
    assert "checksum" in build.error(save(tmp_path / "a.parquet", data.replace(b"two", b"too")))


@pytest.mark.parametrize("suffix", [*WRITERS, "txt", "jsonl.gz"])
def test_a_git_lfs_pointer(tmp_path, build, suffix):
    message = build.error(save(tmp_path / f"a.{suffix}", LFS_POINTER), on_error="skip")
    assert f"a.{suffix}" in message and "git lfs pull" in message


@pytest.mark.parametrize(
    ("real", "named", "advice"),
    [
        ("jsonl.gz", "jsonl", "jsonl.gz"),
        ("jsonl.zst", "jsonl.gz", None),
        ("jsonl", "jsonl.zst", None),
        ("parquet", "jsonl", "parquet"),
        ("parquet", "txt", "parquet"),
        ("arrow", "parquet", "arrow"),
        ("zip", "csv", "zip"),
        ("jsonl", "parquet", None),
        ("jsonl", "tfrecord", None),
        ("jsonl", "tar", None),
        ("jsonl", "dat", None),
        ("jsonl.gz", "gz", None),
    ],
)
def test_a_wrong_extension(tmp_path, build, real, named, advice):
    path = save(tmp_path / f"a.{named}", encoded(real, TEXTS))
    message = build.error(path, on_error="skip")
    assert path.name in message and ("format=" in message or "extension" in message)
    assert not advice or f"format='{advice}'" in message
    if "format=" in message and named != "tar":  # there it is the format of the members
        assert build.texts(path, format=real) == TEXTS


@pytest.mark.parametrize("suffix", EVERY_FORMAT)
def test_any_damage_is_an_error_that_names_the_file_or_goes_unnoticed_by_design(tmp_path, suffix):
    whole = encoded(suffix, TEXTS)
    places = st.integers(0, len(whole.rstrip(b"\0")) - 1)

    @given(places, st.none() | st.binary(min_size=1, max_size=8) | st.just(b"\xff" * 7 + b"\x7f"))
    def check(place, patch):
        rest = b"" if patch is None else patch + whole[place + len(patch) :]
        path = save(tmp_path / f"a.{suffix}", whole[:place] + rest)
        try:
            values = read_values(path)
        except TokenmillError as error:
            assert path.name in str(error)
            return
        assert all(value is None or isinstance(value, str | BadRecord) for value in values)
        if patch is None and suffix in OPEN_ENDED:
            assert values[:-1] == TEXTS[: len(values[:-1])] or BadRecord in map(type, values)
        elif (patch is None and place) or suffix in CHECKSUMMED:
            assert values == TEXTS

    check()


def test_a_file_that_changes_while_it_is_read(tmp_path):
    options = ReadOptions()
    path = save(tmp_path / "a.jsonl", TEXTS)
    [unit] = cut_into_units(list_sources(path, options).files, 2**20, options)
    save(path, TEXTS[:5])
    with pytest.raises(TokenmillError, match=r"a\.jsonl: it changed"):
        list(unit.blocks(options))


@pytest.mark.parametrize("suffix", [*WRITERS, "jsonl.gz"])
def test_the_size_limit_can_be_raised_or_skipped(tmp_path, build, suffix):
    texts = ["a", "é" * 1500, "b"]
    path = save(tmp_path / f"a.{suffix}", texts)
    message = build.error(path, max_document_bytes=2000)
    assert path.name in message and " 2: " in message and "max_document_bytes=" in message
    assert build.texts(path, max_document_bytes=2000, on_error="skip") == ["a", "b"]
    assert build.texts(path, max_document_bytes=4000) == texts


def test_an_oversized_paragraph_is_one_bad_record(tmp_path, build):
    path = save(tmp_path / "a.txt", "a\n\n" + "line\n" * 100 + "\nb")
    options = {"documents": "paragraph", "max_document_bytes": 99, "on_error": "skip"}
    assert build.texts(path, **options) == ["a", "b"]
    assert build.manifest["dropped"] == {"bad record": 1}


@pytest.mark.parametrize("template", ["%s\n", "[%s]"])
def test_the_nesting_limit_is_exact_and_can_be_raised(tmp_path, build, template):
    def nested(depth):
        record = '{"text": "' + "[{" * 999 + '", "meta": ' + "[" * depth + "]" * depth + "}"
        return save(tmp_path / "a.json", template % record)

    assert len(build(nested(127))) == 1
    assert "max_depth=" in build.error(nested(128))
    assert len(build(nested(511), max_depth=512)) == 1
    assert "max_depth=" in build.error(nested(1_000_000), max_depth=512)


def test_a_low_nesting_limit_holds_for_ordinary_records(tmp_path, build):
    path = save(tmp_path / "a.jsonl", '{"text": "a", "meta": {"source": {"year": 1}}}')
    assert "max_depth=" in build.error(path, max_depth=2)
    assert build.texts(path, max_depth=3) == ["a"]


def test_archives_nest_only_so_deep(tmp_path, build):
    data = tar({"a.txt": b"deep"})
    for _ in range(4):
        data = tar({"inner.tar": data})
    assert "max_depth=" in build.error(save(tmp_path / "a.tar", data))
    assert build.texts(tmp_path, max_depth=160) == ["deep"]


def test_a_50_megabyte_document(tmp_path, build):
    text = "word, " * (50_000_000 // 6)
    cache = build(save(tmp_path / "a.jsonl", [text]), reference_engine=False)
    assert np.array_equal(cache[0][:-1], np.frombuffer(text.encode(), np.uint8))
    for suffix in ("parquet", "tar"):
        assert read_values(save(tmp_path / f"a.{suffix}", ["a", text])) == ["a", text]


def test_bombs_are_refused_without_being_expanded(tmp_path):
    """Most expand to 256 GiB, and all to more than the memory that the refusal may take."""

    def bomb(name, head, filling=b"a"):
        frame = COMPRESSORS["zst"](filling * 2**22)
        save(tmp_path / f"{name}.zst", COMPRESSORS["zst"](head) + frame * 2**16)

    def tar_header(kind):
        info = tarfile.TarInfo("a.txt")
        info.size, info.type = 2**40, kind
        return info.tobuf(tarfile.GNU_FORMAT)

    bomb("lines.jsonl", b'{"text": "')
    bomb("array.json", b'[{"text": "')
    bomb("line.csv", b"text\n")
    bomb("cell.csv", b'text\n"', b"\n")
    bomb("whole.txt", b"")
    bomb("length.tfrecord", checked(struct.pack("<Q", 2**40)))
    bomb("member.tar", tar_header(tarfile.REGTYPE))
    bomb("name.tar", tar_header(tarfile.GNUTYPE_LONGNAME))
    save(tmp_path / "members.jsonl.gz", COMPRESSORS["gz"](b"a" * 2**24) * 2**7)
    with (
        zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("a.txt", "w") as member,
    ):
        for _ in range(16):
            member.write(b"a" * 2**24)
    save(tmp_path / "a.parquet", parquet(pa.table({"text": ["a" * 2**25]}), compression="zstd"))
    script = """if True:
        import pathlib, re, sys, tokenmill
        for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
            try:
                tokenmill.build(path, sys.argv[1] + "-" + path.name, tokenizer="bytes", workers=1,
                                max_document_bytes=2**22, reference_engine=True)
            except tokenmill.TokenmillError as error:
                print(path.name in str(error), bool(re.search("max_document|too long", str(error))))
        status = pathlib.Path("/proc/self/status")
        print(re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1] if status.exists() else 0)
    """
    output = subprocess.check_output(
        [sys.executable, "-c", script, tmp_path], text=True, timeout=120
    )
    *verdicts, peak_kilobytes = output.splitlines()
    assert verdicts == ["True True"] * 11
    assert int(peak_kilobytes) < 250_000


def test_a_value_that_is_stored_once_is_not_expanded_for_every_row_at_once(tmp_path):
    """Each file holds 1 GB of text in a few kilobytes."""
    value, rows = pa.array(["a" * 2**23]), 128
    repeated = pa.DictionaryArray.from_arrays(pa.array([0] * rows, pa.int32()), value)
    table = pa.table({"text": repeated})
    plain = {"compression": "zstd", "row_group_size": rows, "store_schema": False}
    save(tmp_path / "dictionary.parquet", parquet(table, dictionary_pagesize_limit=2**30, **plain))
    views = value.cast(pa.string_view())
    _, view, data = views.buffers()
    buffers = [None, pa.py_buffer(view.to_pybytes()[:16] * rows), data]
    views = pa.Array.from_buffers(pa.string_view(), rows, buffers)
    for name, column in {"views": views, "dictionary": repeated}.items():
        batch = pa.record_batch({"text": column})
        with pa.ipc.new_stream(tmp_path / f"{name}-2.arrow", batch.schema) as writer:
            writer.write_batch(batch)
    script = """if True:
        import pathlib, re, sys
        from tokenmill.prepare.sources import listing, records, units
        for whole in (False, True):
            options = records.ReadOptions(whole_records=whole)
            files = listing.list_sources(sys.argv[1], options).files
            for unit in units.cut_into_units(files, 1, options):
                print(len(next(unit.blocks(options)).records().values[0]))
        status = pathlib.Path("/proc/self/status")
        print(re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1] if status.exists() else 0)
    """
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], timeout=120)
    *lengths, peak_kilobytes = map(int, output.split())
    assert lengths == [2**23] * 6
    assert peak_kilobytes < 700_000


def test_a_filter_holds_one_copy_of_a_large_field(tmp_path, monkeypatch):
    shared = pa.DictionaryArray.from_arrays([0] * 100, ["\xe9" * 2**19])
    save(tmp_path / "a.parquet", parquet(pa.table({"text": ["a"] * 100, "notes": shared})))
    options = {"tokenizer": "bytes", "clean": ["keep:notes!=b"], "workers": 1}
    tokenmill.build(tmp_path / "a.parquet", tmp_path / "warm", **options)
    tracemalloc.start()
    tokenmill.build(tmp_path / "a.parquet", tmp_path / "in parts", **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6
    monkeypatch.setattr("tokenmill.prepare.sources.values._LARGE_FIELDS", 2**40)
    tokenmill.build(tmp_path / "a.parquet", tmp_path / "at once", **options)
    assert snapshot(tmp_path / "in parts") == snapshot(tmp_path / "at once")
