"""What holds for every format."""

import gzip
import json
import pickle
import struct
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.caches import sentences, texts_of
from support.source_files import (
    EVERY_FORMAT,
    WITH_FIELDS,
    WRITERS,
    Builder,
    arrow,
    encoded,
    parquet,
    save,
)

import tokenmill
from tokenmill.prepare.sources.listing import list_sources
from tokenmill.prepare.sources.records import ReadOptions
from tokenmill.prepare.sources.units import cut_into_units

pytestmark = pytest.mark.filterwarnings("ignore:Bad records left out")

AWKWARD = [
    "a\u2028b\u0085c\0d\x0ce\x1cf",
    "null",
    "NaN",
    "007",
    ' "quoted", with; all\tkinds | of marks \\" \n\nand lines\n',
    '{"text": [1, 2]},',
    "😀" * 3 + "\ufeff",
    "x" * 140_000,
]


@pytest.fixture(scope="module")
def fingerprint(tmp_path_factory):
    return Builder(tmp_path_factory.mktemp("memory"))(AWKWARD + sentences(30)).fingerprint


@pytest.mark.parametrize("suffix", EVERY_FORMAT)
def test_every_format_gives_the_same_documents_and_fingerprint(
    tmp_path, build, fingerprint, suffix
):
    texts = AWKWARD + sentences(30)
    rows = [{"id": n, "text": text, "url": f"u{n}"} for n, text in enumerate(texts)]
    cache = build(save(tmp_path / f"data.{suffix}", rows), reference_engine=False)
    assert texts_of(cache) == texts
    assert cache.fingerprint == fingerprint
    assert (cache.origin(20).file, cache.origin(20).record) == (f"data.{suffix}", 21)


@pytest.mark.parametrize("suffix", WRITERS)
def test_empty_blank_and_null_text_is_counted_and_gives_no_document(tmp_path, build, suffix):
    rows = [{"id": n, "text": text} for n, text in enumerate(["a", "", " \n\t", None, "null"])]
    assert build.texts(save(tmp_path / f"data.{suffix}", rows)) == ["a", "null"]
    assert build.manifest["dropped"] == {"empty": 3}


@pytest.mark.parametrize("suffix", WITH_FIELDS)
def test_a_missing_field_is_answered_with_the_fields_that_are_there(tmp_path, build, suffix):
    path = save(tmp_path / f"data.{suffix}", [{"content": "hello", "url": "u"}])
    for on_error in ("stop", "skip"):
        message = build.error(path, on_error=on_error)
        assert all(part in message for part in (path.name, "'content'", "'url'", "text_field="))
    assert build.texts(path, text_field="content") == ["hello"]


@pytest.mark.parametrize("suffix", [s for s in WITH_FIELDS if s not in ("csv", "tsv")])
@pytest.mark.parametrize("value", [7, [1, 2]])
def test_a_field_that_is_not_a_string_is_refused(tmp_path, build, suffix, value):
    message = build.error(save(tmp_path / f"data.{suffix}", [{"text": value, "body": "b"}]))
    assert "not a string" in message and "'body'" in message


@pytest.mark.parametrize("suffix", WITH_FIELDS)
def test_letter_case_matters_only_when_it_tells_columns_apart(tmp_path, build, suffix):
    assert build.texts(save(tmp_path / f"TRAIN.{suffix.upper()}", [{"Text": "a"}])) == ["a"]
    assert build.texts(save(tmp_path / f"b.{suffix}", [{"Text": "a", "text": "b"}])) == ["b"]
    assert "text_field=" in build.error(
        save(tmp_path / f"c.{suffix}", [{"Text": "a", "TEXT": "b"}])
    )


@pytest.mark.parametrize("suffix", WITH_FIELDS)
def test_a_dotted_field_is_nested_or_has_a_dot_in_its_name(tmp_path, build, suffix):
    flat = save(tmp_path / f"flat.{suffix}", [{"doc.body": "a"}])
    assert build.texts(flat, text_field="doc.body") == ["a"]
    if "record" in suffix:
        rows = [{"doc/body": "b", "doc/n": 1}]
    elif "sv" in suffix:
        return
    else:
        rows = [{"doc": None}, {"doc": {"n": 1, "body": "b"}}, {"doc": {"n": 1, "body": None}}]
    nested = save(tmp_path / f"nested.{suffix}", rows)
    assert build.texts(nested, text_field="doc.body") == ["b"]
    assert "'doc.body'" in build.error(nested, text_field="doc.text")


@pytest.mark.parametrize("suffix", WITH_FIELDS)
def test_ready_made_ids_are_stored_as_they_are_and_checked(tmp_path, build, suffix):
    rows = [[5, 0, 70_000], [9], [], [3, 3]]
    path = save(tmp_path / f"data.{suffix}", [{"n": 1, "input_ids": ids} for ids in rows])
    cache = build(path, ids_field="input_ids", tokenizer=None)
    assert [ids.tolist() for ids in cache] == [ids for ids in rows if ids]
    assert "70000" in build.error(path, ids_field="input_ids")


@pytest.mark.parametrize("ids", [[1.5], [True], ["1"], [None], [[1]], "1 two", [-1], [2**70]])
def test_ids_must_be_whole_numbers_of_the_vocabulary(tmp_path, build, ids):
    rows = [{"ids": [1]}, {"ids": ids}]
    assert "line 2" in build.error(save(tmp_path / "a.jsonl", rows), ids_field="ids")
    assert "record 2" in build.error(rows, ids_field="ids")


def test_crammings_rows_come_back_from_the_loader_unchanged(tmp_path, build):
    rows = np.random.RandomState(0).randint(0, 32_768, (20, 128)).astype(np.int32)
    column = pa.FixedSizeListArray.from_arrays(rows.ravel(), 128)
    save(tmp_path / "data/train-00000-of-00001.parquet", parquet(pa.table({"input_ids": column})))
    cache = build(tmp_path, ids_field="input_ids", tokenizer=None)
    loader = tokenmill.Loader(cache, seq_len=128, global_batch_size=4, shuffle=False)
    assert np.array_equal(np.concatenate([batch["input_ids"] for batch in loader]), rows)


@pytest.mark.parametrize("suffix", WITH_FIELDS)
def test_whole_records_carry_the_other_fields(tmp_path, suffix):
    options = ReadOptions(whole_records=True)
    path = save(tmp_path / f"a.{suffix}", [{"text": "a", "lang": "en"}, {"text": "b", "lang": "é"}])
    [unit] = cut_into_units(list_sources(path, options).files, 2**20, options)
    [block] = pickle.loads(pickle.dumps(unit)).blocks(options)
    records = pickle.loads(pickle.dumps(block)).records()
    assert records.values == ["a", "b"]
    assert records.fields == [{"text": "a", "lang": "en"}, {"text": "b", "lang": "é"}]


@pytest.mark.parametrize("suffix", EVERY_FORMAT)
def test_progress_adds_up_and_digests_follow_the_content(tmp_path, suffix):
    def blocks(texts):
        options = ReadOptions()
        files = list_sources(save(tmp_path / f"a.{suffix}", texts), options).files
        found = [b for unit in cut_into_units(files, 900, options) for b in unit.blocks(options)]
        assert sum(block.consumed for block in found) == files[0].size
        assert sum(block.count for block in found) == len(texts)
        return [block.digest for block in found]

    texts = sentences(40)
    assert blocks(texts) == blocks(texts) != blocks([*texts[:-1], texts[-1][:-1] + "?"])


def test_shards_may_differ_in_their_arrow_types(tmp_path, build):
    columns = [
        pa.array(["a", None], pa.string()),
        pa.array(["b"], pa.large_string()),
        pa.array(["c", None, "c"]).dictionary_encode(),
        pa.array(["d"], pa.string_view()),
        pa.array([b"e"], pa.binary()),
        pa.nulls(2),
        pa.array([], pa.string()),
    ]
    required = pa.schema([pa.field("extra", pa.int8()), pa.field("text", pa.string(), False)])
    tables = [pa.table({"text": column}) for column in columns]
    tables.append(pa.table({"extra": [1], "text": ["f"]}, required))
    for number, table in enumerate(tables):
        save(tmp_path / f"a{number}.parquet", parquet(table))
        save(tmp_path / f"b{number}.arrow", arrow(table))
    assert build.texts(tmp_path) == list("abccdef") * 2


def test_row_groups_become_units_and_keep_their_row_numbers(tmp_path, build):
    texts = sentences(100)
    path = save(tmp_path / "a.parquet", texts)
    options = ReadOptions()
    assert len(cut_into_units(list_sources(path, options).files, 2000, options)) > 4
    cache = build(path, shard_bytes=2000)
    assert texts_of(cache) == texts
    assert [cache.origin(i).record for i in range(100)] == list(range(1, 101))
    save(path, [*texts[:90], "x" * 5000])
    assert "row 91" in build.error(path, shard_bytes=2000, max_document_bytes=4000)


def test_joined_arrow_streams_and_tar_files_are_read_whole(tmp_path, build):
    for suffix in ("arrow", "tar"):
        joined = save(tmp_path / f"a.{suffix}", encoded(suffix, ["a"]) + encoded(suffix, ["b"]))
        assert build.texts(joined) == ["a", "b"]


def _json_texts(data):
    return [json.loads(line)["text"] for line in data.splitlines()]


def _tfrecord_texts(data):
    """The `text` feature, found by its bytes on the wire and not by parsing."""
    while data:
        (length,) = struct.unpack_from("<Q", data)
        rest = data[12 : 12 + length].partition(b"\n\x04text")[2]
        for _ in range(3):  # feature, list of bytes, value: each a tag and a length
            width = next(n for n in range(1, 6) if rest[n] < 128)
            size = sum((byte & 127) << 7 * n for n, byte in enumerate(rest[1 : width + 1]))
            rest = rest[width + 1 :][:size]
        yield rest.decode()
        data = data[16 + length :]


@pytest.mark.parametrize(
    ("name", "count", "reference"),
    [
        ("c4-sample.02.json.gz", 10, lambda p: _json_texts(gzip.decompress(p.read_bytes()))),
        ("c4-train-00000-of-01637.parquet", 200, lambda p: pq.read_table(p)["text"].to_pylist()),
        ("c4-validation.tfrecord-00000-of-00002", 100, lambda p: _tfrecord_texts(p.read_bytes())),
    ],
)
def test_real_c4_files(build, sample, name, count, reference):
    build(sample(name))
    texts = texts_of(tokenmill.open_cache(build.out))
    assert len(texts) == count
    assert texts == list(reference(sample(name)))


def test_json_lines_need_none_of_the_heavy_libraries(tmp_path):
    script = """if True:
        import sys
        from tokenmill.prepare.sources import listing, records, units
        options = records.ReadOptions()
        [unit] = units.cut_into_units(listing.list_sources(sys.argv[1], options).files, 99, options)
        print([block.records().values for block in unit.blocks(options)])
        print({"pyarrow", "fsspec", "datasets", "huggingface_hub"} & set(sys.modules))
    """
    save(tmp_path / "a.jsonl", ["a"])
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert output == "[['a']]\nset()\n"
