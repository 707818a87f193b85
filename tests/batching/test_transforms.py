"""The built-in transforms."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.caches import cache_of

from tokenmill import Goldfish, Loader, SkipRepetitive, TokenmillError


def dropped_offsets(loader):
    """For each piece, its document, the offsets that it holds, and those that are not targets."""
    for step, batch in enumerate(loader):
        shape = -1, loader.seq_len
        if "labels" in batch:
            ignored = batch["labels"].reshape(shape) == -100
        else:
            ignored = np.roll(batch["targets_segmentation"] == 0, 1, axis=1)
        for row, pieces in zip(ignored, loader.trace(step), strict=True):
            for piece in pieces:
                own, row = row[: piece.length], row[piece.length :]
                yield piece, piece.start + np.flatnonzero(own[1:]) + 1


@pytest.mark.parametrize("layout", ["transformers", "varlen", "shifted"])
def test_goldfish_drops_the_same_targets_of_a_passage_everywhere(tmp_path, layout):
    random = np.random.RandomState(0)
    passage = random.randint(0, 3, 1500)  # few ids and many zeros, which a product would not bear
    leads = [0, 5, 17, 130]
    documents = [np.append(random.randint(0, 9, lead), passage) for lead in leads]
    cache, verdicts = cache_of(tmp_path, documents), {}
    for seq_len, seed, rank, world_size in [(64, 0, 0, 1), (100, 1, 0, 2), (333, 2, 1, 2)]:
        options = {"seed": seed, "rank": rank, "world_size": world_size, "layout": layout}
        loader = Loader(
            cache, seq_len=seq_len, global_batch_size=2, transforms=[Goldfish()], **options
        )
        for (_, document, start, length), dropped in dropped_offsets(loader):
            assert (dropped >= start + 13).all()
            for offset in range(max(start, leads[document]) + 13, start + length):
                verdicts.setdefault(offset - leads[document], set()).add(offset in dropped)
    assert len(verdicts) == 1500 - 13
    assert all(len(each) == 1 for each in verdicts.values())
    assert np.mean([each == {True} for each in verdicts.values()]) == pytest.approx(0.25, abs=0.04)


def test_goldfish_hashes_exactly_the_tokens_before_a_target(tmp_path):
    ids = np.random.RandomState(1).randint(0, 6, 9000)
    options = {"global_batch_size": 1, "transforms": [Goldfish(k=2, context=3)]}
    labels = Loader(cache_of(tmp_path, [ids]), seq_len=9000, **options)[0]["labels"][0]
    for context, kinds in ((3, 1), (2, 2)):
        verdicts = {}
        for place in range(3, 9000):
            verdicts.setdefault(tuple(ids[place - context : place]), set()).add(labels[place] < 0)
        assert max(map(len, verdicts.values())) == kinds


def is_repetitive(ids, repeats, max_period):
    return any(
        ids[start : start + period * repeats] == ids[start : start + period] * repeats
        for period in range(1, max_period + 1)
        for start in range(len(ids) - period + 1)
    )


@given(
    documents=st.lists(
        st.lists(st.integers(0, 2), min_size=2, max_size=20), min_size=1, max_size=9
    ),
    repeats=st.integers(2, 5),
    max_period=st.integers(1, 4),
)
def test_skip_repetitive_equals_a_slow_search(tmp_path_factory, documents, repeats, max_period):
    cache = cache_of(tmp_path_factory.mktemp("rows") / "c", documents, pad_id=0)
    options = {"packing": "split", "shuffle": False, "global_batch_size": len(documents)}
    skip = SkipRepetitive(repeats=repeats, max_period=max_period)
    labels = Loader(cache, seq_len=20, transforms=[skip], **options)[0]["labels"]
    expected = [is_repetitive(ids, repeats, max_period) for ids in documents]
    assert (labels == -100).all(axis=1).tolist() == expected


def test_skip_repetitive_has_the_limits_of_olmo(tmp_path):
    cases = [(1, 32), (1, 31), (13, 32), (13, 31), (14, 40)]
    documents = [[90, 91, *list(range(period)) * times, 92] for period, times in cases]
    options = {"packing": "split", "shuffle": False, "transforms": ["skip_repetitive"]}
    batch = Loader(cache_of(tmp_path, documents), seq_len=600, global_batch_size=5, **options)[0]
    assert (batch["labels"] == -100).all(axis=1).tolist() == [True, False, True, False, False]


def test_options_are_checked():
    for make in (lambda: Goldfish(k=1), lambda: SkipRepetitive(max_period=0)):
        with pytest.raises(TokenmillError, match="whole number"):
            make()
