import functools
import json
import tempfile
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.caches import cache_of, sentences, snapshot, texts_of, write_jsonl
from support.rewriting import dropped, listed, slow_dedup, windows

import tokenmill
from tokenmill import TokenmillError, TokenmillWarning
from tokenmill.cache.cache import open_dataset
from tokenmill.prepare.dedup import copies, cutting, items, repeats
from tokenmill.prepare.jobs import reading
from tokenmill.tokenization.loading import load_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:The cache has no tokenizer")


@pytest.fixture(scope="module", autouse=True)
def _compiled():
    """So that loading the kernels counts against no test's memory."""
    repeats.compile_kernels(windows=True)
    cutting.SpanCutter(byte_tokenizer().vocabulary, np.ones(1, bool), join=True).compile_kernel()


dedup = functools.partial(tokenmill.dedup, workers=1, progress=False)
build = functools.partial(tokenmill.build, tokenizer="bytes", workers=1, progress=False)

SEPARATOR = 3
VOCABULARIES = [
    {"size": 9},
    {"size": 9, "after": (SEPARATOR,), "eos_id": SEPARATOR},
    {"size": 9, "eos_id": SEPARATOR},
    {"size": 70_000, "before": (0, 8), "after": (1,)},  # a template of ordinary ids
]


def built(folder, texts, **options):
    return build(write_jsonl(folder.with_suffix(".jsonl"), texts), folder, **options)


def documents_of(letters, most):
    """Lists made of a few phrases, so that repeats overlap, nest and meet at joins."""
    phrases = st.lists(st.lists(letters, min_size=1, max_size=7), min_size=3, max_size=7)
    return phrases.flatmap(
        lambda pool: st.lists(
            st.lists(st.sampled_from(pool), min_size=1, max_size=8).map(
                lambda chosen: [item for phrase in chosen for item in phrase]
            ),
            min_size=2,
            max_size=most,
        )
    )


def check_against_twin(folder, source, held_out, min_span, items_in_memory, shard_tokens, **how):
    texts, counts = slow_dedup(
        listed(source), min_span, [text.ids for text in listed(held_out)] if held_out else (), **how
    )
    options = {"min_span": min_span, "against": held_out, "shard_tokens": shard_tokens}
    if not texts:
        with pytest.raises(TokenmillError, match="Nothing is left"):
            dedup(source, folder / "out", **options)
        return
    result = dedup(source, folder / "out", memory=64 * items_in_memory, **options)
    assert listed(result) == texts

    found = Counter(dropped(result))
    tokens = sum(count for reason, count in found.items() if reason.startswith("tokens"))
    vocabulary = open_dataset(source).vocabulary
    added = found["joins that would repeat"] * len(vocabulary.before + vocabulary.after)
    assert result.num_tokens == source.num_tokens - tokens + added
    found["tokens in spans"] = found["tokens in repeated spans"] + found["tokens in held-out spans"]
    assert {reason: found[reason] for reason in counts} == counts

    again = dedup(result, folder / "again", **options)
    assert (again.fingerprint, dropped(again)) == (result.fingerprint, dropped(result))
    if min_span and not how.get("continuing"):
        spans = [w for text in texts for _, w in windows(text.ids, min_span, how["separators"])]
        assert len(spans) == len(set(spans))


@settings(max_examples=40)
@given(
    bodies=documents_of(st.sampled_from([0, 1, 2, 0, 1, 2, 4, 5, 6, 7, SEPARATOR]), 9),
    held=st.integers(0, 1),
    vocabulary=st.sampled_from(VOCABULARIES),
    min_span=st.sampled_from([3, 4, 5, 2, 7, 9, 1, None]),
    items_in_memory=st.sampled_from([24, 64, 10, 10**6]),
    per_shard=st.integers(2, 9),
    shard_tokens=st.sampled_from([50, None]),
    batch_tokens=st.sampled_from([16, 2**18]),
    fan_out=st.sampled_from([3, 256]),
)
def test_it_equals_the_twin_across_shards_and_spills(
    bodies,
    held,
    vocabulary,
    min_span,
    items_in_memory,
    per_shard,
    shard_tokens,
    batch_tokens,
    fan_out,
):
    before, after = vocabulary.get("before", ()), vocabulary.get("after", ())
    documents = [[*before, *body, *after] for body in bodies]
    lines = [sorted({len(before) + n for n in [*range(3, len(b), 4), len(b)]}) for b in bodies]
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "BATCH_TOKENS", batch_tokens)
        patch.setattr(repeats, "_LEAST_FAN_OUT", fan_out)
        folder = Path(name)
        source = cache_of(
            folder / "in",
            documents[held:],
            per_shard=per_shard,
            line_ends=lines[held:],
            **vocabulary,
        )
        held_out = cache_of(folder / "held", documents[:1], **vocabulary) if held else None
        separators = [SEPARATOR] if "eos_id" in vocabulary else []
        check_against_twin(
            folder, source, held_out, min_span, items_in_memory, shard_tokens, separators=separators
        )


@functools.cache
def byte_tokenizer():
    return load_tokenizer("bytes")


@settings(max_examples=15)
@given(
    texts=documents_of(st.sampled_from("aéèÃ水氵🙂🙃"), 6),
    min_span=st.integers(2, 12),
    items_in_memory=st.sampled_from([40, 10**6]),
)
def test_it_equals_the_twin_and_cuts_no_character(texts, min_span, items_in_memory):
    documents = [[*"".join(text).encode(), 256] for text in texts]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source = cache_of(folder / "in", documents, tokenizer=byte_tokenizer())
        how = {"separators": [256], "continuing": range(0x80, 0xC0)}
        check_against_twin(folder, source, None, min_span, items_in_memory, None, **how)
        assert all(texts_of(tokenmill.open_cache(folder / "out")))  # each decodes strictly


def test_the_first_copy_stays_and_the_sides_of_a_cut_are_joined(tmp_path):
    notice = "All rights reserved."
    texts = [f"one {notice}1", f"two<{notice}>2", f"one {notice}1", notice, "=" * 70, "end"]
    result = dedup(built(tmp_path / "in", texts), tmp_path / "out", min_span=20)
    assert texts_of(result) == [f"one {notice}1", "two<>2", "=" * 20, "end"]
    assert [tuple(result.origin(i)) for i in range(4)] == [("in.jsonl", n) for n in (1, 2, 5, 6)]
    assert dropped(result) == {
        "duplicate documents": 1,
        "tokens in duplicate documents": 26,
        "tokens in repeated spans": 20 + 20 + 50,
        "emptied documents": 1,
        "tokens around emptied documents": 1,
    }


def test_a_join_that_would_repeat_ends_the_document_instead(tmp_path):
    texts = ["0123456789", "abcdefgh", "<<abcd0123456789efgh>>"]
    result = dedup(built(tmp_path / "in", texts), tmp_path / "out", min_span=8)
    assert texts_of(result) == ["0123456789", "abcdefgh", "<<", ">>"]
    assert result.origin(2) == result.origin(3) == ("in.jsonl", 3)
    assert dropped(result)["joins that would repeat"] == 1


def test_a_join_is_matched_with_later_text_and_only_new_windows_are_hashed_again(
    tmp_path, monkeypatch
):
    def counting(*arguments, real=items.hash_windows):
        hashed.append(len((found := real(*arguments)).keys))
        return found

    hashed = []
    monkeypatch.setattr(items, "hash_windows", counting)
    notice, left, right, rest = np.split(np.arange(10_060), [20, 40, 60])
    documents = [notice, [*left, *notice, *right], rest, [*left[-5:], *right[:5]]]
    source = cache_of(tmp_path / "in", documents)
    result = dedup(source, tmp_path / "out", min_span=10, memory=64 * 3000, shard_tokens=5000)
    assert [each.tolist() for each in result] == [[*notice], [*left, *right], [*rest]]
    # After the input's four runs: the nine windows at the join, twice, and the one that they equal.
    assert sum(hashed[4:]) == 9 + 9 + 1


def test_positions_in_a_corpus_of_15_trillion_tokens_come_back_whole():
    """The records of one partition, from three runs that lie far apart."""
    bits, held_out = (15 * 10**12).bit_length(), 2**33
    tokens = np.arange(100, dtype=np.uint32)
    places, checks = [], []
    for first, own in (5, tokens[:50]), (2**40, tokens), (15 * 10**12 - 100, tokens[48:]):
        groups = copies.grouped(*items.hash_windows(own, 50, np.ones(len(own) - 49, bool)))
        copies.make_records(*groups, np.zeros(len(groups.keys), bool), 0, first, bits)
        places.append(groups.keys)
        checks.append(groups.checks)
    places, verdicts = np.concatenate(places), np.empty(100, np.int64)
    previous = copies.previous_records(places, np.concatenate(checks), bits)
    count = copies.judge_records(places, previous, bits, held_out, False, verdicts)
    found = [(each // 2 + held_out, each % 2) for each in verdicts[:count].tolist()]
    assert found == [(2**40, 1), *((15 * 10**12 - 100 + n, 0) for n in range(3))]


def test_a_partition_may_have_more_records_than_a_key_has_indexes(monkeypatch):
    """As when one item is in millions of runs. Here a key has room for four indexes."""
    monkeypatch.setattr(copies, "INDEX_BITS", 2)
    checks = np.tile(np.array([2**63 + 1, 2**63 + 2, 2**40 + 1], np.uint64), 100)
    previous = copies.previous_records(np.arange(300, dtype=np.uint64), checks, 24)
    assert previous.tolist() == [-1, -1, -1, *range(297)]


def test_a_span_never_reaches_across_documents(tmp_path):
    documents = [[1, 2, 3], [4, 5, 6], [7, 2, 3, 4, 5, 8]]
    result = dedup(cache_of(tmp_path / "in", documents), tmp_path / "out", min_span=4)
    assert [document.tolist() for document in result] == documents


def test_planted_repeats_go_whatever_the_workers_memory_and_shards(tmp_path):
    random = np.random.RandomState(0)
    plants = [random.randint(0, 30_000, size).tolist() for size in (49, 50, 51, 400, 20_000)]
    documents, expected, seen = [], [], set()
    for number in range(60):
        edges = [40_000 + number, 50_000 + number]  # so that no repeat is longer than its plant
        left, right = (random.randint(0, 30_000, 700).tolist() for _ in range(2))
        kind = number % 4 if number % 20 else 4
        documents.append([*left, edges[0], *plants[kind], edges[1], *right])
        kept = plants[kind] if kind == 0 or kind not in seen else []
        expected.append([*left, edges[0], *kept, edges[1], *right])
        seen.add(kind)
    source = cache_of(tmp_path / "in", documents, per_shard=7)
    options = {"min_span": 50, "shard_tokens": 50_000}
    result = dedup(source, tmp_path / "a", **options)
    assert [document.tolist() for document in result] == expected

    dedup(source, tmp_path / "b", workers=2, memory="1MB", **options)
    assert snapshot(tmp_path / "b") == snapshot(tmp_path / "a")
    whole = dedup(cache_of(tmp_path / "whole", documents), tmp_path / "c", min_span=50)
    again = dedup(result, tmp_path / "d", min_span=50)
    assert whole.fingerprint == again.fingerprint == result.fingerprint


@pytest.mark.parametrize("ids", [1, 50_000], ids=["one token", "no repeats"])
def test_memory_stays_within_the_setting(tmp_path, monkeypatch, ids):
    monkeypatch.setattr(reading, "BATCH_TOKENS", 2**16)
    tokens = np.random.RandomState(0).randint(0, ids, 1_500_000)
    source = cache_of(tmp_path / "in", np.split(tokens, np.arange(1, 100) * 15_000 + np.arange(99)))
    tracemalloc.start()
    try:
        result = dedup(source, tmp_path / "out", min_span=50, memory="20MB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.num_tokens == (50 if ids == 1 else len(tokens))
    assert peak < 20e6


def test_a_huge_document_takes_a_few_bytes_a_token(tmp_path):
    tokens = np.frombuffer("水氵".encode() * 400_000, np.uint8)
    source = cache_of(tmp_path / "in", [tokens], tokenizer=byte_tokenizer())
    tracemalloc.start()
    try:
        result = dedup(source, tmp_path / "out", min_span=60, memory="10MB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.num_tokens < 100
    assert peak < 10 * len(tokens)


def test_items_that_share_a_sort_key_are_told_apart(tmp_path, monkeypatch):
    def weak(*arguments, strong=items.hash_windows):
        keys, checks = strong(*arguments)
        return items.ItemHashes(keys & np.uint64(3 << 62 | 2**24 - 1), checks)

    monkeypatch.setattr(items, "hash_windows", weak)
    documents = np.random.RandomState(0).randint(0, 3, (30, 40)).tolist()
    source = cache_of(tmp_path / "in", documents)
    check_against_twin(tmp_path, source, None, 7, 200, None, separators=[])


@pytest.mark.parametrize("width", [2048, 4096, 5000])
def test_thue_morse_strings_do_not_collide(tmp_path, width):
    """A string and its complement collide under every polynomial hash modulo 2**64."""
    bits = np.array([n.bit_count() % 2 for n in range(2 ** int(np.log2(width)))])
    rest = np.full(width - len(bits), 2)
    documents = [np.append(bits, rest), np.append(1 - bits, rest)]
    result = dedup(cache_of(tmp_path / "in", documents), tmp_path / "out", min_span=width)
    assert dropped(result) == {}


def test_hashes_of_low_entropy_windows_collide_only_by_chance():
    tokens = (np.random.RandomState(0).rand(300_000) < 0.15).astype(np.uint32)
    exact = np.packbits(np.lib.stride_tricks.sliding_window_view(tokens, 64), axis=1).view("u8")
    _, distinct = np.unique(exact, return_index=True)
    keys, checks = (
        lane[distinct] for lane in items.hash_windows(tokens, 64, np.ones(len(exact), bool))
    )
    expected = len(distinct) ** 2 / 2 / 2**28
    for bits in keys >> 36, checks >> 36, checks % 2**28, (keys >> 50 << 14) | (checks >> 50):
        assert 0.7 < (len(bits) - len(np.unique(bits))) / expected < 1.3


def test_other_splits_are_copied_and_can_be_kept_out_of_training(tmp_path):
    question = "What is the airspeed of a swallow?"
    write_jsonl(tmp_path / "data/train.jsonl", [f"a[{question}]b", "same", "same", "other"])
    write_jsonl(tmp_path / "data/test.jsonl", [question, "same", question])
    build(tmp_path / "data", tmp_path / "in")
    test = tokenmill.open_cache(tmp_path / "in", "test")

    plain = dedup(tmp_path / "in", tmp_path / "plain", min_span=20, against_splits=False)
    assert texts_of(plain) == [f"a[{question}]b", "same", "other"]
    clean = dedup(tmp_path / "in", tmp_path / "clean", min_span=20, against_splits=True)
    assert texts_of(clean) == ["a[]b", "other"]
    assert dropped(clean)["held-out documents"] == 1
    assert dropped(clean)["tokens in held-out spans"] == len(question)
    for name in ("plain", "clean"):
        carried = tokenmill.open_cache(tmp_path / name, "test")
        assert (carried.fingerprint, listed(carried)) == (test.fingerprint, listed(test))

    assert texts_of(dedup(test, tmp_path / "test")) == [question, "same"]
    by_name = dedup(tmp_path / "in", tmp_path / "named", split="test")
    assert (by_name.split, len(by_name)) == ("test", 2)


def test_an_evaluation_cache_counts_with_all_its_splits_whatever_its_template(tmp_path):
    write_jsonl(tmp_path / "exam/validation.jsonl", ["first answer"])
    write_jsonl(tmp_path / "exam/test.jsonl", ["second answer"])
    build(tmp_path / "exam", tmp_path / "held", add_bos=True)
    source = built(tmp_path / "in", ["first answer", "second answer", "third answer"])
    assert texts_of(dedup(source, tmp_path / "a", against=tmp_path / "held")) == ["third answer"]
    one = tokenmill.open_cache(tmp_path / "held", "test")
    assert texts_of(dedup(source, tmp_path / "b", against=[one])) == [
        "first answer",
        "third answer",
    ]


def test_bare_ids_of_another_width_are_compared_by_value(tmp_path):
    source = cache_of(tmp_path / "in", [[1, 2, 3], [4, 5, 6], [9, 7, 8, 9]], size=10)
    held = cache_of(tmp_path / "held", [[1, 2, 3], [2**16 + 4, 5, 6], [7, 8, 9]], size=70_000)
    with pytest.warns(TokenmillWarning, match="no tokenizer"):
        result = dedup(source, tmp_path / "out", against=held, min_span=3)
    assert [document.tolist() for document in result] == [[4, 5, 6], [9]]


def test_drops_and_bad_records_of_the_build_are_carried_on(tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", ["a", "", "a"])
    path.write_text(path.read_text() + "{broken\n" + json.dumps({"text": "b"}))
    with pytest.warns(TokenmillWarning):
        source = build(path, tmp_path / "in", on_error="skip")
    result = dedup(source, tmp_path / "out", min_span=5)
    assert dropped(source).items() < dropped(result).items()
    assert (
        open_dataset(result).part.manifest.skipped
        == open_dataset(source).part.manifest.skipped
        != []
    )
    assert result.origin(1) == ("in.jsonl", 5)


def test_a_real_tokenizer_keeps_characters_whole_and_lines_usable(tmp_path, hub):
    texts = sentences(300)
    source = built(tmp_path / "in", texts, tokenizer=hub("openai-community/gpt2"), line_ends=True)
    result = dedup(source, tmp_path / "out", min_span=6)
    assert result.num_tokens < 0.7 * source.num_tokens
    for index, text in enumerate(listed(result)):
        original = iter(texts[result.origin(index).record - 1])
        assert all(character in original for character in result.decode(text.ids))
        assert text.lines[-1] == len(text.ids)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_span": 0}, "min_span must be a whole number of at least 1"),
        ({"min_span": 2**21}, "at most 1,048,576"),
        ({"memory": "lots"}, "size such as 500MB"),
        ({"memory": "64 B", "min_span": 5}, "needs at least .* Raise memory="),
        ({"against_splits": True}, "no split but 'train'"),
        ({"against": "nowhere"}, "no cache at"),
        ({"against": 7}, "path or a URL"),
        ({"split": "test"}, "no split 'test'"),
        ({"workers": 0}, "workers must be"),
        ({"shard_tokens": 0}, "shard_tokens must be"),
    ],
)
def test_bad_settings_are_refused(tmp_path, options, message):
    source = cache_of(tmp_path / "in", [range(1000)])
    with pytest.raises(TokenmillError, match=message):
        dedup(source, tmp_path / "out", **options)


def test_an_evaluation_cache_with_another_tokenizer_is_refused(tmp_path):
    source = cache_of(tmp_path / "in", [[1]], digest="one")
    with pytest.raises(TokenmillError, match="another tokenizer"):
        dedup(source, tmp_path / "out", against=cache_of(tmp_path / "held", [[2]], digest="two"))
