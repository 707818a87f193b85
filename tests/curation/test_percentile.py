"""`Percentile`, against places that are added up one document at a time."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.attributes import build, values
from support.caches import cache_of, sentences, write_jsonl
from support.seeing import command

import tokenmill
from tokenmill import Percentile, TokenmillError
from tokenmill.prepare.annotators import percentile


def annotate(cache, attributes, **options):
    return tokenmill.annotate(cache, attributes, **{"workers": 1, "progress": False} | options)


def scored(path, lengths, **columns):
    documents = [np.full(length, n % 60_000) for n, length in enumerate(lengths)]
    return annotate(cache_of(path, documents), columns)


def small_ranges(monkeypatch):
    monkeypatch.setattr(percentile, "_DOCUMENTS_AT_ONCE", 16)
    monkeypatch.setattr(percentile, "_SAMPLES_IN_A_RANGE", 4)


def check_places(found, lengths, scores, groups):
    """Equal scores may come in any order, so `found` decides among those."""
    ranked = [n for n in range(len(found)) if None not in (scores[n], groups[n])]
    assert [n for n, place in enumerate(found) if place is not None] == ranked
    for group in {groups[n] for n in ranked}:
        own = sorted((scores[n], found[n], lengths[n]) for n in ranked if groups[n] == group)
        total, below = sum(length for *_, length in own), 0
        for _, place, length in own:
            assert place == pytest.approx((below + length / 2) / total, abs=1e-6)
            below += length


SCORES = st.sampled_from([None, -np.inf, np.inf, -0.0, 0.0, 1.0, 1 + 1e-12]) | st.floats(-9, 9)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(st.integers(1, 50), SCORES, st.sampled_from([None, "a", "b", "c"])), max_size=90
    )
)
def test_places_are_exact_in_every_group(tmp_path_factory, rows):
    lengths, scores, groups = map(list, zip((3, 0.5, "a"), *rows, strict=True))
    cache = scored(tmp_path_factory.mktemp("web"), lengths, score=scores, topic=groups)
    with pytest.MonkeyPatch.context() as monkeypatch:
        small_ranges(monkeypatch)
        annotate(cache, {"all": Percentile("score"), "own": Percentile("score", by="topic")})
    annotate(cache, Percentile("score", by="topic"))
    check_places(values(cache, "all"), lengths, scores, [0] * len(lengths))
    check_places(values(cache, "own"), lengths, scores, groups)
    assert values(cache, "percentile") == values(cache, "own")


def test_a_hash_orders_equal_scores(tmp_path):
    lengths = [1 + n % 40 for n in range(20_000)]
    cache = scored(tmp_path / "web", lengths, score=[n % 3 for n in range(20_000)])
    best = annotate(cache, Percentile("score")).where("percentile >= 0.9")
    assert best.num_tokens / cache.num_tokens == pytest.approx(0.1, abs=1e-4)
    assert {*values(best, "score")} == {2}
    assert best.documents.mean() == pytest.approx(10_000, rel=0.05)
    assert best.fingerprint == "9bc1e9bf5ebb8272449113db34e346f0"


def test_a_view_is_ranked_alone(tmp_path, monkeypatch):
    small_ranges(monkeypatch)
    lengths, scores = [1 + n % 7 for n in range(100)], [n * 37 % 11 for n in range(100)]
    cache = scored(tmp_path / "web", lengths, score=scores)
    annotate(cache.where("document % 3 = 0 AND document > 40").repeat(2), Percentile("-score"))
    inside = [-score if n % 3 == 0 and n > 40 else None for n, score in enumerate(scores)]
    check_places(values(cache, "percentile"), lengths, inside, [0] * 100)


def test_a_union_is_ranked_as_one_cache_and_old_members_keep_theirs(tmp_path):
    records = [{"text": text, "score": n // 40} for n, text in enumerate(sentences(200))]

    def built(name, rows):
        return build(write_jsonl(tmp_path / f"{name}.jsonl", rows), tmp_path / name, fields="score")

    old, new, both = built("old", records[:130]), built("new", records[130:]), built("b", records)
    union = tokenmill.open_cache([old, new])
    expected = values(annotate(both, Percentile("score")), "percentile")
    assert values(annotate(union, {"p": Percentile("score")}, workers=2), "p") == expected

    alone = values(annotate(old, Percentile("score")), "percentile")
    for _ in range(2):
        assert values(annotate(union, Percentile("score")), "percentile") == alone + expected[130:]


def test_the_command_ranks_each_split_and_notices_new_scores(tmp_path):
    records = [{"text": text, "quality": n, "t": n % 2} for n, text in enumerate(sentences(300))]
    source, out = write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "web"
    build(source, out, fields="quality,t", validation_fraction=0.2)
    for _ in range(2):
        said = command("annotate", out, "percentile", "quality", "--by", "t", "--name", "rank")
        assert "rank >= 0.9" in said
    for split in ("train", "validation"):
        cache = tokenmill.open_cache(out, split)
        check_places(*(values(cache, name) for name in ("rank", "tokens", "quality", "t")))
    annotate(out, {"quality": lambda texts: [len(text) for text in texts]}, overwrite=True)
    with pytest.raises(TokenmillError, match="already has an attribute 'rank'"):
        annotate(out, {"rank": Percentile("quality", by="t")})


def test_what_is_no_score_is_refused(tmp_path):
    cache = scored(tmp_path / "web", [2, 3], score=[1, 2], topic=["a", "b"])
    for score, problem in [("scor", "Did you mean"), ("topic", "must give a number")]:
        with pytest.raises(TokenmillError, match=problem):
            annotate(cache, Percentile(score))
    with pytest.raises(TokenmillError, match="must be a string"):
        Percentile("score", by=["topic"])


def test_integers_that_a_float_would_merge_are_refused(tmp_path):
    steps = np.random.RandomState(0).permutation(40)
    cache = scored(tmp_path / "c", [3] * 40, time=2**60 + steps)
    for score in "time", "-time", "time::HUGEINT":
        with pytest.raises(TokenmillError, match="cannot be ranked exactly"):
            annotate(cache, Percentile(score))
    for score, expected in (f"time - {2**60}", steps), ("time::DOUBLE", [0] * 40):
        ranked = annotate(cache, Percentile(score), overwrite=True)
        found = ranked.attributes("percentile").column(0).to_pylist()
        check_places(found, [3] * 40, list(expected), [""] * 40)
