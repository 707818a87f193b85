"""A rewrite that drops a cluster's keeper leaves another member in its place."""

import random
import string

import pytest
from support.attributes import build, values
from support.caches import write_jsonl
from support.prose import passages

import tokenmill
from tokenmill import NearDuplicates

QUIET = {"workers": 1, "progress": False}
A, B, C = passages(200, 8)[:3]
NEAR_A, NEARER_A = f"{A} and five more words here", f"{A} too"


def annotated(tmp_path, texts, scores, name=None, **options):
    records = [{"text": text, "score": score} for text, score in zip(texts, scores, strict=True)]
    cache = build(write_jsonl(tmp_path / "web.jsonl", records), tmp_path / "web", fields=["score"])
    found = NearDuplicates(best="score", **options)
    return tokenmill.annotate(cache, {name: found} if name else found, **QUIET)


def staying(cache, condition="NOT duplicate"):
    return [cache.decode(ids[:-1]) for ids in cache.where(condition)]


@pytest.mark.parametrize("shard_tokens", [None, 1000])
@pytest.mark.parametrize("name", [None, "v2"])
def test_dedup_passes_a_keepers_place_to_its_copy(tmp_path, name, shard_tokens):
    cache = annotated(tmp_path, [NEAR_A, A, B, A, B, C], [0, 1, 5, 9, 1, 0], name)
    condition = "NOT v2_duplicate" if name else "NOT duplicate"
    assert cache.where(condition).documents.tolist() == [2, 3, 5]
    unique = tokenmill.dedup(cache, tmp_path / "unique", shard_tokens=shard_tokens, **QUIET)
    assert staying(unique, condition) == [A, B, C]


def test_an_unchecked_cluster_keeps_a_member_too(tmp_path):
    cache = annotated(tmp_path, [A, A, B], [0, 9, 0], check_matches=False)
    assert staying(tokenmill.dedup(cache, tmp_path / "unique", **QUIET)) == [A, B]


def test_after_cutting_spans_the_member_that_has_the_text_stays(tmp_path):
    cache = annotated(tmp_path, [A, B, NEAR_A], [0, 0, 9])
    cut = tokenmill.dedup(cache, tmp_path / "cut", min_span=100, **QUIET)
    assert len(cut) == 3
    assert staying(cut) == [A, B]


@pytest.mark.parametrize("rewrite", [tokenmill.copy_cache, tokenmill.dedup, tokenmill.reorder])
def test_a_view_without_the_keeper_is_written_with_the_most_similar_member(tmp_path, rewrite):
    cache = annotated(tmp_path, [NEAR_A, NEARER_A, A, B], [0, 0, 9, 0])
    options = {"by": "length"} if rewrite is tokenmill.reorder else {}
    written = rewrite(cache.where("score < 9"), tmp_path / "out", **options, **QUIET)
    assert sorted(staying(written)) == sorted([NEARER_A, B])


def test_no_near_copy_of_held_out_text_takes_a_keepers_place(tmp_path):
    cache = annotated(tmp_path, [A, NEAR_A, B], [9, 0, 0])
    exam = build(write_jsonl(tmp_path / "exam.jsonl", [A]), tmp_path / "exam")
    assert staying(tokenmill.dedup(cache, tmp_path / "unique", against=exam, **QUIET)) == [B]

    write_jsonl(tmp_path / "raw/train.jsonl", [NEAR_A, B])
    write_jsonl(tmp_path / "raw/validation.jsonl", [A])
    split = tokenmill.annotate(build(tmp_path / "raw", tmp_path / "split"), NearDuplicates())
    copy = tokenmill.copy_cache(split, tmp_path / "copy", **QUIET)
    assert values(copy, "duplicate") == [True, False]


def test_dedup_keeps_no_copy_from_outside_the_view_that_was_compared(tmp_path):
    records = [{"text": text, "score": n} for n, text in enumerate([A, A, NEAR_A, B])]
    cache = build(records, tmp_path / "web", fields=["score"])
    good = tokenmill.annotate(cache.where("score > 0"), NearDuplicates(), **QUIET)
    with pytest.raises(tokenmill.TokenmillError, match="Only some documents"):
        tokenmill.dedup(tmp_path / "web", tmp_path / "unique", **QUIET)
    assert staying(tokenmill.dedup(good, tmp_path / "unique", **QUIET)) == [A, B]
    assert len(tokenmill.dedup(tmp_path / "web", tmp_path / "all", where="true", **QUIET)) == 3


@pytest.mark.parametrize("ending", ["", " mirrored"])
def test_every_piece_of_a_divided_keeper_stays(tmp_path, ending):
    chance, quiet = random.Random(0), {"workers": 1, "progress": False}
    body = " ".join("".join(chance.choices(string.ascii_lowercase, k=6)) for _ in range(200))
    left, repeat, right = (
        "<LEFT-HALF-OF-IT",
        "[a licence line that many pages have]",
        "RIGHT-HALF-OF-IT>",
    )
    page = f"a heading {left}{repeat}{right} {body}"
    texts = [f"1{left}{right}2", f"3{repeat}4", page, page + ending]
    cache = tokenmill.build(iter(texts), tmp_path / "0", tokenizer="bytes", **quiet)
    cache = tokenmill.annotate(cache, tokenmill.NearDuplicates(), **quiet)
    for number in (1, 2):
        cache = tokenmill.dedup(cache, tmp_path / str(number), min_span=30, **quiet)
        kept = [cache.decode(ids) for ids in cache.where("NOT duplicate AND record > 2")]
        assert len(kept) == 2 and "a heading" in kept[0] and body in kept[1]
