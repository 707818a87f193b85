"""A condition keeps the documents that its writer means, or is refused."""

import operator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.attributes import build, values
from support.source_files import save

from tokenmill import TokenmillError, annotate

NAN = float("nan")


@pytest.fixture
def cache(tmp_path):
    columns = {"good": [0, 9, 1, 5], "words": [0, 10, 10, 0], "cell": ["nan", "0.9", "0.1", "inf"]}
    columns["pair"] = [[0.0, 0.0], [1.0, 1.0], [1.0, -1.0], [2.0, 2.0]]
    return annotate(build(iter("abcd"), tmp_path / "cache"), columns)


@pytest.mark.parametrize(
    ("condition", "kept"),
    [
        ("good / words >= 0.8", [1, 3]),
        ("NOT (good / words < 0.8)", [1, 3]),
        ("round(100 * (good / words), 1) > 75", [1, 3]),
        ("greatest(good / words, 0) >= 0.8", [1, 3]),
        ("divide(good::DOUBLE, 1) / words BETWEEN 0.8 AND 'nan'::DOUBLE IS NULL", [0, 1, 3]),
        ("cell::DOUBLE >= 0.8", [1, 3]),
        ("cell::DOUBLE - cell::DOUBLE >= 0", [1, 2]),
        ("list_cosine_similarity(pair, [1, 1]) > 0.5", [1, 3]),
        ("list_max([good / n FOR n IN [words]]) > 0.5", [1, 3]),
        ("struct_pack(share := good / words).share > 0.5", [1, 3]),
        ("coalesce(good / words, 1) = 1", [0]),
        ("isnan(good / words)", [0]),
        ("list_distinct([5, good, 7, 3])[1] = 3", [1, 3]),
        ("cell COLLATE NOCASE = 'NAN' OR md5_number_lower(cell) = md5_number_lower('inf')", [0, 3]),
        ("list_aggregate(pair, 'sum') = 2 AND day(DATE '2024-01-31' + 1) = 1", [1]),
    ],
)
def test_a_computed_nan_is_null(cache, condition, kept):
    assert cache.where(condition).documents.tolist() == kept


def test_nan_in_a_list_is_null(cache):
    annotate(cache, {"spans": [[[0, 5, NAN]], [[0, 5, 0.9]], None, [[0, 1, 0.1], [1, 5, NAN]]]})
    for condition in ("spans[1][3] >= 0.5", "list_max([s[3] FOR s IN spans]) >= 0.5"):
        assert cache.where(condition).documents.tolist() == [1]
    assert cache.select([2, 3]).where("spans[2][3] IS NULL").documents.tolist() == [2, 3]
    assert values(cache, "spans")[2:] == [None, [[0, 1, 0.1], [1, 5, None]]]


def test_a_float32_equals_the_number_that_it_prints_as(tmp_path):
    spelled = ["0.7", "0.1", "1e-3", "-0.3", "0.5", "2.4567", "0.69999"]
    singles = np.array(spelled, "f4")
    pq.write_table(pa.table({"text": spelled, "built": singles}), tmp_path / "a.parquet")
    cache = build(tmp_path / "a.parquet", tmp_path / "cache", fields="built")
    annotate(cache, {"added": singles, "listed": [[float(each)] for each in singles]})
    annotate(cache, save(tmp_path / "side.jsonl", [{"dumped": float(x)} for x in singles]))
    assert cache.where("list_contains(listed, 0.7)").documents.tolist() == [0]
    tests = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "=": operator.eq}
    for name in ("built", "added", "listed[1]", "dumped"):
        for constant in spelled[:4]:
            for sign, test in tests.items():
                wanted = [n for n, x in enumerate(spelled) if test(float(x), float(constant))]
                assert cache.where(f"{name} {sign} {constant}").documents.tolist() == wanted
        assert cache.where(f"{name} BETWEEN 0.7 AND 2.4567").documents.tolist() == [0, 5]
        assert cache.where(f"{name} NOT IN (0.7, 0.1)").documents.tolist() == [2, 3, 4, 5, 6]
        assert cache.where(f"{name} = {float(singles[0])}").documents.tolist() == [0]


def test_a_double_is_compared_exactly(cache):
    annotate(cache, {"x": [0.69999999, 0.7, 0.5, 0.70000001]})
    assert cache.where("x >= 0.7").documents.tolist() == [1, 3]
    assert cache.where("x < 0.50000001").documents.tolist() == [2]


@pytest.mark.parametrize(
    "condition",
    [
        "hash(cell) % 2 = 0",
        "list_transform([cell], lambda x: HASH(x))[1] > 5",
        "create_sort_key(cell, 'ASC NULLS LAST') > 'a'",
        "cell COLLATE de < 'o'",
        "list_approx_count_distinct(pair) > 1",
        "list_aggregate(pair, 'approx_count_distinct') > 1",
        "current_localtimestamp() > '2020-01-01'",
        "pg_postmaster_start_time() > '2020-01-01'",
        "version() > 'v2'",
    ],
)
def test_what_could_change_is_refused(cache, condition):
    with pytest.raises(TokenmillError, match="could differ between"):
        cache.where(condition)


def test_long_conditions(cache):
    assert cache.where(" + ".join(["good"] * 400) + " > 2000").documents.tolist() == [1]
    assert len(cache.where(" OR ".join(f"good = {n}" for n in range(1, 401)))) == 3
    with pytest.raises(TokenmillError, match="nested too deeply") as refusal:
        cache.where(" + ".join(["good"] * 3000) + " > 0")
    assert len(str(refusal.value)) < 1000
