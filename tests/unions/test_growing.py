"""A corpus grows by one more member, and nothing that was true of the earlier ones changes."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import object_stores
from support.caches import sentences
from support.rows import FIRST, listed, numbered, stored, varied
from support.seeing import command, recipe, text_cache
from support.token_files import lists
from support.tokenizers import added as added_token
from support.tokenizers import save as save_tokenizer
from support.tokenizers import word_spec

import tokenmill
from tokenmill import Loader, Mixture, Stage, TokenmillError, open_cache

RUN = {"seq_len": 8, "global_batch_size": 2}


def snapshots(folder, counts=(30, 20, 25), seed=0):
    """Caches in which every token is unique, each with a score."""
    caches, first = [], FIRST
    for number, count in enumerate(counts):
        lengths = varied(count, seed=seed + number)
        caches.append(stored(folder, numbered(lengths, first=first), per_shard=7))
        tokenmill.annotate(caches[-1], {"score": np.arange(count) % 5}, progress=False)
        first += sum(lengths)
    return caches


def served(batches):
    return [id_ for batch in batches for id_ in batch["input_ids"].ravel().tolist() if id_ >= FIRST]


def test_earlier_documents_keep_their_numbers_attributes_and_samples(tmp_path):
    caches = snapshots(tmp_path)
    larger = open_cache(caches)
    for earlier in (caches[0], open_cache(caches[:2])):
        count = len(earlier)
        assert lists(larger)[:count] == lists(earlier)
        assert larger.attributes()[:count] == earlier.attributes()
        for view in (lambda c: c.sample(0.4), lambda c: c.where("score > 1").repeat(1.5)):
            kept = sorted(d for d in view(larger).documents if d < count)
            assert kept == sorted(view(earlier).documents)


@settings(max_examples=30)
@given(
    seed=st.integers(0, 50),
    steps=st.tuples(st.integers(1, 8), st.integers(1, 8)),
    packings=st.tuples(*[st.sampled_from(["concat", "best_fit", "split"])] * 3),
    condition=st.sampled_from(["true", "score > 0"]),
    order=st.sampled_from([(0, 1, 2), (2, 0, 1), (1, 2, 0)]),
)
def test_later_stages_serve_every_token_once_and_checkpoints_load(
    tmp_path, seed, steps, packings, condition, order
):
    caches = snapshots(tmp_path, seed=seed)
    data = caches[0], open_cache(caches[:2]), open_cache([caches[n] for n in order])
    data = [each.where(condition) for each in data]
    lengths = [{"steps": steps[0]}, {"steps": steps[1]}, {"epochs": 1}]
    stages = [Stage(d, packing=p, **n) for d, p, n in zip(data, packings, lengths, strict=True)]
    batches = list(Loader(stages, drop_last=False, **RUN))
    assert Counter(served(batches)) == Counter(id_ for ids in lists(data[2]) for id_ in ids)

    before = Loader(data[0], packing=packings[0], epochs=None, **RUN)
    before.seek(steps[0])
    grown = Loader(stages, drop_last=False, **RUN)
    grown.load_state_dict(json.loads(json.dumps(before.state_dict())))
    assert list(map(listed, grown)) == list(map(listed, batches[steps[0] :]))


def test_a_state_does_not_load_into_a_union_that_has_grown(tmp_path):
    caches = snapshots(tmp_path)
    earlier = Loader(open_cache(caches[:2]), **RUN)
    earlier.seek(3)
    with pytest.raises(TokenmillError, match=r"[Ss]tage"):
        Loader(open_cache(caches), **RUN).load_state_dict(earlier.state_dict())


def test_an_exclusion_of_one_member_holds_in_the_union(tmp_path):
    caches = snapshots(tmp_path)
    bad = caches[1].where("score = 2")
    exclusion = tokenmill.Exclude(bad)
    union = open_cache(caches)
    found = served(Loader(union, transforms=[exclusion], drop_last=False, **RUN))
    assert set(found) == {id_ for ids in lists(union.without(bad)) for id_ in ids}
    assert len(union.without(bad)) == len(union) - len(bad)


def test_a_condition_names_the_members_that_lack_its_attribute(tmp_path):
    old = text_cache(tmp_path / "old", {"a.jsonl": sentences(5, 1)})
    text_cache(tmp_path / "new", {"a.jsonl": sentences(5, 2)})
    tokenmill.annotate(old, {"score": np.arange(5)}, progress=False)
    union = open_cache([tmp_path / "old", tmp_path / "new"])
    for view in (lambda: union.where("score > 1 OR score IS NULL"), lambda: union.repeat("score")):
        with pytest.raises(TokenmillError, match=f"{tmp_path}/new"):
            len(view())


def test_show_names_each_documents_member(tmp_path):
    for name in ("web-9", "web-10"):
        text_cache(tmp_path / "caches" / name, {"a.jsonl": [f"first of {name}", "second"]})
        shutil.rmtree(tmp_path / "caches" / f"{name}-text")
    glob = tmp_path / "caches/web-*"
    assert "document 2  web-10: a.jsonl, record 1" in command("show", glob, "--document", 2)
    both = command("show", glob, "--file", "a.jsonl", "--record", 2)
    assert "document 1  web-9: a.jsonl" in both and "document 3  web-10: a.jsonl" in both
    batch = command("show", glob, "--seq-len", 32, "--global-batch-size", 1, "--step", 0)
    assert "web-9: a.jsonl, record" in batch


def test_a_cache_is_listed_once(tmp_path):
    cache, other, _ = snapshots(tmp_path)
    for members in ([cache, other, cache], [cache, cache.where("score > 1")]):
        with pytest.raises(TokenmillError, match="hold the same documents"):
            open_cache(members)
    assert len(open_cache([cache.where("score <= 1"), cache.where("score > 1")])) == len(cache)


def with_added_tokens(folder, count):
    spec = word_spec()
    spec["added_tokens"] += [added_token(6 + n, f"<|added_{n}|>") for n in range(count)]
    return {"tokenizer": save_tokenizer(folder, spec), "eos": "</s>"}


@pytest.mark.parametrize("added", [3, 2**16])  # the second needs ids of 32 bits
def test_one_vocabulary_may_add_tokens_to_another(tmp_path, added):
    plain, more = with_added_tokens(tmp_path / "a", 0), with_added_tokens(tmp_path / "b", added)
    texts = [{"a.jsonl": [f"a {'b c ' * n}{last}" for n in range(40)]} for last in "ab"]
    old = text_cache(tmp_path / "old", texts[0], **plain)
    rebuilt = text_cache(tmp_path / "rebuilt", texts[0], **more)
    new = text_cache(tmp_path / "new", texts[1], **more)
    assert open_cache([old, new]).vocab_size == old.vocab_size + added
    for together in (open_cache, lambda caches: Mixture(dict(zip("ab", caches, strict=True)))):
        ours, theirs = (Loader(together([first, new]), steps=30, **RUN) for first in (old, rebuilt))
        assert list(map(listed, ours)) == list(map(listed, theirs))

    other = text_cache(tmp_path / "other", texts[1])
    with pytest.raises(TokenmillError, match="different vocabularies"):
        open_cache([old, other])


def test_members_on_a_disk_and_in_a_bucket(tmp_path):
    texts = [sentences(30, seed) for seed in range(3)]
    twin = text_cache(tmp_path / "twin", {"a.jsonl": [text for each in texts for text in each]})
    with object_stores.s3_server("moto", tmp_path) as port:
        keys = {"storage_options": object_stores.options(port)}
        for out, each in zip(
            [tmp_path / "a", "s3://corpus/w/9", "s3://corpus/w/10"], texts, strict=True
        ):
            tokenmill.build(iter(each), out, tokenizer="bytes", progress=False, **keys)
        union = open_cache([tmp_path / "a", "s3://corpus/w/*"], **keys)
        assert union.fingerprint == twin.fingerprint
        ours, theirs = (Loader(data, packing="best_fit", steps=9, **RUN) for data in (union, twin))
        assert list(map(listed, ours)) == list(map(listed, theirs))


def test_a_grown_recipe_shows_and_finds_each_document_once(tmp_path):
    text_cache(tmp_path / "a", {"a.jsonl": [*sentences(9, 1), "an old needle"]})
    text_cache(tmp_path / "b", {"b.jsonl": [*sentences(9, 2), "a new needle"]})
    stages = [{"data": "a", "steps": 2}, {"data": ["a", "b"]}]
    path = recipe(tmp_path / "run.toml", stages=stages, drop_last=False, **RUN)
    for words in (["--document", 19], ["--file", "b.jsonl", "--record", 10]):
        shown = command("show", path, *words)
        assert "a new needle" in shown and "The run uses it" in shown
    hits = json.loads(command("search", path, "needle", "--json", "--workers", 1))["hits"]
    assert [(hit["document"], bool(hit["uses"])) for hit in hits] == [(9, True), (19, True)]
