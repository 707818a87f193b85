"""What `tokenmill info` says of attributes, against counts in plain Python."""

import json
from collections import Counter

import numpy as np
import pytest
from support.caches import write_jsonl
from support.seeing import command

import tokenmill

MARKS = {"min": 0, "5%": 5, "25%": 25, "50%": 50, "75%": 75, "95%": 95, "max": 100}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """The records, each one's tokens, and the summary of each attribute."""
    folder, random = tmp_path_factory.mktemp("summaries"), np.random.default_rng(0)
    records = [
        {
            "text": "x" * int(random.integers(1, 60)),
            "score": round(random.normal(), 2) if number % 6 else None,
            "tags": random.choice(["a", "b", "c"], number % 4).tolist(),
        }
        for number in range(240)
    ]
    write_jsonl(source := folder / "data.jsonl", records)
    options = {"tokenizer": "bytes", "fields": ["score", "tags"], "workers": 1, "progress": False}
    cache = tokenmill.build(source, folder / "cache", **options)
    summaries = json.loads(command("info", folder / "cache", "--json"))["attributes"]["train"]
    return records, [len(ids) for ids in cache], {each["name"]: each for each in summaries}


def test_quantiles_by_documents_and_by_tokens(corpus):
    records, tokens, summaries = corpus
    for unit, weights in {"documents": [1] * len(records), "tokens": tokens}.items():
        pairs = zip((record["score"] for record in records), weights, strict=True)
        values = sorted(score for score, n in pairs if score is not None for _ in range(n))
        for name, percent in MARKS.items():
            rank = max(-(-percent * len(values) // 100), 1)
            assert summaries["score"]["quantiles"][unit][name] == values[rank - 1]


def test_each_value_is_in_one_range_of_the_histogram(corpus):
    records, tokens, summaries = corpus
    histogram, counted = summaries["score"]["histogram"], 0
    assert len(histogram) > 4
    for share in histogram:
        ends = [float(each) for each in share["value"].split(" to ")]
        inside = [
            count
            for record, count in zip(records, tokens, strict=True)
            if record["score"] is not None and ends[0] <= record["score"] <= ends[-1]
        ]
        assert share["documents"] == pytest.approx(len(inside) / len(records))
        assert share["tokens"] == pytest.approx(sum(inside) / sum(tokens))
        counted += len(inside)
    assert (counted, summaries["score"]["null_documents"]) == (200, 40)


def test_a_document_counts_once_for_each_distinct_item_of_its_list(corpus):
    records, _, summaries = corpus
    counts = Counter(tag for record in records for tag in set(record["tags"]))
    found = {each["value"]: each["documents"] for each in summaries["tags"]["commonest"]}
    assert found == pytest.approx({tag: count / len(records) for tag, count in counts.items()})
    assert list(found.values()) == sorted(found.values(), reverse=True)
