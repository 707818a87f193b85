"""`NearDuplicates`, against exact Jaccard similarity and a slow twin."""

import random
import shlex
import shutil
from itertools import pairwise

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from support.attributes import build, values
from support.caches import cache_of, snapshot, write_jsonl
from support.commands import run
from support.prose import passages, shingles
from support.seeing import HOSTILE_TEXTS, command, recipe
from support.words import slow_hash, slow_words

import tokenmill
from tokenmill import NearDuplicates, TokenmillError
from tokenmill.prepare.annotate import shared_pass
from tokenmill.prepare.annotate.texts import Texts
from tokenmill.prepare.annotators.duplicates import (
    clusters,
    comparison,
    groups,
    key_files,
    matching,
    minhash,
)
from tokenmill.prepare.jobs.spill import SpillFolder
from tokenmill.randomness import hashes, key_for, mix

NAMES = ["duplicate", "cluster", "cluster_size", "duplicate_similarity"]
A, B, C, D = passages(200, 8)[:4]


def annotate(cache, found=None, **options):
    options = {"workers": 1, "progress": False} | options
    return tokenmill.annotate(cache, found or NearDuplicates(), **options)


def cache_with(path, records, **options):
    return build(write_jsonl(path.with_suffix(".jsonl"), records), path, **options)


def edited(text, count, seed=0):
    words, chance = text.split(), random.Random(seed)
    for place in chance.sample(range(len(words)), count):
        words[place] = f"x{chance.getrandbits(40)}"
    return " ".join(words)


def keys_of(texts, **options):
    hasher = minhash.MinHash(**{"ngram": 5, "bands": 14, "rows": 8, "seed": 0} | options)
    return hasher.keys(Texts.of(texts), Texts.of(texts))


def spy_on(monkeypatch, method):
    """A list that gets the texts given to a method of `MinHash`, but for those that compile it."""
    seen, original = [], getattr(minhash.MinHash, method)

    def spy(self, texts, *more):
        seen.extend(text for text in texts.strings() if len(text) > 64)
        return original(self, texts, *more)

    monkeypatch.setattr(minhash.MinHash, method, spy)
    return seen


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(shared_pass, "_LEAST_UNIT", 3000)
    monkeypatch.setattr(shared_pass, "_STAGED_BYTES", 400)
    monkeypatch.setattr(key_files, "_FILE_BYTES", 2000)
    monkeypatch.setattr(matching, "_capacity", lambda _: 300)
    monkeypatch.setattr(clusters, "_BATCH_DOCUMENTS", 5)
    monkeypatch.setattr(clusters, "BATCH_TOKENS", 700)
    monkeypatch.setattr(clusters, "_REMEMBERED_SHINGLES", 100)
    monkeypatch.setattr(comparison, "_LEAST_UNIT", 20)
    monkeypatch.setattr(comparison, "BLOCK_DOCUMENTS", 7)


@pytest.mark.parametrize("check_matches", [True, False])
@pytest.mark.parametrize("options", [{}, {"threshold": 0.55}])
def test_matches_follow_the_curve_of_exact_jaccard_similarity(tmp_path, options, check_matches):
    originals = passages(80, 7)
    copies = [edited(text, n % 11, n) for n, text in enumerate(originals)]
    pairs = [(shingles(one), shingles(other)) for one, other in zip(originals, copies, strict=True)]
    similarity = np.array([len(one & other) / len(one | other) for one, other in pairs])
    cache, count, matched = cache_with(tmp_path / "c", originals + copies), len(pairs), []
    for seed in range(8):
        found = NearDuplicates(seed=seed, check_matches=check_matches, **options)
        cluster = np.array(values(annotate(cache, found, overwrite=True), "cluster"))
        assert (cluster % count == np.arange(2 * count) % count).all()  # no two unrelated texts
        matched.append(cluster[:count] == cluster[count:])
    chance = 1 - (1 - similarity**found.rows) ** found.bands
    if check_matches:
        chance[similarity < options.get("threshold", 0.75)] = 0
    for low, high in (0, 0.4), (0.4, 0.55), (0.55, 0.7), (0.7, 0.85), (0.85, 1):
        within = (low < similarity) & (similarity <= high)
        expected, spread = 8 * chance[within], 8 * (chance * (1 - chance))[within]
        assert within.sum() > 15
        assert abs(np.sum(matched, 0)[within].sum() - expected.sum()) < 4 * spread.sum() ** 0.5 + 1


@pytest.mark.parametrize("threshold", [0.3, 0.5, 0.75, 0.9, 0.98])
def test_the_share_of_pairs_that_are_found_at_the_threshold(threshold):
    found = NearDuplicates(threshold=threshold)
    assert 1 - (1 - threshold**found.rows) ** found.bands >= 0.7
    found = NearDuplicates(threshold=threshold, check_matches=False)
    assert abs((1 - 0.5 ** (1 / found.bands)) ** (1 / found.rows) - threshold) < 0.03


def test_the_keys_never_change():
    texts = ["The quick brown fox jumps over the lazy dog.", "我爱你，中国的大好河山", "hi", "🙂"]
    keys = keys_of(texts)[:, :14]
    assert xxhash.xxh64_hexdigest(keys.astype("<u8").tobytes()) == "b0ecab000c4bd87a"


def slow_shingles(text, ngram):
    if not (words := slow_words(text)):
        return {xxhash.xxh3_64_intdigest("".join(text.split()).encode())}
    starts = range(max(len(words) - ngram + 1, 1))
    return {slow_hash(b"".join(words[at : at + ngram])) for at in starts}


def slow_keys(text, ngram, bands, rows):
    odd = [shingle | 1 for shingle in slow_shingles(text, ngram)]
    factors = hashes(key_for(0, "minhash"), np.arange(bands * rows)).tolist()
    minima = [min(each * (factor | 1) % 2**32 for each in odd) for factor in factors]
    keys = hashes(key_for(0, "bands"), np.arange(bands))
    for row in np.array(minima, np.uint64).reshape(rows, bands):
        keys = mix(keys + row)
    return [*keys.tolist(), xxhash.xxh3_64_intdigest(text.encode())]


@given(
    st.lists(st.text("aB 水é🙂.\r\n", max_size=80) | st.text(max_size=20), min_size=1, max_size=4),
    st.integers(1, 6),
    st.sampled_from([3, 2**18]),
)
def test_shingles_and_keys_equal_a_slow_twins_in_any_windows(monkeypatch, texts, ngram, window):
    monkeypatch.setattr("tokenmill.prepare.annotators.words._WINDOW_BYTES", window)
    found = minhash.MinHash(ngram=ngram, bands=5, rows=2, seed=0).shingles(Texts.of(texts))
    assert [each.tolist() for each in found] == [sorted(slow_shingles(t, ngram)) for t in texts]
    keys = keys_of(texts, ngram=ngram, bands=5, rows=2)
    assert keys.tolist() == [slow_keys(text, ngram, 5, 2) for text in texts]


def test_the_keys_of_very_long_words_and_of_many_words():
    texts = [f"{'a' * 1500} b {'c' * 1100}", random_words(5000, 0)]
    assert keys_of(texts, bands=5, rows=2).tolist() == [slow_keys(t, 5, 5, 2) for t in texts]


def test_unchecked_clusters_equal_a_slow_twins_in_any_blocks(tmp_path, small_blocks):
    chance, texts = random.Random(0), passages(60)[:25]
    for n in range(150):  # copies of copies, so that chains form
        texts.append(edited(chance.choice(texts), chance.randrange(3), n))
    chance.shuffle(texts)
    scores = [chance.choice([None, 1, 2, 3]) for _ in texts]
    records = [{"text": t, "my score": s} for t, s in zip(texts, scores, strict=True)]
    keys = [set(keys_of([text])[0].tolist()) for text in texts]
    linked = [{n} for n in range(len(texts))]
    for one, other in np.argwhere([[bool(a & b) for a in keys] for b in keys]):
        joined = linked[one] | linked[other]
        linked = [joined if n in joined else group for n, group in enumerate(linked)]
    assert max(map(len, linked)) > 8

    cache = cache_with(tmp_path / "c", records, fields=["my score"], shard_bytes=5000)
    annotate(cache, NearDuplicates(check_matches=False))
    assert values(cache, "cluster") == list(map(min, linked))
    assert values(cache, "cluster_size") == list(map(len, linked))
    assert values(cache, "duplicate") == [n != min(group) for n, group in enumerate(linked)]
    for best, sign in ("my score", 1), ('-"my score"', -1):
        annotate(cache, NearDuplicates(best=best, check_matches=False), overwrite=True)
        rank = [(score is None, -sign * (score or 0), n) for n, score in enumerate(scores)]
        kept = {min(group, key=rank.__getitem__) for group in linked}
        assert cache.where("NOT duplicate").documents.tolist() == sorted(kept)


def jaccard(one, other):
    one, other = shingles(one), shingles(other)
    return len(one & other) / len(one | other)


def random_words(count, seed):
    chance = random.Random(seed)
    return " ".join(f"w{chance.getrandbits(30)}" for _ in range(count))


@pytest.mark.parametrize("best", [None, "score"])
def test_each_duplicate_is_like_the_document_that_stays(tmp_path, small_blocks, best):
    chance, texts = random.Random(0), passages(100, 7)[:12]
    for n in range(150):  # copies of copies, so that chains form
        texts.append(edited(chance.choice(texts), chance.randrange(3), n))
    chance.shuffle(texts)
    scores = [chance.randrange(3) if best else 0 for _ in texts]
    first_with_key, keepers, similarities = {}, {}, {}
    for n in sorted(range(len(texts)), key=lambda n: -scores[n]):
        keys = keys_of([texts[n]])[0].tolist()
        others = {first_with_key[key] for key in keys if key in first_with_key}
        others = sorted(others, key=lambda m: (-jaccard(texts[n], texts[m]), -scores[m], m))
        if others and jaccard(texts[n], texts[others[0]]) >= 0.75:
            keepers[n], similarities[n] = others[0], jaccard(texts[n], texts[others[0]])
        else:
            keepers[n], first_with_key = n, dict.fromkeys(keys, n) | first_with_key
    members = [[m for m in keepers if keepers[m] == keepers[n]] for n in range(len(texts))]
    assert 12 < len({*keepers.values()}) < 60

    records = [{"text": text, "score": score} for text, score in zip(texts, scores, strict=True)]
    cache = cache_with(tmp_path / "c", records, fields=["score"], shard_bytes=5000)
    annotate(cache, NearDuplicates(best=best))
    assert values(cache, "duplicate") == [keepers[n] != n for n in range(len(texts))]
    assert values(cache, "duplicate_similarity") == list(map(similarities.get, range(len(texts))))
    assert values(cache, "cluster") == list(map(min, members))
    assert values(cache, "cluster_size") == list(map(len, members))


def test_a_shared_preamble_drops_only_the_copies(tmp_path):
    problems = [f"{random_words(300, 0)} {random_words(70, n + 1)}" for n in range(400)]
    copies = [edited(text, n % 2, n) for n, text in enumerate(problems[::10])]
    cache = annotate(cache_with(tmp_path / "c", problems + copies))
    assert values(cache, "cluster") == [*range(400), *range(0, 400, 10)]
    unchecked = annotate(cache, NearDuplicates(check_matches=False), overwrite=True)
    assert len(unchecked.where("NOT duplicate")) < 300


TEMPLATES = {
    "turns": "{% for m in messages %}{{ m.role }}: {{ m.content }}<eos>{% endfor %}",
    "system inside the first turn": (
        "{% for m in messages if m.role != 'system' %}{{ m.role }}: "
        "{% if loop.first and messages[0].role == 'system' %}"
        "{{ messages[0].content }} {% endif %}{{ m.content }}<eos>{% endfor %}"
    ),
}


@pytest.mark.parametrize("loss_on", ["assistant", "all"])
@pytest.mark.parametrize("template", TEMPLATES)
def test_a_system_prompt_or_a_short_answer_makes_no_conversations_alike(
    tmp_path, template, loss_on
):
    def conversation(n, question, answer):
        system = f"Today is day {n % 2}. {random_words(1500, 0)}"
        turns = {"system": system, "user": question, "assistant": answer}
        return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}

    talks = [(n, random_words(12, n + 1), random_words(150, -n - 99)) for n in range(20)]
    quiz = [(n, random_words(12, n + 50), "Yes.") for n in range(20)]
    copies = [(n, question, edited(answer, 1)) for n, question, answer in talks[:4]] + quiz[-2:]
    records = [conversation(*each) for each in talks + quiz + copies]
    options = {"messages_field": "messages", "chat_template": TEMPLATES[template]}
    built = cache_with(tmp_path / "c", records, loss_on=loss_on, **options)
    for cache in tokenmill.copy_cache(built, tmp_path / "copy", progress=False), built:
        assert values(annotate(cache), "cluster") == [*range(40), 0, 1, 2, 3, 38, 39]
    with pytest.raises(TokenmillError, match="Leave out check_matches=False"):
        annotate(built, NearDuplicates(check_matches=False), overwrite=True)


def test_a_copy_of_any_held_out_document_leaves_the_training_split(tmp_path):
    first = random_words(200, 0)
    second = first + " " + random_words(40, 1)
    near_second = second + " " + random_words(30, 2)
    assert jaccard(first, near_second) < 0.75 < jaccard(first, second)
    write_jsonl(tmp_path / "web/train.jsonl", [near_second, A])
    write_jsonl(tmp_path / "web/validation.jsonl", [first, second])
    web = build(tmp_path / "web", tmp_path / "c")
    for each in web, tmp_path / "c", web.select([0]):
        annotate(each, NearDuplicates(bands=40), overwrite=True)
        assert values(web, "duplicate")[0]
    annotate(tmp_path / "c", where="record = 1 AND file = 'train.jsonl'", overwrite=True)
    assert values(web, "duplicate") == [True, None]


def test_on_a_view_each_cluster_keeps_a_member_of_the_view(tmp_path):
    texts = [B, A, edited(A, 1), edited(A, 2), C, C]
    records = [{"text": text, "good": n not in (1, 5)} for n, text in enumerate(texts)]
    cache = cache_with(tmp_path / "c", records, fields=["good"])
    for view in cache.where("good"), cache.where("good").repeat(2):
        annotate(view, overwrite=True)
        assert values(cache, "duplicate") == [False, None, False, True, False, None]
        assert values(cache, "cluster") == [0, None, 2, 2, 4, None]
    assert "Cluster 2: 2 documents" in command("show", tmp_path / "c", "--cluster", 2)
    annotate(cache.where("good"), NearDuplicates(against=cache), overwrite=True)
    assert values(cache, "duplicate") == [False, None, True, True, True, None]


def test_a_cache_that_is_named_twice_is_compared_once(tmp_path):
    cache = cache_with(tmp_path / "c", [A, B, A])
    (tmp_path / "link").symlink_to(tmp_path / "c")
    annotate([tmp_path / "c", tmp_path / "link"])
    assert values(cache, "duplicate") == [False, False, True]
    with pytest.raises(TokenmillError, match="only what is being annotated"):
        annotate(cache, NearDuplicates(against=tmp_path / "link"), overwrite=True)
    with pytest.raises(TokenmillError, match="given twice"):
        annotate([cache.select([0]), cache.select([1])], overwrite=True)


@given(st.lists(st.tuples(st.integers(0, 39), st.integers(0, 39)), max_size=60), st.integers(1, 9))
def test_union_find(tmp_path, links, step):
    labels = list(range(40))
    for one, other in links:
        low, high = sorted((labels[one], labels[other]))
        labels = [low if label == high else label for label in labels]
    found = groups.Groups(40, tmp_path)
    for at in range(0, len(links), step):
        found.join(*np.array(links[at : at + step]).T.copy())
    found = found.finish()
    assert found.roots.tolist() == labels
    assert found.places[found.members].tolist() == list(range(np.sum(found.places >= 0)))
    batches = [found.members[batch].tolist() for batch in found.batches(step)]
    linked = [n for n in range(40) if labels.count(labels[n]) > 1]
    assert [n for batch in batches for n in batch] == sorted(linked, key=labels.__getitem__)
    assert all(labels[one[-1]] != labels[other[0]] for one, other in pairwise(batches))


def test_a_long_chain_and_many_copies_take_linear_time(tmp_path):
    count = 200_000  # a step for each pair would take hours
    chain = groups.Groups(count, tmp_path)
    chain.join(np.arange(count - 1, 0, -1), np.arange(count - 2, -1, -1))
    assert list(chain.finish().batches(10)) == [slice(0, count)]
    cache = annotate(cache_with(tmp_path / "c", ["Not found", "not  found!"] * (count // 2)))
    assert cache.where("NOT duplicate").documents.tolist() == [0]
    assert set(values(cache, "cluster_size")) == {count}


def test_text_without_spaces_and_very_short_text(tmp_path):
    chance = random.Random(1)
    chinese = ["".join(chr(chance.randrange(0x4E00, 0x5200)) for _ in range(300)) for _ in range(9)]
    thai = ["".join(chr(chance.randrange(0xE01, 0xE2E)) for _ in range(900)) for _ in range(9)]
    short = ["yes", "no", "yes no", "no yes", "a b c d", "a b c e", "🙂", "🙁", "?", "是", "否"]
    unspaced = [text[:150] + text[7] + text[151:] for text in chinese + thai]
    again = [
        "Yes!",
        "NO",
        "yes, no",
        "no\nyes",
        "A b c d.",
        "a-b-c-e",
        " 🙂",
        "🙁\n",
        "?",
        "是。",
        "否",
    ]
    cache = annotate(cache_with(tmp_path / "c", chinese + thai + short + unspaced + again))
    assert values(cache, "cluster") == [*range(len(cache) // 2)] * 2


def test_several_caches_and_held_out_splits(tmp_path):
    files = {"train": [A, B, edited(B, 1), C], "validation": [edited(A, 1), D]}
    for split, texts in files.items():
        write_jsonl(tmp_path / f"web/{split}.jsonl", texts)
    web = build(tmp_path / "web", tmp_path / "one")
    held = tokenmill.open_cache(tmp_path / "one", "validation")
    news = cache_with(tmp_path / "two", [edited(C, 1), edited(D, 1), "alone"])

    annotate(web, NearDuplicates(against_splits=False))
    assert values(web, "duplicate") == [False, False, True, False]
    for found in (
        NearDuplicates(),
        NearDuplicates(against_splits=True),
        NearDuplicates(against=tmp_path / "one"),
    ):
        annotate(web, found, overwrite=True)
        assert values(web, "duplicate") == [True, False, True, False]
        assert "duplicate" not in held.attributes().column_names
    annotate(web, NearDuplicates(against=news.select([1, 2]), against_splits=False), overwrite=True)
    assert values(web, "duplicate") == [False, False, True, False]

    annotate([tmp_path / "one", tmp_path / "two"], overwrite=True)
    assert [values(each, "cluster") for each in (web, held, news)] == [
        [0, 1, 1, 3],
        [0, 5],
        [3, 5, 8],
    ]
    assert values(web, "duplicate") == [True, False, True, False]
    assert (values(held, "duplicate"), values(news, "duplicate")) == (
        [False] * 2,
        [True, True, False],
    )
    # A better copy in train still gives way to the one that is held out.
    annotate(tmp_path / "one", NearDuplicates(best="(file = 'train.jsonl')::INT"), overwrite=True)
    assert values(web, "duplicate")[0]


def chained_copies():
    chance, texts = random.Random(0), passages(100, 7)[:12]
    for n in range(120):
        texts.append(edited(chance.choice(texts), chance.randrange(3), n))
    chance.shuffle(texts)
    return texts


@pytest.mark.parametrize("keys", ["kept", "deleted"])
@pytest.mark.parametrize("where", [None, "record % 5 > 0"])
def test_each_new_snapshot_gets_what_one_cache_would_give_it(tmp_path, small_blocks, keys, where):
    texts, names, paths = chained_copies(), [f"v2_{name}" for name in NAMES], []
    for start, stop in pairwise([0, 50, 90, len(texts)]):
        before = list(map(snapshot, paths))
        paths.append(tmp_path / f"web-{start}")
        cache_with(paths[-1], texts[start:stop])
        union = tokenmill.open_cache(paths)
        annotate(union, {"v2": NearDuplicates()}, where=where)
        assert list(map(snapshot, paths[:-1])) == before
        one = cache_with(tmp_path / f"one-{start}", texts[:stop])
        annotate(one, {"v2": NearDuplicates()}, where=where)
        assert union.attributes(names)[start:] == one.attributes(names)[start:]
        if keys == "deleted":
            shutil.rmtree(tmp_path / f"web-{start}/attributes/band-keys")
    assert sum(each is True for each in values(union, "v2_duplicate")[90:]) > 15


def test_old_text_is_decoded_only_to_check_a_match(tmp_path, monkeypatch):
    for split, texts in {"train": [A, edited(A, 1), B, edited(B, 1), C], "test": [D]}.items():
        write_jsonl(tmp_path / f"old/{split}.jsonl", texts)
    old = annotate(build(tmp_path / "old", tmp_path / "web-1"))
    texts = [edited(A, 1, 5), C, random_words(50, 0)]
    new = cache_with(tmp_path / "web-2", texts)
    hashed, compared = spy_on(monkeypatch, "keys"), spy_on(monkeypatch, "shingles")
    union = annotate(tokenmill.open_cache([old, new]))
    assert (hashed, sorted(compared)) == (texts, sorted([A, texts[0]]))
    assert values(union, "cluster") == [0, 0, 2, 2, 4, 0, 4, 7]
    assert values(union, "cluster_size") == [2, 2, 2, 2, 1, 3, 2, 1]
    assert "Cluster 0: 3 documents" in command("show", tmp_path / "web-*", "--cluster", 0)

    hashed.clear()
    other = annotate(cache_with(tmp_path / "news", [B, D]), NearDuplicates(against=union))
    assert (hashed, values(other, "duplicate")) == ([B, D], [True, False])
    annotate(other, NearDuplicates(against=union, seed=1), overwrite=True)
    assert (len(hashed), values(other, "duplicate")) == (12, [True, False])

    (damaged,) = (tmp_path / "web-2").rglob("*.keys")
    damaged.write_bytes(bytes(damaged.stat().st_size))
    with pytest.raises(TokenmillError, match=r"damaged\. Delete .*band-keys/train/duplicate"):
        annotate(other, NearDuplicates(against=union), overwrite=True)
    shutil.rmtree(damaged.parent)
    assert values(annotate(other, NearDuplicates(against=union), overwrite=True), "duplicate")[0]


@pytest.mark.parametrize("check_matches", [True, False])
def test_a_snapshot_gives_way_only_to_old_documents_that_stay(tmp_path, check_matches):
    snapshots = [[A, B], [A, C], [A, edited(C, 1), D]]
    caches = [cache_with(tmp_path / f"web-{n}", texts) for n, texts in enumerate(snapshots)]
    found = NearDuplicates(check_matches=check_matches, best="document")
    annotate(caches[0], {"score": [0, 0]})
    annotate(caches[1], {"score": [1, 0]})
    annotate(tokenmill.open_cache(caches[:2]), NearDuplicates(best="score"))
    assert values(caches[1], "duplicate") == [False, False]
    annotate(tokenmill.open_cache([caches[2], caches[0]]), found)
    assert values(caches[2], "duplicate") == [False] * 3  # the A that stayed is not in this union
    assert values(caches[2], "cluster") == [2, 3, 4]

    last = cache_with(tmp_path / "web-3", [D, "alone", "alone"])
    annotate(tokenmill.open_cache([caches[2], last]), found)
    assert values(last, "duplicate") == [True, True, False]
    assert values(last, "cluster") == [4, 6, 6]


def test_old_held_out_text_counts_against_a_new_snapshot(tmp_path):
    first = random_words(200, 0)
    second = first + " " + random_words(40, 1)
    near_second = second + " " + random_words(30, 2)
    splits = [{"train": [A], "test": [first, second]}, {"train": [near_second], "test": [A, B]}]
    for number, files in enumerate(splits):
        for split, texts in files.items():
            write_jsonl(tmp_path / f"raw-{number}/{split}.jsonl", texts)
        build(tmp_path / f"raw-{number}", tmp_path / f"web-{number}")
        union = annotate(tmp_path / "web-*", NearDuplicates(bands=40))
    assert values(union, "duplicate") == [False, True]
    held_out = tokenmill.open_cache(tmp_path / "web-*", "test")
    assert values(held_out, "duplicate") == [False, True, True, False]


def test_band_keys_do_not_outlive_their_cache(tmp_path):
    annotate(cache_with(tmp_path / "c", [A, A]))
    assert len(list((tmp_path / "c").rglob("*.keys"))) == 1
    annotate(tmp_path / "c", NearDuplicates(seed=1), overwrite=True)
    assert len(list((tmp_path / "c").rglob("*.keys"))) == 1
    command("verify", tmp_path / "c")
    shutil.rmtree(tmp_path / "c/attributes/added")
    cache_with(tmp_path / "c", [B], overwrite=True)
    assert not list((tmp_path / "c").rglob("*keys.json")) + list((tmp_path / "c").rglob("*.keys"))


def test_the_tokenizer_does_not_matter(tmp_path, hub):
    texts = [A, B, edited(A, 1).upper(), C]
    names = hub("openai-community/gpt2"), hub("google-bert/bert-base-uncased")
    caches = [cache_with(tmp_path / f"c{n}", texts, tokenizer=name) for n, name in enumerate(names)]
    assert [values(each, "cluster") for each in annotate(caches)] == [[0, 1, 0, 3]] * 2


@pytest.fixture
def pair(tmp_path, small_blocks):
    """A cache to annotate, and the attributes that one plain run gives it."""
    texts = [edited(text, n % 2, n) for n, text in enumerate(passages(60)[:40] * 3)]
    plain = annotate(cache_with(tmp_path / "plain", texts))
    return cache_with(tmp_path / "c", texts, shard_bytes=4000), plain.attributes(NAMES)


def test_workers_and_job_arrays_change_nothing(pair, tmp_path, monkeypatch):
    cache, expected = pair
    assert [annotate(cache, share=n, shares=3) is None for n in (2, 0, 1)] == [True, True, False]
    assert cache.attributes(NAMES) == expected
    monkeypatch.setattr("tokenmill.prepare.annotate.annotate._TOKENS_FOR_A_WORKER", 1)
    assert annotate(cache, workers=2, overwrite=True).attributes(NAMES) == expected
    assert not list(tmp_path.glob("c/**/.unfinished"))


@pytest.mark.parametrize("damaged", [None, "*.attributes", "level-0/1", "links/1"])
def test_an_interrupted_run_goes_on(pair, tmp_path, monkeypatch, damaged):
    cache, expected = pair
    write = SpillFolder.write

    def stop_late(self, name, arrays):
        if (self.path.name, name) == ("links", "3"):
            raise KeyboardInterrupt
        write(self, name, arrays)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SpillFolder, "write", stop_late)
        annotate(cache)
    if damaged:
        for path in (tmp_path / "c").rglob(damaged):
            path.write_bytes(bytes(path.stat().st_size))
            break
        if damaged == "*.attributes":
            for path in (tmp_path / "c").rglob("level-0/*"):
                path.unlink()
        with pytest.raises(TokenmillError, match="Run the same command again"):
            annotate(cache)
    hashed = spy_on(monkeypatch, "keys")
    assert annotate(cache).attributes(NAMES) == expected
    assert len(hashed) < 20 if damaged == "*.attributes" else not hashed


def test_a_finished_run_is_reused_only_while_its_input_is_the_same(tmp_path):
    cache = cache_with(tmp_path / "c", [A, A])
    annotate(cache, {"score": [1, 2]})
    annotate(cache, NearDuplicates(best="score"))
    before = snapshot(tmp_path / "c")
    annotate(cache, NearDuplicates(best="score"))
    assert snapshot(tmp_path / "c") == before
    annotate(cache, {"score": [2, 1]}, overwrite=True)
    for other in NearDuplicates(best="score"), NearDuplicates(seed=1):
        with pytest.raises(TokenmillError, match="already has an attribute 'duplicate'"):
            annotate(cache, other)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 0.8, "bands": 3, "check_matches": False}, "threshold= chooses bands="),
        ({"threshold": 80}, "from 0 to 1"),
        ({"threshold": 1}, "use dedup"),
        ({"bands": 1000, "rows": 1000}, "at most 10,000"),
        ({"ngram": 0}, "at least 1"),
        ({"best": 3}, "best must be a string"),
        ({"best": "scor"}, "no attribute 'scor'"),
        ({"best": "file"}, "must give a number"),
        ({"best": "random()"}, "could differ"),
        ({"against_splits": True}, "no split but 'train'"),
        ({"against": "c"}, "only what is being annotated"),
        ({"against": "nowhere"}, "no cache"),
        ({"against": "ids"}, "needs a tokenizer"),
    ],
)
def test_refusals(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    cache_of(tmp_path / "ids", [[1, 2]])
    with pytest.raises(TokenmillError, match=message):
        annotate(cache_with(tmp_path / "c", [A]), NearDuplicates(**options))


def test_the_command_says_what_it_found_and_show_compares_the_members(tmp_path):
    changed = " ".join([*A.split()[:100], "zebra", *A.split()[101:]])
    cache_with(tmp_path / "my web", [B, A, changed, A])
    cache_with(tmp_path / "news", [A, C])
    words = "annotate", "my web", "news", "near-duplicates", "--threshold", 0.8
    printed = run(*words, cwd=tmp_path).stdout
    tokens, dropped = len(B + A + changed + A) + 4, len(changed + A) + 2
    assert f"2 of 4 documents (50.00%), {dropped:,} of {tokens:,} tokens" in printed
    assert "1 of 2 documents" in printed
    assert ".where('NOT duplicate')" in printed
    assert run(*words, "--no-progress", cwd=tmp_path).stdout == printed

    shown = command(*shlex.split(printed.split("`")[1])[1:])
    assert shown.startswith("Cluster 1: 4 documents")
    assert "in other caches, or left out of this copy: 1" in shown
    assert "The words are the same." in shown
    assert all(line.count("│") == 2 for line in shown.splitlines() if "│" in line)
    (line,) = (line for line in shown.splitlines() if "zebra" in line)
    assert "⟦zebra⟧" in line.split("│")[2]
    assert f"⟦{A.split()[100]}⟧" in shown
    assert "--cluster 1." in command("show", tmp_path / "my web", "--document", 2)

    sources = {"web": "my web", "news": "news"}
    both = recipe(tmp_path / "run.toml", seq_len=8, global_batch_size=2, steps=1, sources=sources)
    assert "news document 0" in command("show", both, "--cluster", 1, "--source", "web")
    annotate(tmp_path / "news", overwrite=True)  # its cluster 1 is now another
    assert "news document" not in command("show", both, "--cluster", 1, "--source", "web")
    with pytest.raises(TokenmillError, match="is in cluster 2"):
        command("show", tmp_path / "my web", "--cluster", 2)


def test_a_clusters_text_stays_text(tmp_path):
    cache = cache_with(tmp_path / "c", [A * 9, A * 9 + " ".join(HOSTILE_TEXTS)])
    with pytest.raises(TokenmillError, match="has no clusters"):
        command("show", tmp_path / "c", "--cluster", 0)
    annotate(cache, NearDuplicates(threshold=0.4))
    shown = command("show", tmp_path / "c", "--cluster", 0, "--full")
    assert "forged.jsonl" in shown
    assert shown.replace("\n", "").isprintable()
    assert sum(line.startswith("┌") for line in shown.splitlines()) == 1
    assert "in the first 8,192 tokens" in command("show", tmp_path / "c", "--cluster", 0)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["c"], "Name a cache, and after it"),
        (["near-duplicates", "c"], "Name a cache, and after it"),
        (["c", "near-duplicate"], "Did you mean near-duplicates"),
        (["c", "near-duplicates", "c"], "Name the caches before it"),
        (["c", "near-duplicates", "--min-words", 3], "--min-words is only for contamination"),
        (["c", "near-duplicates", "--fields", "a"], "only for a table or files"),
        (["c", "contamination"], "Name the sets after"),
    ],
)
def test_mistakes_on_the_command_line(tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    cache_with(tmp_path / "c", [A])
    with pytest.raises(TokenmillError, match=message):
        command("annotate", *words)
