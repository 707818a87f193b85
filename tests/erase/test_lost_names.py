"""Runs that name their data by what an erasure takes: a group, a phrase or a spelling."""

import pickle

import pytest
from support.erasing import batches, built, erase, new_machine, records

import tokenmill
from tokenmill import Exclude, Loader, Mixture, Source, Stage, TokenmillError, open_cache

RUN = {"seq_len": 48, "global_batch_size": 4}
SITE = "url[9:13]"
SITES = [f"site{n}" for n in range(7)]
GONE = list(range(1, 210, 7))  # all of site1
MIXTURES = {
    "by size": lambda groups, cache: Mixture(groups),
    "changes allowed": lambda groups, cache: Mixture(groups, allow_changes=True),
    "a rule": lambda groups, cache: Mixture(groups, tokenmill.Temperature(2)),
    "inner": lambda groups, cache: Mixture(
        {"sites": Mixture({n: Source(each, packing="split") for n, each in groups.items()})}
    ),
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    new_machine(monkeypatch, tmp_path)
    built(tmp_path / "c", records(210))
    return tmp_path / "c"


def state_of(loader, step=3):
    loader.seek(step)
    return loader.state_dict()


@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize("name", MIXTURES)
def test_a_state_keeps_a_group_that_is_all_erased(folder, tmp_path, monkeypatch, name, known):
    def loader(**options):
        cache = open_cache(folder)
        stages = [Stage(MIXTURES[name](cache.groups(SITE), cache), steps=6) for _ in range(2)]
        return Loader(stages, transforms=[Exclude(GONE)], **RUN, **options)

    expected, state = batches(loader(rank=1, world_size=2)), state_of(loader())
    with monkeypatch.context() as elsewhere:
        if not known:
            new_machine(elsewhere, tmp_path)
        erase(folder, GONE)
    for _ in "the run's machine", "another":
        assert "site1" not in open_cache(folder).groups(SITE)
        resumed = loader(rank=1, world_size=2)
        resumed.load_state_dict(state)
        assert batches(pickle.loads(pickle.dumps(resumed))) == expected[3:]
        new_machine(monkeypatch, tmp_path)


def test_weights_keep_or_remove_a_group_that_is_all_erased(folder, tmp_path, monkeypatch):
    def loader(names, transforms=(), **options):
        mixture = Mixture(open_cache(folder).groups(SITE), dict.fromkeys(names, 1), **options)
        return Loader(mixture, steps=10, transforms=transforms, **RUN)

    expected, state = batches(loader(SITES, [Exclude(GONE)])), state_of(loader(SITES))
    erase(folder, GONE)
    new_machine(monkeypatch, tmp_path)
    assert batches(loader(SITES)) == expected
    with pytest.raises(TokenmillError, match="'site9', which is not a source"):
        loader([*SITES, "site9"])
    others = [name for name in SITES if name != "site1"]
    with pytest.raises(TokenmillError, match="'site1' was removed"):
        loader(others).load_state_dict(state)
    loader(others, allow_changes=True).load_state_dict(state)


def test_an_emptied_view_names_the_erasure(folder, tmp_path, monkeypatch):
    erase(folder, GONE)
    with pytest.raises(TokenmillError, match=r"30 erased documents.*--index-dir"):
        Loader(open_cache(folder).where(f"{SITE} = 'site1'"), **RUN)


def excluding(folder, *lists):
    cache = open_cache(folder)
    return Loader(cache, steps=10, transforms=[Exclude(n, cache=cache) for n in lists], **RUN)


def hits(folder, phrase="<0:1"):
    return tokenmill.search(folder, phrase, workers=1)


@pytest.mark.parametrize("gone", [[12], [5, 12, 13, 150], [1, *range(2, 200)]])
def test_excluded_hits_may_be_erased(folder, gone):
    state = state_of(excluding(folder, hits(folder)))
    expected = batches(excluding(folder, hits(folder), gone))
    erase(folder, gone)
    resumed = excluding(folder, hits(folder))
    resumed.load_state_dict(state)
    assert batches(resumed) == expected[3:]


def test_too_many_erased_hits_have_a_remedy(folder):
    state = state_of(excluding(folder, hits(folder)))
    expected = batches(excluding(folder, hits(folder), range(60, 150)))
    erased = erase(folder, range(60, 150)).erased
    with pytest.raises(TokenmillError, match=r"\*cache.erased\]"):
        excluding(folder, hits(folder)).load_state_dict(state)
    resumed = excluding(folder, [*(hit.document for hit in hits(folder)), *erased])
    resumed.load_state_dict(state)
    assert batches(resumed) == expected[3:]


def test_an_erasure_does_not_hide_a_dropped_exclusion(folder):
    state = state_of(excluding(folder, [3], [4, 5]))
    erase(folder, [3, 8, 9])
    for lists in [[]], [[], [4]], [[], [4, 6]]:
        with pytest.raises(TokenmillError, match="has excluded"):
            excluding(folder, *lists).load_state_dict(state)


def test_a_recorded_view_is_known_in_another_spelling(folder, tmp_path, monkeypatch):
    def loader(condition, **options):
        return Loader(open_cache(folder).where(condition), steps=10, **RUN, **options)

    ranks = {"rank": 0, "world_size": 2}
    expected = batches(loader("score>0.3", transforms=[Exclude(GONE)], **ranks))
    for some in GONE[:9], GONE[9:]:
        erase(folder, some)
        assert batches(loader("0.3 < score"))
    for _ in range(2):
        new_machine(monkeypatch, tmp_path)
        assert batches(loader("score > 0.3", **ranks)) == expected
        assert batches(loader("score > 0.3", **ranks)) == expected
    assert not any(piece.erased for row in loader("score > 0.5").trace(0) for piece in row)


def test_a_mixture_that_lost_a_group_does_not_resume_by_step(folder):
    def loader():
        return Loader(Mixture(open_cache(folder).groups(SITE)), steps=6, **RUN)

    def resumed():
        (run := loader()).seek(3)
        return next(iter(run))

    loader()
    erase(folder, GONE[:5])
    assert resumed()
    erase(folder, GONE)
    with pytest.raises(TokenmillError, match="erased"):
        resumed()
