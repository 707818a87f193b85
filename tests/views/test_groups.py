"""`groups`: each is the view that a condition would give, from one index."""

import pickle

import numpy as np
import pytest
from support.attributes import build, values
from support.caches import cache_of, sentences, write_jsonl

import tokenmill
from tokenmill import Loader, Mixture, TokenmillError, TokenmillWarning
from tokenmill.cache.views import formulas, view_index

COUNT = 600
# The last topic is in only one block.
TOPICS = [["art", "it's", "水"][n * n % 7 % 3] if n != 300 else "rare" for n in range(COUNT)]


@pytest.fixture
def web(tmp_path, monkeypatch):
    monkeypatch.setattr(view_index, "BLOCK_DOCUMENTS", 64)
    monkeypatch.setenv("TOKENMILL_HOME", str(tmp_path / "home"))
    documents = [np.full(1 + n * 7 % 23, n) for n in range(COUNT)]
    columns = {"main topic": TOPICS, "score": [n % 5 for n in range(COUNT)]}
    return tokenmill.annotate(cache_of(tmp_path / "web", documents), columns, progress=False)


def by_condition(view, name):
    return view.where(f""""main topic" = '{name.replace("'", "''")}'""")


def batches(data, **options):
    loader = Loader(data, seq_len=32, global_batch_size=2, drop_last=False, **options)
    return [batch["input_ids"].tolist() for batch in loader]


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
@pytest.mark.parametrize(
    "make",
    [
        lambda web: web,
        lambda web: web.where("document < 100 OR document >= 290").repeat("1 + score / 3"),
        lambda web: tokenmill.open_cache(
            [web.where("score < 2").repeat(2), web.where("score > 2")]
        ),
    ],
)
def test_each_group_is_the_view_of_its_condition(web, make, packing):
    view = make(web)
    groups = view.groups("main topic")
    assert list(groups) == ["art", "it's", "rare", "水"]
    for name, group in pickle.loads(pickle.dumps(groups)).items():
        twin = by_condition(view, name)
        assert group.documents.tolist() == twin.documents.tolist()
        assert (group.fingerprint, group.num_tokens) == (twin.fingerprint, twin.num_tokens)
        assert group.where("score > 0").fingerprint == twin.where("score > 0").fingerprint
        assert group[-1].tolist() == twin[-1].tolist()
        own = batches(group, packing=packing, index_dir=f"{web._dataset.location}-indexes")
        assert own == batches(twin, packing=packing)


def test_groups_work_in_mixtures_stages_and_exclusions(web, tmp_path):
    def run(groups, index_dir):
        mixture = Mixture(groups, dict.fromkeys(groups, 1))
        stages = [tokenmill.Stage(mixture, steps=20), tokenmill.Stage(web, steps=40)]
        left_out = [tokenmill.Exclude(groups["art"])]
        return batches(stages, transforms=left_out, index_dir=tmp_path / index_dir)

    groups = web.groups("main topic")
    assert run(groups, "a") == run({name: by_condition(web, name) for name in groups}, "b")


def test_one_index_serves_all_the_groups(web, tmp_path):
    groups = web.groups("document % 200")
    assert groups["7"].documents.tolist() == [7, 207, 407]
    Loader(Mixture(groups), seq_len=8, global_batch_size=64)[0]
    assert len(list((tmp_path / "home").rglob("blocks.json"))) == 1


def test_values_become_text_and_a_null_is_in_no_group(web):
    assert list(web.groups("score >= 3")) == ["false", "true"]
    assert web.groups("1")["1"].fingerprint == web.fingerprint
    with pytest.warns(TokenmillWarning, match="null for 120 documents"):
        assert list(web.groups("nullif(score, 2)")) == ["0", "1", "3", "4"]
    assert web.where("false").groups("score") == {}


def test_overlaps_with_a_group_are_still_found(web):
    groups = web.groups("score")
    sources = {**groups, "first": web.select(range(10))}
    with pytest.warns(TokenmillWarning, match="'0' and 'first' overlap: both hold 2 documents"):
        batches(Mixture(sources))
    with pytest.warns(TokenmillWarning, match="both hold 120 documents"):
        batches(Mixture({**groups, "again": groups["3"]}))
    with pytest.raises(TokenmillError, match="where other sources overlap"):
        batches(Mixture(sources, max_epochs=1))
    assert batches(Mixture(groups, max_epochs=1))


def test_a_group_holds_in_the_other_splits(tmp_path):
    records = [{"text": text, "topic": n % 3} for n, text in enumerate(sentences(300))]
    source = write_jsonl(tmp_path / "a.jsonl", records)
    web = build(source, tmp_path / "web", fields="topic", validation_fraction=0.2)
    tokenmill.copy_cache(web.groups("topic")["1"], tmp_path / "one", progress=False)
    assert {*values(tokenmill.open_cache(tmp_path / "one", "validation"), "topic")} == {1}


def test_what_cannot_be_grouped_by_is_refused(web, monkeypatch):
    monkeypatch.setattr(formulas, "MOST_GROUPS", 100)
    for by, problem in [
        ("scor", "Did you mean 'score'"),
        ("[score]", "must give one value"),
        (["score"], "Name an attribute"),
        ("document", "more than 100 values"),
    ]:
        with pytest.raises(TokenmillError, match=problem):
            web.groups(by)


def test_a_state_holds_for_a_group_what_it_holds_for_its_condition(web):
    def state(views):
        return Loader(Mixture(views), seq_len=8, global_batch_size=4).state_dict()

    view = web.repeat("1 + score")
    groups = view.groups("main topic")
    assert state(groups) == state({name: by_condition(view, name) for name in groups})


def test_both_zeros_are_one_group(tmp_path):
    cache = tokenmill.build(iter("abc"), tmp_path / "cache", tokenizer="bytes")
    tokenmill.annotate(cache, {"score": [0.0, -0.0, 0.5]})
    assert {name: len(view) for name, view in cache.groups("score").items()} == {"0.0": 2, "0.5": 1}
