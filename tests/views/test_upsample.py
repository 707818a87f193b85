"""`upsample`: its budget, its cap and its curve."""

import pickle

import numpy as np
import pytest
from support.attributes import build, values
from support.caches import cache_of, sentences, write_jsonl

import tokenmill
from tokenmill import TokenmillError

COUNT = 20_000
LENGTHS = 1 + np.arange(COUNT) * 7 % 19
PLACES = np.arange(COUNT) * 7919 % COUNT / COUNT


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    cache = cache_of(tmp_path_factory.mktemp("web"), [np.full(n, n) for n in LENGTHS])
    columns = {"p": PLACES, "holes": np.where(np.arange(COUNT) % 2, PLACES, np.nan)}
    return tokenmill.annotate(cache, columns, progress=False)


def copies(view):
    return np.bincount(view.documents, minlength=COUNT)


def slow_curve(times, drop, cap):
    """Each document's copies before rounding: the steepest curve that stays within the cap."""
    distance = np.maximum(PLACES - drop, 1e-4)
    shapes = [(2, growth) for growth in np.linspace(2, 0, 50)]
    for power, growth in shapes + [(power, 0) for power in np.linspace(2, 0, 200)]:
        curve = (drop <= PLACES) * distance**power * np.exp(growth * distance)
        curve *= times * LENGTHS.sum() / (curve @ LENGTHS)
        if curve.max() <= cap:
            break
    return curve


@pytest.mark.parametrize(
    ("times", "drop", "cap"),
    [(0.2, 0.4, 7), (1.2, 0.4, 7), (2.5, 0.4, 7), (4.1, 0.4, 7), (0.5, 0, 1), (3, 0.75, 100)],
)
def test_it_meets_the_budget_and_the_cap_on_the_curve(web, times, drop, cap):
    budget = int(times * web.num_tokens)
    view = web.upsample("p", tokens=budget, drop=drop, max_repeats=cap)
    assert budget <= view.num_tokens <= 1.003 * budget
    found, expected = copies(view), slow_curve(times, drop, cap)
    assert found.max() <= cap and not found[drop > PLACES].any()
    assert np.abs(found - expected).max() < 1.2
    for tenth in range(10):
        own = tenth == PLACES // 0.1
        assert found[own].mean() == pytest.approx(expected[own].mean(), abs=0.05)


def test_a_view_with_uneven_percentiles_meets_its_budget_too(web):
    view = web.where("p < 0.7 OR document % 10 = 1").upsample("holes", tokens="50k")
    assert 50_000 <= view.num_tokens <= 50_150
    assert (view.documents % 2).all() and copies(view).max() <= 7


def test_the_most_that_can_be_met_is_named_and_can_be_asked_for(web):
    most = 3 * int(LENGTHS[PLACES >= 0.5].sum())
    with pytest.raises(TokenmillError, match=f"The most is {most:,}"):
        web.upsample("p", tokens=most + 1, drop=0.5, max_repeats=3)
    view = web.upsample("p", tokens=most, drop=0.5, max_repeats=3)
    assert view.fingerprint == web.where("p >= 0.5").repeat(3).fingerprint


def test_its_choices_are_frozen_and_follow_the_seed(web):
    views = [web.upsample("p", tokens=tokens) for tokens in ("100K", "250K", "500K")]
    assert [view.fingerprint for view in views] == [
        "631ffaab88e2a5a479e051ef4c0baf67",
        "f3142508554c6a39d1bbf884ece51f0a",
        "8a22722795cf95a2727654d42371822d",
    ]
    assert pickle.loads(pickle.dumps(views[0])).fingerprint == views[0].fingerprint
    assert web.upsample("p", tokens="100K", seed=1).fingerprint != views[0].fingerprint
    assert web.without(views[0]).documents.tolist() == np.where(copies(views[0]) == 0)[0].tolist()


def test_other_splits_lose_what_is_dropped_and_repeat_nothing(tmp_path):
    records = [{"text": text, "p": n / 300} for n, text in enumerate(sentences(300))]
    source = write_jsonl(tmp_path / "a.jsonl", records)
    web = build(source, tmp_path / "web", fields="p", validation_fraction=0.2)
    tokenmill.copy_cache(web.upsample("p", tokens="50K"), tmp_path / "best", progress=False)
    before, after = (tokenmill.open_cache(tmp_path / n, "validation") for n in ("web", "best"))
    assert values(after, "p") == [p for p in values(before, "p") if p >= 0.4]


@pytest.mark.parametrize(
    ("keywords", "problem"),
    [
        ({"percentile": "p * 5"}, "Make them from a score with the annotator Percentile"),
        ({"percentile": "q"}, "has no attribute 'q'"),
        ({"tokens": "lots"}, "tokens must be a whole number"),
        ({"tokens": 0}, "tokens must be a whole number"),
        ({"drop": 1}, "drop must be below 1"),
        ({"drop": 40}, "drop must be a number from 0 to 1"),
        ({"max_repeats": 2.5}, "max_repeats must be a whole number"),
    ],
)
def test_wrong_settings_are_refused(web, keywords, problem):
    with pytest.raises(TokenmillError, match=problem):
        web.upsample(**{"percentile": "p", "tokens": 100} | keywords)


def test_a_view_that_repeats_is_refused(web):
    with pytest.raises(TokenmillError, match="repeats some already"):
        web.repeat(2).upsample("p", tokens=100)
