import functools
import math
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.caches import cache_of, sentences, snapshot, texts_of, write_jsonl
from support.rewriting import listed

import tokenmill
from tokenmill import TokenmillError
from tokenmill.cache.cache import open_dataset

reorder = functools.partial(tokenmill.reorder, workers=1, progress=False)
build = functools.partial(tokenmill.build, tokenizer="bytes", workers=1, progress=False)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    path = write_jsonl(folder / "text.jsonl", sentences(300))
    return build(path, folder / "cache", validation_fraction=0.1, line_ends=True, add_bos=True)


def rows_of(texts, seq_len):
    """The twin of `seq_len`, for texts with nothing before or after them."""
    stream = [
        (token, text.record, place in text.lines)
        for text in texts
        for place, token in enumerate(text.ids, 1)
    ]
    for start in range(0, len(stream), seq_len):
        ids, records, ends = zip(*stream[start : start + seq_len], strict=True)
        lines = sorted({place for place, end in enumerate(ends, 1) if end} | {len(ids)})
        yield ids, records[0], tuple(lines)


@given(
    documents=st.lists(
        st.lists(st.integers(0, 3), min_size=1, max_size=30), min_size=1, max_size=14
    ),
    by=st.sampled_from(["length", "count"]),
    descending=st.booleans(),
    seq_len=st.sampled_from([None, 1, 4, 11, 1000]),
    per_shard=st.integers(1, 14),
    shard_tokens=st.sampled_from([9, 40, None]),
    many=st.sampled_from([3, 256]),
)
def test_it_equals_a_stable_sort(
    monkeypatch, documents, by, descending, seq_len, per_shard, shard_tokens, many
):
    monkeypatch.setattr("tokenmill.prepare.jobs.partitioned_sort._FAN_OUT", many)
    with tempfile.TemporaryDirectory() as name:
        lines = [sorted({*range(3, len(ids), 5), len(ids)}) for ids in documents]
        source = cache_of(Path(name, "in"), documents, per_shard=per_shard, line_ends=lines, size=4)
        items, short = listed(source), []
        if seq_len:
            by, items = "count", list(rows_of(items, seq_len))
            short = [items.pop()] if source.num_tokens % seq_len else []
        key = (lambda item: len(item[0])) if by == "length" else (lambda item: item[0].count(2))
        result = reorder(
            source,
            Path(name, "out"),
            by=by,
            token_id=2 if by == "count" else None,
            descending=descending,
            seq_len=seq_len,
            shard_tokens=shard_tokens,
        )
        assert listed(result) == sorted(items, key=key, reverse=descending) + short


@pytest.mark.parametrize("descending", [False, True])
def test_by_mean_unigram_log_probability(text, tmp_path, descending):
    counts = Counter(np.concatenate(list(text)).tolist())
    result = reorder(text, tmp_path / "out", by="unigram", descending=descending, shard_tokens=5000)
    means = [np.mean([math.log(counts[i] / text.num_tokens) for i in ids]) for ids in result]
    assert means == pytest.approx(sorted(means, reverse=descending), abs=1e-7)
    assert sorted(listed(result)) == sorted(listed(text))


def test_by_characters_and_by_a_token_named_as_text(text, tmp_path):
    texts = texts_of(text)
    assert texts_of(reorder(text, tmp_path / "a", by="characters")) == sorted(texts, key=len)
    stops = reorder(text, tmp_path / "b", by="count", token=".", descending=True)
    assert texts_of(stops) == sorted(texts, key=lambda each: -each.count("."))
    rows = reorder(text, tmp_path / "c", by="count", token="<eos>", seq_len=200)
    counts = [row.tolist().count(text.eos_id) for row in rows][:-1]
    assert counts == sorted(counts) != counts[:1] * len(counts)


def test_a_random_order_depends_on_the_seed_alone(tmp_path):
    documents = [[n] * (1 + n % 7) for n in range(2000)]
    source = cache_of(tmp_path / "in", documents, per_shard=300)
    result = reorder(source, tmp_path / "a", by="random", shard_tokens=1000)
    order = [text.ids[0] for text in listed(result)]
    assert sorted(order) == list(range(2000))
    assert order[:5] == [1909, 408, 285, 1973, 900]  # pinned: a release must not change it
    assert abs(np.corrcoef(order, range(2000))[0, 1]) < 0.1
    sizes = [file.stat().st_size // 2 for file in (tmp_path / "a/train").glob("*.ds")]
    assert 600 < min(sizes) < max(sizes) < 1400

    reorder(source, tmp_path / "b", by="random", seed=0, shard_tokens=1000, workers=2)
    assert snapshot(tmp_path / "b") == snapshot(tmp_path / "a")
    whole = cache_of(tmp_path / "whole", documents)
    assert reorder(whole, tmp_path / "c", by="random").fingerprint == result.fingerprint
    assert reorder(whole, tmp_path / "d", by="random", seed=1).fingerprint != result.fingerprint


def test_a_loader_reads_ordered_rows_one_for_one(text, tmp_path):
    def rows(cache):
        options = {"global_batch_size": 1, "shuffle": False, "drop_last": False}
        batches = tokenmill.Loader(cache, seq_len=64, **options)
        return [batch["input_ids"][0].tolist() for batch in batches]

    *whole, last = rows(text)
    result = reorder(text, tmp_path / "out", by="count", token=" ", seq_len=64, shard_tokens=9000)
    assert rows(result) == [*sorted(whole, key=lambda row: row.count(32)), last]
    validation = tokenmill.open_cache(open_dataset(text).part.folder.location, "validation")
    assert rows(tokenmill.open_cache(tmp_path / "out", "validation")) == rows(validation)


def test_other_splits_are_copied(text, tmp_path):
    reorder(text, tmp_path / "out", by="length")
    folders = open_dataset(text).part.folder.location, tmp_path / "out"
    before, after = (tokenmill.open_cache(folder, "validation") for folder in folders)
    assert (after.fingerprint, listed(after)) == (before.fingerprint, listed(before))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "size"}, "by must be one of random, length"),
        ({"by": "length", "seed": 1}, "only for by='random'"),
        ({"by": "length", "token": "."}, "only for by='count'"),
        ({"by": "length", "seq_len": 8}, "equally long"),
        ({"by": "random", "seq_len": 0}, "seq_len must be"),
        ({"by": "count"}, "either token=TEXT or token_id=N"),
        ({"by": "count", "token": "ab"}, r"not one token .* 97 \('a'\), 98 \('b'\)"),
        ({"by": "count", "token": ""}, "no ids"),
        ({"by": "count", "token": 46}, "Pass token_id="),
        ({"by": "count", "token_id": 260}, "ids end at 259"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(text, tmp_path, options, message):
    with pytest.raises(TokenmillError, match=message):
        reorder(text, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("options", [{"by": "characters"}, {"by": "count", "token": "."}])
def test_keys_that_need_a_tokenizer_say_so(tmp_path, options):
    with pytest.raises(TokenmillError, match="tokenizer"):
        reorder(cache_of(tmp_path / "in", [[1]]), tmp_path / "out", **options)


@pytest.mark.parametrize("seq_len", [None, 16])
def test_descending_positions_reverse_the_order(text, tmp_path, seq_len):
    result = reorder(
        text, tmp_path / "out", by="position", descending=True, seq_len=seq_len, shard_tokens=3000
    )
    items, stream = [ids.tolist() for ids in text], np.concatenate(list(text)).tolist()
    if seq_len:
        items = [stream[start : start + seq_len] for start in range(0, len(stream), seq_len)]
    short = [items.pop()] if seq_len and len(stream) % seq_len else []
    assert [ids.tolist() for ids in result] == items[::-1] + short
