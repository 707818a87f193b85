"""`copy`, `dedup`, `reorder` and `search` give of a union what they give of one cache."""

import functools
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.caches import cache_of, sentences, snapshot, texts_of, write_jsonl
from support.seeing import command
from support.token_files import EOS, imported, lists, save_megatron

import tokenmill
from tokenmill import TokenmillError, open_cache
from tokenmill.cache.cache import open_dataset
from tokenmill.cache.parts.roots import common_roots, roots

pytestmark = pytest.mark.filterwarnings("ignore:The cache has no tokenizer")

QUIET = {"workers": 1, "progress": False}
copy = functools.partial(tokenmill.copy_cache, **QUIET)
dedup = functools.partial(tokenmill.dedup, **QUIET)
reorder = functools.partial(tokenmill.reorder, **QUIET)
build = functools.partial(tokenmill.build, tokenizer="bytes", **QUIET)

COMMANDS = {
    "copy": copy,
    "dedup": dedup,
    "spans": functools.partial(dedup, min_span=16),
    "shuffle": functools.partial(reorder, by="random", shard_tokens=700),
    "rows": functools.partial(reorder, by="unigram", seq_len=32),
}
TEXTS = sentences(70)


def manifest_of(cache):
    return open_dataset(cache).part.manifest


def built(folder, train, validation=(), name="train", **options):
    raw = folder.parent.parent / "raw" / folder.name
    write_jsonl(raw / f"{name}.jsonl", train)
    if validation:
        write_jsonl(raw / "validation.jsonl", validation)
    return build(raw, folder, **options)


def scored(texts):
    return [{"text": text, "score": len(text) % 5} for text in texts]


@pytest.fixture
def months(tmp_path):
    """Three members that share some texts, of which the first holds nothing out, and one cache."""
    train = [TEXTS[:20], TEXTS[15:40], [*TEXTS[35:60], TEXTS[61], f"{TEXTS[3]} And more."]]
    validation = [[], TEXTS[60:65], TEXTS[65:]]
    members = [
        built(tmp_path / "web" / str(n), scored(train[n]), scored(validation[n]), fields=["score"])
        for n in range(3)
    ]
    joined = ([text for texts in split for text in texts] for split in (train, validation))
    return members, built(tmp_path / "all" / "one", *map(scored, joined), fields=["score"])


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize("form", ["glob", "views"])
def test_a_union_gives_what_one_cache_does(name, form, months, tmp_path):
    members, one = months
    union = str(tmp_path / "web" / "*")
    if form == "views":
        union, one = [each.where("score > 0") for each in members], one.where("score > 0")
    result = COMMANDS[name](union, tmp_path / "out")
    expected = COMMANDS[name](one, tmp_path / "expected")
    assert manifest_of(result).splits == manifest_of(expected).splits
    assert manifest_of(result).dropped == manifest_of(expected).dropped
    for split in "train", "validation":
        got, wanted = (open_cache(tmp_path / out, split) for out in ("out", "expected"))
        assert got.attributes("score") == wanted.attributes("score")
    before = snapshot(tmp_path / "out")
    COMMANDS[name](union, tmp_path / "out")
    assert snapshot(tmp_path / "out") == before


@settings(max_examples=25)
@given(
    members=st.lists(
        st.tuples(
            st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), min_size=1, max_size=5),
            st.booleans(),
            st.booleans(),
        ),
        min_size=2,
        max_size=4,
    ),
    name=st.sampled_from(["copy", "dedup", "shuffle"]),
)
def test_members_may_differ_in_their_masks_and_line_ends(members, name):
    def made(folder, documents, masks, has_lines):
        lines = [[len(each)] for each in documents] if has_lines else None
        return cache_of(folder, documents, masks=masks, line_ends=lines, per_shard=2)

    with tempfile.TemporaryDirectory() as folder:
        caches, every, every_mask = [], [], []
        for number, (bodies, masked, has_lines) in enumerate(members):
            documents = [*bodies, [10 + number]]  # so that no two members are equal
            masks = [[i != 1 or not masked for i in each] for each in documents]
            place = Path(folder, str(number))
            caches.append(made(place, documents, masks if masked else None, has_lines))
            every, every_mask = every + documents, every_mask + masks
        one = made(Path(folder, "one"), every, every_mask, all(each[2] for each in members))
        result = COMMANDS[name](caches, Path(folder, "out"))
        assert result.fingerprint == COMMANDS[name](one, Path(folder, "expected")).fingerprint


@pytest.mark.parametrize("name", COMMANDS)
def test_a_members_tokens_may_be_in_another_tools_files(name, tmp_path):
    documents = [[*range(10 + 3 * n, 60 + 4 * n), EOS] for n in range(20)]

    def member(folder, own, **options):
        save_megatron(tmp_path / f"{folder}-files", [[document] for document in own])
        source = tmp_path / f"{folder}-files"
        return imported(
            source, tmp_path / folder, "megatron", eos_id=EOS, vocab_size=200, **options
        )

    union = [member("a", documents[:12], in_place=True), member("b", documents[9:])]
    one = member("one", documents[:12] + documents[9:])
    COMMANDS[name](union, tmp_path / "out")
    for path in tmp_path.glob("a-files*"):
        path.unlink()
    assert lists(open_cache(tmp_path / "out")) == lists(COMMANDS[name](one, tmp_path / "expected"))


def test_origins_name_each_members_files(months, tmp_path):
    result = reorder(months[0], tmp_path / "out", by="position", descending=True)
    files = ["train.jsonl", "member-2/train.jsonl", "member-3/train.jsonl"]
    expected = [(f, n + 1) for f, m in zip(files, months[0], strict=True) for n in range(len(m))]
    assert [result.origin(n) for n in range(len(result))] == expected[::-1]
    assert open_cache(tmp_path / "out", "validation").origin(5) == ("member-3/validation.jsonl", 1)


@pytest.mark.filterwarnings("ignore:Bad records left out")
def test_bad_records_and_drops_of_all_members_are_kept(tmp_path):
    members = [
        built(tmp_path / "web" / name, [name, {"other": 1}, ""], name=name, on_error="skip")
        for name in ("a", "b")
    ]
    manifest = manifest_of(dedup(members, tmp_path / "out", min_span=8))
    assert [(bad.file, bad.record) for bad in manifest.skipped] == [("a.jsonl", 2), ("b.jsonl", 2)]
    assert manifest.dropped == {kind: 2 * n for kind, n in manifest_of(members[0]).dropped.items()}


def test_the_output_goes_back_to_every_member(months, tmp_path):
    members, one = months
    again = copy(dedup(members, tmp_path / "out"), tmp_path / "again")
    parts = open_dataset(again).parts
    assert roots(parts) == roots(open_dataset(members).parts)
    for each in members:
        shared = common_roots(parts, open_dataset(each).parts, in_shared_parts=False)
        assert shared == [each.fingerprint]
    assert not common_roots(parts, open_dataset(one).parts, in_shared_parts=False)


def test_the_output_of_other_members_is_not_reused(months, tmp_path):
    members, one = months
    copy(members, tmp_path / "out")
    for other in members[:2], members[::-1], one:
        with pytest.raises(TokenmillError, match="does not match this command"):
            copy(other, tmp_path / "out")
    tokenmill.annotate(members[1], {"length": lambda texts: list(map(len, texts))}, **QUIET)
    with pytest.raises(TokenmillError, match="the input's attributes differ"):
        copy(members, tmp_path / "out", allow_missing_attributes=True)
    with pytest.raises(TokenmillError, match="lies inside"):
        copy(months[0][::2], tmp_path / "web" / "2" / "out")


@pytest.mark.parametrize("name", ["copy", "dedup", "shuffle"])
def test_an_attribute_that_a_member_lacks_is_null_there_only_if_allowed(name, tmp_path):
    first = built(tmp_path / "web" / "a", ["one"])
    second = built(tmp_path / "web" / "b", [{"text": "two", "score": 2}], fields=["score"])
    third = built(tmp_path / "web" / "c", [{"text": "six", "score": 0.5}], fields=["score"])
    with pytest.raises(TokenmillError, match=r"'score' is missing from \S*web/a"):
        COMMANDS[name]([first, second, third], tmp_path / "out")
    assert not (tmp_path / "out").exists()
    result = COMMANDS[name]([first, second, third], tmp_path / "out", allow_missing_attributes=True)
    scores = result.attributes("score")["score"].to_pylist()
    assert dict(zip(texts_of(result), scores, strict=True)) == {"one": None, "two": 2, "six": 0.5}


def test_attributes_whose_types_conflict_are_refused_before_any_work(tmp_path):
    members = [
        built(tmp_path / "web" / name, [{"text": name, "score": score}], fields=["score"])
        for name, score in (("a", 1), ("b", "high"))
    ]
    with pytest.raises(TokenmillError, match="No one type holds the values of 'score'"):
        copy(members, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_two_samples_of_one_cache_bring_its_other_splits_once(months, tmp_path):
    cache = months[0][1]
    some = cache.sample(0.5)
    result = copy([some, cache.without(some)], tmp_path / "out")
    assert sorted(texts_of(result)) == sorted(texts_of(cache))
    assert texts_of(open_cache(tmp_path / "out", "validation")) == TEXTS[60:65]
    assert manifest_of(result).dropped == {}


def test_line_ends_that_only_one_split_has_are_left_out(tmp_path):
    lined = built(tmp_path / "web" / "a", ["a\nb"], ["c\nd"], line_ends=True)
    plain = built(tmp_path / "web" / "b", ["e\nf"])
    one = built(tmp_path / "all" / "one", ["a\nb", "e\nf"], ["c\nd"])
    assert manifest_of(copy([lined, plain], tmp_path / "out")).splits == manifest_of(one).splits


def test_clusters_that_were_found_apart_are_not_taken_for_one(tmp_path):
    members = []
    for name, text in ("a", " ".join(TEXTS[:9])), ("b", " ".join(TEXTS[20:29]).upper()[::-1]):
        members.append(built(tmp_path / "web" / name, [text, f"{text} More."]))
        tokenmill.annotate(members[-1], tokenmill.NearDuplicates(), **QUIET)
    assert open_cache(members).attributes("cluster")["cluster"].to_pylist() == [0, 0, 0, 0]
    for number, source in enumerate([members, copy(members, tmp_path / "copy")]):
        with pytest.raises(TokenmillError, match="annotated apart"):
            dedup(source, tmp_path / f"out-{number}", min_span=100)


def test_a_new_snapshots_duplicate_takes_the_place_of_an_old_document(tmp_path):
    texts = [" ".join(TEXTS[n : n + 6]) for n in range(0, 30, 6)]
    old = built(tmp_path / "web" / "old", texts[:3])
    tokenmill.annotate(old, tokenmill.NearDuplicates(), **QUIET)
    new = built(tmp_path / "web" / "new", [texts[0], *texts[3:]])
    union = tokenmill.annotate(open_cache([old, new]), tokenmill.NearDuplicates(), **QUIET)
    outputs = [
        dedup([new, old], tmp_path / "reversed"),
        copy(union.where("document > 0"), tmp_path / "view"),
        copy([old.select([1]), new, old.select([2])], tmp_path / "twice"),
    ]
    for output in outputs:
        assert sorted(texts_of(output.where("NOT duplicate"))) == sorted(texts)


def test_a_search_numbers_documents_through_the_union(months, tmp_path):
    members, one = months
    phrase, pattern = TEXTS[61], str(tmp_path / "web" / "*")
    views = [each.where("score != 1") for each in members]
    cases = [
        (pattern, tmp_path / "all" / "one"),
        (open_cache(pattern), one),
        (views, one.where("score != 1")),
    ]
    for union, single in cases:
        for text in phrase, "e":
            hits, expected = (tokenmill.search(each, text) for each in (union, single))
            assert [(*h, h.split, h.cache) for h in hits] == [
                (*h, h.split, h.cache) for h in expected
            ]
    assert [hit.split for hit in tokenmill.search(pattern, phrase)] == ["train", "validation"]


def test_a_search_knows_of_every_members_cleaning_even_in_a_copy(tmp_path):
    plain = built(tmp_path / "web" / "a", ["Jane Doe", "nobody"])
    lower = built(tmp_path / "web" / "b", ["To Jane Doe"], clean=["lowercase"])
    for cache in [plain, lower], copy([plain, lower], tmp_path / "out"):
        assert [hit.document for hit in tokenmill.search(cache, "Jane Doe")] == [0, 2]


def test_the_commands_take_a_glob(months, tmp_path):
    for words in ["copy"], ["dedup"], ["reorder", "--by", "length"]:
        command(*words, tmp_path / "web" / "*", "--out", tmp_path / words[0])
    assert open_cache(tmp_path / "copy").fingerprint == months[1].fingerprint
