"""Each source's share of the tokens, in stages that begin with a remainder."""

import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.rows import numbered, stored

import tokenmill
from tokenmill import Loader, Mixture, Stage

PACKINGS = {
    "concat": "concat",
    "drop_cls": tokenmill.Concat(drop_cls=True),
    "best_fit": "best_fit",
    "two pieces": tokenmill.BestFit(max_pieces=2),
    "split": "split",
    "truncate": "truncate",
    "windows": tokenmill.Windows(stride=20),
    "sentence_pairs": "sentence_pairs",
    "infilling": tokenmill.FillInTheMiddle(prefix=5, middle=6, suffix=7),
}


class Copy(tokenmill.Objective):
    def __call__(self, rows):
        return {"input_ids": rows.tokens, "labels": rows.labels()}


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    """`a` has long documents and short ones, so that what is left of it is unlike the whole."""
    folder, random = tmp_path_factory.mktemp("shares"), np.random.RandomState(0)
    lengths = {
        "a": np.where(random.rand(1500) < 0.5, 90, 4) + random.randint(8, size=1500),
        "b": random.randint(20, 60, size=900),
    }
    made = {}
    for number, (name, own) in enumerate(lengths.items(), 1):
        documents = [[1, *[100 * number] * length, 2] for length in own.tolist()]
        ends = [[*range(6, len(ids) - 1, 6), len(ids) - 1] for ids in documents]
        made[name] = stored(folder, documents, encoder=True, line_ends=ends, eos_id=2)
    return made


def share_of_a(loader, steps):
    """Counted from the batches, where `b` is the id 200."""
    ids = np.concatenate([loader[step]["input_ids"] for step in steps])
    return np.count_nonzero(ids[~(ids == 200).any(axis=1)]) / np.count_nonzero(ids)


@pytest.mark.parametrize("packing", PACKINGS)
@settings(max_examples=4)
@given(
    first_len=st.sampled_from([16, 32]),
    read=st.sampled_from([0.5, 0.75, 1.4]),
    seq_len=st.sampled_from([128, 48]),
    weight=st.sampled_from([0.5, 0.3]),
    cut=st.booleans(),
)
def test_shares_hold_in_the_remainder_and_after_it(
    caches, packing, first_len, read, seq_len, weight, cut
):
    mixture = Mixture(caches, {"a": weight, "b": 1 - weight})
    rows = int(read * caches["a"].num_tokens / first_len)
    first = Stage(caches["a"], seq_len=first_len, global_batch_size=rows, steps=1, packing="concat")
    later = [Stage(mixture, steps=steps) for steps in ([1, 11] if cut else [12])]
    options = {"seq_len": seq_len, "global_batch_size": 1200, "packing": PACKINGS[packing]}
    infills = packing == "infilling"
    loader = Loader([first, *later], **options, objective=None if infills else Copy())
    for steps in (range(1, 2), range(2, 4), range(4, 8)):
        assert share_of_a(loader, steps) == pytest.approx(weight, abs=0.025)


def two_stages(data, **options):
    first = Stage(data.sources["a"], seq_len=8, steps=15, packing="concat")
    shape = {"seq_len": 64, "global_batch_size": 24, "packing": "split"}
    return Loader([first, Stage(data, steps=40)], **shape | options)


@pytest.fixture
def numbered_caches(tmp_path):
    lengths = {"a": (10, [60] * 90), "b": (10_000, [40] * 400), "c": (30_000, [30] * 400)}
    return {name: stored(tmp_path, numbered(n, first=i)) for name, (i, n) in lengths.items()}


def resumed(loader, other, step):
    other.seek(step)
    loader.load_state_dict(json.loads(json.dumps(other.state_dict())))
    return pickle.loads(pickle.dumps(loader))


@pytest.mark.parametrize("long_schedule", [False, True])
def test_resuming_and_find_follow_the_end_of_a_remainder(
    numbered_caches, monkeypatch, long_schedule
):
    if long_schedule:
        monkeypatch.setattr("tokenmill.load.mixtures.mixture_sampler._LONG_SCHEDULE", 0)
    schedule = {3: {"a": 1, "b": 1, "c": 1}, 5: {"a": 2, "b": 1}, 30: {"a": 1, "c": 1}}
    mixture = Mixture(numbered_caches, {"a": 1, "b": 1, "c": 1}, schedule=schedule)
    straight = two_stages(mixture)
    traces = [straight.trace(step) for step in range(55)]
    for step in (16, 21, 40, 50):
        loader = resumed(two_stages(mixture), straight, step)
        assert [loader.trace(n) for n in range(54, -1, -1)] == traces[::-1]
    for document in (0, 44, 89):
        assert straight.find(document, source="a") == [
            (step, number)
            for step, rows in enumerate(traces)
            for number, row in enumerate(rows)
            if any(piece[:2] == ("a", document) for piece in row)
        ]


def test_removing_a_source_in_its_remainder_moves_no_other(numbered_caches):
    weights = {"a": 1, "b": 1, "c": 1}
    straight = two_stages(Mixture(numbered_caches, weights))
    rest = Mixture({name: numbered_caches[name] for name in "bc"}, allow_changes=True)
    first = Stage(numbered_caches["a"], seq_len=8, steps=15, packing="concat")
    changed = Loader(
        [first, Stage(rest, steps=40)], seq_len=64, global_batch_size=24, packing="split"
    )
    changed = resumed(changed, straight, 20)
    for name in "bc":
        assert changed.usage(before=20)[name] == straight.usage(before=20)[name]
