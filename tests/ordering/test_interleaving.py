import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.load.mixtures.interleaving import TOTAL_WEIGHT, Interleaving


def scaled(shares):
    return [max(round(share / sum(shares) * TOTAL_WEIGHT), 1) for share in shares]


@pytest.mark.parametrize("sources", [2, 7, 200])
def test_every_prefix_follows_the_weights(sources):
    shares = np.append(
        np.random.RandomState(sources).dirichlet(np.ones(sources - 1)) * 0.9999, 1e-4
    )
    chosen, turns = Interleaving(scaled(shares)).locate(np.arange(50_000))
    for source, share in enumerate(shares):
        counts = np.cumsum(chosen == source)
        assert np.abs(counts - share * np.arange(1, 50_001)).max() < 3
        assert turns[chosen == source].tolist() == list(range(counts[-1]))
    assert np.count_nonzero(chosen == sources - 1) in (4, 5, 6)


@given(
    st.lists(st.floats(1e-12, 1), min_size=1, max_size=9),
    st.sampled_from([0, 17, 10**12, 2**59]),
    st.lists(st.integers(-TOTAL_WEIGHT, TOTAL_WEIGHT), min_size=9, max_size=9),
)
def test_counts_and_inverse_agree_with_a_scan_at_any_distance(shares, start, owed):
    interleaving = Interleaving(scaled(shares), owed[: len(shares)])
    positions = start + np.arange(200)
    chosen, turns = interleaving.locate(positions)
    before, after = interleaving.counts(start), interleaving.counts(start + 200)
    for source in range(len(shares)):
        mine = chosen == source
        assert turns[mine].tolist() == list(range(before[source], after[source]))
        assert interleaving.positions(source, turns[mine]).tolist() == positions[mine].tolist()
