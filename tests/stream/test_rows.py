"""What a stream's batches hold, against caches built from the same source."""

import gzip
import json
import warnings
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.caches import sentences, texts_of, write_jsonl
from support.streams import (
    joined,
    loader_of,
    one_pass,
    plain,
    rows_of,
    stream_of,
    texts_in,
    write_corpus,
)

import tokenmill
from tokenmill import TokenmillError, TokenmillWarning

pytestmark = pytest.mark.filterwarnings("ignore:Data files with no bytes")

PACKINGS = [
    "concat",
    "split",
    "truncate",
    tokenmill.Concat(drop_cls=True),
    tokenmill.Windows(stride=23),
]


def build(source, out, **options):
    options = {"tokenizer": "bytes", "workers": 1, "progress": False} | options
    return tokenmill.build(source, out, **options)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A source, and its cache with CLS before each document."""
    folder = tmp_path_factory.mktemp("pair")
    write_corpus(folder / "data", (12, 1, 20))
    write_jsonl(folder / "data" / "part-03.jsonl", ["long " * 400, "", "x"])
    return folder / "data", build(folder / "data", folder / "cache", add_bos=True, line_ends=True)


@pytest.mark.parametrize(
    ("packing", "window"),
    [*((p, 700) for p in PACKINGS), *((p, 1) for p in PACKINGS[3:]), ("concat", 10**6)],
    ids=str,
)
def test_unshuffled_batches_are_those_of_the_cache(pair, packing, window):
    source, cache = pair
    stream = stream_of(source, add_bos=True, window_tokens=window)
    unbroken = tokenmill.CausalLM(isolate_documents=packing in ("split", "truncate"))
    for more in ({}, {"layout": "shifted", "objective": unbroken}):
        options = {"packing": packing, "shuffle": False, "epochs": 2, "drop_last": False} | more
        assert plain(loader_of(stream, **options)) == plain(loader_of(cache, **options))


@pytest.mark.parametrize("layout", ["transformers", "varlen"])
def test_masks_are_those_of_the_cache(pair, layout):
    source, cache = pair
    objective = tokenmill.MaskedLM(whole_words=True)
    options = {"objective": objective, "shuffle": False, "layout": layout, "packing": "split"}
    stream = stream_of(source, add_bos=True)
    assert plain(loader_of(stream, **options)) == plain(loader_of(cache, **options))


@pytest.mark.parametrize("packing", ["concat", "best_fit", "split", tokenmill.SentencePairs()])
@pytest.mark.parametrize("shuffle", [True, tokenmill.BlockShuffle(block_tokens=128)], ids=bool)
def test_a_shuffled_pass_holds_the_tokens_of_the_cache(pair, packing, shuffle):
    source, cache = pair
    options = {"packing": packing, "drop_last": False, "shuffle": shuffle}
    if not isinstance(packing, str):
        options["objective"] = tokenmill.MaskedLM()

    def tokens(data):
        batches = list(loader_of(data, **options))
        ids = np.concatenate(
            [np.where(b["labels"] < 0, b["input_ids"], b["labels"]) for b in batches]
        )
        # A pair's CLS and SEP follow where it is cut, which is drawn by the offset in the window.
        return Counter(ids[ids < (258 if isinstance(packing, str) else 256)].tolist())

    assert tokens(stream_of(source, add_bos=True, window_tokens=900)) == tokens(cache)


def test_sentence_pairs_are_cut_at_line_ends(data):
    write_jsonl(data / "a.jsonl", ["one.\ntwo.\nthree.\nfour.\nfive.\nsix."] * 200)
    packing = tokenmill.SentencePairs(short_probability=0)
    objective = tokenmill.MaskedLM()
    stream = stream_of(data, window_tokens=500)
    batches = list(loader_of(stream, packing=packing, objective=objective, seq_len=48))
    ids = np.concatenate([np.where(b["labels"] < 0, b["input_ids"], b["labels"]) for b in batches])
    assert set(ids[:, :-1][ids[:, 1:] == 256].tolist()) == {ord(".")}
    assert sum(batch["token_type_ids"].any(axis=1).sum() for batch in batches) > 150


def test_only_the_last_row_of_a_shuffled_pass_is_padded(data, texts):
    rows = rows_of(loader_of(stream_of(data, window_tokens=500), global_batch_size=1))
    tokens = sum(len(text.encode()) + 1 for text in texts)
    assert sorted(row.count(258) for row in rows) == [0] * (tokens // 64) + [-tokens % 64]


@settings(max_examples=20)
@given(
    counts=st.lists(st.integers(0, 12), min_size=1, max_size=12).filter(any),
    window=st.integers(400, 4000),
    open_files=st.integers(1, 9),
    world=st.sampled_from([2, 3, 4]),
    seed=st.integers(0, 9),
)
def test_any_files_and_ranks_give_each_document_once(
    tmp_path_factory, counts, window, open_files, world, seed
):
    folder = tmp_path_factory.mktemp("files")
    texts = write_corpus(folder, counts)
    stream = stream_of(folder, window_tokens=window, open_files=open_files)
    options = {"seq_len": 400, "packing": "best_fit", "drop_last": False, "seed": seed}
    batches = joined(loader_of(stream, rank=r, world_size=world, **options) for r in range(world))
    assert batches == plain(loader_of(stream, **options))
    assert Counter(texts_in(batches)) == Counter(texts)


@pytest.mark.parametrize("drop_last", [True, False])
@pytest.mark.parametrize("count", [12, 13, 23, 24, 29])
def test_every_rank_ends_on_the_same_step(data, count, drop_last):
    write_corpus(data, [count])
    stream = stream_of(data, window_tokens=500)
    options = {"packing": "truncate", "drop_last": drop_last, "world_size": 4}
    lengths = {len(list(loader_of(stream, rank=rank, **options))) for rank in range(4)}
    assert lengths == {count // 12 if drop_last else -(-count // 12)}


def test_a_window_mixes_several_files(data):
    write_corpus(data, [150] * 12)
    options = {"seq_len": 512, "packing": "truncate", "global_batch_size": 1}
    texts = texts_in(loader_of(stream_of(data, window_tokens=8000, open_files=4), **options))
    first = texts[:40]
    assert len({text[0] for text in first}) == 4
    own = [int(text[1:].split()[0]) for text in first if text[0] == first[0][0]]
    assert own != sorted(own)


def test_a_lone_file_is_read_from_many_places(data):
    write_jsonl(data / "a.jsonl", [f"{number} {'x' * 90}" for number in range(4000)])
    stream = stream_of(data, window_tokens=2**17)
    first = texts_in(loader_of(stream, seq_len=128, packing="truncate", steps=20))
    numbers = [int(text.split()[0]) for text in first]
    assert max(numbers) - min(numbers) > 1500  # a window holds about 1,400


def test_steps_cycle_the_data_in_a_new_order_and_say_so(data, texts):
    options = {"seq_len": 512, "packing": "truncate", "global_batch_size": 10}
    loader = loader_of(stream_of(data), steps=78, **options)
    with pytest.warns(TokenmillWarning, match="repeats its data, in a new order") as caught:
        seen = texts_in(loader)
    epochs = [seen[start : start + 260] for start in (0, 260, 520)]
    assert (len(loader), len(caught)) == (78, 1)
    assert all(Counter(epoch) == Counter(texts) for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) == 3
    with warnings.catch_warnings(action="error"):
        assert texts_in(loader_of(stream_of(data), steps=26, **options)) == epochs[0]
        assert texts_in(loader_of(stream_of(data), epochs=3, **options)) == seen
    assert texts_in(loader_of(stream_of(data), seed=1, **options)) != epochs[0]


def test_a_ramp_leaves_the_order_of_rows_alone(data, texts):
    ramped = rows_of(loader_of(stream_of(data), global_batch_size={0: 2, 5: 100}))
    assert ramped == rows_of(loader_of(stream_of(data), global_batch_size=1))[: len(ramped)]


def test_formats_side_by_side(data, tmp_path):
    texts = sentences(2400)
    write_jsonl(data / "a.jsonl", texts[:600])
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts[600:1200])
    (data / "b.json.gz").write_bytes(gzip.compress(lines.encode()))
    pq.write_table(pa.table({"text": texts[1200:]}), data / "c.parquet", row_group_size=100)
    (data / "d.jsonl").touch()
    (data / "_SUCCESS").touch()
    assert one_pass(stream_of(data, window_tokens=9000)) == Counter(texts)


def test_documents_in_memory():
    texts = sentences(100)
    assert one_pass(stream_of(texts), epochs=2) == Counter(texts * 2)
    once = stream_of(iter(texts))
    assert one_pass(once) == Counter(texts)
    with pytest.raises(TokenmillError, match="more than once"):
        one_pass(once)


def test_ready_made_ids(data):
    write_jsonl(data / "a.jsonl", [{"ids": [70000 + i, 1, 2]} for i in range(24)])
    stream = tokenmill.Stream(data, ids_field="ids", vocab_size=80000)
    rows = rows_of(loader_of(stream, seq_len=3))
    assert sorted(rows) == [(70000 + i, 1, 2) for i in range(24)]


@pytest.mark.parametrize(
    "clean", [["lowercase", "min-length:90"], ["join:3"], ["keep:kind=odd", "max-length:150"]]
)
def test_cleaning_gives_and_drops_what_build_does(data, tmp_path, clean):
    records = [
        {"text": f"A{text}" if i % 9 else " ", "kind": ["even", "odd"][i % 2]}
        for i, text in enumerate(sentences(400))
    ]
    write_jsonl(data / "a.jsonl", records)
    cache = build(data, tmp_path / "cache", clean=clean)
    dropped = json.loads((tmp_path / "cache" / "manifest.json").read_text())["dropped"]
    stream = stream_of(data, clean=clean)
    assert one_pass(stream, seq_len=1024) == Counter(texts_of(cache))
    assert stream.dropped == dropped
    list(loader_of(stream, epochs=2))
    assert stream.dropped == dropped


def test_truncation_is_counted(data, texts):
    stream = stream_of(data)
    list(loader_of(stream, packing="truncate", drop_last=False))
    lost = sum(max(len(text.encode()) + 1 - 64, 0) for text in texts)
    assert stream.dropped == {"truncated tokens": lost}


def test_held_out_documents_are_those_of_the_cache(data, texts, tmp_path):
    build(data, tmp_path / "cache", validation_fraction=0.2)
    for split in ("train", "validation"):
        expected = texts_of(tokenmill.open_cache(tmp_path / "cache", split))
        assert one_pass(stream_of(data, validation_fraction=0.2, split=split)) == Counter(expected)


def test_a_cache_is_refused_as_a_source(tmp_path):
    cache = tokenmill.build([{"text": "some text"}], tmp_path / "cache", tokenizer="bytes")
    for source in (cache, tmp_path / "cache"):
        with pytest.raises(TokenmillError, match="Give it to the Loader"):
            stream_of(source)


def test_splits_never_mix(data):
    for split in ("train", "validation", "test"):
        write_jsonl(data / f"{split}.jsonl", [f"some {split} text"])
    assert list(one_pass(stream_of(data))) == ["some train text"]
    assert list(one_pass(stream_of(data, split="test"))) == ["some test text"]
    assert len(one_pass(stream_of(data, split="all"))) == 3
    with pytest.raises(TokenmillError, match="already has a validation split"):
        stream_of(data, validation_fraction=0.1)
    (data / "train.jsonl").unlink()
    with pytest.raises(TokenmillError, match="several: test, validation"):
        stream_of(data)


def test_gpt2_gives_the_ids_of_its_own_library(data, texts, hub):
    from tokenizers import Tokenizer

    name = hub("openai-community/gpt2")
    reference = Tokenizer.from_pretrained(name)
    expected = [i for text in texts for i in (*reference.encode(text).ids, 50256)]
    stream = stream_of(data, tokenizer=name, window_tokens=1000)
    ids = [i for row in rows_of(loader_of(stream, shuffle=False, drop_last=False)) for i in row]
    assert ids[: len(expected)] == expected
    assert set(ids[len(expected) :]) <= {stream.eos_id}
    assert stream.decode(ids).startswith(f"{texts[0]}<|endoftext|>{texts[1]}")
