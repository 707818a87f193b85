"""Ids that are read as whole arrays give the cache that they give one row at a time."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.caches import snapshot

import tokenmill
from tokenmill.prepare.sources.formats import arrow

ODD_ROWS = {"none": [7], "empty": [], "null": None, "holds a null": [1, None], "outside": [5, -1]}


@pytest.mark.filterwarnings("ignore:Bad records")
@pytest.mark.parametrize(
    ("odd", "kind", "options"),
    [
        *((odd, pa.list_(pa.int32()), {}) for odd in ODD_ROWS),
        ("none", pa.large_list(pa.uint8()), {"validation_fraction": 0.2}),
        ("none", pa.list_(pa.int64()), {"tokenizer": "bytes", "add_bos": True, "add_eos": True}),
        ("none", pa.list_(pa.int64()), {"max_document_bytes": 1190, "vocab_size": 300}),
    ],
)
@pytest.mark.parametrize("in_memory", [False, True])
def test_whole_arrays_equal_single_rows(tmp_path, monkeypatch, odd, kind, options, in_memory):
    random = np.random.RandomState(0)
    rows = [random.randint(0, 256, random.randint(1, 300)).tolist() for _ in range(2500)]
    rows[2000] = ODD_ROWS[odd]
    table = pa.table({"ids": pa.array(rows, kind)})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=700)
    source = tmp_path / "a.parquet"
    if in_memory:
        source = pa.concat_tables([table.slice(0, 1100), table.slice(1100)])
        options = {"vocab_size": 256} | options if "tokenizer" not in options else options
    options = {"ids_field": "ids", "on_error": "skip", "workers": 1, "progress": False} | options
    cache = tokenmill.build(source, tmp_path / "arrays", **options)
    monkeypatch.setattr(arrow, "_id_rows", lambda *_: None)
    tokenmill.build(source, tmp_path / "rows", **options)
    assert snapshot(tmp_path / "arrays") == snapshot(tmp_path / "rows")
    if odd == "none" and len(cache) == len(rows):
        head = "add_bos" in options
        assert [ids.tolist()[head : len(ids) - head] for ids in cache] == rows
