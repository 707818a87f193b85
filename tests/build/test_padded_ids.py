"""Ready-made ids with an `attention_mask`: the padding is neither stored nor scored."""

import json

import numpy as np
import pyarrow as pa
import pytest
from support.source_files import Builder, parquet, save
from support.streams import loader_of

import tokenmill
from tokenmill import TokenmillError

ROWS = [
    {"input_ids": [5, 6, 0, 0], "attention_mask": [1, 1, 0, 0]},
    {"input_ids": [99, 7, 0, 8], "attention_mask": [0, 1, 1, 1]},
    {"input_ids": [0, 0, 0, 0], "attention_mask": [0, 0, 0, 0]},
    {"input_ids": [1, 2, 3, 0], "attention_mask": [1, 1, 1, 1]},
    {"input_ids": [4], "attention_mask": [1]},
    {"input_ids": [9, 0], "attention_mask": None},
]
DOCUMENTS = [[5, 6], [7, 0, 8], [1, 2, 3, 0], [4], [9, 0]]
DROPPED = {"empty": 1, "padding tokens": 7}


@pytest.fixture(params=["build", "import"])
def from_parquet(request, tmp_path):
    def make(rows, ids_field="input_ids"):
        source = save(tmp_path / "a.parquet", parquet(rows, row_group_size=4))
        options = {"ids_field": ids_field, "progress": False, "overwrite": True}
        if request.param == "import":
            return tokenmill.import_tokens(source, tmp_path / "out", format="parquet", **options)
        return tokenmill.build(source, tmp_path / "out", workers=1, **options)

    return make


def lists(cache):
    return [document.tolist() for document in cache]


@pytest.mark.parametrize(
    "kind", ["jsonl", "json", "parquet", "arrow", "tfrecord", "dicts", "table"]
)
@pytest.mark.parametrize("tokenizer", [None, "bytes"])
def test_every_format(tmp_path, kind, tokenizer):
    build, in_memory = Builder(tmp_path), {"dicts": ROWS, "table": pa.Table.from_pylist(ROWS)}
    source = in_memory[kind] if kind in in_memory else save(tmp_path / f"a.{kind}", ROWS)
    cache = build(source, ids_field="input_ids", tokenizer=tokenizer, add_eos=bool(tokenizer))
    assert lists(cache) == [ids + [256] * bool(tokenizer) for ids in DOCUMENTS]
    assert build.manifest["dropped"] == DROPPED
    assert tokenizer or cache.vocab_size == 10


@pytest.mark.parametrize("kind", [pa.int8(), pa.bool_(), pa.float32()])
def test_masks_of_any_type_are_applied_and_counted(from_parquet, tmp_path, kind):
    table = pa.Table.from_pylist(ROWS)
    table = table.set_column(1, "attention_mask", table["attention_mask"].cast(pa.list_(kind)))
    cache = from_parquet(table)
    assert lists(cache) == DOCUMENTS
    assert cache.origin(2).record == 4
    assert json.loads((tmp_path / "out/manifest.json").read_text())["dropped"] == DROPPED


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("spell", [str, lambda values: " ".join(map(str, values))])
def test_masks_and_labels_that_are_spelled_as_text(tmp_path, suffix, spell):
    row = {"input_ids": [5, 6, 7, 0], "attention_mask": [1, 1, 1, 0], "labels": [-100, 6, 7, -100]}
    rows = [{name: spell(values) for name, values in row.items()}]
    rows.append({"input_ids": spell([8, 0]), "attention_mask": "", "labels": ""})
    source = save(tmp_path / f"a.{suffix}", rows)
    cache = tokenmill.build(source, tmp_path / "cache", ids_field="input_ids", workers=1)
    assert lists(cache) == [[5, 6, 7], [8, 0]]
    assert cache.loss_mask(0).tolist() == [False, True, True]


def test_each_field_has_its_own_mask(from_parquet):
    row = ROWS[0] | {"labels": [1, 2, 3, 4], "decoder_input_ids": [7, 8, 9]}
    assert lists(from_parquet([row], "labels")) == [[1, 2, 3, 4]]
    assert lists(from_parquet([row], "decoder_input_ids")) == [[7, 8, 9]]
    row["decoder_attention_mask"] = [0, 1, 1]
    assert lists(from_parquet([row], "decoder_input_ids")) == [[8, 9]]
    assert lists(from_parquet([{"ids": [3, 0], "attention_mask": [1, 0]}], "ids")) == [[3]]


@pytest.mark.parametrize("mask", [[1, 0], [1, 1, 0, 0], [0, 0, -1e9], [1, None, 0], "110"])
def test_a_mask_that_does_not_fit_is_refused(from_parquet, mask):
    with pytest.raises(TokenmillError, match=r"a\.parquet.*attention_mask"):
        from_parquet([{"input_ids": [1, 2, 0], "attention_mask": mask}])


def test_another_mask_is_another_source(from_parquet):
    assert lists(from_parquet(ROWS[:1])) == [[5, 6]]
    assert lists(from_parquet([ROWS[0] | {"attention_mask": [1, 0, 0, 0]}])) == [[5]]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_nested_ids(tmp_path, suffix):
    source = save(tmp_path / f"a.{suffix}", [{"encoded": row} for row in ROWS])
    assert lists(Builder(tmp_path)(source, ids_field="encoded.input_ids")) == DOCUMENTS


def test_padding_decides_no_documents_side(tmp_path):
    def held_out(padding):
        rows = [
            {"input_ids": [i, *padding], "attention_mask": [1, *padding]} for i in range(65, 99)
        ]
        return Builder(tmp_path).splits(rows, ids_field="input_ids", validation_fraction=0.5)

    assert held_out([]) == held_out([0, 0])


def test_an_import_in_many_shards(tmp_path):
    source = save(tmp_path / "a.parquet", parquet(ROWS * 9, row_group_size=20))
    out, options = tmp_path / "out", {"shard_tokens": 5, "workers": 2, "progress": False}
    assert lists(tokenmill.import_tokens(source, out, format="parquet", **options)) == DOCUMENTS * 9
    assert json.loads((out / "manifest.json").read_text())["dropped"]["padding tokens"] == 63


def test_a_cache_that_holds_its_padding_is_not_reused(tmp_path, monkeypatch):
    def build(**options):
        return tokenmill.build(source, tmp_path / "out", ids_field="input_ids", **options)

    source = save(tmp_path / "a.jsonl", ROWS[:1])
    with monkeypatch.context() as patch:  # as the first release read it
        patch.setattr("tokenmill.prepare.sources.values.mask_name", lambda *_: None)
        assert lists(build(workers=1)) == [[5, 6, 0, 0]]
    with pytest.raises(TokenmillError, match="padding was not set"):
        build()
    assert lists(build(overwrite=True)) == [[5, 6]]


def test_a_stream(tmp_path):
    stream = tokenmill.Stream(
        save(tmp_path / "a.jsonl", ROWS), ids_field="input_ids", vocab_size=10
    )
    (batch,) = loader_of(stream, seq_len=12, global_batch_size=1, shuffle=False)
    assert np.array_equal(batch["input_ids"].ravel(), np.concatenate(DOCUMENTS))
    assert stream.dropped == DROPPED
