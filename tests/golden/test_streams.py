"""Pins a stream's batches. If one fails, a released run would resume on other batches."""

import json

import pytest
from support.golden import GOLDEN, digest

import tokenmill

pytestmark = pytest.mark.filterwarnings("ignore:steps=")
# Over two blocks of records. The stored Parquet and Arrow files hold the same.
TEXTS = [f"{i % 1000} " * (1 + i % 23) for i in range(50_000)]
WRITERS = {
    "jsonl": lambda: "".join(json.dumps({"text": text}) + "\n" for text in TEXTS),
    "json": lambda: json.dumps([{"text": text} for text in TEXTS]),
    "csv": lambda: "text\n" + "".join(f"{text}\n" for text in TEXTS),
    "txt": lambda: "".join(f"{text}\n" for text in TEXTS),
}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "b6043c9de0475e6a"),
        ({"packing": "best_fit", "seed": 7}, "f5e56f74dee8b828"),
        ({"packing": "truncate", "objective": tokenmill.MaskedLM()}, "886f03b03da54a39"),
        ({"shard": True, "rank": 1, "world_size": 2}, "5def35ed15cba882"),
        ({"shard": True, "rank": 4, "world_size": 6}, "652feb5fdb21be9b"),
    ],
)
def test_batches(tmp_path, options, expected):
    (data := tmp_path / "data").mkdir()
    for name, count in {"a": 700, "b": 30, "c": 90}.items():
        records = ({"text": f"{name}{i} " * (1 + i % 17)} for i in range(count))
        (data / f"{name}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    options = dict(options)
    shard = options.pop("shard", False)
    stream = tokenmill.Stream(data, tokenizer="bytes", window_tokens=3000, shard=shard)
    loader = tokenmill.Loader(stream, seq_len=64, global_batch_size=12, steps=150, **options)
    assert digest(loader) == expected


@pytest.mark.parametrize(
    ("format", "expected"),
    [
        ("jsonl", "df10eeb2d232d9ad"),
        ("json", "7e201f02fc1b3de6"),
        ("csv", "7e201f02fc1b3de6"),
        ("txt", "867d7867534f4cee"),
        ("parquet", "c15c45678a0d0cfe"),
        ("arrow", "7e201f02fc1b3de6"),
    ],
)
def test_each_formats_blocks(tmp_path, format, expected):
    file = (tmp_path if format in WRITERS else GOLDEN) / f"texts.{format}"
    if format in WRITERS:
        file.write_text(WRITERS[format]())
    options = {"documents": "line"} if format == "txt" else {}
    stream = tokenmill.Stream(file, tokenizer="bytes", window_tokens=300_000, **options)
    loader = tokenmill.Loader(stream, seq_len=512, global_batch_size=256, packing="best_fit")
    assert digest({"starts": batch["input_ids"][:, :8]} for batch in loader) == expected
