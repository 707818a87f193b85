"""Ready-made ids with padding, loss masks and packed rows, in a build and in an import."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.commands import run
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
    def make(rows, ids_field="input_ids", **more):
        source = save(tmp_path / "a.parquet", parquet(rows, row_group_size=4))
        options = {"ids_field": ids_field, "progress": False, "overwrite": True, **more}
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


def test_a_stream(tmp_path):
    stream = tokenmill.Stream(
        save(tmp_path / "a.jsonl", ROWS), ids_field="input_ids", vocab_size=10
    )
    (batch,) = loader_of(stream, seq_len=12, global_batch_size=1, shuffle=False)
    assert np.array_equal(batch["input_ids"].ravel(), np.concatenate(DOCUMENTS))
    assert stream.dropped == DROPPED


def masks(cache):
    return [cache.loss_mask(index).astype(int).tolist() for index in range(len(cache))]


IDS = {"input_ids": [5, 6, 7, 8]}


@pytest.mark.parametrize(
    ("beside", "mask"),
    [
        ({"assistant_masks": [0, 0, 1, 1]}, [0, 0, 1, 1]),
        ({"completion_mask": [False, True, True, True]}, [0, 1, 1, 1]),
        ({"labels": [-1, -1, 7, 8]}, [0, 0, 1, 1]),
        ({"labels": [-1, 1, 1, -1]}, [1, 1, 1, 1]),
        ({"loss_mask": [0.0, 1.0, 0.0, 1.0]}, [0, 1, 0, 1]),
        ({"assistant_masks": [1, 0, 1, 1], "completion_mask": [0, 1, 1, 1]}, [0, 0, 1, 1]),
        ({"assistant_masks": [0, 1, 1, 1], "labels": [5, 6, 7, -100]}, [0, 1, 1, 0]),
        ({"assistant_masks": [0, 0, 1, 1], "attention_mask": [0, 1, 1, 1]}, [0, 1, 1]),
        ({"assistant_masks": None, "length": 2, "token_type_ids": [0, 0, 1, 1]}, [1, 1, 1, 1]),
    ],
)
def test_masks_beside_the_ids_say_what_is_scored(from_parquet, beside, mask):
    assert masks(from_parquet([IDS | beside])) == [mask]


@pytest.mark.parametrize(
    "beside",
    [
        {"seq_lengths": [1, 3]},
        {"cu_seqlens": [0, 1, 4]},
        {"position_ids": [0, 0, 1, 2]},
        {"position_ids": [7, 0, 1, 2], "seq_lengths": [1, 3, 0]},
        {"attention_mask": [1, 2, 2, 2]},
        {"document_ids": [4, 9, 9, 9]},
    ],
)
def test_a_packed_row_is_several_documents(from_parquet, beside):
    cache = from_parquet([IDS | beside | {"completion_mask": [1, 0, 1, 1]}] * 5)
    assert (lists(cache), masks(cache)) == ([[5], [6, 7, 8]] * 5, [[1], [0, 1, 1]] * 5)
    assert [cache.origin(index).record for index in range(4)] == [1, 1, 2, 2]


@pytest.mark.parametrize(
    "beside",
    [
        {"assistant_masks": [0, 1]},
        {"loss_weights": [0, 0.5, 1, 1]},
        {"seq_lengths": [2, 3]},
        {"seq_lengths": [5, -1]},
        {"position_ids": [0, 1]},
    ],
)
def test_a_field_that_does_not_fit_its_ids_is_refused(from_parquet, beside):
    with pytest.raises(TokenmillError, match=rf"a\.parquet.*{next(iter(beside))}"):
        from_parquet([IDS | beside])


@pytest.mark.parametrize("mask", ["[False, True, True, True]", "[false true true true]"])
def test_a_cell_may_spell_a_mask_with_false_and_true(tmp_path, mask):
    row = {"input_ids": "5 6 7 8", "loss_mask": mask, "attention_mask": "[True, True, True, False]"}
    source = save(tmp_path / "a.csv", [row])
    cache = tokenmill.build(source, tmp_path / "out", ids_field="input_ids", workers=1)
    assert (lists(cache), masks(cache)) == ([[5, 6, 7]], [[0, 1, 1]])


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "parquet", "arrow", "tfrecord", "dicts"])
def test_packed_rows_in_every_format(tmp_path, kind):
    row = IDS | {"seq_lengths": [2, 2], "assistant_masks": [0, 1, 1, 1], "row": 3, "note": "x"}
    row = {name: str(value) for name, value in row.items()} if kind == "csv" else row
    source = [row] if kind == "dicts" else save(tmp_path / f"a.{kind}", [row])
    options = {"ids_field": "input_ids", "tokenizer": "bytes", "add_eos": True, "workers": 1}
    cache = tokenmill.build(source, tmp_path / "out", fields=["row"], **options)
    assert (lists(cache), masks(cache)) == ([[5, 6, 256], [7, 8, 256]], [[0, 1, 1], [1, 1, 1]])
    assert cache.attributes(["row"])["row"].to_pylist() == [3, 3]
    assert "fields not read: note\n" in run("info", tmp_path / "out").stdout
    cache = tokenmill.build(source, tmp_path / "all", loss_on="all", **options)
    assert masks(cache) == [[1, 1, 1]] * 2


@pytest.mark.parametrize("masked", [False, True])
def test_our_packed_exports_come_back_as_their_documents(from_parquet, tmp_path, masked):
    rows = [{"input_ids": list(range(n, 2 * n + 1))} for n in range(1, 12)]
    rows = [
        r | {"loss_mask": [not masked or i > 1 for i in range(len(r["input_ids"]))]} for r in rows
    ]
    cache = tokenmill.build(rows, tmp_path / "first", ids_field="input_ids", workers=1)
    packed = {"format": "parquet", "seq_len": 16, "packing": "best_fit", "workers": 1}
    tokenmill.export_tokens(cache, tmp_path / "rows.parquet", **packed)
    back = from_parquet(pq.read_table(tmp_path / "rows.parquet"))
    expected = sorted(zip(lists(cache), masks(cache), strict=True))
    assert sorted(zip(lists(back), masks(back), strict=True)) == expected


@pytest.mark.parametrize("pad_id", [0, 77])
@pytest.mark.parametrize("left", [False, True])
def test_padding_with_no_mask_is_refused_until_it_is_named(from_parquet, pad_id, left):
    documents = [[3, pad_id, *range(4, 5 + n)] for n in range(12)]
    pads = [[pad_id] * (16 - len(ids)) for ids in documents]
    padded = [pad + ids if left else ids + pad for ids, pad in zip(documents, pads, strict=True)]
    rows = [{"input_ids": ids} for ids in padded]
    with pytest.raises(TokenmillError, match=rf"a\.parquet.*drop it with pad_id={pad_id}"):
        from_parquet(rows)
    assert lists(from_parquet(rows, pad_id=pad_id)) == documents
    assert lists(from_parquet(rows, pad_id=-1)) == padded


def test_one_end_token_stays_where_it_is_the_padding_too(from_parquet):
    rows = [{"input_ids": ids} for ids in ([256, 1, 256, 256], [256, 256, 2, 256], [256] * 4)]
    assert lists(from_parquet(rows, tokenizer="bytes", pad_id=256)) == [[256, 1, 256], [2, 256]]


def test_a_stream_refuses_and_drops_padding_too(tmp_path):
    source = save(tmp_path / "a.jsonl", [{"input_ids": [5, 6] + [0] * 30}] * 4)

    def first_row(**options):
        stream = tokenmill.Stream(source, ids_field="input_ids", vocab_size=10, **options)
        return next(iter(loader_of(stream, seq_len=8, global_batch_size=1)))["input_ids"].tolist()

    with pytest.raises(TokenmillError, match="pad_id=0"):
        first_row()
    assert first_row(pad_id=0) == [[5, 6] * 4]


def test_info_names_the_columns_that_were_not_read(from_parquet, tmp_path):
    from_parquet([IDS | {"token_type_ids": [0] * 4, "url": "secret"}])
    shown = run("info", tmp_path / "out").stdout
    assert "fields not read: token_type_ids, url\n" in shown and "secret" not in shown
