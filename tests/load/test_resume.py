import itertools
import json
import pickle
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.rows import joined, listed, numbered, stored, varied

import tokenmill
from tokenmill import BestFit, BlockShuffle, Loader, MaskedLM, TokenmillError
from tokenmill.cache.cache import open_dataset

DOCUMENTS = numbered(varied(24))


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return stored(tmp_path_factory.mktemp("resume"), DOCUMENTS, per_shard=5)


def load(cache, state=None, **options):
    loader = Loader(cache, **{"seq_len": 8, "global_batch_size": 12, "epochs": 4} | options)
    if state:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def state_after(loader, steps):
    for _ in itertools.islice(loader, steps):
        pass
    return loader.state_dict()


@given(
    legs=st.lists(
        st.tuples(st.integers(0, 6), st.integers(1, 4), st.sampled_from([12, 12, 24])), max_size=4
    ),
    packing=st.sampled_from(["concat", "best_fit", "split"]),
    shuffle=st.sampled_from([True, BlockShuffle(block_tokens=16, lanes=3)]),
)
def test_any_resumes_on_any_ranks_give_the_straight_run(cache, legs, packing, shuffle):
    options = {"packing": packing, "shuffle": shuffle, "objective": MaskedLM(), "drop_last": False}
    state, batches = None, []
    for steps, world_size, size in [*legs, (None, 3, 12)]:
        ranks = [
            load(cache, state, rank=rank, world_size=world_size, global_batch_size=size, **options)
            for rank in range(world_size)
        ]
        parts = [list(itertools.islice(rank, steps)) for rank in ranks]
        batches += map(joined, zip(*parts, strict=True))
        state = ranks[0].state_dict()
        assert all(rank.state_dict() == state for rank in ranks)
    straight = load(cache, **options)
    rows = 4 * straight.counts().rows
    found, expected = (listed(joined(run)) for run in (batches, straight))
    assert all(found[key][:rows] == expected[key][:rows] for key in expected)
    assert state["step"] == len(batches) == len(ranks[0])
    last = pickle.loads(pickle.dumps(ranks[0].for_rank(0, 1)))
    assert [listed(last[step]) for step in range(len(last))] == list(map(listed, batches))


def test_resuming_at_every_step(cache):
    straight = list(map(listed, load(cache)))
    for step in range(len(straight) + 1):
        resumed = load(cache, state_after(load(cache), step))
        assert resumed.state_dict()["step"] == step
        next(iter(resumed), None)  # a peek
        assert list(map(listed, resumed)) == straight[step:]


def test_a_moved_or_resharded_cache_takes_the_state(cache, tmp_path):
    state, expected = state_after(load(cache), 3), listed(load(cache)[3])
    copy = shutil.copytree(open_dataset(cache).part.folder.location, tmp_path / "copy")
    for other in (copy, stored(tmp_path, DOCUMENTS, per_shard=2)):
        assert listed(next(iter(load(other, state)))) == expected
    assert len(json.dumps(state)) < 500
    assert str(tmp_path.parent) not in json.dumps(state)


@pytest.mark.parametrize("drop_last", [True, False])
def test_a_finished_run_can_be_made_longer_without_a_gap(cache, drop_last):
    first = load(cache, epochs=1, drop_last=drop_last)
    assert first.counts().rows % 12
    before = list(first)
    for longer in ({"epochs": 3}, {"epochs": None, "steps": 10}):
        resumed = load(cache, first.state_dict(), **longer)
        ids = joined([*before, *resumed])["input_ids"]
        ids = ids[ids.any(axis=1)]
        assert len(ids) > 2 * first.counts().rows
        assert (ids == joined(load(cache))["input_ids"][: len(ids)]).all()
        assert listed(resumed[len(first) - 1]) == listed(before[-1])
    assert not list(load(cache, first.state_dict(), epochs=1, drop_last=drop_last))


def test_a_ramp_resumes_in_the_middle(cache):
    ramp = {0: 2, 4: 6, 8: 12}
    resumed = load(
        cache, state_after(load(cache, global_batch_size=ramp), 5), global_batch_size=ramp
    )
    assert list(map(listed, resumed)) == list(map(listed, load(cache, global_batch_size=ramp)))[5:]


def test_a_state_from_before_a_change_of_batch_size_keeps_the_history(cache):
    changed = load(cache, state_after(load(cache), 4), global_batch_size=6)
    changed.seek(1)
    again = load(cache, changed.state_dict(), global_batch_size=6)
    assert list(map(listed, again)) == list(map(listed, changed))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"seq_len": 9}, "seq_len was 8 and is now 9"),
        ({"shuffle": False}, "shuffle was True and is now False"),
        (
            {"packing": BestFit(max_pieces=2)},
            r"packing was Concat\(\) and is now BestFit\(max_pieces=2\)",
        ),
        ({"epochs": 1}, "past the end"),
    ],
)
def test_another_order_is_refused_by_name(cache, change, message):
    loader = load(cache, **change)
    before = loader.state_dict()
    with pytest.raises(TokenmillError, match=message):
        loader.load_state_dict(state_after(load(cache), 9))
    assert loader.state_dict() == before


def test_other_data_is_refused(cache, tmp_path):
    state = state_after(load(cache), 1)
    with pytest.raises(TokenmillError, match="other data"):
        load(stored(tmp_path, [DOCUMENTS[1], DOCUMENTS[0], *DOCUMENTS[2:]]), state)
    with pytest.raises(TokenmillError, match="from a cache, and this loader reads a mixture"):
        load(tokenmill.Mixture({"a": cache}), state, epochs=None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: None, "not a loader's state"),
        (lambda state: {"loader": state}, "not a loader's state"),
        (lambda state: state | {"step": -1}, "not a loader's state"),
        (lambda state: state | {"course": state["course"][:-9]}, "not a loader's state"),
        (lambda state: state | {"step": 2}, "seek"),
        (lambda state: {"version": 3}, "Upgrade"),
    ],
)
def test_a_broken_state_is_refused(cache, change, message):
    with pytest.raises(TokenmillError, match=message):
        load(cache).load_state_dict(change(state_after(load(cache), 5)))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_brings_back_every_phase(cache, tmp_path):
    from torch.distributed import checkpoint

    def mixed(weights, size, state=None):
        mixture = tokenmill.Mixture(dict.fromkeys(weights, cache), weights, allow_changes=True)
        return load(mixture, state, global_batch_size=size, epochs=None, steps=9)

    saved = mixed({"a": 0, "b": 1, "c": 2}, 6, state_after(mixed({"a": 1, "b": 1}, 12), 3))
    state = state_after(saved, 2)
    checkpoint.save({"loader": saved}, checkpoint_id=tmp_path)
    fresh = mixed({"a": 0, "b": 1, "c": 2}, 6)
    checkpoint.load({"loader": fresh}, checkpoint_id=tmp_path)
    assert fresh.state_dict() == state
    assert list(map(listed, fresh)) == [listed(saved[step]) for step in range(5, 9)]
