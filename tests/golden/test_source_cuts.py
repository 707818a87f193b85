"""Pins where sources are cut into blocks, ranges and shards, and what a state keeps of a block."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.golden import digest

import tokenmill


def lines(count, start=0):
    return "".join(json.dumps({"text": f"line {n}"}) + "\n" for n in range(start, start + count))


def shard_sizes(source, out, **options):
    tokenmill.build(source, out, tokenizer="bytes", workers=1, progress=False, **options)
    return sorted(path.stat().st_size for path in out.glob("train/*.ds"))


def test_small_and_compressed_files_share_shards(tmp_path):
    for n in range(12):
        (tmp_path / f"{n}.jsonl").write_text(lines(n + 1))
        (tmp_path / f"x{n}.jsonl.gz").write_bytes(gzip.compress(lines(20, n).encode(), 0))
    sizes = shard_sizes(tmp_path, tmp_path / "cache", shard_bytes=5800)
    assert sizes == [210, 312, 318, 412, 476, 602, 610, 618, 630, 640]


def test_a_compressed_file_is_taken_to_hold_four_times_its_size(tmp_path):
    for n in range(6):
        (tmp_path / f"{n}.jsonl.gz").write_bytes(gzip.compress(lines(200, n).encode(), 0))
    sizes = shard_sizes(tmp_path, tmp_path / "cache", shard_bytes=100_000)
    assert sizes == [6764, 13576]


@pytest.mark.parametrize(
    ("shard_bytes", "expected"), [(1, [16, 30, 36]), (96, [52, 192]), (98, [244])]
)
def test_ranges_of_lines(tmp_path, shard_bytes, expected):
    (tmp_path / "a.txt").write_text("ab\n" * 40 + "c")
    options = {"documents": "line", "shard_bytes": shard_bytes}
    assert shard_sizes(tmp_path / "a.txt", tmp_path / "cache", **options) == expected


def test_a_row_group_up_to_twice_the_size_is_one_shard(tmp_path):
    table = pa.table({"text": [f"{n:05}" * 200 for n in range(4000)]})
    with pq.ParquetWriter(tmp_path / "a.parquet", table.schema, compression="none") as writer:
        writer.write_table(table[:1900])
        writer.write_table(table[1900:])
    sizes = shard_sizes(tmp_path / "a.parquet", tmp_path / "cache", shard_bytes=10**6)
    assert sizes == [68068, 2068066, 2068066, 3803800]


def test_a_stream_of_ready_made_ids():
    rows = [{"ids": [n % 999] * (1 + n % 50)} for n in range(12_000)]
    stream = tokenmill.Stream(rows, ids_field="ids", vocab_size=999, window_tokens=200_000)
    loader = tokenmill.Loader(stream, seq_len=512, global_batch_size=64)
    assert digest({"starts": batch["input_ids"][:, :8]} for batch in loader) == "a3e51e18023f916b"


@pytest.mark.filterwarnings("ignore::tokenmill.TokenmillWarning")
def test_a_state_holds_the_digest_of_bad_records(tmp_path):
    bad = [b'{"body": 1}', b'{"text": 1}', b'{"text": x}', b'"\xff"', b"[" * 9 + b"]" * 9]
    good = [b'{"text": "number %d"}' % n for n in range(300)]
    (tmp_path / "a.json").write_bytes(b"[%b]" % b",".join([*good, *bad, b'"%b"' % (b"a" * 99)]))
    (tmp_path / "b.csv").write_bytes(b"text\n" + b"a row\n" * 300 + b'a,b\n"open\n')
    limits = {"max_depth": 8, "max_document_bytes": 50}
    stream = tokenmill.Stream(
        tmp_path, tokenizer="bytes", window_tokens=800, on_error="skip", **limits
    )
    loader = tokenmill.Loader(stream, seq_len=64, global_batch_size=4)
    for _ in zip(range(8), loader, strict=False):
        pass
    _, cursors = json.loads(loader.state_dict()["course"])["data"]["place"][0]["cursor"]
    assert cursors == [[0, 0, 21, 784726382], [1, 0, 21, 3889435479]]


@pytest.mark.filterwarnings("ignore::tokenmill.TokenmillWarning")
def test_a_released_state_resumes_after_a_record_whose_message_it_digested(tmp_path):
    rows = [
        {"ids": [n % 99 + 1] * 9, "attention_mask": [1] * (8 if n == 3 else 9)} for n in range(300)
    ]
    (tmp_path / "a.json").write_text(json.dumps(rows))

    def loader():
        options = {"ids_field": "ids", "vocab_size": 100, "window_tokens": 300, "on_error": "skip"}
        return tokenmill.Loader(
            tokenmill.Stream(tmp_path, **options), seq_len=16, global_batch_size=4
        )

    expected, first = list(loader())[20:], loader()
    for _ in zip(range(20), first, strict=False):
        pass
    state = first.state_dict()
    _, [[*_, now]] = json.loads(state["course"])["data"]["place"][0]["cursor"]
    released = state | {"course": state["course"].replace(str(now), "520306745")}  # by d3b8181
    for saved in (state, released):
        resumed = loader()
        resumed.load_state_dict(saved)
        assert digest(resumed) == digest(expected)
