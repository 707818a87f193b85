import gzip
import itertools
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.caches import sentences, snapshot, texts_of, write_jsonl
from support.commands import run

import tokenmill
from tokenmill.prepare.cleaning.function import CleaningFunction
from tokenmill.prepare.cleaning.pipeline import Cleaning
from tokenmill.prepare.sources.records import BadRecord, Block, ReadOptions, Records


def slow_join(numbered, size):
    groups = [numbered[start : start + size] for start in range(0, len(numbered), size)]
    return [(group[0][0], "\n".join(text for _, text in group)) for group in groups]


def cleaned(runs, *steps):
    blocks = [
        Block(len(run), 1, repr(run).encode(), Records(run, range(len(run))), file="f")
        for run in runs
    ]
    return list(Cleaning.of(steps).blocks(blocks, ReadOptions()))


runs = st.lists(
    st.lists(st.sampled_from(["aa", "bb", "cc", "x", " ", None, BadRecord("?")])), max_size=6
)


@given(runs=runs, size=st.integers(1, 7))
def test_joins_ignore_where_blocks_end(runs, size):
    blocks = cleaned(runs, "min-length:2", f"join:{size}")
    assert [block.count for block in blocks] == list(map(len, runs))
    found = {}
    for first, block in zip(itertools.accumulate([0, *map(len, runs)]), blocks, strict=False):
        records = block.records()
        for number, value in [
            *zip(records.numbers, records.values, strict=True),
            *records.dropped,
        ]:
            found[first + number] = value
    values = list(enumerate(itertools.chain(*runs)))
    texts = [(number, value) for number, value in values if value in ("aa", "bb", "cc")]
    others = {n: "min-length:2" if v == "x" else v for n, v in values if (n, v) not in texts}
    assert found == dict(slow_join(texts, size)) | others


def test_a_blocks_digest_covers_what_its_groups_take_from_other_blocks():
    variants = [
        [["a"], ["b", "c", "d"], [None], ["e"]],
        [["a"], ["b", "c", "d"], [None], ["changed"]],
        [["a", "added"], ["b", "c", "d"], [None], ["e"]],
    ]
    middles = [cleaned(variant, "join:3")[1] for variant in variants]
    assert [block.records().values for block in middles] == [["d\ne"], ["d\nchanged"], ["c\nd\ne"]]
    assert len({block.digest for block in middles}) == 3


def test_joins_stay_within_a_file_in_any_format_and_at_any_shard_size(tmp_path):
    files = {"a": [text * 12 for text in sentences(1000)], "b": sentences(10, 1), "c": ["last"]}
    for name, texts in files.items():
        plain = write_jsonl(tmp_path / f"plain/{name}.jsonl", texts)
        for folder in ("gzip", "parquet"):
            (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / f"gzip/{name}.jsonl.gz").write_bytes(gzip.compress(plain.read_bytes(), 1))
        table = pa.table({"text": texts})
        pq.write_table(table, tmp_path / f"parquet/{name}.parquet", row_group_size=100)
    expected = [
        (name, *group)
        for name, texts in files.items()
        for group in slow_join([(n, t) for n, t in enumerate(texts, 1) if len(t) >= 4], 7)
    ]
    for folder, shard_bytes in [("plain", None), ("plain", 10**5), ("gzip", 1), ("parquet", 10**5)]:
        cache = tokenmill.build(
            tmp_path / folder,
            tmp_path / f"{folder}-{shard_bytes}",
            tokenizer="bytes",
            clean=["min-length:4", "join:7"],
            shard_bytes=shard_bytes,
            workers=1,
        )
        origins = map(cache.origin, range(len(cache)))
        found = [(o.file[0], o.record, t) for o, t in zip(origins, texts_of(cache), strict=True)]
        assert found == expected


def test_blank_lines_change_no_group(tmp_path):
    (tmp_path / "book.txt").write_text("a\r\n\r\nb\r\nc\r\n \r\nd\r\ne")
    options = {"tokenizer": "bytes", "documents": "line", "clean": "join:2", "workers": 1}
    cache = tokenmill.build(tmp_path / "book.txt", tmp_path / "cache", **options)
    assert texts_of(cache) == ["a\nb", "c\nd", "e"]


@pytest.fixture
def large_file(tmp_path):
    records = [{"text": text * 10, "n": n} for n, text in enumerate(sentences(2500))]
    return write_jsonl(tmp_path / "data.jsonl", records)


def test_a_closure_gives_the_same_bytes_on_any_number_of_workers(tmp_path, large_file):
    every = 3
    step = CleaningFunction(lambda r: r["text"] if r["n"] % every else None, name="f", version=1)
    for workers in (1, 2):
        options = {"tokenizer": "bytes", "clean": [step, "join:5"], "shard_bytes": 10**5}
        cache = tokenmill.build(large_file, tmp_path / str(workers), workers=workers, **options)
    assert len(cache) == 334
    assert snapshot(tmp_path / "1") == snapshot(tmp_path / "2")


def test_the_command_runs_a_function_from_a_file_in_its_workers(tmp_path, large_file):
    (tmp_path / "mine.py").write_text(
        "import re\n"
        "def odd(record):\n"
        "    return re.sub('mill', 'MILL', record['text']) if record['n'] % 2 else None\n"
    )
    steps = ["--clean", "keep:n<2000", "--clean", "function:mine.py:odd@1"]
    flags = ["--tokenizer", "bytes", "--workers", 2, "--shard-bytes", 10**6]
    run("build", large_file, "--out", "cache", *flags, *steps, cwd=tmp_path)
    expected = [(text * 10).replace("mill", "MILL") for text in sentences(2000)[1::2]]
    assert texts_of(tokenmill.open_cache(tmp_path / "cache")) == expected
    info = json.loads(run("info", tmp_path / "cache", "--json").stdout)
    assert info["dropped"] == {"keep:n<2000": 500, "function:odd@1": 1000}
