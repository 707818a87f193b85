import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.load.ordering import permutation
from tokenmill.load.ordering.orders import ExactShuffle
from tokenmill.load.ordering.permutation import permute, unpermute
from tokenmill.randomness import hashes, key_for


def shuffled(size, seed=0):
    return permute(np.arange(size), np.array([size]), key_for(seed))


def test_hashes_are_splitmix64():
    # The published first outputs of SplitMix64 from the state 0.
    first = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert hashes(np.zeros(1, np.uint64), np.arange(1, 4)).tolist() == first


@given(st.integers(1, 40) | st.integers(1, 5000), st.integers(0, 2**70))
def test_it_is_a_permutation_with_an_inverse(size, seed):
    rows = shuffled(size, seed)
    assert sorted(rows) == list(range(size))
    assert unpermute(rows, np.array([size]), key_for(seed)).tolist() == list(range(size))


@given(st.lists(st.integers(1, 2**60), min_size=1, max_size=8))
def test_one_call_serves_many_sizes_and_keys(sizes):
    sizes = np.array(sizes)
    keys, indices = hashes(key_for(0), np.arange(len(sizes))), sizes - 1
    rows = permute(indices, sizes, keys)
    alone = [permute(*(a[[i]] for a in (indices, sizes, keys)))[0] for i in range(len(sizes))]
    assert rows.tolist() == alone
    assert ((rows >= 0) & (rows < sizes)).all()
    assert (unpermute(rows, sizes, keys) == indices).all()


def excess(cells, count):
    """Standard deviations by which a chi-squared statistic is off, for equally likely cells."""
    seen, expected = np.bincount(cells, minlength=count), len(cells) / count
    return abs(((seen - expected) ** 2 / expected).sum() - (count - 1)) / (2 * (count - 1)) ** 0.5


def worst_pattern(size):
    """How far the low and high bits of a row depend on its index, or on nearby rows."""
    rows, indices = shuffled(size), np.arange(size)
    side = int(size**0.5)
    views = [lambda x: x % 16, lambda x: x * 16 // size, lambda x: x % side * 16 // side]
    scores = [excess(a(indices) * 16 + b(rows), 256) for a, b in itertools.product(views, views)]
    for lag, view in itertools.product([1, 2, 16, side], views):
        scores.append(excess(view(rows[:-lag]) * 16 + view(rows[lag:]), 256))
    return max(scores)


@pytest.mark.parametrize("size", [2**16, 320**2 - 7])
def test_the_shuffle_shows_no_pattern(size):
    assert worst_pattern(size) < 5


@pytest.mark.parametrize(
    "weak",
    [lambda x: x * np.uint64(2**56 + 1), lambda x: x ^ (x << np.uint64(32)), lambda x: x << 60],
    ids=["multiply", "xorshift", "low bits"],
)
def test_a_weak_mixer_is_caught(monkeypatch, weak):
    monkeypatch.setattr(permutation, "mix", weak)
    assert worst_pattern(2**16) > 10


def test_every_order_of_a_few_rows_is_equally_likely():
    rows = ExactShuffle().rows_at(np.arange(4 * 12_000), np.array([4]), key_for(0))
    orders = Counter(map(tuple, rows.reshape(-1, 4).tolist()))
    assert len(orders) == 24
    assert excess(np.repeat(np.arange(24), list(orders.values())), 24) < 4


def test_epochs_and_seeds_are_unrelated():
    size = 2**14
    first, second = (
        ExactShuffle().rows_at(np.arange(2 * size), np.array([size]), key_for(0)).reshape(2, -1)
    )
    for other in (second, shuffled(size, seed=1)):
        assert excess(first % 16 * 16 + other % 16, 256) < 5
        assert excess(first * 16 // size * 16 + other * 16 // size, 256) < 5
