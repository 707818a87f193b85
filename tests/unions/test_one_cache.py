"""A union gives exactly the batches of one cache that was built from all its documents."""

import json
import pickle
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.caches import cache_of
from support.rows import lengths_around, listed, numbered, stored
from support.token_files import EOS, imported, lists, save

import tokenmill
from tokenmill import Loader, Stage
from tokenmill.cache.views import view_index

IDS = {"size": 5000, "eos_id": EOS, "after": (EOS,), "special_ids": (EOS,)}
FORMATS = "ours", "megatron", "raw", "datatrove", "parquet"
PACKINGS = st.sampled_from(
    [
        *("concat", "best_fit", "split", "truncate"),
        tokenmill.Windows(stride=5),
        tokenmill.FillInTheMiddle(prefix=4, middle=5, suffix=6),
    ]
)
SHUFFLES = st.sampled_from([True, False, tokenmill.BlockShuffle(block_tokens=16)])
# Each keeps the first document, and means the same however the documents are numbered.
VIEWS = {
    "all": lambda cache: cache,
    "where": lambda cache: cache.where("score = 0 OR (score + tokens) % 3 > 0"),
    "without": lambda cache: cache.without(cache.where("score > 0 AND tokens < 6")),
    "repeat": lambda cache: cache.repeat("1 + score % 2"),
}


class Member(NamedTuple):
    lengths: list
    format: str
    in_place: bool
    wide: bool
    shard_tokens: int
    view: str


def members_of(views):
    member = st.builds(
        Member,
        lengths_around(8, 8),
        st.sampled_from(FORMATS),
        st.booleans(),
        st.booleans(),
        st.sampled_from([20, 2**20]),
        st.sampled_from(views),
    )
    return st.lists(member, min_size=2, max_size=4)


def scored(cache, scores):
    tokenmill.annotate(cache, {"score": np.array(scores)}, progress=False)
    return cache


def make(folder, member, documents):
    if member.format == "ours":
        return cache_of(folder, documents, per_shard=3, **IDS)
    options = {"eos_id": EOS, "vocab_size": IDS["size"], "shard_tokens": member.shard_tokens}
    options["in_place"] = member.in_place and member.format != "parquet"
    if member.format == "raw":
        options["dtype"] = "uint32" if member.wide else "uint16"
    source = save(member.format, folder / "files", documents, wide=member.wide)
    return imported(source, folder / "cache", member.format, **options)


def union_and_twin(tmp_path, members):
    folder, opened, first = Path(tempfile.mkdtemp(dir=tmp_path)), [], 10
    for number, member in enumerate(members):
        documents = [[*ids, EOS] for ids in numbered(member.lengths, first=first)]
        first += sum(member.lengths)
        cache = scored(make(folder / str(number), member, documents), range(len(documents)))
        opened.append(VIEWS[member.view](cache))
    twin = cache_of(folder / "twin", [ids for each in opened for ids in lists(each)], **IDS)
    scores = [n for each in opened for n in each.attributes("score")["score"].to_pylist()]
    return tokenmill.open_cache(opened), scored(twin, scores)


@pytest.fixture
def blocks_of(tmp_path, monkeypatch):
    """Makes views' blocks short, so that they end inside members and across them."""

    def use(size):
        monkeypatch.setattr(view_index, "BLOCK_DOCUMENTS", size)
        monkeypatch.setenv("TOKENMILL_HOME", str(tmp_path / f"home-{size}"))

    return use


def stages_of(views):
    stage = st.fixed_dictionaries(
        {
            "view": st.sampled_from(views),
            "seq_len": st.sampled_from([8, 12]),
            "packing": PACKINGS,
            "shuffle": SHUFFLES,
            "steps": st.integers(1, 4),
        }
    )
    return st.lists(stage, min_size=1, max_size=3)


def loader(data, stages, views=VIEWS, **options):
    staged = [
        Stage(views[each["view"]](data), **{k: v for k, v in each.items() if k != "view"})
        for each in stages
    ]
    return Loader(staged, global_batch_size=6, **options)


def outcome(*arguments, **options):
    """A run's batches, or None if it is refused, as a change of packing may be."""
    try:
        return list(map(listed, loader(*arguments, **options)))
    except tokenmill.TokenmillError:
        return None


@settings(max_examples=60)
@given(
    members=members_of(["all", "all", "where", "without", "repeat"]),
    stages=stages_of(["all", "all", "where", "without"]),
    layout=st.sampled_from(["transformers", "varlen", "shifted"]),
    world_size=st.integers(1, 3),
    block=st.sampled_from([4, 2**18]),
)
def test_any_members_formats_views_packings_stages_and_ranks(
    tmp_path, blocks_of, members, stages, layout, world_size, block
):
    blocks_of(block)
    if any(member.view == "repeat" for member in members):
        stages = stages[:1]  # later stages know copies for one document, which the twin cannot
    union, twin = union_and_twin(tmp_path, members)
    assert lists(union) == lists(twin)
    for rank in range(world_size):
        options = {"layout": layout, "rank": rank, "world_size": world_size}
        expected = outcome(twin, stages, **options)
        assert outcome(pickle.loads(pickle.dumps(union)), stages, **options) == expected
    assume(expected)


NUMBERED_VIEWS = VIEWS | {
    "sample": lambda cache: cache.without(cache.where("document > 0").sample(0.4)),
    "select": lambda cache: cache.select(range(0, len(cache), 2)),
    "fraction": lambda cache: cache.repeat(1.5),
}


@settings(max_examples=40)
@given(
    members=members_of(["all"]),
    stages=stages_of([*NUMBERED_VIEWS]),
    stop=st.integers(0, 3),
    block=st.sampled_from([4, 2**18]),
)
def test_whole_members_also_give_its_numbers_and_states(
    tmp_path, blocks_of, members, stages, stop, block
):
    blocks_of(block)
    union, twin = union_and_twin(tmp_path, members)
    assert union.fingerprint == twin.fingerprint
    expected = outcome(twin, stages, NUMBERED_VIEWS)
    assert outcome(union, stages, NUMBERED_VIEWS) == expected
    assume(expected)
    ours, theirs = (loader(data, stages, NUMBERED_VIEWS) for data in (union, twin))
    assert ours.trace(0) == theirs.trace(0)
    assert ours.find(len(twin) - 1) == theirs.find(len(twin) - 1)
    theirs.seek(stop := min(stop, len(expected) - 1))
    ours.load_state_dict(json.loads(json.dumps(theirs.state_dict())))
    assert list(map(listed, ours)) == expected[stop:]


@pytest.mark.parametrize("masked", [(True, False), (False, True)])
def test_members_with_and_without_loss_masks(tmp_path, masked):
    documents = numbered([5, 9, 3, 12, 7, 4])
    halves = documents[:3], documents[3:]
    masks = [
        [(np.array(d) % 3 > 0) | (not m) for d in h] for h, m in zip(halves, masked, strict=True)
    ]
    members = [
        stored(tmp_path, half, masks=own if m else None)
        for half, own, m in zip(halves, masks, masked, strict=True)
    ]
    twin = stored(tmp_path, documents, masks=masks[0] + masks[1])
    union = tokenmill.open_cache(members)
    assert union.fingerprint == twin.fingerprint
    ours, theirs = (Loader(d, seq_len=16, global_batch_size=2, steps=5) for d in (union, twin))
    assert list(map(listed, ours)) == list(map(listed, theirs))


def test_sentence_pairs_cross_members(tmp_path):
    documents = numbered([9, 14, 8, 20, 11, 16], encoder=True)
    ends = [[*range(3, len(d) - 1, 3), len(d) - 1] for d in documents]
    first, second, twin = (
        stored(tmp_path, documents[some], encoder=True, line_ends=ends[some])
        for some in (slice(2), slice(2, 6), slice(6))
    )
    run = {"packing": tokenmill.SentencePairs(), "objective": "masked_lm", "steps": 6}
    ours, theirs = (
        Loader(data, seq_len=12, global_batch_size=3, **run)
        for data in (tokenmill.open_cache([first, second]), twin)
    )
    assert list(map(listed, ours)) == list(map(listed, theirs))
