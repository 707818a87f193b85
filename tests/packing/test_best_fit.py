from itertools import groupby

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.rows import best_fit_bins, numbered, stored, traced, varied, whole_run

from tokenmill import BestFit, TokenmillError
from tokenmill.load.frozen import BLOCK_DOCUMENTS
from tokenmill.load.packing import best_fit
from tokenmill.load.packing.best_fit import best_fit_decreasing


@settings(max_examples=150)
@given(st.lists(st.integers(1, 20), max_size=60), st.sampled_from([1, 2, 3, 20]))
def test_the_histogram_method_fills_bins_as_the_textbook_does(lengths, max_items):
    items, bins, seats = best_fit_decreasing(np.array(lengths, np.int64), 20, max_items)
    found = [items[bins == b].tolist() for b in np.unique(bins)]
    assert sorted(items) == list(range(len(lengths)))
    assert all(seats[bins == b].tolist() == list(range(len(f))) for b, f in enumerate(found))

    def fills(packed):
        return sorted(sum(lengths[item] for item in items) for items in packed)

    assert fills(found) == fills(best_fit_bins(lengths, 20, max_items))
    assert all(len(items) <= max_items for items in found)


def test_rows_keep_to_their_block_of_documents(tmp_path, monkeypatch):
    monkeypatch.setattr(best_fit, "BLOCK_DOCUMENTS", 16)
    lengths = [*varied(40), *[10] * 24, *varied(7)]  # the fourth block has no tails
    documents = numbered(lengths)
    loader = whole_run(stored(tmp_path, documents, per_shard=9), 10, packing="best_fit")
    expected = []
    for first in range(0, len(documents), 16):
        alone = whole_run(stored(tmp_path, documents[first : first + 16]), 10, packing="best_fit")
        expected += [[(first + d, *rest) for d, *rest in row] for row in traced(alone)]
    assert traced(loader) == expected
    for document in range(len(documents)):
        holding = [n for n, row in enumerate(expected) if document in [piece[0] for piece in row]]
        assert loader.find(document) == [divmod(number, 3) for number in holding]


@pytest.mark.parametrize("block_tokens", [1, 35, 10**30])
def test_blocks_of_tokens_are_each_packed_as_a_cache_of_their_own(tmp_path, block_tokens):
    lengths = [*varied(30), *[10] * 9, *varied(7)]
    documents, packing = numbered(lengths), BestFit(block_tokens=block_tokens)
    loader = whole_run(cache := stored(tmp_path, documents), 10, packing=packing)
    expected = []
    for _, block in groupby(range(len(lengths)), lambda d: int(sum(lengths[:d])) // block_tokens):
        expected += traced(whole_run(cache.select(list(block)), 10, packing="best_fit"))
    assert traced(loader) == expected
    holding = [n for n, row in enumerate(expected) if 17 in [piece[0] for piece in row]]
    assert loader.find(17) == [divmod(number, 3) for number in holding]
    with pytest.raises(TokenmillError, match="block_tokens"):
        whole_run(cache, 10, packing="best_fit").load_state_dict(loader.state_dict())


def test_wikipedia_rows_are_nearly_full(sample):
    table = np.loadtxt(
        sample("wikipedia-bert-512-lengths.csv"), np.int64, delimiter=",", skiprows=1
    )
    shares = table[:, 1] / table[:, 1].sum()
    lengths = np.random.RandomState(0).choice(table[:, 0], BLOCK_DOCUMENTS, p=shares)
    _, bins, _ = best_fit_decreasing(lengths, 512, 512)
    assert lengths.sum() / (bins.max() + 1) / 512 >= 0.9994
