import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.rows import FIRST, joined, numbered, stored

from tokenmill import BlockShuffle, Loader, TokenmillError
from tokenmill.cache.reading.paged_array import PagedArray
from tokenmill.load.ordering.orders import BlockOrder
from tokenmill.randomness import key_for


@given(st.integers(1, 400), st.integers(1, 9), st.integers(1, 4), st.integers(1, 12))
def test_it_is_a_permutation_with_an_inverse(size, block_rows, window_blocks, lanes):
    order = BlockOrder(block_rows=block_rows, window_blocks=window_blocks, lanes=lanes)
    rows = order.rows(np.arange(size), np.array([size]), key_for(1))
    assert sorted(rows) == list(range(size))
    assert order.indices(rows, np.array([size]), key_for(1)).tolist() == list(range(size))


def test_each_epoch_is_new_and_a_batch_spans_the_data():
    order = BlockOrder(block_rows=16, window_blocks=4, lanes=32)
    epochs = order.rows_at(np.arange(200_020), np.array([100_010]), key_for(0)).reshape(2, -1)
    assert (epochs[0] == epochs[1]).mean() < 0.001
    assert not set(epochs[0, -10:]) & set(epochs[1, -10:])
    batches = epochs[0, :96_000].reshape(-1, 32)
    assert batches.std(axis=1).mean() > 0.95 * epochs[0].std()
    assert (np.diff(batches[:, 0]) == 1).mean() < 0.05


@pytest.mark.parametrize("world_size", [1, 4])
def test_ranks_read_whole_blocks_and_each_token_once(tmp_path, monkeypatch, world_size):
    cache = stored(tmp_path, numbered([100] * 512))
    requests, copy = [], PagedArray.copy

    def record(self, shards, starts, lengths, out, places):
        order = starts.argsort()
        gaps = np.flatnonzero(starts[order][1:] != (starts + lengths)[order][:-1]) + 1
        if self._per_token:  # and not the documents' ends
            requests.extend(np.add.reduceat(lengths[order], np.append(0, gaps)).tolist())
        copy(self, shards, starts, lengths, out, places)

    monkeypatch.setattr(PagedArray, "copy", record)
    shuffle = BlockShuffle(block_tokens=256, window_blocks=3)
    loader = Loader(cache, seq_len=8, global_batch_size=8, shuffle=shuffle)
    ranks = [loader.for_rank(rank, world_size) for rank in range(world_size)]
    seen = np.concatenate([joined(rank)["input_ids"].ravel() for rank in ranks])
    assert sorted(seen) == list(range(FIRST, FIRST + 51_200))
    assert sum(requests) == 51_200
    assert len(requests) <= 51_200 // 256 + 1


def test_lanes_stay_when_the_batch_size_changes(tmp_path):
    cache = stored(tmp_path, numbered([100] * 20))
    settings = {"seq_len": 5, "shuffle": BlockShuffle(block_tokens=20)}
    first = Loader(cache, global_batch_size=4, **settings)
    rows = joined(first)["input_ids"]
    first.seek(10)
    resumed = Loader(cache, global_batch_size=6, **settings)
    resumed.load_state_dict(first.state_dict())
    assert (joined(resumed)["input_ids"] == rows[40:]).all()
    other = Loader(
        cache, seq_len=5, global_batch_size=4, shuffle=BlockShuffle(block_tokens=20, lanes=8)
    )
    with pytest.raises(TokenmillError, match=r"lanes=4.*lanes=8"):
        other.load_state_dict(first.state_dict())
