import itertools
import json
import logging
import random
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.rows import FIRST, joined, listed, numbered, stored, traced, varied

import tokenmill
from tokenmill import BlockShuffle, Loader, TokenmillError
from tokenmill.cache.cache import open_dataset

SHUFFLES = st.sampled_from([True, False, BlockShuffle(block_tokens=12, window_blocks=2)])


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """50 rows of 8."""
    lengths = varied(20, longest=20)
    documents = numbered([*lengths, 400 - sum(lengths)])
    return stored(tmp_path_factory.mktemp("loader"), documents, per_shard=7)


def load(cache, **options):
    return Loader(cache, **{"seq_len": 8, "global_batch_size": 4} | options)


@given(
    lengths=st.lists(st.integers(1, 30), min_size=1, max_size=20),
    shuffle=SHUFFLES,
    world_size=st.integers(1, 5),
    per_shard=st.integers(1, 20),
)
def test_each_epoch_holds_each_token_once_for_any_ranks_and_shards(
    tmp_path, lengths, shuffle, world_size, per_shard
):
    documents = numbered(lengths)
    options = {"seq_len": 4, "global_batch_size": 2 * world_size, "shuffle": shuffle}
    options |= {"epochs": 3, "drop_last": False}
    alone = list(Loader(stored(tmp_path, documents), **options))
    sharded = stored(tmp_path, documents, per_shard=per_shard)
    ranks = [Loader(sharded, rank=r, world_size=world_size, **options) for r in range(world_size)]
    assert {len(rank) for rank in ranks} == {len(alone)}
    assert [listed(joined(parts)) for parts in zip(*ranks, strict=True)] == list(map(listed, alone))
    rows, ids = -(-sum(lengths) // 4), joined(alone)["input_ids"]
    for epoch in ids[: 3 * rows].reshape(3, -1):
        assert sorted(epoch[epoch > 0]) == list(range(FIRST, FIRST + sum(lengths)))
    assert not ids[3 * rows :].any()


def test_orders(cache):
    def firsts(**options):
        return joined(load(cache, global_batch_size=5, epochs=2, **options))["input_ids"][
            :, 0
        ].tolist()

    assert firsts(shuffle=False) == 2 * list(range(FIRST, FIRST + 400, 8))
    assert firsts() == firsts(seed=0) != firsts(seed=1)
    assert sorted(firsts()[:50]) != firsts()[:50] != firsts()[50:]


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, 12),
        ({"drop_last": False}, 13),
        ({"epochs": 2}, 25),
        ({"steps": 70}, 70),
        ({"steps": 3, "epochs": None, "drop_last": False}, 3),
        ({"global_batch_size": {0: 2, 5: 4, 10: 8}}, 12),
        ({"global_batch_size": {0: 2, 5: 4, 10: 8, 99: 16}, "drop_last": False}, 13),
    ],
)
def test_a_loader_is_a_sequence(cache, options, steps):
    loader = load(cache, **options)
    batches = list(map(listed, loader))
    assert len(loader) == len(batches) == steps
    assert [listed(loader[step]) for step in range(steps)] == batches
    assert listed(loader[-1]) == listed(loader[np.int64(steps - 1)]) == batches[-1]
    for step in (steps, -steps - 1, 1.0):
        with pytest.raises(IndexError) as caught:
            loader[step]
        assert isinstance(caught.value, TokenmillError)


def test_an_endless_run(cache):
    loader = load(cache, epochs=None)
    with pytest.raises(TokenmillError, match="steps="):
        len(loader)
    assert loader
    assert list(map(listed, itertools.islice(loader, 40))) == list(
        map(listed, load(cache, steps=40))
    )
    late = joined(loader[25 * 10**12 + step] for step in range(25))["input_ids"]
    assert sorted(late[:50].ravel()) == sorted(late[50:].ravel()) == list(range(FIRST, FIRST + 400))
    with pytest.raises(TokenmillError, match="no step"):
        loader[2**64]


def test_a_ramp_leaves_the_order_of_rows_alone(cache):
    ramp = load(cache, global_batch_size={0: 2, 3: 6, 5: 10}, steps=12)
    assert [len(batch["input_ids"]) for batch in ramp.for_rank(1, 2)] == [1] * 3 + [3] * 2 + [5] * 7
    assert listed(joined(ramp)) == listed(joined(load(cache, steps=22)))


@pytest.mark.parametrize("packing", ["concat", "best_fit", "split", "truncate"])
@pytest.mark.parametrize("shuffle", [True, BlockShuffle(block_tokens=24)], ids=["exact", "block"])
def test_trace_spells_the_batch_and_find_equals_a_scan(cache, packing, shuffle):
    loader = load(cache, packing=packing, shuffle=shuffle, global_batch_size={0: 2, 4: 6}, steps=27)
    uses = [[] for _ in cache]
    for step, batch in enumerate(loader):
        for row, pieces in enumerate(loader.trace(step)):
            ids = [t for p in pieces for t in cache[p.document][p.start : p.start + p.length]]
            assert batch["input_ids"][row].tolist() == ids + [0] * (8 - len(ids))
            for piece in pieces:
                uses[piece.document].append((step, row))
    assert [loader.find(document) for document in range(len(cache))] == uses
    assert loader.find(20, before=9) == [use for use in uses[20] if use[0] < 9]
    assert loader.usage() == {None: (146, 146 / loader.counts().rows)}
    assert traced(loader.for_rank(1, 2), [9]) == traced(loader, [9])[3:]


def test_looking_does_not_move_the_loader(cache):
    loader = load(cache)
    loader.seek(5)
    state = loader.state_dict()
    loader[9], loader.trace(2)
    assert loader.state_dict() == state
    with warnings.catch_warnings(action="error"):
        peeked = next(iter(loader))
        batches = list(loader)
    assert listed(peeked) == listed(batches[0]) == listed(loader[5])
    assert (len(batches), len(loader), loader.step) == (7, 12, 12)


@pytest.mark.parametrize(("shuffle", "start"), [(True, 0), (True, 9), (False, 9), (False, 11)])
def test_a_second_loop_is_refused_unless_it_is_asked_for(cache, shuffle, start):
    loader = load(cache, shuffle=shuffle)
    loader.seek(start)
    first = joined(loader)
    with pytest.raises(TokenmillError, match=rf"again at step {start}.*epochs=.*seek\({start}\)"):
        iter(loader)
    loader.seek(start)
    assert listed(joined(loader)) == listed(first)


def test_a_loop_of_peeks_is_refused(cache):
    loader = load(cache)
    with pytest.raises(TokenmillError, match="again at step 0"):
        for _ in range(3):
            next(iter(loader))


def test_evaluation_in_the_stored_order_may_repeat(cache):
    loader = load(cache, shuffle=False)
    assert listed(joined(loader)) == listed(joined(loader))
    stages = [tokenmill.Stage(cache, steps=2, shuffle=False), tokenmill.Stage(cache, steps=2)]
    list(loader := load(stages))
    with pytest.raises(TokenmillError, match="again at step 0"):
        iter(loader)


def test_a_running_loop_follows_a_seek(cache):
    loader, seen = load(cache), []
    for batch in loader:
        seen.append(listed(batch))
        if len(seen) == 2:
            loader.seek(9)
    assert seen == [listed(loader[step]) for step in (0, 1, 9, 10, 11)]


def test_a_path_and_a_split(cache):
    path = open_dataset(cache).part.folder.location
    assert listed(load(path, split="train")[0]) == listed(load(cache)[0])
    with pytest.raises(TokenmillError, match="no split 'test'"):
        load(path, split="test")
    with pytest.raises(TokenmillError, match="open_cache"):
        load(cache, split="test")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 0, "world_size": 3}, "global_batch_size of 3 or 6"),
        ({"rank": 0, "world_size": 2, "global_batch_size": {0: 4, 9: 7}}, "6 or 8"),
        ({"rank": 2, "world_size": 2}, "count from 0"),
        ({"global_batch_size": 51}, r"at most 50.*drop_last=False"),
        ({"global_batch_size": {1: 4}}, "begin at step 0"),
        ({"global_batch_size": 0}, "global_batch_size must be"),
        ({"seq_len": 8.0}, "seq_len must be"),
        ({"epochs": 2, "steps": 5}, "one of them"),
        ({"epochs": 0.5}, "epochs must be"),
        ({"layout": "flat"}, "transformers, varlen, shifted"),
        ({"objective": tokenmill.MaskedLM}, r"MaskedLM\(\)"),
        ({"shuffle": "block"}, "BlockShuffle"),
        ({"seed": None}, "seed must be"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_once(cache, options, message):
    with pytest.raises(TokenmillError, match=message):
        load(cache, **options)


def test_ranks_come_from_the_environment(cache, monkeypatch, caplog):
    expected = listed(load(cache, rank=1, world_size=2)[0])
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with caplog.at_level(logging.INFO, "tokenmill"):
        assert listed(load(cache)[0]) == expected
    assert "rank 1 of 2" in caplog.text
    assert len(load(cache, world_size=1)[0]["input_ids"]) == 4

    monkeypatch.setenv("WORLD_SIZE", "6")  # two data-parallel groups of three
    loader = load(cache)
    assert listed(loader.for_rank(1, 2)[0]) == expected
    with pytest.raises(TokenmillError, match="6 ranks"):
        iter(loader)


@pytest.mark.parametrize(
    "variable", ["SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "WORLD_SIZE"]
)
def test_several_tasks_with_no_rank_is_an_error(cache, monkeypatch, variable):
    monkeypatch.setenv(variable, "4")
    with pytest.raises(TokenmillError, match="rank="):
        load(cache)[0]
    assert len(load(cache, rank=0, world_size=1)[0]["input_ids"]) == 4


def test_no_global_generator_is_drawn_from(cache):
    before = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    loader = load(cache, objective=tokenmill.MaskedLM())
    loader.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    list(loader)
    assert before == (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
    )


@pytest.mark.parametrize(
    "option", [{"drop_last": "false"}, {"split": ["train"]}, {"storage_options": "anon=true"}]
)
def test_a_keyword_of_the_wrong_type_is_refused_by_name(tmp_path, option):
    place = "memory://cache" if "storage_options" in option else tmp_path / "cache"
    tokenmill.build(iter(["some text"]), tmp_path / "cache", tokenizer="bytes", progress=False)
    with pytest.raises(TokenmillError, match=f"{next(iter(option))} must be"):
        Loader(place, seq_len=4, global_batch_size=1, **option)
