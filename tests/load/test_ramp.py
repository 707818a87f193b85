from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.caches import cache_of
from support.rows import joined, numbered, stored

import tokenmill
from tokenmill import Loader, Ramp, Stage, TokenmillError


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return stored(tmp_path_factory.mktemp("ramp"), numbered([40] * 50))


def sizes(loader):
    return [len(batch["input_ids"]) for batch in loader]


@given(
    size=st.integers(4, 30),
    increment=st.integers(1, 4),
    tenths=st.integers(0, 10),
    length=st.integers(1, 120),
    unit=st.sampled_from(["steps", "tokens"]),
)
def test_each_step_has_the_next_multiple_above_the_line(
    cache, size, increment, tenths, length, unit
):
    expected, done = [], 0
    while done < length:
        line = Fraction(size * done * 10, tenths * length) if tenths else size
        expected.append(min((line // increment + 1) * increment, size))
        done += 1 if unit == "steps" else 2 * expected[-1]
    ramp = Ramp(size=size, increment=increment, share=tenths / 10)
    assert sizes(Loader(cache, seq_len=2, global_batch_size=ramp, **{unit: length})) == expected


def test_a_recipe_and_a_stage_take_a_ramp_and_resume(tmp_path):
    cache = cache_of(tmp_path / "cache", numbered([40] * 50))
    (tmp_path / "run.toml").write_text(
        'data = "cache"\nseq_len = 4\nsteps = 8\n'
        "global_batch_size = {size = 8, increment = 2, share = 0.5}"
    )
    loader = tokenmill.load_recipe(tmp_path / "run.toml")
    assert sizes(loader) == [2, 4, 6, 8, 8, 8, 8, 8]
    ramp = Ramp(size=8, increment=2, share=0.5)
    stages = [Stage(cache, global_batch_size=ramp, steps=8), Stage(cache, steps=2)]
    first, second = (Loader(stages, seq_len=4, global_batch_size=6) for _ in range(2))
    before = [batch for _, batch in zip(range(2), first, strict=False)]
    second.load_state_dict(first.state_dict())
    rows = joined([*before, *second])["input_ids"]
    assert len(rows) == 52 + 12
    assert (rows[:52] == joined(loader[step] for step in range(8))["input_ids"]).all()


@pytest.mark.parametrize(
    ("table", "length", "message"),
    [
        ({"size": 8, "increment": 2, "share": 0.5}, {}, "Pass steps= or tokens="),
        ({"size": 8, "increment": 2, "share": 60}, {"steps": 9}, "share"),
        ({"size": 8, "increment": 9, "share": 0.5}, {"steps": 9}, "Change the increment"),
        ({"size": 8, "share": 0.5}, {"steps": 9}, "needs increment"),
    ],
)
def test_a_bad_ramp_is_refused(cache, table, length, message):
    with pytest.raises(TokenmillError, match=message):
        Loader(cache, seq_len=4, global_batch_size=table, **length)
